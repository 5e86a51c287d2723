"""Stored values that are too large for memory. They wait in a file, and are mapped from there.

A mapped page counts as the process's memory once it is touched, so `blocks_of` lets each go again.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ppa.storage.durable import partial_name
from ppa.store.values import ByteArray

HELD_BYTES = 4 * 2**20
"""The most that is in memory at a time."""


class _MappedSpool(mmap.mmap):
    """A mapped file that has no name, and so goes when nothing refers to it."""

    address: int
    folder: Path | None


_mappings = weakref.WeakValueDictionary[int, _MappedSpool]()


def _mapped(file: IO[bytes], folder: Path | None) -> ByteArray:
    mapping = _MappedSpool(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    mapping.address, mapping.folder = data.ctypes.data, folder
    _mappings[mapping.address] = mapping
    return data


def _mapping_at(address: int) -> _MappedSpool | None:
    mappings = (ref() for ref in _mappings.valuerefs())
    return next((it for it in mappings if it and 0 <= address - it.address < len(it)), None)


def spooled(pieces: Iterable[ByteArray], folder: Path | None) -> ByteArray:
    """The pieces joined: in memory if they are small, and else in a file in `folder`."""
    with tempfile.SpooledTemporaryFile(HELD_BYTES, dir=str(folder) if folder else None) as file:
        for piece in pieces:
            file.write(piece.data)
        file.flush()
        if file.tell() > HELD_BYTES:
            return _mapped(file, folder)
        file.seek(0)
        return np.frombuffer(file.read(), np.uint8)


def blocks_of(data: Any) -> Iterator[ByteArray]:
    """A buffer's bytes: whole, or if it is spooled, in blocks that leave memory after their use."""
    flat = np.frombuffer(data, np.uint8)
    if (mapping := _mapping_at(flat.ctypes.data)) is None:
        yield flat
        return
    for start in range(0, len(flat), HELD_BYTES):
        yield flat[start : start + HELD_BYTES]
        mapping.madvise(mmap.MADV_DONTNEED)


def joined(values: list[ByteArray]) -> pa.Buffer:
    """Values end to end, in a buffer that is spooled if any of them is."""
    if mapping := next(
        filter(None, (_mapping_at(it.ctypes.data) for it in values if _mappings)), None
    ):
        blocks = (block for value in values for block in blocks_of(value))
        return pa.py_buffer(spooled(blocks, mapping.folder) if values[1:] else values[0])
    # Arrow's allocator keeps such large blocks for reuse, where malloc's would fault them in.
    data = pa.allocate_buffer(sum(map(len, values)))
    np.concatenate(values, out=np.frombuffer(data, np.uint8))
    return data


class BlockwiseSink:
    """A file for Arrow to write to, which passes spooled buffers on to another in blocks."""

    closed = False

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> None:
        for block in blocks_of(data) if _mappings else [data]:
            self._file.write(block)


class _BatchInFile:
    """Unpickles as the record batch in a file, which it then deletes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_batch, (self._path,)


def _take_batch(path: Path) -> pa.RecordBatch:
    with path.open("rb") as file:
        os.unlink(path)
        return pa.ipc.open_stream(pa.py_buffer(_mapped(file, path.parent))).read_next_batch()


def for_pickling(batch: pa.RecordBatch | None) -> Any:
    """What takes a record batch to another process: itself, or a file if it has spooled values."""
    columns = batch.columns if batch is not None and _mappings else []
    buffers = (it for column in columns for it in column.buffers() if it is not None)
    mapping = next(filter(None, (_mapping_at(it.address) for it in buffers)), None)
    if batch is None or mapping is None:
        return batch
    path = (mapping.folder or Path(tempfile.gettempdir())) / partial_name("shard")
    with path.open("wb") as file, pa.ipc.new_stream(BlockwiseSink(file), batch.schema) as writer:
        writer.write_batch(batch)
    return _BatchInFile(path)
