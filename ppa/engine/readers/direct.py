"""The reader for a store that does not fit in RAM.

The page cache would evict each page before its next use, and filling it costs more CPU time than
most online stages. So only the shards that fit go through it, and stay there. The others are read
past it, by threads that keep the disk busy, straight into the memory that the stages then use.

Seek tables have the first claim on the page cache. If they do not fit, they are not used, since
each would cost the disk a second read for its sample.
"""

import contextlib
import functools
import itertools
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from ppa import machine
from ppa.engine.buffers import BufferPool
from ppa.engine.readers.base import Clips, Columns, PrefetchRows, ReadRequest
from ppa.engine.readers.paged import PagedReader
from ppa.engine.readers.shards import ShardReader
from ppa.pipeline.strategy import CACHED_SHARE
from ppa.sources.catalog import Positions
from ppa.storage.local_ranges import (
    DIRECT_IO_ALIGNMENT,
    Extents,
    LocalRangeReader,
    direct_io_starts,
    supports_direct_io,
)
from ppa.store.packed import Int64Array, PackedValues, ValueLayout
from ppa.store.store import Allocator
from ppa.store.values import ByteArray

IN_FLIGHT = 16
_TASKS = 16
"""For each request. More would only add Python's own time."""
_TASK_SAMPLES, _TASK_BYTES = 4, 2**21
"""Waking a thread costs as much as a light sample's stages, so small samples share a task."""
_WIPE_ON_FORK = 18
_BYTES = np.dtype(np.uint8)


def _oversized_buffer(size: int) -> memoryview:
    """Twice the size, so that a larger batch can reuse it. Untouched pages cost nothing."""
    memory = mmap.mmap(-1, 2 * size + DIRECT_IO_ALIGNMENT, flags=mmap.MAP_PRIVATE)
    # A fork must not share pages that the disk is writing to, or its copy may get their data.
    for advice in (_WIPE_ON_FORK, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memoryview(memory)


class DirectIoReader:
    """Reads shards with `O_DIRECT`, past the page cache, except for the first `cached_bytes`."""

    def __init__(self, reader: ShardReader, cached_bytes: float) -> None:
        self._reader, self._cached_bytes, self._owner = reader, cached_bytes, 0

    @classmethod
    def around(cls, reader: Any, cached_bytes: float) -> Any:
        """The reader wrapped in one, if it reads shards on a file system that has `O_DIRECT`."""
        if isinstance(reader, PagedReader):
            return replace(reader, others=cls.around(reader.others, cached_bytes))
        if not (
            isinstance(reader, ShardReader) and supports_direct_io(reader.store.shard_paths[0])
        ):
            return reader
        fields = reader.store.index.fields
        table_bytes = sum(int(fields[it].extents[:, 2].sum()) for it in reader.seek_columns)
        if table_bytes > CACHED_SHARE * machine.usable_ram_bytes():
            return cls(replace(reader, seekable=()), cached_bytes)
        return cls(reader, cached_bytes - table_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectIoReader, (self._reader, self._cached_bytes)

    def _start(self) -> None:
        """Start the threads. Each process does, since a fork has none of its parent's."""
        store = self._reader.store
        sizes = np.cumsum([shard.bytes for shard in store.manifest.shards])
        self._files = LocalRangeReader(
            store.shard_paths, cached=int((sizes <= self._cached_bytes).sum())
        )
        self._readers = ThreadPoolExecutor(IN_FLIGHT, "ppa-reader")
        self._pool, self._owner = BufferPool(_oversized_buffer), os.getpid()

    def sizes(self, rows: Positions) -> Positions:
        return self._reader.sizes(rows)

    def range_reader(self, readers_ns: list[int]) -> "_DirectRanges":
        if self._owner != os.getpid():
            self._start()
        return _DirectRanges(functools.partial(self._start_reads, readers_ns))

    def _start_reads(self, spent_ns: list[int], extents: Extents) -> list["_StartedRange"]:
        starts, size = direct_io_starts(extents)
        buffer, started = self._pool.lend(str(size.bit_length()), (size,), _BYTES), []
        for first in range(0, len(extents), _TASK_SAMPLES):
            some = slice(first, first + _TASK_SAMPLES)
            task = self._readers.submit(self._fetch, extents[some], buffer, starts[some], spent_ns)
            started += [(task, buffer[start:]) for start in starts[some]]
        return started

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        if self._owner != os.getpid():
            self._start()
        store, part, spent_ns = self._reader.store, self._reader.part, list[int]()
        # A sample's fields follow each other, so that a task covers whole samples.
        by_field = [store.index.fields[name].extents_of(rows) for name in part.fields]
        extents, fields = np.stack(by_field, axis=1).reshape(-1, 3), len(part.fields)
        starts, size = direct_io_starts(extents)
        buffer = self._pool.lend("", (size,), _BYTES)
        fitting = _TASK_BYTES * len(rows) // max(size, 1)
        each = max(-(-len(rows) // _TASKS), min(_TASK_SAMPLES, fitting))
        edges = range(0, len(extents) + each * fields, each * fields)
        tasks: list[Future[None]] = [
            self._readers.submit(self._fetch, extents[a:b], buffer, starts[a:b], spent_ns)
            for a, b in itertools.pairwise(edges)
        ]

        def read(span: slice, allocate: Allocator) -> Columns:
            first, end, _ = span.indices(len(rows))
            for task in tasks[first // each : -(-end // each)]:
                task.result()
            columns = {}
            for number, name in enumerate(part.fields):
                lengths = ValueLayout.of_bytes(by_field[number][span, 2])
                stored = PackedValues(buffer, starts[number::fields][span], lengths)
                columns[name] = store.unpack(name, rows[span], part.codec, stored, allocate)
            return self._reader.with_seek_tables(columns, rows[span], allocate)

        asked = int(extents[:, 2].sum()) + self._reader.read_seek_tables_ahead(rows)
        return ReadRequest(read, asked, len(extents), readers_ns=spent_ns)

    def _fetch(
        self, extents: Extents, buffer: ByteArray, starts: Int64Array, spent: list[int]
    ) -> None:
        started = time.thread_time_ns()
        self._files.read(extents, buffer, starts, DIRECT_IO_ALIGNMENT)
        spent.append(time.thread_time_ns() - started)


_StartedRange = tuple[Future[None], ByteArray]
"""The task that reads a range, and the memory at whose start it will lie."""


class _DirectRanges:
    """A `RangeReader` whose reads are a `DirectIoReader`'s. It holds a range until that is read."""

    def __init__(self, start: Callable[[Extents], list[_StartedRange]]) -> None:
        self._start, self._started = start, dict[tuple[int, ...], _StartedRange]()

    def read_ahead(self, extents: Extents) -> None:
        if len(extents):
            self._started.update(
                zip(map(tuple, extents.tolist()), self._start(extents), strict=True)
            )

    def forget(self, extents: Extents) -> None:
        """Nothing is cached."""

    def read(self, extents: Extents, buffer: ByteArray, starts: Int64Array) -> None:
        for extent, start in zip(extents, starts, strict=True):
            if (key := tuple(extent.tolist())) not in self._started:
                self.read_ahead(extent[None])
            task, data = self._started.pop(key)
            task.result()
            buffer[start : start + extent[2]] = data[: extent[2]]

    def visit(self, reader: Callable[..., bool], extents: Extents, *arguments: Any) -> bool:
        return False
