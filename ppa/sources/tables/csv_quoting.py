"""Deciding whether the quotation marks in a CSV or TSV file enclose cells, or are text.

One that is taken for the start of a cell by mistake joins all rows up to the next one. DuckDB's
sniffer does that unseen, as with `"It was` in one row and `only 15"` in a later one.
"""

import re
from dataclasses import dataclass

from ppa.sources.tables.csv_layout import CellKind, CsvLayout, column_kinds, has_kinds
from ppa.sources.tables.text import TableSyntaxError, line_at

_FEW_LINES = 3
"""In a table of one column, a cell of more lines needs other evidence that the file is quoted."""
_NEEDS_QUOTES = re.compile(r'[\t\r\n",;]|\A\s|\s\Z|\A\Z')


def quoted_cell_pattern(separator: str) -> str:
    """A pattern for a cell that opens with a quotation mark, as DuckDB sees it.

    Its groups are the content, and the closing mark if that is where the cell ends.
    """
    edge = re.escape(separator) + r"\r\n"
    opening = rf'"(?:(?<![^{edge}]")|(?<= ")(?<![^{edge}] "))'
    return rf'{opening}([^"]*+(?:""[^"]*+)*+)(" *(?![^{edge}]))?'


def _holds_rows(
    body: str, cell: re.Match[str], layout: CsvLayout, kinds: dict[int, CellKind]
) -> bool:
    """Whether the lines that a quoted cell spans would be whole rows without it."""
    end = body.find("\n", cell.end())
    spanned = body[body.rfind("\n", 0, cell.start()) + 1 : end if end >= 0 else None]
    rows = [line.split(layout.separator) for line in spanned.split("\n") if line.strip()]
    whole = [row for row in rows if len(row) == len(layout.header.cells)]
    return len(rows) > 1 and 2 * sum(has_kinds(row, kinds) for row in whole) > len(rows)


@dataclass
class _QuotingEvidence:
    """What a table's quotation marks show about whether its writer quoted cells."""

    cells: int = 0
    """How many cells open with one."""
    needed: bool = False
    """Whether some cell could not have been written without them."""
    has_paragraphs: bool = False
    """Whether some cell has several lines that look like no rows."""
    has_bare_marks: bool = False
    """Whether there is one outside the quoted cells, where no program that quotes leaves any."""
    unclosed: re.Match[str] | None = None
    """The first cell that does not end where its quotation marks do."""
    joining: re.Match[str] | None = None
    """The longest cell whose lines look like rows."""


def _gather_evidence(body: str, layout: CsvLayout) -> _QuotingEvidence:
    evidence, marks, kinds = _QuotingEvidence(), 0, column_kinds(layout.first_rows)
    for cell in re.finditer(quoted_cell_pattern(layout.separator), body):
        evidence.cells, marks = evidence.cells + 1, marks + cell[0].count('"')
        if cell[2] is None:
            evidence.unclosed = evidence.unclosed or cell
        elif "\n" in cell[1] and _holds_rows(body, cell, layout, kinds):
            evidence.joining = max(evidence.joining or cell, cell, key=lambda it: it[1].count("\n"))
        else:
            evidence.needed = evidence.needed or bool(_NEEDS_QUOTES.search(cell[1]))
            evidence.has_paragraphs |= "\n" in cell[1]
    evidence.has_bare_marks = bool(evidence.unclosed) or marks < body.count('"')
    return evidence


def _may_join_rows(evidence: _QuotingEvidence, layout: CsvLayout, lines: int) -> bool:
    """Whether a cell of so many `lines` that look like rows leaves the quoting in doubt."""
    if evidence.has_bare_marks:
        return True
    if len(layout.header.cells) == 1:  # where any line looks like a row
        return lines > _FEW_LINES and not evidence.needed
    return not evidence.has_paragraphs


def uses_quoting(body: str, layout: CsvLayout, header_is_quoted: bool, stated: bool | None) -> bool:
    """Whether to read `body` with quoting. Raises `TableSyntaxError` if that is in doubt."""
    if stated is False or '"' not in body:
        return False
    evidence = _gather_evidence(body, layout)
    evidence.needed |= header_is_quoted
    # Many programs write TSV with no quoting at all.
    if layout.separator == "\t" and not (stated or header_is_quoted or evidence.has_paragraphs):
        on_every_row = evidence.cells >= body.strip().count("\n") + 1
        if evidence.has_bare_marks or not (evidence.needed or evidence.joining or on_every_row):
            return False
    if evidence.unclosed:
        raise TableSyntaxError(
            layout.header.line + line_at(body, evidence.unclosed.start()),
            "a quotation mark opens a cell here, and does not close at its end. Correct it, or if "
            "quotation marks are just text in this table, give the source quoted: false.",
        )
    if evidence.joining and not stated:
        first = layout.header.line + line_at(body, evidence.joining.start())
        if _may_join_rows(evidence, layout, lines := evidence.joining[1].count("\n") + 1):
            raise TableSyntaxError(
                first,
                f"quotation marks make one cell of this line to line {first + lines - 1}, which "
                "look like rows. Give the source quoted: false if they are rows, or else "
                "quoted: true.",
            )
    return True
