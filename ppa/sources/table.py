"""The `table` source: a sample in each row."""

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
from ppa.sources.tables.csv_numbers import has_decimal_commas, parse_numeric_column
from ppa.sources.tables.discovery import find_tables
from ppa.sources.tables.json_rows import parse_json_column
from ppa.sources.tables.records import InMemoryCellReader, RowGroupCellReader
from ppa.sources.tables.table_file import ColumnarFile, CsvFile, TableFile, open_table_file
from ppa.sources.tables.text import DuckDbParser
from ppa.storage.locations import Url, is_url

_LONGEST_NAME, _CELLS_CHECKED = 1024, 9


def as_path(cell: object) -> str:
    """A cell's file name with forward slashes, and without a leading `./`."""
    return re.sub(r"^(\./)+", "", str(cell).strip().replace("\\", "/"))


def is_file(path: str) -> bool:
    return Url(path).is_file() if is_url(path) else os.path.isfile(path)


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
    root, columns = str(root_of(source.path)), _columns_by_field(source)
    tables, main, base = find_tables(source.path), columns[source.field], source.root or root
    dialect = CsvDialect(source.encoding, source.header, source.separator, source.quoted)
    with DuckDbParser() as parser:
        opened = (open_table_file(f"{root}/{name}", parser, main, dialect) for name in tables.names)
        if not (sheets := [sheet for sheet in opened if len(sheet)]):
            raise InputError(f"{source.path} has no rows. Pass --data with the table that does.")
        if (paths := source.paths) is None:
            paths = (main,) if _names_files(sheets[0], main, source.root, decodable) else ()
        spelt = [sheets[0].name_of(column) for column in paths]
        files = {
            field: _file_names(sheets, column, source.root, root)
            for field, column in columns.items()
            if sheets[0].name_of(column) in spelt
        }
        labels = _read_labels(sheets, source.labels, source.classes) if source.labels else ()
        cells = {field: column for field, column in columns.items() if field not in files}
        records = _cell_reader(sheets, cells, source, base, parser) if cells else None
    keys = (
        deduplicate_keys(files[source.field]) if source.field in files else _row_keys(sheets, root)
    )
    catalog = SampleCatalog.of(keys, *labels)
    spans = tuple(
        FileField(field, base, string_array(names)).listed() for field, names in files.items()
    )
    notes = (*tables.notes, *next((sheet.notes for sheet in sheets if sheet.notes), ()))
    return SourceListing(catalog, base if source.field in files else root, spans, records, notes)


def _row_keys(sheets: list[TableFile], root: str) -> Iterator[str]:
    for sheet in sheets:
        name = os.path.relpath(sheet.path, root)
        yield from (f"{name}#{row}" for row in range(1, len(sheet) + 1))


def _names_files(sheet: TableFile, column: str, root: str | None, endings: Sequence[str]) -> bool:
    """Whether most of the first cells name a file that exists, or that a stage would decode."""

    def names_a_file(cell: str) -> bool:
        if "\n" in cell.strip() or len(cell) >= _LONGEST_NAME:
            return False
        folder, name = root or os.path.dirname(sheet.path), as_path(cell)
        if name.lower().endswith(tuple(endings)) or is_file(os.path.join(folder, name)):
            return True
        return name.startswith("/") and is_file(folder + name)

    if not isinstance(sheet.values(column, 1)[0], str | None):
        return False
    cells = [
        it for it in sheet.values(column, _CELLS_CHECKED) if isinstance(it, str) and it.strip()
    ]
    return 2 * sum(map(names_a_file, cells)) >= max(len(cells), 1)


def _required_values(sheet: TableFile, column: str) -> list[Any]:
    """The values of a column that must have exactly one in each row."""
    values = sheet.values(column)
    for row, value in enumerate(values, 1):
        if is_blank(value):
            raise InputError(f'{sheet.path}: row {row} has no "{column}". Fill or remove the row.')
        if isinstance(value, list | dict | np.ndarray):
            raise InputError(
                f'{sheet.path}: the column "{column}" holds several values in a cell. '
                "List it under extras."
            )
    return values


