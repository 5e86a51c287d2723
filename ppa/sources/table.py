"""The `table` source: CSV, JSON, Parquet or Arrow files with a sample in each row."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ppa.errors import InputError
from ppa.pipeline.sources import Table
from ppa.sources.catalog import SampleCatalog, deduplicate_keys, string_array
from ppa.sources.labels import encode_labels, is_blank
from ppa.sources.listing import FileField, RecordReader, SourceListing
from ppa.sources.paths.search import root_of
from ppa.sources.tables.csv_layout import CsvDialect
from ppa.sources.tables.csv_numbers import has_decimal_commas, parse_numeric_column, stays_text_note
from ppa.sources.tables.discovery import find_tables
from ppa.sources.tables.json_rows import parse_json_column
from ppa.sources.tables.records import InMemoryCellReader, RowGroupCellReader
from ppa.sources.tables.table_file import ColumnarFile, CsvFile, TableFile, open_table_file
from ppa.sources.tables.text import DuckDbParser
from ppa.storage.locations import storage_path

_LONGEST_NAME, _CELLS_CHECKED = 1024, 9


def as_path(cell: object) -> str:
    """A cell's file name with forward slashes, and without a leading `./`."""
    return re.sub(r"^(\./)+", "", str(cell).strip().replace("\\", "/"))


def is_file(path: str) -> bool:
    return storage_path(path).is_file()


def _columns_by_field(source: Table) -> dict[str, str]:
    main = source.column or source.field
    columns = {source.field: main} | {extra: extra for extra in source.extras}
    if columns[source.field] != main:
        raise InputError(
            f'the column "{main}" and the extra "{source.field}" would both be the field '
            f'"{source.field}". Give the source another field.'
        )
    if source.labels and "label" in columns:
        raise InputError(
            f'the classes in "{source.labels}" and the column "{columns["label"]}" would both be '
            'the field "label". Leave one of them out.'
        )
    return columns


def list_table(source: Table, decodable: Sequence[str]) -> SourceListing:
    """List a `table` source. Cells that end in one of `decodable` are taken for files' names."""
    root, columns = str(root_of(source.path)), _columns_by_field(source)
    found, main, base = find_tables(source.path), columns[source.field], source.root or root
    dialect = CsvDialect(source.encoding, source.header, source.separator, source.quoted)
    with DuckDbParser() as parser:
        opened = (open_table_file(f"{root}/{name}", parser, main, dialect) for name in found.names)
        if not (tables := [table for table in opened if len(table)]):
            raise InputError(f"{source.path} has no rows. Pass --data with the table that does.")
        if (paths := source.paths) is None:
            paths = (main,) if _names_files(tables[0], main, source.root, decodable) else ()
        path_columns = [tables[0].name_of(column) for column in paths]
        files = {
            field: _file_names(tables, column, source.root, root)
            for field, column in columns.items()
            if tables[0].name_of(column) in path_columns
        }
        labels = _read_labels(tables, source.labels, source.classes) if source.labels else ()
        cells = {field: column for field, column in columns.items() if field not in files}
        notes = (*found.notes, *next((table.notes for table in tables if table.notes), ()))
        records: RecordReader | None = None
        if cells and (columnar := [it for it in tables if isinstance(it, ColumnarFile)]):
            records = RowGroupCellReader.of([it for file in columnar for it in file.groups(cells)])
        elif cells:
            typed, type_notes = _typed_text_cells(tables, cells, source, parser)
            notes += tuple(type_notes)
            records = InMemoryCellReader(np.arange(len(typed)), typed, base)
    names = files.get(source.field)
    keys = deduplicate_keys(names) if names else _row_keys(tables, root)
    spans = tuple(FileField(field, base, string_array(it)).listed() for field, it in files.items())
    catalog = SampleCatalog.of(keys, *labels)
    return SourceListing(catalog, base if names else root, spans, records, notes)


def _row_keys(tables: list[TableFile], root: str) -> Iterator[str]:
    for table in tables:
        name = os.path.relpath(table.path, root)
        yield from (f"{name}#{row}" for row in range(1, len(table) + 1))


