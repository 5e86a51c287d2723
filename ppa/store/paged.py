"""Paged values: stored values of which any part can be read, checked and decompressed alone.

A video's pages are its frames, and a file's are blocks of 64 kB. One more page has notes, and a
table follows, with each page's end, its length before compression, and its checksum. The index has
the table's checksum. Pages are checked whenever they are read.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ppa.pipeline.lazy import READING, BlockFile, Frames, StreamedFile
from ppa.storage.local_ranges import Extents, Int64Array, RangeReader
from ppa.store.codecs import Codec
from ppa.store.spool import spooled
from ppa.store.values import ByteArray, FlatValue, serialize_value

FRAMES, ENCODED_FRAMES, FILE = PAGED_DTYPES = "frames:|u1", "encoded frames:|u1", "paged file:|u1"
PAGE_BYTES = 2**16
TABLE_ROW = np.dtype([("end", "<i8"), ("length", "<i8"), ("checksum", "<u8")])
_START = np.zeros(1, np.int64)
_FRAMES_AHEAD = 16


def table_bytes(dtype: str, shape: Sequence[int]) -> int:
    """The length of the table with which a paged value ends."""
    pages = math.ceil(shape[0] / PAGE_BYTES) if dtype == FILE else shape[0]
    return (pages + 1) * TABLE_ROW.itemsize


def _paged(pages: Iterable[Any], codec: str) -> Iterator[ByteArray]:
    compress, rows, end = Codec(codec).compress, [], 0
    for page in pages:
        yield (stored := compress(flat := serialize_value(page)[0]))
        rows.append((end := end + len(stored), len(flat), xxhash.xxh3_64_intdigest(stored.data)))
    yield np.array(rows, TABLE_ROW).view(np.uint8)


def page_checksums(value: Frames | StreamedFile, codec: str, most: int | None) -> list[int]:
    """Those that a value's table would have for its first pages. None gives all but the notes'."""
    pages = value if isinstance(value, Frames) else value.blocks(PAGE_BYTES)
    (table,) = deque(_paged(itertools.islice(pages, most), codec), 1)
    return list(table.view(TABLE_ROW)["checksum"].tolist())


def serialize_frames(frames: Frames, codec: str, spool: Path | None) -> FlatValue:
    """A video as a paged value, which waits in the folder `spool` if it is large."""
    flat = spooled(_paged(itertools.chain(frames, [b""]), codec), spool)
    return flat, FRAMES if frames.shape[1:] else ENCODED_FRAMES, frames.shape


def serialize_file(file: StreamedFile, notes: bytes, codec: str, spool: Path | None) -> FlatValue:
    """The same for a file."""
    pages = itertools.chain(file.blocks(PAGE_BYTES), [notes])
    return spooled(_paged(pages, codec), spool), FILE, (file.size,)


@dataclass(frozen=True)
class Pages:
    """One paged value in a store."""

    files: RangeReader | None
    """None once it is `held`."""
    extent: tuple[int, int, int]
    dtype: str
    shape: tuple[int, ...]
    codec: str
    checksum: int | None
    """None checks nothing."""
    reading: Callable[[], AbstractContextManager[None]]
    """A context for reads, which explains their errors."""
    damaged: Callable[[], Exception]
    held: ByteArray | None = None

    def open(self) -> "StoredFrames | StoredFile":
        return StoredFile(self) if self.dtype == FILE else StoredFrames(self)

    @property
    def table_extent(self) -> Extents:
        (file, offset, length), size = self.extent, table_bytes(self.dtype, self.shape)
        return np.array([[file, offset + length - size, size]], np.int64)

    @functools.cached_property
    def _table(self) -> NDArray[Any]:
        table = self._read(self.table_extent, self.checksum).view(TABLE_ROW)
        if np.diff(table["end"], prepend=0).min() < 0 or table["end"][-1] > self.extent[2]:
            raise self.damaged()
        return table

    def extents(self, numbers: Sequence[int]) -> Extents:
        at, ends = np.array(numbers, np.int64), self._table["end"]
        starts: Int64Array = np.where(at > 0, ends[at - 1], 0)
        files = np.full(len(at), self.extent[0])
        return np.stack([files, self.extent[1] + starts, ends[at] - starts], axis=1)

    def read_ahead(self, numbers: Sequence[int]) -> Extents:
        """Start fetching some pages. Returns their ranges."""
        extents = self.extents(numbers)
        if self.files is not None:
            self.files.read_ahead(extents)
        return extents

    def read(self, numbers: Sequence[int]) -> Iterator[ByteArray]:
        decompress, extents = Codec(self.codec).decompress, self.extents(numbers)
        for place, (_, length, checksum) in enumerate(self._table[list(numbers)].tolist()):
            stored = self._read(extents[place : place + 1], checksum)
            try:
                page = decompress(stored, length)
            except (OSError, ValueError, pa.ArrowException):
                raise self.damaged() from None
            yield page

    def _read(self, extent: Extents, checksum: int | None) -> ByteArray:
        _, offset, length = extent[0].tolist()
        if self.held is not None:
            data = self.held[offset - self.extent[1] :][:length]
        else:
            assert self.files is not None
            with self.reading():
                self.files.read(extent, data := np.empty(length, np.uint8), _START)
        # Unlike the function, the class releases the GIL.
        if self.checksum is not None and xxhash.xxh3_64(data.data).intdigest() != checksum:
            raise self.damaged()
        return data

    def in_memory(self) -> "Pages":
        unchecked = replace(self, checksum=None)._read(np.array([self.extent], np.int64), None)
        return replace(self, files=None, held=unchecked)


class StoredFrames(Frames):
    """A video in a store, each of whose frames is read when it is asked for."""

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages.shape[0], READING)
        self.pages, self._expected = pages, list[int]()

    def expect(self, numbers: Sequence[int]) -> Extents:
        """Start fetching the frames that will be asked for. Returns their ranges."""
        self._expected = sorted(set(numbers))
        return self.pages.read_ahead(self._expected)

    def touch(self) -> None:
        for _ in self.read(self._expected or range(len(self))):
            pass

    def in_memory(self) -> "StoredFrames":
        return StoredFrames(self.pages.in_memory())

    def blank_frame(self) -> Any:
        shape = self.pages.shape[1:]
        return np.zeros(shape, np.uint8) if shape else next(self.read([0]))

    def _read(self, numbers: Sequence[int]) -> Iterator[Any]:
        shape, expected = self.pages.shape[1:], set(self._expected)
        for first in range(0, len(numbers), _FRAMES_AHEAD):
            some = numbers[first : first + _FRAMES_AHEAD]
            if late := [number for number in some if number not in expected]:
                self.pages.read_ahead(late)
            for page in self.pages.read(some):
                if shape and len(page) != math.prod(shape):  # native code would run past it
                    raise self.pages.damaged()
                yield np.require(page, None, "W").reshape(shape) if shape else page.data


class StoredFile(BlockFile):
    """A file in a store, each of whose pages is read when its decoder asks for it."""

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages.shape[0], PAGE_BYTES, key=None)
        self.pages = pages
        self._count = math.ceil(self.size / PAGE_BYTES)
        self._expected: Sequence[int] = range(self._count)

    def expect(self, start: int, end: int) -> Extents:
        """Start fetching a range of its bytes, and its ends, where a container has its header."""
        inside = range(start // PAGE_BYTES, min(math.ceil(end / PAGE_BYTES), self._count))
        self._expected = sorted({0, *inside, self._count - 1})
        return self.pages.read_ahead(self._expected)

    def touch(self) -> None:
        for _ in self.pages.read(self._expected):
            pass

    def in_memory(self) -> "StoredFile":
        return StoredFile(self.pages.in_memory())

    @functools.cached_property
    def notes(self) -> bytes:  # type: ignore[override]
        return self._read_block(self._count)

    def _read_block(self, number: int) -> bytes:
        return next(self.pages.read([number])).tobytes()
