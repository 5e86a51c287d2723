"""The reader for samples that are still in the source."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import xxhash

from ppa.engine.readers.base import Columns, PrefetchRows, ReadRequest, stored_size
from ppa.sources.catalog import Positions
from ppa.sources.file_hashes import CHECKED_BYTES, changed_error, file_signature
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.local_ranges import Extents, LocalRangeReader, RangeReader
from ppa.storage.object_ranges import ObjectRangeReader
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.packed import PackedValues, ValueLayout
from ppa.store.store import Allocator, read_packed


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


def _refuse_if_changed(spans: FileField, positions: Positions, values: PackedValues) -> None:
    """Raises if the values that have just been read may not be those samples' own.

    A tar file that has been replaced holds other samples at the offsets that were listed, and a
    whole file that has grown since it was measured has been read only in part.
    """
    if spans.checks is None and spans.statuses is not None:
        return  # a whole object's size is checked as it comes
    paths = spans.paths(positions)
    expected = values.layout.lengths if spans.checks is None else spans.checks[positions]
    if spans.checks is None:
        found = LocalRangeReader(paths, keep_open=0).sizes().tolist()
    elif spans.statuses is None:
        signatures = {path: file_signature(path) for path in set(paths)}
        found = [signatures[path] for path in paths]
    else:
        found = [xxhash.xxh3_64_intdigest(values[n][:CHECKED_BYTES]) for n in range(len(paths))]
    for path, listed, now in zip(paths, expected.tolist(), found, strict=True):
        if now != listed:
            raise changed_error(path)


@dataclass(frozen=True)
class SourceReader:
    """Reads samples from the source's own files or records."""

    listing: SourceListing
    read_pool: ReadThreadPool = dataclasses.field(default_factory=ReadThreadPool)
    places: Positions | None = None
    """For a store's rows, where they are in the listing."""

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

    def request(self, rows: Positions, prefetch: PrefetchRows = None) -> ReadRequest:
        records, listed = self.listing.records, self.listed(rows)
        ranges = {it.field: locate_samples(it, listed, self.read_pool) for it in self.listing.spans}
        for files, extents in ranges.values():
            files.read_ahead(extents)

        def read(span: slice, allocate: Allocator) -> Columns:
            columns: Columns = dict(records.read(listed[span])) if records else {}
            for spans in self.listing.spans:
                files, extents = ranges[spans.field]
                layout = ValueLayout.of_bytes(extents[span, 2])
                columns[spans.field] = values = read_packed(files, extents[span], layout, allocate)
                _refuse_if_changed(spans, listed[span], values)
            if annotations := self.listing.annotations:
                columns |= annotations.read(listed[span], columns)
            return columns

        size = sum(int(extents[:, 2].sum()) for _, extents in ranges.values())
        return ReadRequest(read, size, len(ranges) * len(listed))
