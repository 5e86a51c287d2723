"""The reader for a store's shards."""

from dataclasses import dataclass

import numpy as np

from ppa.engine.readers.base import Columns, PrefetchRows, ReadRequest
from ppa.sources.catalog import Positions
from ppa.store.manifest import StorePart
from ppa.store.store import Allocator, Store, UnreadValues


@dataclass(frozen=True)
class ShardReader:
    """Reads the samples of one split from a store's shards, through the page cache."""

    store: Store
    part: StorePart

    def sizes(self, rows: Positions) -> Positions:
        fields = self.store.index.fields
        lengths = [fields[name].layout.take(rows).lengths for name in self.part.fields]
        return np.asarray(np.sum(lengths, axis=0))

    def request(self, rows: Positions, prefetch: PrefetchRows = None) -> ReadRequest:
        store, (codec, names) = self.store, (self.part.codec, self.part.fields)
        if prefetch is None:
            fetched = np.concatenate([store.index.fields[n].extents_of(rows) for n in names])
        else:
            block_of, ranges = store.blocks
            fetched = ranges[block_of[prefetch]]
        store.files.read_ahead(fetched)

        def read(span: slice, allocate: Allocator) -> Columns:
            return {name: store.read(name, rows[span], codec, allocate) for name in names}

        def locate(span: slice) -> dict[str, UnreadValues] | None:
            found = {name: it for name in names if (it := store.locate(name, rows[span], codec))}
            return found if len(found) == len(names) else None

        return ReadRequest(read, int(fetched[:, 2].sum()), len(fetched), locate)
