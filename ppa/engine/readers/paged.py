"""The reader for a store that holds videos, of which it reads only the frames that are used."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ppa.engine.readers.base import Clips, Columns, PrefetchRows, Reader, ReadRequest
from ppa.engine.readers.remote import RemoteShardReader
from ppa.engine.readers.shards import ShardReader
from ppa.ops.decoders.video_index import frame_index
from ppa.sources.catalog import Positions
from ppa.storage.local_ranges import Extents, RangeReader
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.manifest import StorePart
from ppa.store.paged import StoredFile, StoredFrames
from ppa.store.store import Allocator, Store


class StoreReader(Reader, Protocol):
    """A reader of shards that can also read any other ranges of them, in its own way."""

    def range_reader(self, readers_ns: list[int]) -> RangeReader:
        """One for a single request. Other threads add their CPU time to `readers_ns`."""


@dataclass(frozen=True)
class PagedReader:
    """Gives paged values unread, as lazy values, and leaves the other fields to another reader.

    It fetches no whole blocks, which would hold whole videos.
    """

    store: Store
    part: StorePart
    paged: tuple[str, ...]
    streamed: tuple[str, ...]
    """The fields whose files are left unread. Those of others go to stages that take bytes."""
    others: StoreReader

    def sizes(self, rows: Positions) -> Positions:
        sizes = sum(self.store.index.fields[name].extents_of(rows)[:, 2] for name in self.paged)
        return np.asarray(sizes + self.others.sizes(rows))

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        has_others = len(self.paged) < len(self.part.fields)
        plain = self.others.request(rows) if has_others else ReadRequest(lambda *_: {})
        files, codec = self.others.range_reader(plain.readers_ns), self.part.codec
        columns = {name: self.store.open_paged(name, rows, codec, files) for name in self.paged}
        fetched = [np.empty((0, 3), np.int64)]
        for name, choose in (clips or {}).items():
            videos = {
                place: value
                for place, value in enumerate(columns.get(name, ()))
                if isinstance(value, StoredFrames | StoredFile)
            }
            if videos:
                files.read_ahead(np.concatenate([it.pages.table_extent for it in videos.values()]))
            fetched += [_expect(it, choose, place) for place, it in videos.items()]

        def read(span: slice, allocate: Allocator) -> Columns:
            return plain.read(span, allocate) | {
                name: [self._as_needed(name, value) for value in column[span]]
                for name, column in columns.items()
            }

        extents = np.concatenate(fetched)
        size, reads = plain.bytes + int(extents[:, 2].sum()), plain.reads + len(extents)
        return ReadRequest(read, size, reads, readers_ns=plain.readers_ns)

    def _as_needed(self, field: str, value: Any) -> Any:
        needs_bytes = isinstance(value, StoredFile) and field not in self.streamed
        return value.whole() if needs_bytes else value


def _expect(video: StoredFrames | StoredFile, choose: Any, place: int) -> Extents:
    """Start fetching what the clip of the sample at `place` needs."""
    if isinstance(video, StoredFrames):
        return video.expect(choose(place, len(video)))
    numbers = choose(place, len(index := frame_index(video))) or [0]
    return video.expect(*index.byte_range(min(numbers), max(numbers), video.size))


def store_reader(
    shards: ShardReader, streamed: tuple[str, ...], read_pool: ReadThreadPool
) -> Reader:
    """The reader for one part of a store: local or at a URL, and with paged values or without."""
    store, part = shards.store, shards.part
    paged = store.paged_fields(part)
    plain = [name for name in part.fields if name not in paged]
    shards = replace(shards, part=part.model_copy(update={"fields": plain}))
    reader = RemoteShardReader(shards, read_pool) if store.is_remote else shards
    return PagedReader(store, part, paged, streamed, reader) if paged else reader