def _names_files(table: TableFile, column: str, root: str | None, endings: Sequence[str]) -> bool:
    """Whether most of the first cells name a file that exists, or that a stage would decode."""

    def names_a_file(cell: str) -> bool:
        if "\n" in cell.strip() or len(cell) >= _LONGEST_NAME:
            return False
        folder, name = root or os.path.dirname(table.path), as_path(cell)
        if name.lower().endswith(tuple(endings)) or is_file(os.path.join(folder, name)):
            return True
        return name.startswith("/") and is_file(folder + name)

    if not isinstance(table.values(column, 1)[0], str | None):
        return False
    first = table.values(column, _CELLS_CHECKED)
    cells = [it for it in first if isinstance(it, str) and it.strip()]
    return 2 * sum(map(names_a_file, cells)) >= max(len(cells), 1)


def _required_values(table: TableFile, column: str) -> list[Any]:
    """The values of a column that must have exactly one in each row."""
    values = table.values(column)
    for row, value in enumerate(values, 1):
        if is_blank(value):
            raise InputError(f'{table.path}: row {row} has no "{column}". Fill or remove the row.')
        if isinstance(value, list | dict | np.ndarray):
            raise InputError(
                f'{table.path}: the column "{column}" holds several values in a cell. '
                "List it under extras."
            )
    return values


def _file_names(
    tables: list[TableFile], column: str, given_root: str | None, root: str
) -> list[str]:
    """The files that a column names, relative to `given_root` or else to `root`."""
    base, names = given_root or root, list[str]()
    for table in tables:
        beside = "" if given_root else os.path.dirname(os.path.relpath(table.path, root))
        cells = list(map(as_path, _required_values(table, column)))
        # Some manifests write /images/a.png for a file below their root.
        slashed = next((cell for cell in cells if cell.startswith("/")), "")
        below_root = os.path.join(base, beside, slashed.lstrip("/"))
        if slashed and not is_file(slashed) and is_file(below_root):
            cells = [cell.lstrip("/") for cell in cells]
        names += [os.path.join(beside, cell) for cell in cells]
    if not is_file(first := os.path.join(base, names[0])):
        remedy = (
            "Restore it, or correct the source's root" if given_root else "Give the source a root"
        )
        raise InputError(
            f'{tables[0].path}: the first file that "{column}" names, {first}, does not exist. '
            f"{remedy}: the folder that the names are relative to."
        )
    return names


def _read_labels(
    tables: list[TableFile], column: str, given: Sequence[str] | None
) -> tuple[np.ndarray, Sequence[str]]:
    where = f'{tables[0].path}: the column "{column}"'
    recorded, values = tables[0].class_names(column), list[Any]()
    for table in tables:
        if (own := table.class_names(column)) and (recorded := recorded or own) != own:
            raise InputError(
                f'{table.path} numbers the classes in "{column}" otherwise than the tables before '
                "it. Save them with one list of classes."
            )
        values += _required_values(table, column)
    labels, classes = encode_labels(values, where, given if not recorded else None)
    if given and recorded and not set(given).isdisjoint(recorded):
        known = np.flatnonzero((labels >= 0) & (labels < len(recorded)))  # -1 is "no label"
        labels[known] = encode_labels([recorded[n] for n in labels[known]], where, given)[0]
    return labels, given or recorded or classes


def _typed_text_cells(
    tables: list[TableFile], columns: dict[str, str], source: Table, parser: DuckDbParser
) -> tuple[pa.Table, list[str]]:
    """These columns of CSV or JSON files, and notes. All files together decide a column's type."""
    texts = {
        field: pa.chunked_array([chunk for it in tables for chunk in it.column(column).chunks])
        for field, column in columns.items()
    }
    if not (separators := {it.separator for it in tables if isinstance(it, CsvFile)}):
        parsed = [parse_json_column(field, cells, parser) for field, cells in texts.items()]
        return pa.table([it for _, it in parsed], pa.schema(field for field, _ in parsed)), []
    extras = {field: cells for field, cells in texts.items() if field != source.field}
    semicolons, commas = ";" in separators, any(map(has_decimal_commas, extras.values()))
    notes = []
    for field, cells in extras.items():
        where = f'{source.path}: the column "{columns[field]}"'
        texts[field] = parse_numeric_column(cells, where, semicolons, source.decimal, commas)
        if texts[field].type == cells.type:
            notes += stays_text_note(cells, where, semicolons)
    return pa.table(texts), notes
