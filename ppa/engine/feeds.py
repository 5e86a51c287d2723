"""Where the online stages get their input: the source, shards, or memory."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from ppa.errors import BadValueError
from ppa.remote.readers import Readers
from ppa.shards.files import Extents, Files, LocalFiles
from ppa.shards.manifest import Part
from ppa.shards.objects import Objects
from ppa.shards.packed import ALIGNMENT, Layout, Packed
from ppa.shards.store import Allocate, Store, Unread, read_packed
from ppa.shards.values import Bytes, flatten
from ppa.sources.catalog import Positions
from ppa.sources.listing import Listing, Spans
from ppa.sources.versions import CHECKED_BYTES, changed, signature

Leads = Positions | None
"""Under block shuffling, a row of each block that is now to be fetched."""
Read = dict[str, Packed | list[Any]]


def weight(value: Any) -> int:
    """The bytes that a value takes in a store, or roughly in memory if it can't be stored."""
    with contextlib.suppress(BadValueError):
        return len(flatten(value)[0])
    return sys.getsizeof(value)


@dataclass(frozen=True)
class Request:
    """Samples whose bytes are on their way."""

    read: Callable[[slice, Allocate], Read]
    """Waits for some of them, and gives their fields."""
    bytes: int = 0
    reads: int = 0
    """`bytes` and `reads` are what was asked of storage."""
    leave: Callable[[slice], dict[str, Unread] | None] = lambda rows: None
    """In place of `read`, for a caller that can read the fields itself. None if it may not."""
    readers_ns: list[int] = dataclasses.field(default_factory=list)
    """CPU time that other threads have spent on it, and that nobody has counted yet."""


class Feed(Protocol):
    def request(self, positions: Positions, leads: Leads = None) -> Request:
        """Start fetching, without waiting."""

    def sizes(self, positions: Positions) -> Positions:
        """The bytes that each sample takes in memory."""


def located(spans: Spans, positions: Positions, readers: Readers) -> tuple[Files, Extents]:
    paths, extents = spans.paths(positions), np.zeros((len(positions), 3), np.int64)
    extents[:, 0] = np.arange(len(positions))
    if spans.ranges is not None:
        extents[:, 1:] = spans.ranges[positions]
    if spans.statuses is not None:
        if whole := spans.ranges is None:
            extents[:, 2] = spans.statuses[positions, 0]
        return Objects(paths, readers, whole), extents
    files = LocalFiles(paths, keep_open=0)
    if spans.ranges is None:
        extents[:, 2] = files.sizes()
    return files, extents


def _refuse_if_changed(spans: Spans, positions: Positions, values: Packed) -> None:
    """Raises if the values that have just been read may not be those samples' own.

    A tar file that has been replaced holds other samples at the offsets that were listed, and a
    whole file that has grown since it was measured has been read only in part.
    """
    if spans.checks is None and spans.statuses is not None:
        return  # a whole object's size is checked as it comes
    paths = spans.paths(positions)
    expected = values.layout.lengths if spans.checks is None else spans.checks[positions]
    if spans.checks is None:
        found = LocalFiles(paths, keep_open=0).sizes().tolist()
    elif spans.statuses is None:
        signatures = {path: signature(path) for path in set(paths)}
        found = [signatures[path] for path in paths]
    else:
        found = [xxhash.xxh3_64_intdigest(values[n][:CHECKED_BYTES]) for n in range(len(paths))]
    for path, listed, now in zip(paths, expected.tolist(), found, strict=True):
        if now != listed:
            raise changed(path)


