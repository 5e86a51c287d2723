"""Reading the first values of a table's columns, and finding the files that it lists."""

import contextlib
import glob
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ppa.errors import InputError
from ppa.sources.paths.held_out import purpose_of
from ppa.sources.paths.search import FileSearch, root_of
from ppa.sources.starter.column_names import missing_header
from ppa.sources.table import as_path, is_file
from ppa.sources.tables.csv_layout import CsvDialect, find_layout
from ppa.sources.tables.discovery import find_tables
from ppa.sources.tables.table_file import (
    ending_of,
    format_of,
    naming_table_errors,
    open_table_file,
)
from ppa.sources.tables.text import DuckDbParser, read_text
from ppa.sources.tables.values import is_media
from ppa.storage.locations import is_url

_ROWS, _MAX_COLUMNS = 9, 256


class TablePreview(NamedTuple):
    """The first values in each column of a source's first table."""

    path: str
    header: list[str] | None
    """Names for its columns, if it has none."""
    columns: dict[str, list[Any]]


def _media_or_value(value: Any) -> Any:
    return (value["bytes"] or value["path"]) if is_media(value) else value


def preview_table(path: str, whole: Collection[str] = ()) -> TablePreview:
    """Read a table's first rows, and all of the columns whose lower-case names are in `whole`."""
    for name in find_tables(path).names:
        file, header, columns = f"{root_of(path)}/{name}", None, {}
        if format_of(file) in ("CSV", "TSV", "text"):
            with naming_table_errors(file):
                layout = find_layout(read_text(file, None), None, CsvDialect(), ending_of(file))
            header = missing_header(layout)
        with DuckDbParser() as parser:
            opened = open_table_file(file, parser, dialect=CsvDialect(header=header))
            for column in filter(None, opened.names[:_MAX_COLUMNS] if len(opened) else ()):
                with contextlib.suppress(InputError):  # a column that can't be read is not chosen
                    values = opened.values(column, None if column.casefold() in whole else _ROWS)
                    columns[column] = list(map(_media_or_value, values))
        if columns:
            return TablePreview(file, header, columns)
    raise InputError(f"{path} has no rows. Name the folder or file that has the data.")


def find_files_root(table: str, cells: Sequence[str]) -> str | None:
    """The folder that has the files `cells`, if that is not the table's own and is beyond doubt.

    It is looked for above the table's folder, beside it and below it.
    """
    folder, names = os.path.dirname(table), [as_path(cell).lstrip("/") for cell in cells]

    def has_them(root: str) -> bool:
        return all(is_file(f"{root}/{name}") for name in names)

    is_absolute = cells[0].startswith("/") and is_file(as_path(cells[0]))
    if is_url(table) or is_absolute or has_them(folder):
        return None
    if has_them(above := os.path.dirname(folder)):
        return above
    ending = f"/{names[0]}"
    below = FileSearch(folder, lambda name: name.endswith(ending))
    roots = [f"{folder}/{name.removesuffix(ending)}" for name in below]
    roots = roots or glob.glob(f"{glob.escape(above)}/*")
    if len(roots := list(filter(has_them, roots))) > 1:
        purpose = purpose_of(os.path.basename(table)) or "train"
        roots = [root for root in roots if purpose_of(os.path.relpath(root, folder)) == purpose]
    return roots[0] if len(roots) == 1 else None