def _file_names(
    sheets: list[TableFile], column: str, given_root: str | None, root: str
) -> list[str]:
    """The files that a column names, relative to `given_root` or else to `root`."""
    base, names = given_root or root, list[str]()
    for sheet in sheets:
        beside = "" if given_root else os.path.dirname(os.path.relpath(sheet.path, root))
        cells = list(map(as_path, _required_values(sheet, column)))
        # Some manifests write /images/a.png for a file below their root.
        slashed = next((cell for cell in cells if cell.startswith("/")), None)
        if (
            slashed
            and not is_file(slashed)
            and is_file(os.path.join(base, beside, slashed.lstrip("/")))
        ):
            cells = [cell.lstrip("/") for cell in cells]
        names += [os.path.join(beside, cell) for cell in cells]
    if not is_file(first := os.path.join(base, names[0])):
        remedy = (
            "Restore it, or correct the source's root" if given_root else "Give the source a root"
        )
        raise InputError(
            f'{sheets[0].path}: the first file that "{column}" names, {first}, does not exist. '
            f"{remedy}: the folder that the names are relative to."
        )
    return names


def _read_labels(
    sheets: list[TableFile], column: str, given: Sequence[str] | None
) -> tuple[np.ndarray, Sequence[str]]:
    where = f'{sheets[0].path}: the column "{column}"'
    recorded, values = sheets[0].class_names(column), list[Any]()
    for sheet in sheets:
        if (own := sheet.class_names(column)) and (recorded := recorded or own) != own:
            raise InputError(
                f'{sheet.path} numbers the classes in "{column}" otherwise than the tables before '
                "it. Save them with one list of classes."
            )
        values += _required_values(sheet, column)
    labels, classes = encode_labels(values, where, given if not recorded else None)
    if given and recorded and not set(given).isdisjoint(recorded):
        known = np.flatnonzero((labels >= 0) & (labels < len(recorded)))  # -1 is "no label"
        labels[known] = encode_labels([recorded[n] for n in labels[known]], where, given)[0]
    return labels, given or recorded or classes


def _cell_reader(
    sheets: list[TableFile],
    columns: dict[str, str],
    source: Table,
    folder: str,
    parser: DuckDbParser,
) -> RecordReader:
    """The reader of these columns, by field."""
    if binary := [sheet for sheet in sheets if isinstance(sheet, ColumnarFile)]:
        groups, counts = zip(*(pair for s in binary for pair in s.groups(columns)), strict=True)
        within = np.concatenate([np.arange(count) for count in counts])
        rows = np.stack([np.repeat(np.arange(len(groups)), counts), within], axis=1)
        return RowGroupCellReader(rows, list(groups))
    separators = {s.separator for s in sheets if isinstance(s, CsvFile)}
    # All files together decide a column's type, so that it is the same in each.
    spelt = {
        name: pa.chunked_array([chunk for sheet in sheets for chunk in sheet.column(column).chunks])
        for name, column in columns.items()
    }
    extras = [cells for name, cells in spelt.items() if separators and name != source.field]
    among_commas = any(map(has_decimal_commas, extras))
    fields, arrays = [], []
    for name, cells in spelt.items():
        if not separators:
            field, cells = parse_json_column(name, cells, parser)
        else:
            if name != source.field:
                where = f'{source.path}: the column "{columns[name]}"'
                cells = parse_numeric_column(
                    cells, where, ";" in separators, source.decimal, among_commas
                )
            field = pa.field(name, cells.type)
        fields.append(field)
        arrays.append(cells)
    table = pa.table(arrays, pa.schema(fields))
    return InMemoryCellReader(np.arange(len(table)), table, folder)
