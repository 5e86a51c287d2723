"""Listing JSON Lines files by where each row lies, so that a corpus is never held in memory."""

import array
import codecs
import contextlib
import functools
import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ppa.errors import InputError
from ppa.pipeline.sources import Table
from ppa.sources.catalog import Positions, SampleCatalog
from ppa.sources.file_hashes import ListedFile, naming_read_errors
from ppa.sources.listing import RecordReader, SourceListing
from ppa.sources.paths.search import root_of
from ppa.sources.tables.discovery import find_tables
from ppa.sources.tables.table_file import format_of
from ppa.sources.tables.text import COMPRESSIONS
from ppa.storage.locations import is_url

_FILE, _OFFSET, _LENGTH, _CELL_SIZE, _CELLS_HASH = range(5)
_CACHE_BYTES = 2**30
"""For compressed files, which can only be read whole. One is kept however large it is."""


def _compression(path: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(path)[1].lower())


@contextlib.contextmanager
def _opened(path: str) -> Iterator[io.BufferedReader]:
    """The file's contents, decompressed as they are read."""
    with naming_read_errors(path), open(path, "rb") as file:
        compression = _compression(path)
        yield io.BufferedReader(pa.input_stream(file, compression), 2**20) if compression else file


def _contents(path: str) -> bytes:
    with _opened(path) as file:
        return file.read()


@dataclass(frozen=True)
class JsonLinesReader(RecordReader):
    """Parses a row when it is read. `rows` has the columns that `_FILE` and the others name."""

    files: list[ListedFile]
    columns: dict[str, str]
    """By field."""
    largest_compressed: int
    """The most bytes that a compressed file holds; 0 if there is none."""

    @functools.cached_property
    def _cached_contents(self) -> Callable[[str], bytes]:
        return functools.lru_cache(max(_CACHE_BYTES // self.largest_compressed, 1))(_contents)

    def _lines(self, path: str, ranges: list[list[int]]) -> list[bytes]:
        if _compression(path):
            data = self._cached_contents(path)
            return [data[offset : offset + length] for offset, length in ranges]
        with _opened(path) as file:
            return [os.pread(file.fileno(), length, offset) for offset, length in ranges]

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        rows, parsed = self.rows[positions], dict[int, Any]()
        for number in np.unique(rows[:, _FILE]).tolist():
            file, places = self.files[number], np.flatnonzero(rows[:, _FILE] == number).tolist()
            lines = self._lines(file.path, rows[places][:, [_OFFSET, _LENGTH]].tolist())
            file.refuse_if_changed()
            parsed |= zip(places, map(json.loads, lines), strict=True)
        return {
            field: [parsed[place].get(column) for place in range(len(rows))]
            for field, column in self.columns.items()
        }

    def versions(self) -> Iterator[str]:
        return map(str, self.rows[:, _CELLS_HASH])

    def sizes(self) -> Positions:
        return self.rows[:, _CELL_SIZE].copy()

    def groups(self) -> tuple[Positions, int] | None:
        return (self.rows[:, _FILE], 1) if self.largest_compressed else None


def _rows_of(path: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each row's offset, length and value. A file that starts with no such line gives none."""
    with _opened(path) as file:
        if file.peek(64).removeprefix(codecs.BOM_UTF8).lstrip()[:1] != b"{":
            return
        end, started = 0, False
        for number, line in enumerate(file, start=1):
            end += len(line)
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            try:
                if not isinstance(row := json.loads(line.decode("utf-8-sig")), dict):
                    raise ValueError("it is another kind of value")
            except (ValueError, RecursionError) as error:
                if not started:
                    return
                raise InputError(
                    f"{path}:{number}: this is no JSON object ({getattr(error, 'msg', error)}). "
                    "Save one on each line, in UTF-8."
                ) from None
            started = True
            yield end - len(line), len(line), row


def _holds_documents(row: dict[str, Any], columns: list[str], folder: str) -> bool:
    """Whether a file's first row has the columns as they are spelled, and names no file."""
    cell = row.get(columns[0])
    if isinstance(cell, str) and cell.strip() and "\0" not in cell:
        name = cell.strip().replace("\\", "/")
        if os.path.isfile(os.path.join(folder, name)) or os.path.isfile(folder + name):
            return False
    return row.keys() >= set(columns) and not isinstance(cell, dict)


def list_json_lines(source: Table) -> SourceListing | None:
    """List a table of local JSON Lines. None leaves any other to `list_table`."""
    columns = {source.field: source.column or source.field} | {it: it for it in source.extras}
    needs_more = source.labels or source.paths or source.root or source.encoding
    if needs_more or is_url(source.path) or source.field in source.extras:
        return None
    root, found = str(root_of(source.path)), find_tables(source.path)
    if any(format_of(name) != "JSON" for name in found.names):
        return None
    files, wanted = [ListedFile.at(f"{root}/{it}") for it in found.names], list(columns.values())
    table, counts = array.array("q"), []
    for number, file in enumerate(files):
        count = 0
        for count, (offset, length, row) in enumerate(_rows_of(file.path), start=1):
            if count == 1 and not _holds_documents(row, wanted, os.path.dirname(file.path)):
                return None
            cells = [row.get(column) for column in wanted]
            texts = [it if isinstance(it, str) else repr([it]) for it in cells]
            data = "\0".join(texts).encode(errors="surrogatepass")
            table.extend((number, offset, length, len(data), xxhash.xxh3_64_intdigest(data) >> 1))
        if not count and file.status[0]:
            return None
        counts.append(count)
    if not table:
        return None
    names = (os.path.relpath(file.path, root) for file in files)
    keys = (f"{it}#{n + 1}" for it, count in zip(names, counts, strict=True) for n in range(count))
    rows = np.frombuffer(table, np.int64).reshape(-1, 5)
    lasts = ((files[n], offset + length) for n, offset, length in rows[np.cumsum(counts) - 1, :3])
    largest = max((int(end) for file, end in lasts if _compression(file.path)), default=0)
    records = JsonLinesReader(rows, files, columns, largest)
    return SourceListing(SampleCatalog.of(keys), root, (), records, tuple(found.notes))
