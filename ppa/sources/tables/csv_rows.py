"""Parsing the rows of a CSV, TSV or text manifest with DuckDB, every cell as text."""

import functools
import re
import uuid

import pyarrow as pa
import pyarrow.compute as pc

from ppa.sources.tables.csv_layout import CsvDialect, CsvLayout, cells_between_spaces, iter_rows
from ppa.sources.tables.csv_quoting import quoted_cell_pattern, uses_quoting
from ppa.sources.tables.text import DuckDbParser, TableSyntaxError, line_at, utf8_size_bound

_READ = """FROM read_csv(
    $file, columns = $columns, delim = $separator, quote = $quote, escape = $quote,
    max_line_size = $size, buffer_size = $size, new_line = '\\n', comment = '', header = false,
    auto_detect = false, strict_mode = true, null_padding = true, allow_quoted_nulls = false,
    parallel = false
)"""


def _normalize_rows(body: str, layout: CsvLayout, spaced: bool, quoted: bool) -> str:
    """Unify the line ends, as DuckDB refuses a mix, and drop the spaces of `a, b`."""
    cell = f"(?P<cell>{quoted_cell_pattern(layout.separator)})" if quoted else "(?P<cell>(?!))"
    if spaced and layout.separator != " ":
        gap = f"(?<={re.escape(layout.separator)})"
        body = re.sub(f'{cell}|{gap} +(?= )|{gap} (?!")', r"\g<cell>", body)
    if "\r" in body:
        body = re.sub(rf"{cell}|\r\n?", lambda found: found["cell"] or "\n", body)
    return body


def _find_fault(body: str, layout: CsvLayout, quoted: bool, otherwise: str) -> TableSyntaxError:
    """The error for the row that DuckDB rejected, whose line numbers skip breaks in cells."""
    width = len(layout.header.cells)
    for row in iter_rows(body, layout.separator, quoted):
        if any(row.cells[width:]):
            return TableSyntaxError(
                layout.header.line + line_at(body, row.start),
                f"this row has {len(row.cells)} cells, and the header {width}. "
                f"Put quotation marks round any cell that holds {layout.separator!r}.",
            )
    return TableSyntaxError(
        layout.header.line + 1, f"from here on, {otherwise}. Correct the table."
    )


def _parse(body: str, layout: CsvLayout, quoted: bool, parser: DuckDbParser) -> pa.Table:
    # DuckDB 2.0 drops all that follows an open quotation mark, and raises nothing even in strict
    # mode. A last row of our own shows that it read to the end.
    last = uuid.uuid4().hex
    try:
        table = parser.parse(
            _READ,
            f"{last}\n",
            body,
            f"\n{last}\n",
            columns={f"c{n}": "VARCHAR" for n in range(len(layout.header.cells))},
            separator=layout.separator,
            quote='"' if quoted else "",
            size=utf8_size_bound(body),
        )
    except ValueError as error:
        raise _find_fault(body, layout, quoted, str(error)) from None
    if len(table) < 2 or table[0][-1].as_py() != last:
        raise _find_fault(body, layout, quoted, "a quotation mark is not closed")
    return table.slice(1, len(table) - 2)


def _sample_rows(table: pa.Table, header: list[str], has_header_row: bool) -> tuple[pa.Table, int]:
    """The rows without blank ones and the headers of joined files, and how many headers."""
    trimmed = [pc.utf8_trim_whitespace(column.fill_null("")) for column in table.columns]
    blank = functools.reduce(pc.and_, (pc.equal(column, "") for column in trimmed))
    trimmed[0] = pc.utf8_ltrim(trimmed[0], "\ufeff")
    if not has_header_row:  # the spec spelt the names, and the file may have them all the same
        trimmed = [pc.utf8_lower(column) for column in trimmed]
    names = header if has_header_row else map(str.lower, header)
    again = functools.reduce(pc.and_, map(pc.equal, trimmed, names))
    if len(header) == 1:
        blank = pc.and_(blank, pc.not_equal(table[0], "").fill_null(True))  # "" is an empty text
        again = pc.and_(again, False)  # a word may be both a sample and the column's name
    rows = table.filter(pc.invert(pc.or_(blank, again)))
    repeats = pc.sum(pc.and_not(again, blank)).as_py() or 0
    return pa.table([column.fill_null("") for column in rows.columns], header), repeats


def _split_at_spaces(body: str, width: int) -> pa.Table:
    rows = [cells_between_spaces(line, width) for line in re.split(r"\r\n?|\n", body)]
    columns = ([row[n] if n < len(row) else None for row in rows] for n in range(width))
    return pa.table({f"c{n}": pa.array(it, pa.large_string()) for n, it in enumerate(columns)})


def _split_at_separator(
    text: str, layout: CsvLayout, dialect: CsvDialect, parser: DuckDbParser
) -> pa.Table:
    body, separator = text[layout.header.end :], layout.separator
    top = layout.first_rows[0] if dialect.header else layout.header
    top_line = text[top.start : top.end].rstrip().rstrip(separator)
    spaced = 0 < top_line.count(separator) == top_line.count(f"{separator} ")
    header_is_quoted = not dialect.header and '"' in top_line
    rows = _normalize_rows(body, layout, spaced, dialect.quoted is not False)
    quoted = uses_quoting(rows, layout, header_is_quoted, dialect.quoted)
    if not quoted and '"' in body:
        rows = _normalize_rows(body, layout, spaced, quoted=False)
    return _parse(rows, layout, quoted, parser)


def read_delimited(
    text: str, layout: CsvLayout, dialect: CsvDialect, parser: DuckDbParser
) -> tuple[pa.Table, int]:
    """Every column as text, and the number of rows left out for repeating the header."""
    names = [name.strip() for name in layout.header.cells]
    if layout.separator == " " and not dialect.quoted:
        table = _split_at_spaces(text[layout.header.end :], len(names))
    else:
        table = _split_at_separator(text, layout, dialect, parser)
    return _sample_rows(table, names, has_header_row=not dialect.header)
