"""The classes for one file of a `table` source: CSV, JSON, Parquet or Arrow."""

import abc
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ppa.errors import InputError, unknown_name_text
from ppa.sources.file_hashes import ListedFile
from ppa.sources.tables.arrow_io import arrow_schema, open_parquet, read_arrow
from ppa.sources.tables.csv_layout import CsvDialect, cell_kind, find_layout, fold_name
from ppa.sources.tables.csv_numbers import parse_numeric_column
from ppa.sources.tables.csv_rows import read_delimited
from ppa.sources.tables.json_rows import JsonRows, parse_json_column
from ppa.sources.tables.records import RowGroup
from ppa.sources.tables.text import DuckDbParser, TableSyntaxError, read_text, uncompressed_name
from ppa.sources.tables.values import cell_value, is_media_type, saved_value
from ppa.storage.locations import storage_path
from ppa.units import format_count

_FORMATS = {".csv": "CSV", ".tsv": "TSV", ".parquet": "Parquet"}
_FORMATS |= dict.fromkeys((".arrow", ".feather"), "Arrow")
_FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON")
_MAX_SUGGESTED = 256
_NAME_THE_COLUMNS = "If the table has no header row, name its columns, as in header: [file, label]."


def ending_of(path: str) -> str:
    """A file's extension in lower case: `.csv` for `a.CSV.gz`."""
    return os.path.splitext(uncompressed_name(path))[1].lower()


class TableFile(abc.ABC):
    """One table file, whose columns are found by name in any letter case."""

    def __init__(self, path: str, names: Sequence[str], rows: int = 0) -> None:
        self.path, self.names, self._rows = path, names, rows
        self.notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self._rows

    def name_of(self, wanted: str) -> str:
        """The column's name as this file spells it."""
        found = [n for n in self.names if n == wanted] or [
            n for n in self.names if fold_name(n) == fold_name(wanted)
        ]
        if len(found) > 1:
            raise InputError(f'{self.path} has {len(found)} columns called "{wanted}". Rename one.')
        if not found:
            raise InputError(f"{self.path}: {self._not_found(wanted)}")
        return found[0]

    def _not_found(self, wanted: str) -> str:
        return unknown_name_text("column", wanted, self.names[:_MAX_SUGGESTED])

    @abc.abstractmethod
    def column(self, wanted: str) -> pa.ChunkedArray: ...

    def values(self, wanted: str, rows: int | None = None) -> list[Any]:
        """A column's values, or those in its first `rows`."""
        column = self.column(wanted)
        return list(column.to_pylist() if rows is None else map(saved_value, column[:rows]))

    def typed_values(self, wanted: str) -> list[Any]:
        """As `values`, but with numbers where a text table's column spells them."""
        return self.values(wanted)

    def class_names(self, wanted: str) -> list[str]:
        """The names that the file has for a column's numbers."""
        return []


class CsvFile(TableFile):
    """A CSV, TSV or text file. All its cells are text."""

    def __init__(
        self, path: str, main: str | None, dialect: CsvDialect, parser: DuckDbParser
    ) -> None:
        text = read_text(path, dialect.encoding)
        layout = find_layout(text, main, dialect, ending_of(path))
        table, repeated_headers = read_delimited(text, layout, dialect, parser)
        super().__init__(path, table.column_names, len(table))
        self.separator, self._has_header = layout.separator, not dialect.header
        self._columns = dict(zip(self.names, table.columns, strict=True))
        if self._has_header and main and len(self) and cell_kind(self.name_of(main)) == "file":
            raise InputError(f'{path}: "{main}" is a sample, and no column. {_NAME_THE_COLUMNS}')
        if layout.title:
            self.notes += (f"Ignored the title above line {layout.header.line} of {path}.",)
        if repeated_headers:
            self.notes += (f"Ignored {format_count(repeated_headers, 'more header')} in {path}.",)

    def _not_found(self, wanted: str) -> str:
        return super()._not_found(wanted) + (f" {_NAME_THE_COLUMNS}" if self._has_header else "")

    def column(self, wanted: str) -> pa.ChunkedArray:
        return self._columns[self.name_of(wanted)]

    def typed_values(self, wanted: str) -> list[Any]:
        where = f'{self.path}: the column "{wanted}"'
        return list(
            parse_numeric_column(self.column(wanted), where, self.separator == ";").to_pylist()
        )


class JsonTableFile(TableFile):
    """A JSON Lines or JSON array file. `column` gives JSON text, and `values` parses it."""

    def __init__(self, path: str, encoding: str | None, parser: DuckDbParser) -> None:
        self._objects, self._parser = JsonRows(read_text(path, encoding), parser), parser
        if ending_of(path) == ".json" and self._objects.is_one_document():
            raise InputError(
                f"{path} is one object, and not one for each row. Save it as JSON Lines, or if it "
                "is a single row, give it the ending .jsonl."
            )
        super().__init__(path, self._objects.names(), len(self._objects))
        self._columns: dict[str, pa.ChunkedArray] = {}

    def column(self, wanted: str) -> pa.ChunkedArray:
        if (name := self.name_of(wanted)) not in self._columns:
            if row := self._objects.row_that_repeats(name):
                raise InputError(f'{self.path}: row {row} has "{name}" twice. Remove one.')
            self._columns[name] = self._objects.cells(name)
        return self._columns[name]

    def values(self, wanted: str, rows: int | None = None) -> list[Any]:
        field, column = parse_json_column(wanted, self.column(wanted)[:rows], self._parser)
        if field.metadata or rows:
            return [cell_value(column, field, row) for row in range(len(column))]
        return list(column.to_pylist())


