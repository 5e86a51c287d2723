"""The reader for a store's shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ppa.engine.readers.base import Clips, Columns, PrefetchRows, ReadRequest
from ppa.sources.catalog import Positions
from ppa.storage.local_ranges import RangeReader
from ppa.store.manifest import StorePart
from ppa.store.packed import PackedValues
from ppa.store.seek_tables import seek_column
from ppa.store.store import Allocator, Store, UnreadValues


@dataclass(frozen=True)
class ShardReader:
    """Reads the samples of one split from a store's shards, through the page cache."""

    store: Store
    part: StorePart
    seekable: tuple[str, ...] = ()
    """The fields that are read with their seek tables."""

    @property
    def seek_columns(self) -> list[str]:
        return list(map(seek_column, self.seekable))

    def sizes(self, rows: Positions) -> Positions:
        fields, names = self.store.index.fields, self.part.fields + self.seek_columns
        lengths = [fields[name].layout.take(rows).lengths for name in names]
        return np.asarray(np.sum(lengths, axis=0, dtype=np.int64))

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        store, (codec, names) = self.store, (self.part.codec, self.part.fields)
        table_bytes = self.read_seek_tables_ahead(rows) if prefetch is None else 0
        if prefetch is None:
            fetched = np.concatenate([store.index.fields[n].extents_of(rows) for n in names])
        else:
            block_of, ranges = store.blocks
            fetched = ranges[block_of[prefetch]]
        store.files.read_ahead(fetched)

        def read(span: slice, allocate: Allocator) -> Columns:
            columns = {name: store.read(name, rows[span], codec, allocate) for name in names}
            return self.with_seek_tables(columns, rows[span], allocate)

        def locate(span: slice) -> dict[str, UnreadValues] | None:
            found = {name: it for name in names if (it := store.locate(name, rows[span], codec))}
            return found if len(found) == len(names) and not self.seekable else None

        return ReadRequest(read, int(fetched[:, 2].sum()) + table_bytes, len(fetched), locate)

    def range_reader(self, readers_ns: list[int]) -> RangeReader:
        return self.store.files

    def read_seek_tables_ahead(self, rows: Positions) -> int:
        """Start fetching these rows' seek tables, with their neighbours. Returns their bytes."""
        size = 0
        for name in self.seek_columns:
            runs = self.store.seek_table_runs[name]
            self.store.files.read_ahead(runs.extents[runs.run_of[rows]])
            size += int(self.store.index.fields[name].extents[rows, 2].sum())
        return size

    def with_seek_tables(
        self,
        columns: Mapping[str, PackedValues],
        rows: Positions,
        allocate: Allocator,
        files: RangeReader | None = None,
    ) -> Columns:
        """These rows' columns, with the seek tables of those that have them."""
        joined: Columns = dict(columns)
        for field in self.seekable:
            tables = self.store.read(seek_column(field), rows, self.part.codec, allocate, files)
            joined[field] = replace(columns[field], seek_tables=tables)
        return joined
