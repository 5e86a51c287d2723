"""The listing of a pipeline that packs: each of its samples is a group of consecutive documents."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash

from ppa.engine.draws import UInt64s, hash_ids
from ppa.engine.readers.source import SourceReader, locate_samples
from ppa.pipeline.packing import DOCUMENTS, Document, GroupSize
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import Table
from ppa.sources.catalog import Positions, SampleCatalog, iter_strings
from ppa.sources.dispatch import list_source
from ppa.sources.file_hashes import Hashes
from ppa.sources.listing import RecordReader, SourceListing
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.store import allocate_bytes

_USUAL_DOCUMENT_BYTES = 2048
"""For a source that can't tell a document's size without making it."""
_MEASURED_AT_ONCE = 4096
_GROUP_KEY = re.compile(r"(.*) and (\d+) more", re.DOTALL)


def first_and_count(group_key: str) -> tuple[str, int]:
    """From a group's key: the key of its first document, and how many documents it has."""
    found = _GROUP_KEY.fullmatch(group_key)
    return (found[1], int(found[2]) + 1) if found else (group_key, 1)


@dataclass(frozen=True)
class GroupReader(RecordReader):
    """Reads groups of documents. `rows` has where each starts and stops in `documents`."""

    documents: SourceListing

    @functools.cached_property
    def _reader(self) -> SourceReader:
        return SourceReader(self.documents)

    def take(self, positions: Positions) -> Self:
        starts, stops = self.rows[positions].T
        ends = (counts := stops - starts).cumsum()
        members = np.repeat(stops - ends, counts) + np.arange(counts.sum())
        rows = np.stack([ends - counts, ends], axis=1)
        return replace(self, rows=rows, documents=self.documents.take(members))

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        return {DOCUMENTS: [self._group(np.arange(*bounds)) for bounds in self.rows[positions]]}

    def _group(self, members: Positions) -> list[Document]:
        catalog = self.documents.catalog.take(members)
        columns = dict(self._reader.request(members).read(slice(None), allocate_bytes))
        if catalog.labels is not None:
            columns["label"] = catalog.labels.tolist()
        named = enumerate(zip(iter_strings(catalog.keys), catalog.ids.tolist(), strict=True))
        return [(*it, {name: column[n] for name, column in columns.items()}) for n, it in named]

    def versions(self) -> Iterator[str]:
        stamps, labels = self.documents.stamps, self.documents.catalog.labels
        if labels is not None:
            stamps = stamps ^ hash_ids(0, 0, "/label", labels.astype(np.uint64))
        return (xxhash.xxh3_64_hexdigest(stamps[slice(*bounds)].data) for bounds in self.rows)

    def paths(self, positions: Positions) -> list[str]:
        return self.documents.paths(self.rows[positions, 0])

    def groups(self) -> tuple[Positions, int] | None:
        grouped = self.documents.records and self.documents.records.groups()
        return (grouped[0][self.rows[:, 0]], grouped[1]) if grouped else None


@dataclass(frozen=True)
class GroupedListing(SourceListing):
    """A source in groups of documents. Whether it has changed is a matter of its documents."""

    records: GroupReader | None = None

    @classmethod
    def of(cls, documents: SourceListing, stops: Positions) -> Self:
        rows = np.stack([np.r_[0, stops[:-1]], stops], axis=1)
        firsts = zip(iter_strings(documents.catalog.keys.take(rows[:, 0])), rows, strict=True)
        keys = (key if b - a == 1 else f"{key} and {b - a - 1} more" for key, (a, b) in firsts)
        reader = GroupReader(rows, documents)
        return cls(SampleCatalog.of(keys), documents.root, (), reader, documents.notes)

    @property
    def reader(self) -> GroupReader:
        assert self.records is not None
        return self.records

    def with_documents(self, documents: SourceListing) -> Self:
        """The same groups, of another listing of the same documents."""
        return replace(self, records=replace(self.reader, documents=documents))

    def stamped_for(self, digest: str | None) -> SourceListing:
        return self.with_documents(self.reader.documents.stamped_for(digest))

    @functools.cached_property
    def stamps(self) -> Hashes:
        return self._version_stamps

    def digest(self) -> str:
        return self.reader.documents.digest()

    def has_digest(self, digest: str) -> bool:
        return self.reader.documents.has_digest(digest)

    def without(self, keys: Collection[str]) -> Self:
        """The same groups, less the documents of these keys."""
        documents = self.reader.documents
        kept = np.array([key not in keys for key in iter_strings(documents.catalog.keys)], bool)
        rows = np.r_[0, kept.cumsum()][self.reader.rows]
        return replace(self, records=GroupReader(rows, documents.take(np.flatnonzero(kept))))


def documents_of(listing: SourceListing) -> SourceListing:
    """The listing with a sample for each record of the source, whether or not it is in groups."""
    return listing.reader.documents if isinstance(listing, GroupedListing) else listing


def samples_holding(listing: SourceListing, records: int) -> int:
    """How many of the listing's samples hold about so many of the source's records."""
    return -(-records * len(listing) // len(documents_of(listing)))


def _document_bytes(documents: SourceListing) -> Positions:
    every, records = np.arange(len(documents)), documents.records
    sizes = records.sizes() if records else 0 * every
    if sizes is None:
        sizes = np.full(len(documents), 0 if documents.spans else _USUAL_DOCUMENT_BYTES)
    pieces = np.array_split(every, len(every) // _MEASURED_AT_ONCE + 1)
    for spans, some in itertools.product(documents.spans, pieces):
        sizes[some] += locate_samples(spans, some, ReadThreadPool())[1][:, 2]
    return sizes


def _stops_by_size(sizes: Positions, ids: UInt64s, wanted: int) -> Positions:
    """Where each group stops, at between half and one and a half times the `wanted` bytes.

    Its last document is the one there with the lowest id. So after a document has been added or
    removed, the cuts soon fall as they did before, and a build keeps the other groups.
    """
    ends, stops = np.r_[0, np.maximum(sizes, 1).cumsum()], [0]
    while stops[-1] < len(sizes):
        low, high = np.searchsorted(ends, ends[stops[-1]] + [wanted // 2, 3 * wanted // 2])
        is_last = high > len(sizes)
        stops.append(len(sizes) if is_last else low + int(ids[low - 1 : high].argmin()))
    return np.array(stops[1:])


def group_documents(documents: SourceListing, size: GroupSize) -> GroupedListing:
    amount, unit = size
    if unit == "documents":
        stops = np.r_[amount : len(documents) : amount, len(documents)]
    else:
        stops = _stops_by_size(_document_bytes(documents), documents.catalog.ids, amount)
    return GroupedListing.of(documents, stops)


def list_samples(pipeline: Pipeline, listing: SourceListing | None = None) -> SourceListing:
    """The source's listing as the engine takes it: in groups, if the pipeline packs."""
    if not pipeline.packing or isinstance(listing, GroupedListing):
        return listing or list_source(pipeline)
    if listing is None and isinstance(pipeline.source, Table):
        from ppa.sources.json_lines import list_json_lines  # Parquet's library is slow to load

        listing = list_json_lines(pipeline.source)
    return group_documents(listing or list_source(pipeline), pipeline.packing.group_size)
