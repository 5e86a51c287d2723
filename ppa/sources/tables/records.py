"""A table's cells as fields: held in memory, or read from Parquet and Arrow files as needed."""

import functools
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import ReadError, os_error_text
from ppa.sources.catalog import Positions
from ppa.sources.file_hashes import changed_error, file_signature, file_version, refuse_if_changed
from ppa.sources.listing import RecordReader
from ppa.sources.tables.arrow_io import open_parquet, read_arrow
from ppa.sources.tables.json_canonical import JsonCanonicalizer
from ppa.sources.tables.json_rows import AS_JSON
from ppa.sources.tables.values import (
    cell_value,
    field_value,
    is_media_type,
    named_file,
    saved_value,
)
from ppa.storage.locations import is_url, storage_path
from ppa.storage.mapping import memory_map

_CACHE_BYTES, _MOST_OPEN, _FOOTERS, _MOST_MAPPED = 2**30, 16, 64, 2**13


def _load_cell(value: Any, folder: str) -> Any:
    """`field_value`, with an error that names a missing file."""
    try:
        return field_value(value, folder)
    except OSError as error:
        path = named_file(value, folder)
        raise ReadError(
            f"{path} can't be read: {os_error_text(error)}. Restore the file."
        ) from error


@dataclass(frozen=True)
class InMemoryCellReader(RecordReader):
    """The cells of text tables, which are read once and then held in memory."""

    table: pa.Table
    """A column for each field, and a row for each sample."""
    folder: str

    def take(self, positions: Positions) -> Self:
        return replace(self, rows=self.rows[positions], table=self.table.take(positions))

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        return {
            field.name: [
                _load_cell(cell_value(column, field, row), self.folder)
                for row in positions.tolist()
            ]
            for field, column in zip(self.table.schema, self.table.columns, strict=True)
        }

    @property
    def _as_json(self) -> list[pa.Field]:
        return [field for field in self.table.schema if field.metadata == AS_JSON]

    def versions(self) -> Iterator[str]:
        spellings = {
            it: JsonCanonicalizer(
                cell_value(self.table[it.name], it, n) for n in range(len(self.table))
            )
            for it in self._as_json
        }
        for batch in self.table.to_batches(4096):
            for number, row in enumerate(batch.to_pylist()):
                for field, spelling in spellings.items():
                    row[field.name] = spelling.of(cell_value(batch[field.name], field, number))
                yield ascii(row)

    def named_files(self) -> Iterator[tuple[int, str]]:
        for field in self._as_json:
            column = self.table[field.name]
            for row in pc.indices_nonzero(pc.match_substring(column, '"bytes"')).to_pylist():
                if path := named_file(cell_value(column, field, row), self.folder):
                    yield row, path


class ListedFile(NamedTuple):
    """A Parquet or Arrow file as it was when it was listed."""

    path: str
    version: str
    signature: int | None
    """None at a URL, where the version has the object's tag."""

    @classmethod
    def at(cls, path: str) -> Self:
        return cls(path, file_version(path), None if is_url(path) else file_signature(path))

    def refuse_if_changed(self) -> None:
        if self.signature is None:
            refuse_if_changed(self.path, self.version)
        elif file_signature(self.path) != self.signature:
            raise changed_error(self.path)


class RowGroup(NamedTuple):
    """What is read at once: a Parquet row group, or a whole Arrow file, which is only mapped."""

    file: ListedFile
    number: int | None
    bytes: int
    columns: dict[str, str]
    """By field."""
    names_files: bool
    """Whether a media cell may hold a file's path in place of its bytes."""


