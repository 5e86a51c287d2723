"""The index of a dataset's samples: their keys and labels, and the reader that has each."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ppa import machine
from ppa.engine.document_groups import list_samples
from ppa.engine.fused import Column
from ppa.engine.readers.base import Reader
from ppa.engine.readers.direct import DirectIoReader
from ppa.engine.readers.memory import MemoryReader
from ppa.engine.readers.paged import store_reader
from ppa.engine.readers.remote import BLOCKS_AHEAD, HELD_BLOCKS, RemoteShardReader
from ppa.engine.readers.shards import ShardReader
from ppa.engine.readers.source import SourceReader
from ppa.engine.steps import Sample
from ppa.errors import InputError, SampleError, StoreError
from ppa.ops.image_decoding import seekable_fields
from ppa.ops.video import streamed_fields
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import CACHED_SHARE, NONE, SOURCE
from ppa.sources.catalog import Positions, SampleCatalog
from ppa.sources.listing import FAULT_COLUMN, SourceListing
from ppa.sources.paths.search import root_of
from ppa.storage.block_cache import BlockCache
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.store import Store, allocate_bytes
from ppa.units import format_size


@dataclass(frozen=True)
class IndexPart:
    """The part of a `SampleIndex` that is stored at one split: its reader and offline stages."""

    reader: Reader
    offline_stages: int
    fields: int


@dataclass(frozen=True)
class SampleIndex:
    """The samples of a source or a store, with a row number for each and a reader to get it.

    The rows are in the source's order, or with a store, in the order of the shards.
    """

    catalog: SampleCatalog
    root: str
    parts: tuple[IndexPart, ...]
    part_of: NDArray[np.int8]
    store: Store | None = None
    read_pool: ReadThreadPool = field(default_factory=ReadThreadPool)
    """The threads that read what is at URLs."""

    @classmethod
    def from_source(cls, pipeline: Pipeline, listing: SourceListing | None = None) -> "SampleIndex":
        listing, read_pool = list_samples(pipeline, listing), ReadThreadPool()
        reader = SourceReader(listing, read_pool, None, streamed_fields(pipeline, pipeline.start))
        part = IndexPart(reader, pipeline.start, len(listing.spans))
        part_of = np.zeros(len(listing), np.int8)
        return cls(listing.catalog, listing.root, (part,), part_of, None, read_pool)

    @classmethod
    def from_store(
        cls, pipeline: Pipeline, store: Store, listing: SourceListing | None = None
    ) -> "SampleIndex":
        manifest, index = store.manifest, store.index
        if manifest.members != pipeline.source.members():
            raise StoreError(
                f"{store.path} is stale: the dataset now lists other files or labels. "
                "Run the build again, which makes only what is new."
            )
        parts, read_pool = [], ReadThreadPool()
        for number, part in enumerate(manifest.parts):
            if part.split == NONE:
                listing, places = _in_source(pipeline, store, index.parts == number, listing)
                streamed = streamed_fields(pipeline, pipeline.start)
                reader: Reader = SourceReader(listing, read_pool, places, streamed)
                parts.append(IndexPart(reader, pipeline.start, len(listing.spans)))
            else:
                wanted = seekable_fields(pipeline, len(part.recipe) - 1)
                shards = ShardReader(
                    store, part, tuple(it for it in part.seek_tables if it in wanted)
                )
                reader = store_reader(
                    shards, streamed_fields(pipeline, len(part.recipe) - 1), read_pool
                )
                parts.append(IndexPart(reader, len(part.recipe) - 1, len(part.fields)))
        catalog = SampleCatalog(store.keys, index.ids, index.labels, tuple(manifest.classes))
        root = str(root_of(pipeline.source.path, ask=False)) if pipeline.source.path else ""
        return cls(catalog, root, tuple(parts), index.parts, store, read_pool)

    def __len__(self) -> int:
        return len(self.catalog)

    @property
    def start(self) -> int:
        """The first stage that runs online for any sample."""
        return min(part.offline_stages for part in self.parts)

    @property
    def members(self) -> tuple["SampleIndex", ...]:
        """The index of each store in a mixture. Otherwise, just itself."""
        return (self,)

    @property
    def stores(self) -> list[Store]:
        return [it.store for it in self.members if it.store is not None]

    @property
    def source_size(self) -> int:
        return len(self) if self.store is None else self.store.manifest.source_samples

    def source_order(self) -> Positions:
        """All rows, in the order that their samples have in the source."""
        return np.arange(len(self)) if self.store is None else self.store.source_order

    def source_positions(self, rows: Positions) -> Positions:
        return rows if self.store is None else self.store.index.positions[rows].astype(np.int64)

    def sample(
        self, columns: Mapping[str, Column], place: int, row: int, with_label: bool
    ) -> Sample:
        """The sample at `place` in columns that have been read, whose own row is `row`."""
        sample = {name: column[place] for name, column in columns.items()}
        if fault := sample.pop(FAULT_COLUMN, None):
            raise self.with_sample_path(SampleError("", SOURCE, fault), row, "Fix or remove it.")
        if with_label and self.catalog.labels is not None:
            sample.setdefault("label", int(self.catalog.labels[row]))
        return sample

    def read_samples(self, rows: Positions, with_label: bool) -> list[Sample]:
        """Read a few samples of one part now, on this thread."""
        reader = self.parts[self.part_of[rows[0]]].reader
        columns = reader.request(rows).read(slice(None), allocate_bytes)
        return [self.sample(columns, place, row, with_label) for place, row in enumerate(rows)]

    def with_sample_path(self, error: SampleError, row: int, remedy: str) -> SampleError:
        """The error, naming the sample as its user would look for it."""
        sample = os.path.join(self.root, error.sample or self.catalog.key(row))
        return SampleError(sample, error.stage, error.reason, remedy, error.traceback)

    def by_part(self, rows: Positions) -> Iterator[tuple[int, Positions]]:
        """Each part that holds some of `rows`, and which of them it holds."""
        if len(self.parts) == 1:
            yield 0, np.arange(len(rows))
            return
        owners = self.part_of[rows]
        for part in np.unique(owners).tolist():
            yield part, np.flatnonzero(owners == part)

    def blocks(self) -> Positions | None:
        """The block that each sample lies in. A source has none."""
        return None if self.store is None else self.store.blocks[0]

    @property
    def blocks_ahead(self) -> int:
        return BLOCKS_AHEAD if any(store.is_remote for store in self.stores) else 0

    def with_block_cache(
        self, cache: BlockCache | None, shares_blocks: bool, share: float = 1.0
    ) -> "SampleIndex":
        """The same samples, with a `share` of a cache for the blocks of a store that is at a URL.

        With `shares_blocks`, worker processes fetch each block only once between them.
        """
        if not (self.store and self.store.is_remote):
            return self
        room = 2 * HELD_BLOCKS * max(self.store.blocks[1][:, 2].max(), 1) if shares_blocks else 0
        shared = BlockCache.temporary(room) if shares_blocks else None

        def cached(reader: Reader) -> Reader:
            if isinstance(reader, RemoteShardReader):
                return replace(reader, cache=cache, shared=shared, cache_share=share)
            return reader

        return self.map_readers(cached)

    def map_readers(self, wrap: Callable[[Reader], Reader]) -> "SampleIndex":
        return replace(self, parts=tuple(replace(p, reader=wrap(p.reader)) for p in self.parts))

    def with_cache(
        self, cache: str | None, in_blocks: bool, workers: int, ram_share: float = 1.0
    ) -> "SampleIndex":
        """The same samples, read as a loader's `cache` says. By default, what fits is cached.

        `ram_share` is how much of the RAM they may take.
        """
        if cache == "memory":
            return self._in_memory(workers, ram_share)
        if cache == "warm" or in_blocks or self.store is None:  # the page cache holds open blocks
            return self
        ram = 0 if cache == "cold" else ram_share * machine.usable_ram_bytes()
        if self.store.bytes_total <= ram:
            return self
        return self.map_readers(lambda reader: DirectIoReader.around(reader, CACHED_SHARE * ram))

    def _in_memory(self, workers: int, ram_share: float) -> "SampleIndex":
        held = list(self.by_part(np.arange(len(self))))
        size = sum(int(self.parts[part].reader.sizes(rows).sum()) for part, rows in held)
        if size > (ram := ram_share * machine.usable_ram_bytes()):
            raise InputError(
                f'cache="memory" needs {format_size(size)}, and {format_size(ram)} '
                "is available. Leave it out, or store a smaller split."
            )
        parts = list(self.parts)
        for part, rows in held:
            reader = MemoryReader(parts[part].reader, rows, parts[part].fields, workers)
            parts[part] = replace(parts[part], reader=reader)
        return replace(self, parts=tuple(parts))


def find_ids(ids: NDArray[np.uint64], among: NDArray[np.uint64], order: Positions) -> Positions:
    """Each id's place in `among`, which `order` sorts; −1 if it is not there."""
    places = order[np.searchsorted(among, ids, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == ids, places, -1)


def _in_source(
    pipeline: Pipeline, store: Store, kept: NDArray[np.bool_], listing: SourceListing | None
) -> tuple[SourceListing, Positions]:
    needs = f'{store.path} keeps samples at "none", so it needs its source'
    try:
        listing = list_samples(pipeline, listing)
    except InputError as error:
        raise StoreError(f"{needs}, but {error}") from None
    places = find_ids(store.index.ids, listing.catalog.ids, np.argsort(listing.catalog.ids))
    if len(gone := np.flatnonzero(kept & (places < 0))):
        raise StoreError(f"{needs}, but {store.keys[gone[0]]} is gone. Run `ppa build` again.")
    return listing, places
