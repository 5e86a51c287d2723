"""Memory for batches and for reads. Reusing it avoids a page fault for every 4 kB written."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.store.packed import ALIGNMENT
from ppa.store.values import ByteArray

MAX_SPARE = 32
"""Buffers kept for reuse. More come back only when a caller lets go of many batches at once."""


Lend = Callable[[str, tuple[int, ...], np.dtype[Any]], NDArray[Any]]
"""Gives an array for a field, of a shape and a dtype."""


def aligned_memory(size: int, alignment: int = ALIGNMENT) -> memoryview:
    """Ordinary memory, by default aligned for vectors."""
    raw = np.empty(size + alignment, np.uint8)
    skip = -raw.ctypes.data % alignment
    return raw[skip : skip + size].data


class BufferPool:
    """A pool of batch buffers. It lends arrays, and takes each back once nothing refers to it.

    Every view of an array, and every tensor made from one, keeps the lent array alive, so its
    finaliser runs exactly when the last of them is gone.
    """

    def __init__(self, allocate: Callable[[int], memoryview] = aligned_memory) -> None:
        self._allocate = allocate
        # No lock: a finaliser may run anywhere, and a deque's ends are atomic.
        self._free: dict[str, deque[memoryview]] = defaultdict(lambda: deque(maxlen=MAX_SPARE))

    def lend(self, field: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        free, size = self._free[field], math.prod(shape) * dtype.itemsize
        try:
            memory = free.pop()
        except IndexError:
            memory = self._allocate(size)
        memory = memory if len(memory) >= size else self._allocate(size)
        return array_over(memory, shape, dtype, lambda: free.append(memory))


def array_over(
    memory: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any], give_back: Callable[[], None]
) -> NDArray[Any]:
    """An array in `memory`. `give_back` is called once nothing refers to it."""
    flat = np.frombuffer(memory, dtype, math.prod(shape))
    weakref.finalize(flat, give_back).atexit = False
    return flat.reshape(shape)


class PooledMemory(mmap.mmap):
    """The memory of an array from an `ImagePool`. Nothing else writes to it while that lives."""


class ImagePool:
    """Memory for single images whose sizes vary, which may wait in a queue of batches.

    `malloc` would leave gaps between them that it never returns, so a loader would grow in every
    epoch. Here each has a mapping of its own, which one of about its size then uses again.
    """

    _SMALL_BYTES, _SLACK = 2**20, 1.25

    def __init__(self) -> None:
        self._free = deque[PooledMemory](maxlen=MAX_SPARE)

    def _take(self, size: int) -> PooledMemory:
        for memory in reversed(tuple(self._free)):
            if size <= len(memory) <= self._SLACK * size:
                with contextlib.suppress(ValueError):  # another thread has taken it
                    self._free.remove(memory)
                    return memory
        memory = PooledMemory(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # as NumPy does, for fewer page faults
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def empty(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """As `numpy.empty`."""
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) < self._SMALL_BYTES:
            return np.empty(shape, dtype)
        array: NDArray[Any] = np.ndarray(shape, dtype, memory := self._take(size))
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array


class ScratchMemory:
    """Reusable memory for one chunk's reads and intermediate images.

    After `reset`, the same memory is given out again.
    """

    def __init__(self) -> None:
        self._memory: ByteArray = np.empty(0, np.uint8)
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def __call__(self, size: int) -> ByteArray:
        if self._used + size > len(self._memory):
            self._memory = np.asarray(aligned_memory(2 * (self._used + size)))
        self._used += size
        return self._memory[self._used - size : self._used]