class RowGroupCache:
    """The groups that were read last, up to `_CACHE_BYTES` of them.

    Threads share it without a lock, which a fork could leave held. At worst two read one group.
    """

    def __init__(self, groups: Sequence[RowGroup]) -> None:
        self._groups, self._bytes = groups, 0
        self._held = OrderedDict[int, tuple[pa.Table, int]]()
        self._footer = functools.lru_cache(_FOOTERS)(lambda path: open_parquet(path).metadata)

    def _load(self, group: RowGroup) -> tuple[pa.Table, int]:
        """Its columns, and the memory that they take."""
        columns = list(dict.fromkeys(group.columns.values()))
        if group.number is None:
            table = read_arrow(memory_map(storage_path(group.file.path)), columns)
            return table, max(group.bytes, _CACHE_BYTES // _MOST_MAPPED)
        with open_parquet(group.file.path, self._footer(group.file.path)) as file:
            table = file.read_row_group(group.number, columns, use_threads=False)
        return table, table.get_total_buffer_size()

    def get(self, number: int) -> pa.Table:
        if held := self._held.get(number):
            return held[0]
        group = self._groups[number]
        try:
            loaded = self._load(group)
        except (OSError, pa.ArrowException) as error:
            group.file.refuse_if_changed()
            raise ReadError(f"{group.file.path} can't be read: {error}. Restore it.") from error
        group.file.refuse_if_changed()
        if self._held.setdefault(number, loaded) is loaded:
            self._bytes += loaded[1]
        while self._bytes > _CACHE_BYTES and len(self._held) > 2:
            freed = self._held.popitem(last=False)[1][1]
            self._bytes -= freed
        return loaded[0]


@dataclass(frozen=True)
class RowGroupCellReader(RecordReader):
    """The cells of Parquet or Arrow files. `rows` has each sample's group, and its row in that."""

    every_group: list[RowGroup]

    @functools.cached_property
    def _cache(self) -> RowGroupCache:
        return RowGroupCache(self.every_group)

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        places: dict[int, list[tuple[int, int]]] = {}
        for place, (number, row) in enumerate(self.rows[positions].tolist()):
            places.setdefault(number, []).append((place, row))
        # Before, not after: touching a mapped file that has shrunk would kill the process.
        for file in {self.every_group[number].file for number in places}:
            if not is_url(file.path):
                file.refuse_if_changed()
        fields: dict[str, list[Any]] = {
            it: [None] * len(positions) for it in self.every_group[0].columns
        }
        for number, wanted in places.items():
            group, table = self.every_group[number], self._cache.get(number)
            folder = os.path.dirname(group.file.path)
            for field, name in group.columns.items():
                column, values = table[name], fields[field]
                for place, row in wanted:
                    values[place] = _load_cell(saved_value(column[row]), folder)
        return fields

    def paths(self, positions: Positions) -> list[str]:
        return [self.every_group[number].file.path for number in self.rows[positions, 0]]

    def _named_files(self, number: int) -> dict[int, list[str]]:
        """By row, the files that a group's media cells name."""
        group, named = self.every_group[number], dict[int, list[str]]()
        table, folder = RowGroupCache([group]).get(0), os.path.dirname(group.file.path)
        for column in filter(lambda it: is_media_type(it.type), table.columns):
            for row in pc.indices_nonzero(pc.struct_field(column, "bytes").is_null()).to_pylist():
                if path := named_file(column[row].as_py(), folder):
                    named.setdefault(row, []).append(path)
        return named

    def named_files(self) -> Iterator[tuple[int, str]]:
        in_group = functools.cache(self._named_files)
        may_name = np.array([group.names_files for group in self.every_group])
        for position in np.flatnonzero(may_name[self.rows[:, 0]]).tolist():
            number, row = self.rows[position].tolist()
            yield from ((position, path) for path in in_group(number).get(row, ()))

    def versions(self) -> Iterator[str]:
        return (self.every_group[number].file.version for number in self.rows[:, 0])

    def groups(self) -> tuple[Positions, int] | None:
        if not (largest := max(group.bytes for group in self.every_group)):
            return None
        return self.rows[:, 0], int(np.clip(_CACHE_BYTES // (2 * largest + 1), 1, _MOST_OPEN))
