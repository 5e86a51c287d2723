"""Batch buffers that a worker process writes and its parent reads, without a copy.

They are anonymous memory files, so the size of /dev/shm is no limit, and the system frees them
however the processes end.
"""

import math
import mmap
import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.engine.buffers import MAX_SPARE, array_over
from ppa.engine.workers.memory_files import create_memory_file
from ppa.errors import Error
from ppa.store.values import ByteArray
from ppa.units import format_size

_SMALL_BYTES = 32 * 1024
"""An array below this is quicker to send than to share."""
OnMap = Callable[[ByteArray], None]
"""Told of each buffer that a worker process shares, so that it can be pinned."""


class SharedArrayHandle(NamedTuple):
    """A reference to an array in a shared buffer, which a worker sends in its place."""

    buffer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_new: bool


def _memory_file(size: int) -> int:
    descriptor = create_memory_file(b"ppa-batch")
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):  # a lack of room is then an error, not a bus error
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        os.close(descriptor)
        raise Error(
            f"no shared memory could be had for {format_size(size)}: {error.strerror}. "
            "Use fewer workers or smaller batches."
        ) from None
    return descriptor


class SharedBufferPool:
    """A worker's pool of batch buffers, which its parent process can map."""

    def __init__(self) -> None:
        self._buffers: list[mmap.mmap | None] = []
        self.free: list[int] = []
        self._lent: dict[str, tuple[NDArray[Any], SharedArrayHandle, int | None]] = {}

    def lend(self, field: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size, descriptor = math.prod(shape) * dtype.itemsize, None
        if size < _SMALL_BYTES:
            return np.empty(shape, dtype)
        if not self.free:
            self.free.append(len(self._buffers))
            self._buffers.append(None)
        room = {number: len(self._buffers[number] or b"") for number in self.free}
        number = min(room, key=lambda number: (room[number] < size, abs(room[number] - size)))
        self.free.remove(number)
        if room[number] < size:
            self._buffers[number] = mmap.mmap(descriptor := _memory_file(size), size)
        array = np.frombuffer(self._buffers[number] or b"", dtype, math.prod(shape)).reshape(shape)
        handle = SharedArrayHandle(number, shape, dtype, descriptor is not None)
        self._lent[field] = array, handle, descriptor
        return array

    def export(self, fields: dict[str, Any]) -> list[int]:
        """Put a handle in each lent array's place. Returns the new buffers' descriptors."""
        descriptors = []
        for name in [name for name in fields if name in self._lent]:
            array, handle, descriptor = self._lent.pop(name)
            made = fields[name]  # a batch stage may have put another value there
            if isinstance(made, np.ndarray) and (made.shape, made.dtype) == handle[1:3]:
                if made is not array:
                    array[...] = made
                fields[name] = handle
                descriptors += [] if descriptor is None else [descriptor]
                continue
            self.free.append(handle.buffer)
            if descriptor is not None:  # the parent has never seen this buffer
                os.close(descriptor)
                self._buffers[handle.buffer] = None
        return descriptors


class SharedBufferClient:
    """The parent's view of one worker's buffers."""

    def __init__(self, on_map: OnMap | None) -> None:
        self._buffers: dict[int, ByteArray] = {}
        self._on_map, self._held, self._returned = on_map, set[int](), deque[int]()

    def returned(self) -> list[int]:
        """The buffers that nothing refers to any more, for the worker to use again."""
        numbers = [self._returned.pop() for _ in range(len(self._returned))]
        self._held.difference_update(numbers)
        return numbers

    def receive(self, fields: dict[str, Any], descriptors: list[int]) -> None:
        """Put an array in each handle's place."""
        for name, shared in fields.items():
            if isinstance(shared, SharedArrayHandle):
                if shared.is_new:
                    self._map(shared.buffer, descriptors.pop(0))
                fields[name] = self._borrow(shared)

    def _map(self, number: int, descriptor: int) -> None:
        with open(descriptor, "rb"):
            self._buffers[number] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        if self._on_map:
            self._on_map(self._buffers[number])

    def _borrow(self, shared: SharedArrayHandle) -> NDArray[Any]:
        number, returned = shared.buffer, self._returned
        array = array_over(
            self._buffers[number].data, *shared[1:3], lambda: returned.append(number)
        )
        self._held.add(number)
        # A mapping takes a descriptor, so a caller who keeps every batch gets copies.
        return array.copy() if len(self._held) > MAX_SPARE // 2 else array