@dataclass(frozen=True)
class SourceFeed:
    listing: Listing
    readers: Readers = dataclasses.field(default_factory=Readers)
    places: Positions | None = None
    """For a store's rows, where they are in the listing."""

    def listed(self, positions: Positions) -> Positions:
        return positions if self.places is None else self.places[positions]

    def sizes(self, positions: Positions) -> Positions:
        listing, listed = self.listing, self.listed(positions)
        sizes = np.zeros(len(listed), np.int64)
        for spans in listing.spans:
            sizes += located(spans, listed, self.readers)[1][:, 2]
        for column in listing.records.read(listed).values() if listing.records else ():
            sizes += list(map(weight, column))
        return sizes

    def request(self, positions: Positions, leads: Leads = None) -> Request:
        records, listed = self.listing.records, self.listed(positions)
        ranges = {it.field: located(it, listed, self.readers) for it in self.listing.spans}
        for files, extents in ranges.values():
            files.announce(extents)

        def read(rows: slice, allocate: Allocate) -> Read:
            columns: Read = dict(records.read(listed[rows])) if records else {}
            for spans in self.listing.spans:
                files, extents = ranges[spans.field]
                layout = Layout.of_bytes(extents[rows, 2])
                columns[spans.field] = values = read_packed(files, extents[rows], layout, allocate)
                _refuse_if_changed(spans, listed[rows], values)
            return columns

        size = sum(int(extents[:, 2].sum()) for _, extents in ranges.values())
        return Request(read, size, len(ranges) * len(listed))


@dataclass(frozen=True)
class ShardFeed:
    store: Store
    part: Part

    def sizes(self, positions: Positions) -> Positions:
        fields = self.store.index.fields
        lengths = [fields[name].layout.take(positions).lengths for name in self.part.fields]
        return np.asarray(np.sum(lengths, axis=0))

    def request(self, positions: Positions, leads: Leads = None) -> Request:
        store, (codec, names) = self.store, (self.part.codec, self.part.fields)
        if leads is None:
            fetched = np.concatenate([store.index.fields[n].extents_of(positions) for n in names])
        else:
            block_of, ranges = store.blocks
            fetched = ranges[block_of[leads]]
        store.files.announce(fetched)

        def read(rows: slice, allocate: Allocate) -> Read:
            return {name: store.read(name, positions[rows], codec, allocate) for name in names}

        def leave(rows: slice) -> dict[str, Unread] | None:
            left = {name: it for name in names if (it := store.leave(name, positions[rows], codec))}
            return left or None

        return Request(read, int(fetched[:, 2].sum()), len(fetched), leave)


class MemoryFeed:
    """Holds another feed's samples, decompressed, and hands them over without a copy."""

    _PIECE = 64

    def __init__(self, feed: Feed, positions: Positions, fields: int, workers: int) -> None:
        self._positions = positions
        self._sizes = feed.sizes(positions)
        firsts = range(0, len(positions), self._PIECE)
        room = np.add.reduceat(self._sizes + ALIGNMENT * fields, firsts) & -ALIGNMENT
        arena = np.empty(room.sum(), np.uint8)

        def load(first: int, start: int) -> Read:
            def allocate(size: int) -> Bytes:
                nonlocal start
                start += size
                return arena[start - size : start]

            return feed.request(positions[first : first + self._PIECE]).read(slice(None), allocate)

        def joined(pieces: list[Any]) -> Packed | list[Any]:
            if not isinstance(pieces[0], Packed):
                return [value for piece in pieces for value in piece]
            starts = np.concatenate([piece.addresses for piece in pieces]) - arena.ctypes.data
            table = np.concatenate([piece.layout.table for piece in pieces])
            return Packed(arena, starts, Layout(pieces[0].layout.dtypes, table))

        with ThreadPoolExecutor(workers) as pool:
            pieces = list(pool.map(load, firsts, room.cumsum() - room))
        self._fields = {name: joined([piece[name] for piece in pieces]) for name in pieces[0]}

    def sizes(self, positions: Positions) -> Positions:
        return self._sizes[np.searchsorted(self._positions, positions)]

    def request(self, positions: Positions, leads: Leads = None) -> Request:
        held = np.searchsorted(self._positions, positions)

        def read(rows: slice, _: Allocate) -> Read:
            return {
                name: column.take(held[rows])
                if isinstance(column, Packed)
                else copy.deepcopy([column[row] for row in held[rows]])
                for name, column in self._fields.items()
            }

        return Request(read)
