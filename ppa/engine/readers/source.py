"""The reader for samples that are still in the source."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ppa.engine.readers.base import Clips, Columns, PrefetchRows, ReadRequest, stored_size
from ppa.pipeline.lazy import BlockFile, BytesFile
from ppa.sources.catalog import Positions
from ppa.sources.file_hashes import CHECKED_BYTES, changed_error, file_signature, local_status
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.local_ranges import Extents, LocalRangeReader, RangeReader
from ppa.storage.object_ranges import ObjectRangeReader
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.packed import ValueLayout
from ppa.store.store import Allocator, read_packed

SMALL_FILE = 4 * 2**20
"""A streamed file up to this size is fetched whole. At a URL, a larger one comes in such blocks."""
_LOCAL_BLOCK = 2**16


def locate_samples(
    spans: FileField, positions: Positions, read_pool: ReadThreadPool
) -> tuple[RangeReader, Extents]:
    """The files that hold one field of these samples, and the byte range of each."""
    paths, extents = spans.paths(positions), np.zeros((len(positions), 3), np.int64)
    extents[:, 0] = np.arange(len(positions))
    if spans.ranges is not None:
        extents[:, 1:] = spans.ranges[positions]
    if spans.statuses is not None:
        if whole := spans.ranges is None:
            extents[:, 2] = spans.statuses[positions, 0]
        return ObjectRangeReader(paths, read_pool, whole), extents
    files = LocalRangeReader(paths, keep_open=0)
    if spans.ranges is None:
        extents[:, 2] = files.sizes()
    return files, extents


def _refuse_if_changed(
    spans: FileField, positions: Positions, lengths: Positions, value: Callable[[int], Any]
) -> None:
    """Raises if the values that have just been read may not be those samples' own.

    A tar file that has been replaced holds other samples at the offsets that were listed, and a
    whole file that has grown since it was measured has been read only in part.
    """
    if spans.checks is None and spans.statuses is not None:
        return  # a whole object's size is checked as it comes
    paths = spans.paths(positions)
    expected = lengths if spans.checks is None else spans.checks[positions]
    if spans.checks is None:
        found = LocalRangeReader(paths, keep_open=0).sizes().tolist()
    elif spans.statuses is None:
        signatures = {path: file_signature(path) for path in set(paths)}
        found = [signatures[path] for path in paths]
    else:
        found = [xxhash.xxh3_64_intdigest(value(n)[:CHECKED_BYTES]) for n in range(len(paths))]
    for path, listed, now in zip(paths, expected.tolist(), found, strict=True):
        if now != listed:
            raise changed_error(path)


class SourceFile(BlockFile):
    """A file of the source, or a range of one, of which only the parts that are used are read."""

    def __init__(
        self, spans: FileField, position: int, files: RangeReader, extent: Extents
    ) -> None:
        (path,), length = spans.paths(np.array([position])), int(extent[2])
        if spans.statuses is None:
            status = local_status(path)
            version = [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        else:
            version = spans.statuses[position].tolist()
        key = (path, *extent[1:].tolist(), *version)
        super().__init__(length, _LOCAL_BLOCK if spans.statuses is None else SMALL_FILE, key)
        self._files, self._extent = files, extent

    def _read_block(self, number: int) -> bytes:
        start = number * self.block_bytes
        block = np.empty(min(self.block_bytes, self.size - start), np.uint8)
        extent = [self._extent[0], self._extent[1] + start, len(block)]
        self._files.read(np.array([extent], np.int64), block, np.zeros(1, np.int64))
        return block.tobytes()

    def touch(self) -> None:
        for _ in self.blocks(self.block_bytes):
            pass

    def in_memory(self) -> BytesFile:
        return BytesFile(self.whole())


@dataclass(frozen=True)
class SourceReader:
    """Reads samples from the source's own files or records."""

    listing: SourceListing
    read_pool: ReadThreadPool = dataclasses.field(default_factory=ReadThreadPool)
    places: Positions | None = None
    """For a store's rows, where they are in the listing."""
    streamed: tuple[str, ...] = ()
    """The fields whose files are given unread, as `SourceFile`s. Small ones are fetched ahead."""

    def listed(self, rows: Positions) -> Positions:
        return rows if self.places is None else self.places[rows]

    def sizes(self, rows: Positions) -> Positions:
        listing, listed = self.listing, self.listed(rows)
        sizes = np.zeros(len(listed), np.int64)
        for spans in listing.spans:
            sizes += locate_samples(spans, listed, self.read_pool)[1][:, 2]
        for column in listing.records.read(listed).values() if listing.records else ():
            sizes += list(map(stored_size, column))
        return sizes

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        records, listed = self.listing.records, self.listed(rows)
        ranges = {it.field: locate_samples(it, listed, self.read_pool) for it in self.listing.spans}
        fetched = []
        for name, (files, extents) in ranges.items():
            fetched.append(
                extents[extents[:, 2] <= SMALL_FILE] if name in self.streamed else extents
            )
            files.read_ahead(fetched[-1])

        def read(span: slice, allocate: Allocator) -> Columns:
            columns: Columns = dict(records.read(listed[span])) if records else {}
            for spans in self.listing.spans:
                files, extents = ranges[spans.field]
                if spans.field in self.streamed:
                    columns[spans.field] = self._unread(spans, listed, files, extents, span)
                    continue
                layout = ValueLayout.of_bytes(extents[span, 2])
                columns[spans.field] = values = read_packed(files, extents[span], layout, allocate)
                _refuse_if_changed(spans, listed[span], layout.lengths, values.__getitem__)
            if annotations := self.listing.annotations:
                columns |= annotations.read(listed[span], columns)
            return columns

        size = sum(int(extents[:, 2].sum()) for extents in fetched)
        return ReadRequest(read, size, len(ranges) * len(listed))

    def _unread(
        self, spans: FileField, listed: Positions, files: RangeReader, extents: Extents, span: slice
    ) -> list[SourceFile]:
        # A reader of whole objects can't read a part of one.
        is_local = spans.statuses is None
        in_parts = files if is_local else ObjectRangeReader(spans.paths(listed), self.read_pool)
        values = [
            SourceFile(spans, position, files if extent[2] <= SMALL_FILE else in_parts, extent)
            for position, extent in zip(listed[span], extents[span], strict=True)
        ]
        sizes = extents[span, 2]
        _refuse_if_changed(spans, listed[span], sizes, lambda n: values[n].read(0, CHECKED_BYTES))
        return values
