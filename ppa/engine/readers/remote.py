"""The reader for a store at a URL.

A request costs latency, CPU time and money, however small it is. So block shuffling fetches whole
blocks, well ahead, and holds them while they are open. Any other order fetches each value by
itself, unless a local cache has room for its block. Seek tables are used only where they come with
a block, since one is not worth a request.
"""

import functools
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from ppa.engine.readers.base import Clips, Columns, PrefetchRows, ReadRequest
from ppa.engine.readers.shards import ShardReader
from ppa.pipeline.strategy import CACHED_SHARE, OPEN_BLOCKS
from ppa.sources.catalog import Positions
from ppa.storage.block_cache import CHECKSUM_BYTES, BlockCache
from ppa.storage.locations import Url
from ppa.storage.object_ranges import FetchedBytes, ObjectRangeReader, fetch_range
from ppa.storage.read_pool import LARGE_READS_IN_FLIGHT, ReadThreadPool
from ppa.store.store import Allocator

BLOCKS_AHEAD = LARGE_READS_IN_FLIGHT
HELD_BLOCKS = 2 * OPEN_BLOCKS + BLOCKS_AHEAD + 2
"""A block is open together with those before it and those after it."""


class _HeldBlocks:
    """The blocks that one process has fetched or is fetching, the latest used last."""

    def __init__(self) -> None:
        self.blocks = OrderedDict[int, Future[FetchedBytes]]()
        self.lock = threading.Lock()


@dataclass(frozen=True)
class RemoteShardReader:
    """Reads shards at a URL, by whole blocks where it can, and otherwise by single values."""

    shards: ShardReader
    read_pool: ReadThreadPool
    cache: BlockCache | None = None
    """It keeps the first blocks. Evicting some for others would lose each before its next use."""
    shared: BlockCache | None = None
    """Where worker processes leave the open blocks for each other."""
    cache_share: float = 1.0
    """How much of `cache` is this store's, in a mixture."""

    @functools.cached_property
    def _cached_blocks(self) -> int:
        sizes = np.cumsum(self.shards.store.blocks[1][:, 2] + CHECKSUM_BYTES)
        share = CACHED_SHARE * self.cache_share
        return int(np.searchsorted(sizes, share * self.cache.limit)) if self.cache else 0

    def sizes(self, rows: Positions) -> Positions:
        return self.shards.sizes(rows)

    def range_reader(self, readers_ns: list[int]) -> ObjectRangeReader:
        return ObjectRangeReader(self.shards.store.shard_paths, self.read_pool)

    def _load(self, block: int, stop: Future[None]) -> FetchedBytes:
        store = self.shards.store
        shard, offset, length = store.blocks[1][block].tolist()
        url = Url(store.shard_paths[shard])
        read = functools.partial(fetch_range, url, offset, length, stop)
        if self.cache and block < self._cached_blocks:  # a shard's name is its checksum
            return self.cache.get(f"{url.name} {offset} {length}", length, read, stop)
        return self.shared.get(str(block), length, read, stop) if self.shared else read()

    def _blocks(self, wanted: list[int]) -> tuple[dict[int, Future[FetchedBytes]], list[int]]:
        """A future for each wanted block, and which of the blocks had not been asked for yet."""
        held = self.read_pool.kept(RemoteShardReader, _HeldBlocks)
        ranges = self.shards.store.blocks[1]
        with held.lock:
            new = [it for it in wanted if it not in held.blocks or _failed(held.blocks[it])]
            for block in new:
                load = functools.partial(self._load, block)
                held.blocks[block] = self.read_pool.submit(load, int(ranges[block, 2]))
            found = {block: held.blocks[block] for block in wanted}
            for block in wanted:
                held.blocks.move_to_end(block)
            while len(held.blocks) > max(HELD_BLOCKS, len(wanted) + OPEN_BLOCKS):
                held.blocks.popitem(last=False)
        return found, new

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        store, part = self.shards.store, self.shards.part
        extents = np.stack([store.index.fields[it].extents_of(rows) for it in part.fields], 1)
        files = ObjectRangeReader(store.shard_paths, self.read_pool)
        alone, sizes, by_block = extents, list[int](), np.zeros(len(rows), np.bool_)
        if prefetch is not None or self.cache:
            block_of, ranges = store.blocks
            own = block_of[rows]
            by_block = own < (self._cached_blocks if prefetch is None else len(ranges))
            needed = list(dict.fromkeys(own[by_block].tolist()))
            ahead = [] if prefetch is None else block_of[prefetch].tolist()
            blocks, new = self._blocks(list(dict.fromkeys(needed + ahead)))
            tables = [store.index.fields[it].extents_of(rows) for it in self.shards.seek_columns]
            with_tables = np.concatenate([extents, *(it[:, None] for it in tables)], axis=1)
            for block in needed:
                inside = with_tables[own == block].reshape(-1, 3)
                files.expect(inside, blocks[block], int(ranges[block, 1]))
            alone, sizes = extents[~by_block], ranges[new, 2].tolist()
        files.read_ahead(alone := alone.reshape(-1, 3))

        def read(span: slice, allocate: Allocator) -> Columns:
            some = rows[span]
            columns = {it: store.read(it, some, part.codec, allocate, files) for it in part.fields}
            if by_block[span].all():
                return self.shards.with_seek_tables(columns, some, allocate, files)
            return dict(columns)

        return ReadRequest(read, sum(sizes) + int(alone[:, 2].sum()), len(sizes) + len(alone))


def _failed(reply: Future[FetchedBytes]) -> bool:
    return reply.done() and (reply.cancelled() or reply.exception() is not None)
