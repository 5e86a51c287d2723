"""The `table` source: a sample in each row."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ppa.errors import InputError
from ppa.remote.url import Url, is_url
from ppa.sources.catalog import Catalog, distinct, texts
from ppa.sources.labels import is_blank, numbered
from ppa.sources.listing import Listing, Records, Spans
from ppa.sources.tables.cells import HeldCells, StoredCells
from ppa.sources.tables.finding import tables_in
from ppa.sources.tables.jsonrows import typed_json
from ppa.sources.tables.layout import Dialect
from ppa.sources.tables.numbers import has_decimal_commas, typed
from ppa.sources.tables.sheet import BinarySheet, DelimitedSheet, Sheet, open_sheet
from ppa.sources.tables.text import Parser
from ppa.sources.walk import root_of
from ppa.spec.sources import Table

_LONGEST_NAME, _LOOKED_AT = 1024, 9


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


def list_table(source: Table, decodable: Sequence[str]) -> Listing:
    root, columns = str(root_of(source.path)), _columns_by_field(source)
    tables, main, base = tables_in(source.path), columns[source.field], source.root or root
    dialect = Dialect(source.encoding, source.header, source.separator, source.quoted)
    with Parser() as parser:
        opened = (open_sheet(f"{root}/{name}", parser, main, dialect) for name in tables.names)
        if not (sheets := [sheet for sheet in opened if len(sheet)]):
            raise InputError(f"{source.path} has no rows. Pass --data with the table that does.")
        if (paths := source.paths) is None:
            paths = (main,) if _names_files(sheets[0], main, source.root, decodable) else ()
        spelt = [sheets[0].name_of(column) for column in paths]
        files = {
            field: _files(sheets, column, source.root, root)
            for field, column in columns.items()
            if sheets[0].name_of(column) in spelt
        }
        labels = _labels(sheets, source.labels, source.classes) if source.labels else ()
        cells = {field: column for field, column in columns.items() if field not in files}
        records = _cells(sheets, cells, source, base, parser) if cells else None
    keys = distinct(files[source.field]) if source.field in files else _row_keys(sheets, root)
    catalog = Catalog.of(keys, *labels)
    spans = tuple(Spans(field, base, texts(names)).listed() for field, names in files.items())
    notes = (*tables.notes, *next((sheet.notes for sheet in sheets if sheet.notes), ()))
    return Listing(catalog, base if source.field in files else root, spans, records, notes)


def _row_keys(sheets: list[Sheet], root: str) -> Iterator[str]:
    for sheet in sheets:
        name = os.path.relpath(sheet.path, root)
        yield from (f"{name}#{row}" for row in range(1, len(sheet) + 1))


def _names_files(sheet: Sheet, column: str, root: str | None, endings: Sequence[str]) -> bool:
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
    cells = [it for it in sheet.values(column, _LOOKED_AT) if isinstance(it, str) and it.strip()]
    return 2 * sum(map(names_a_file, cells)) >= max(len(cells), 1)


def _filled(sheet: Sheet, column: str) -> list[Any]:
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


def _files(sheets: list[Sheet], column: str, given_root: str | None, root: str) -> list[str]:
    """The files that a column names, relative to `given_root` or else to `root`."""
    base, names = given_root or root, list[str]()
    for sheet in sheets:
        beside = "" if given_root else os.path.dirname(os.path.relpath(sheet.path, root))
        cells = list(map(as_path, _filled(sheet, column)))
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


def _labels(
    sheets: list[Sheet], column: str, given: Sequence[str] | None
) -> tuple[np.ndarray, Sequence[str]]:
    where = f'{sheets[0].path}: the column "{column}"'
    recorded, values = sheets[0].class_names(column), list[Any]()
    for sheet in sheets:
        if (own := sheet.class_names(column)) and (recorded := recorded or own) != own:
            raise InputError(
                f'{sheet.path} numbers the classes in "{column}" otherwise than the tables before '
                "it. Save them with one list of classes."
            )
        values += _filled(sheet, column)
    labels, classes = numbered(values, where, given if not recorded else None)
    if given and recorded and not set(given).isdisjoint(recorded):
        known = np.flatnonzero((labels >= 0) & (labels < len(recorded)))  # -1 is "no label"
        labels[known] = numbered([recorded[n] for n in labels[known]], where, given)[0]
    return labels, given or recorded or classes


def _cells(
    sheets: list[Sheet], columns: dict[str, str], source: Table, folder: str, parser: Parser
) -> Records:
    """The reader of these columns, by field."""
    if binary := [sheet for sheet in sheets if isinstance(sheet, BinarySheet)]:
        groups, counts = zip(*(pair for s in binary for pair in s.groups(columns)), strict=True)
        within = np.concatenate([np.arange(count) for count in counts])
        rows = np.stack([np.repeat(np.arange(len(groups)), counts), within], axis=1)
        return StoredCells(rows, list(groups))
    separators = {s.separator for s in sheets if isinstance(s, DelimitedSheet)}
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
            field, cells = typed_json(name, cells, parser)
        else:
            if name != source.field:
                where = f'{source.path}: the column "{columns[name]}"'
                cells = typed(cells, where, ";" in separators, source.decimal, among_commas)
            field = pa.field(name, cells.type)
        fields.append(field)
        arrays.append(cells)
    table = pa.table(arrays, pa.schema(fields))
    return HeldCells(np.arange(len(table)), table, folder)