class ColumnarFile(TableFile):
    """A Parquet or Arrow file, whose cells are read when a sample needs them."""

    def __init__(self, file: ListedFile, schema: pa.Schema) -> None:
        super().__init__(file.path, schema.names)
        self._file, self._schema = file, schema

    def class_names(self, wanted: str) -> list[str]:
        """The names that Hugging Face has recorded for a column's numbers."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[self.name_of(wanted)]["names"]]
        return []

    def _media(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if is_media_type(self._schema.field(name).type)]

    @abc.abstractmethod
    def groups(self, columns: dict[str, str]) -> list[RowGroup]:
        """The file's row groups, for reading these columns, which are given by field."""


class ParquetTableFile(ColumnarFile):
    """A Parquet file."""

    def __init__(self, path: str) -> None:
        listed = ListedFile.at(path)
        with open_parquet(path) as file:
            super().__init__(listed, file.schema_arrow)
            self._footer, self._rows = file.metadata, file.metadata.num_rows

    def column(self, wanted: str) -> pa.ChunkedArray:
        name = self.name_of(wanted)
        with naming_table_errors(self.path), open_parquet(self.path, self._footer) as file:
            return file.read([name], use_threads=False)[name]

    def values(self, wanted: str, rows: int | None = None) -> list[Any]:
        if rows is None:
            return super().values(wanted)
        name = self.name_of(wanted)
        with naming_table_errors(self.path), open_parquet(self.path, self._footer) as file:
            batch = next(file.iter_batches(rows, columns=[name], use_threads=False))
        return list(map(saved_value, batch[name]))

    def groups(self, columns: dict[str, str]) -> list[RowGroup]:
        by_field = {field: self.name_of(column) for field, column in columns.items()}
        names = list(by_field.values())
        leaves = [self._footer.schema.column(n).path for n in range(self._footer.num_columns)]
        within = tuple(f"{name}." for name in names)
        used = [n for n, leaf in enumerate(leaves) if f"{leaf}.".startswith(within)]
        media = [leaves.index(f"{name}.bytes") for name in self._media(names)]
        found = []
        for number in range(self._footer.num_row_groups):
            group = self._footer.row_group(number)
            size = sum(group.column(n).total_uncompressed_size for n in used)
            counts = (group.column(n).statistics for n in media)
            names_files = any(it is None or it.null_count != 0 for it in counts)
            found.append(RowGroup(self._file, number, group.num_rows, size, by_field, names_files))
        return found


class ArrowTableFile(ColumnarFile):
    """An Arrow file, as Feather or Hugging Face saves it."""

    def __init__(self, path: str, main: str | None) -> None:
        listed, self._data = ListedFile.at(path), storage_path(path).memory_map()
        super().__init__(listed, arrow_schema(self._data))
        self._rows = len(self.column(main or self.names[0])) if self.names else 0

    def column(self, wanted: str) -> pa.ChunkedArray:
        with naming_table_errors(self.path):
            return read_arrow(self._data, [self.name_of(wanted)])[0]

    def groups(self, columns: dict[str, str]) -> list[RowGroup]:
        by_field = {field: self.name_of(column) for field, column in columns.items()}
        with naming_table_errors(self.path):
            table = read_arrow(self._data, list(by_field.values()))
        mapped = range(self._data.address, self._data.address + self._data.size)
        buffers = (
            it for column in table.columns for chunk in column.chunks for it in chunk.buffers()
        )
        is_copy = storage_path(self.path).is_remote
        size = sum(it.size for it in buffers if it and (is_copy or it.address not in mapped))
        names_files = bool(self._media(table.column_names))
        return [RowGroup(self._file, None, len(self), size, by_field, names_files)]


@contextlib.contextmanager
def naming_table_errors(path: str) -> Iterator[None]:
    """Turns a parser's errors into ones that name the file."""
    try:
        yield
    except TableSyntaxError as error:
        raise InputError(f"{path}:{error}") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{path} can't be read as a table: {error}. Correct it.") from None


def format_of(path: str) -> str:
    """The name of a file's format. One of any unknown ending is "text", and is read as CSV is."""
    return _FORMATS.get(ending_of(path), "text")


def open_table_file(
    path: str, parser: DuckDbParser, main: str | None = None, dialect: CsvDialect | None = None
) -> TableFile:
    """Open a table by its ending. `main` is a column that it must have, which shows its header."""
    kind, dialect = format_of(path), dialect or CsvDialect()
    with naming_table_errors(path):
        if kind == "Parquet":
            return ParquetTableFile(path)
        if kind == "Arrow":
            return ArrowTableFile(path, main)
        if kind == "JSON":
            return JsonTableFile(path, dialect.encoding, parser)
        return CsvFile(path, main, dialect, parser)
