"""The readers of table cells: from memory, or from Parquet and Arrow files as needed."""

import functools
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import ReadError
from ppa.sources.catalog import Positions
from ppa.sources.file_hashes import ListedFile
from ppa.sources.listing import RecordReader
from ppa.sources.tables import values
from ppa.sources.tables.arrow_io import open_parquet, read_arrow
from ppa.sources.tables.json_canonical import JsonCanonicalizer
from ppa.sources.tables.json_rows import AS_JSON
from ppa.storage.locations import storage_path

_CACHE_BYTES, _MAX_OPEN, _FOOTERS, _MAX_MAPPED = 2**30, 16, 64, 2**13


@dataclass(frozen=True)
class InMemoryCellReader(RecordReader):
    """Reads the cells of CSV and JSON tables, which were parsed once and are held in memory."""

    table: pa.Table
    """A column for each field, and a row for each sample."""
    folder: str

    def take(self, positions: Positions) -> Self:
        return replace(self, rows=self.rows[positions], table=self.table.take(positions))

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        return {
            field.name: [
                values.field_value(values.cell_value(column, field, row), self.folder)
                for row in positions.tolist()
            ]
            for field, column in zip(self.table.schema, self.table.columns, strict=True)
        }

    def sizes(self) -> Positions:
        if not (pa.types.is_large_string((cells := self.table[0]).type) or cells.type == "string"):
            return np.full(len(cells), cells.nbytes // len(cells))
        return np.array(pc.binary_length(cells).fill_null(0), np.int64)

    @property
    def _as_json(self) -> list[pa.Field]:
        return [field for field in self.table.schema if field.metadata == AS_JSON]

    def versions(self) -> Iterator[str]:
        canonical = {it: JsonCanonicalizer(self._parsed(it)) for it in self._as_json}
        for batch in self.table.to_batches(4096):
            for number, row in enumerate(batch.to_pylist()):
                for it, form in canonical.items():
                    row[it.name] = form.apply(values.cell_value(batch[it.name], it, number))
                yield ascii(row)

    def _parsed(self, field: pa.Field) -> Iterator[Any]:
        return (values.cell_value(self.table[field.name], field, n) for n in range(len(self.table)))

    def named_files(self) -> Iterator[tuple[int, str]]:
        for field in self._as_json:
            column = self.table[field.name]
            for row in pc.indices_nonzero(pc.match_substring(column, '"bytes"')).to_pylist():
                if path := values.named_file(values.cell_value(column, field, row), self.folder):
                    yield row, path


class RowGroup(NamedTuple):
    """The rows that are read at once: a Parquet row group, or a whole, mapped Arrow file."""

    file: ListedFile
    number: int | None
    rows: int
    bytes: int
    columns: dict[str, str]
    """By field."""
    names_files: bool
    """Whether a media cell may hold a file's path in place of its bytes."""


class RowGroupCache:
    """A cache of the row groups that were read last, up to `_CACHE_BYTES` of them.

    Threads share it without a lock, which a fork could leave held. At worst two read one group.
    """

    def __init__(self, groups: Sequence[RowGroup]) -> None:
        self._groups, self._bytes = groups, 0
        self._cached = OrderedDict[int, tuple[pa.Table, int]]()
        self._footer = functools.lru_cache(_FOOTERS)(lambda path: open_parquet(path).metadata)

    def _load(self, group: RowGroup) -> tuple[pa.Table, int]:
        """Its columns, and the memory that they take."""
        columns = list(dict.fromkeys(group.columns.values()))
        if group.number is None:
            table = read_arrow(storage_path(group.file.path).memory_map(), columns)
            return table, max(group.bytes, _CACHE_BYTES // _MAX_MAPPED)
        with open_parquet(group.file.path, self._footer(group.file.path)) as file:
            table = file.read_row_group(group.number, columns, use_threads=False)
        return table, table.get_total_buffer_size()

    def get(self, number: int) -> pa.Table:
        if cached := self._cached.get(number):
            return cached[0]
        group = self._groups[number]
        try:
            loaded = self._load(group)
        except (OSError, pa.ArrowException) as error:
            group.file.refuse_if_changed()
            raise ReadError(f"{group.file.path} can't be read: {error}. Restore it.") from error
        group.file.refuse_if_changed()
        if self._cached.setdefault(number, loaded) is loaded:
            self._bytes += loaded[1]
        while self._bytes > _CACHE_BYTES and len(self._cached) > 2:
            freed = self._cached.popitem(last=False)[1][1]
            self._bytes -= freed
        return loaded[0]


@dataclass(frozen=True)
class RowGroupCellReader(RecordReader):
    """Reads cells of Parquet or Arrow files. `rows` has each sample's group and row in it."""

    row_groups: list[RowGroup]

    @classmethod
    def of(cls, groups: list[RowGroup]) -> Self:
        counts = [group.rows for group in groups]
        within = np.concatenate([np.arange(count) for count in counts])
        return cls(np.stack([np.repeat(np.arange(len(groups)), counts), within], axis=1), groups)

    @functools.cached_property
    def _cache(self) -> RowGroupCache:
        return RowGroupCache(self.row_groups)

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        places: dict[int, list[tuple[int, int]]] = {}
        for place, (number, row) in enumerate(self.rows[positions].tolist()):
            places.setdefault(number, []).append((place, row))
        # Before, not after: touching a mapped file that has shrunk would kill the process.
        for file in {self.row_groups[number].file for number in places}:
            if file.signature is not None:  # an object is read into a copy
                file.refuse_if_changed()
        fields = {it: list[Any]([None] * len(positions)) for it in self.row_groups[0].columns}
        for number, wanted in places.items():
            group, table = self.row_groups[number], self._cache.get(number)
            folder = os.path.dirname(group.file.path)
            for field, name in group.columns.items():
                column, cells = table[name], fields[field]
                for place, row in wanted:
                    cells[place] = values.field_value(values.saved_value(column[row]), folder)
        return fields

    def paths(self, positions: Positions) -> list[str]:
        return [self.row_groups[number].file.path for number in self.rows[positions, 0]]

    def sizes(self) -> Positions:
        means = [(it.bytes or it.file.status[0]) // max(it.rows, 1) for it in self.row_groups]
        return np.array(means)[self.rows[:, 0]]

    def _named_files(self, number: int) -> dict[int, list[str]]:
        """By row, the files that a group's media cells name."""
        group, named = self.row_groups[number], dict[int, list[str]]()
        table, folder = RowGroupCache([group]).get(0), os.path.dirname(group.file.path)
        for column in filter(lambda it: values.is_media_type(it.type), table.columns):
            for row in pc.indices_nonzero(pc.struct_field(column, "bytes").is_null()).to_pylist():
                if path := values.named_file(column[row].as_py(), folder):
                    named.setdefault(row, []).append(path)
        return named

    def named_files(self) -> Iterator[tuple[int, str]]:
        in_group = functools.cache(self._named_files)
        may_name = np.array([group.names_files for group in self.row_groups])
        for position in np.flatnonzero(may_name[self.rows[:, 0]]).tolist():
            number, row = self.rows[position].tolist()
            yield from ((position, path) for path in in_group(number).get(row, ()))

    def versions(self) -> Iterator[str]:
        versions = ["{} {}".format(*group.file.status) for group in self.row_groups]
        return (versions[number] for number in self.rows[:, 0])

    def groups(self) -> tuple[Positions, int] | None:
        if not (largest := max(group.bytes for group in self.row_groups)):
            return None
        return self.rows[:, 0], int(np.clip(_CACHE_BYTES // (2 * largest + 1), 1, _MAX_OPEN))
