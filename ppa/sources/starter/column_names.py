"""Deciding whether a text table lacks a header row, and what to call its columns then."""

from collections.abc import Sequence

from ppa.sources.tables.csv_layout import CsvLayout, CsvRow, cell_kind, column_kinds, has_kinds

_MAX_WORDS_IN_A_NAME = 3


def _cells_at(position: int, rows: Sequence[CsvRow]) -> list[str]:
    return [row.cells[position].strip() for row in rows if position < len(row.cells)]


def _is_sample(first: CsvRow, rows: Sequence[CsvRow]) -> bool:
    """Whether the first row looks like those below it, and not like their names."""
    cells = [cell.strip() for cell in first.cells]
    if "file" in map(cell_kind, cells):
        return True
    rows = [row for row in rows if row.cells != first.cells]
    kinds = column_kinds(rows)
    if any(cell for n, cell in enumerate(cells) if n in kinds):
        numbered = cells == [str(n) for n in range(len(cells))]  # as pandas names columns
        return has_kinds(cells, kinds) and not numbered
    return any(
        len(cell.split()) > _MAX_WORDS_IN_A_NAME or cell in _cells_at(n, rows)
        for n, cell in enumerate(cells)
        if cell
    )


def _may_be_classes(cells: list[str], follows_a_file: bool) -> bool:
    if any(cell_kind(cell) == "number" and not cell.lstrip("-").isdigit() for cell in cells):
        return False
    if any(len(cell.split()) > _MAX_WORDS_IN_A_NAME or cell_kind(cell) == "file" for cell in cells):
        return False
    return follows_a_file or len(set(cells)) < len(cells)


def missing_header(layout: CsvLayout) -> list[str] | None:
    """Names for the columns, or None if the table has its own."""
    if not _is_sample(layout.header, layout.first_rows):
        return None
    rows = [layout.header, *layout.first_rows]
    kinds, widths = column_kinds(rows), {len(row.cells) for row in rows}
    if layout.separator == " " and (len(widths) > 1 or "number" not in kinds.values()):
        rows = [row._replace(cells=[row.cells[0], " ".join(row.cells[1:])]) for row in rows]
    columns = [_cells_at(n, rows) for n in range(max(len(row.cells) for row in rows))]
    names = [f"column{n}" for n in range(1, len(columns) + 1)]
    files = [n for n, kind in kinds.items() if kind == "file" and n < len(columns)]
    is_pair = len(columns) == 2 and files == [0]
    classes = [n for n, cells in enumerate(columns) if _may_be_classes(cells, is_pair)]
    if len(classes) == 1 < len(columns):
        names[classes[0]] = "label"
    if files:
        names[files[0]] = "file"
    return names
