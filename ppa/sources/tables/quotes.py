"""Whether the quotation marks in a CSV or TSV file enclose cells, or are part of the text.

One that is taken for the start of a cell by mistake joins all rows up to the next one.
"""

import re

from ppa.sources.tables.layout import Layout, column_kinds, has_kinds
from ppa.sources.tables.text import ParseError, line_at

_LONGEST_LONE_CELL = 3
"""In a table of one column, a cell of more lines needs other signs that the file is quoted."""
_NEEDS_QUOTES = re.compile(r'[\t\r\n",;]|\A\s|\s\Z|\A\Z')


def quoted_cell(separator: str) -> str:
    """A pattern for a cell that opens with a quotation mark, as DuckDB sees it.

    Its groups are the content, and the closing mark if that is where the cell ends.
    """
    edge = re.escape(separator) + r"\r\n"
    opening = rf'"(?:(?<![^{edge}]")|(?<= ")(?<![^{edge}] "))'
    return rf'{opening}([^"]*+(?:""[^"]*+)*+)(" *(?![^{edge}]))?'


def _holds_rows(body: str, cell: re.Match[str], layout: Layout) -> bool:
    """Whether the lines that a quoted cell spans would be whole rows without it."""
    end = body.find("\n", cell.end())
    spanned = body[body.rfind("\n", 0, cell.start()) + 1 : end if end >= 0 else None]
    rows = [line.split(layout.separator) for line in spanned.split("\n") if line.strip()]
    whole = [row for row in rows if len(row) == len(layout.header.cells)]
    if len(rows) < 2 or 2 * len(whole) <= len(rows):
        return False
    kinds = column_kinds(layout.first_rows)
    return 2 * sum(has_kinds(row, kinds) for row in whole) > len(rows)


def are_quoted(body: str, layout: Layout, header_is_quoted: bool, stated: bool | None) -> bool:
    """Whether to read the rows in `body` with quoting. Raises `ParseError` if that is in doubt."""
    if stated is False or '"' not in body:
        return False
    stray = joining = multiline = None
    cells = marks = 0
    needed, is_single = header_is_quoted, len(layout.header.cells) == 1
    for cell in re.finditer(quoted_cell(layout.separator), body):
        cells, marks = cells + 1, marks + cell[0].count('"')
        if cell[2] is None:
            stray = stray or cell
        elif "\n" in cell[1] and not stated and _holds_rows(body, cell, layout):
            joining = max(joining or cell, cell, key=lambda it: it[1].count("\n"))
        else:
            needed = needed or bool(_NEEDS_QUOTES.search(cell[1]))
            multiline = multiline or ("\n" in cell[1] and cell)
    # A program that quotes cells leaves no quotation mark outside them.
    has_bare_marks = bool(stray) or marks < body.count('"')

    # Many programs write TSV with no quoting at all.
    if layout.separator == "\t" and not (stated or header_is_quoted or multiline):
        on_every_row = cells >= body.strip().count("\n") + 1
        if has_bare_marks or not (needed or joining or on_every_row):
            return False
    if stray:
        raise ParseError(
            layout.header.line + line_at(body, stray.start()),
            "a quotation mark opens a cell here, and does not close at its end. Correct it, or if "
            "quotation marks are just text in this table, give the source quoted: false.",
        )
    if joining:
        lines = joining[1].count("\n") + 1
        long = lines > _LONGEST_LONE_CELL
        if has_bare_marks or (long and not needed if is_single else long or not needed):
            first = layout.header.line + line_at(body, joining.start())
            raise ParseError(
                first,
                f"quotation marks make one cell of this line to line {first + lines - 1}, which "
                "look like rows. Give the source quoted: false if they are rows, or else "
                "quoted: true.",
            )
    return True
