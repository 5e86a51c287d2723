"""Converting a column of CSV or TSV cells to numbers, where that loses nothing.

DuckDB's casts do lose: they make 7 of `007`, 31 of `0x1F` and infinity of the hash `12e4567`.
"""

import contextlib
import re

import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import InputError

_WHOLE = r"^-?\d+$"
_REAL = r"(?i)^([-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity))?$"
_CODE = r"^(-?0\d|\+0\d|\+\d{7,}$)"
"""Digits that name something: 007, or a telephone number."""
_EXACT_IN_FLOAT = 2**53


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _to_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """None if some cell is no number, or would not keep its value."""
    if not _all_match(cells, _REAL) or len(_matching(cells, _CODE)):
        return None
    if _all_match(cells, _WHOLE):
        for kind in (pa.int64(), pa.uint64()):
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(kind)
    long = _matching(cells, r"^[-+]?\d{16,}(\.0*)?$").to_pylist()
    if any(len(it) > 20 or abs(int(it.partition(".")[0])) > _EXACT_IN_FLOAT for it in long):
        return None
    if len(_matching(cells, r"[eE][-+]?0*([4-9]\d\d|3[1-9]\d|309|[1-9]\d{3,})$")):
        return None  # past a float's range, as the hash 12e4567 is
    return pc.if_else(pc.equal(cells, ""), "nan", cells).cast(pa.float64())


def _thousands_pattern(mark: str) -> str:
    """A pattern for a number whose thousands are set off by `mark`."""
    return rf"^[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+([^{mark}\d]\d*)?$"


def has_decimal_commas(column: pa.ChunkedArray) -> bool:
    """Whether its cells are numbers such as `18,5`, whose commas can't set off thousands."""
    cells = pc.utf8_trim_whitespace(column)
    with_commas = _matching(cells, ",")
    return len(with_commas) > len(_matching(with_commas, _thousands_pattern(","))) and _all_match(
        cells, r"^[-+]?[\d.]*(,\d+)?$"
    )


def _may_be_thousands(cells: pa.ChunkedArray, among_commas: bool) -> str | None:
    """A cell such as `1.500`, if the column does not show that its point is a decimal one."""
    points = _matching(cells, r"\.")
    grouped = _matching(points, _thousands_pattern("."))
    if len(grouped) < len(points) and not len(_matching(cells, ",")):
        return None
    if not among_commas:  # no program writes 1.5 as 1.500 in a column where it writes 3 as 3
        grouped = _matching(grouped, "0$") if len(_matching(cells, _WHOLE)) else ()
    return str(grouped[0].as_py()) if len(grouped) else None


def parse_numeric_column(
    column: pa.ChunkedArray,
    where: str,
    semicolons: bool,
    decimal: str | None = None,
    among_commas: bool = False,
) -> pa.ChunkedArray:
    """Convert to integers, or to floats with NaN for blanks, if every cell is a number.

    `semicolons` says that they separate the cells, as they do where the decimal mark is a comma,
    and `among_commas` that another column has decimal commas.
    """
    cells = pc.utf8_trim_whitespace(column)
    if decimal:
        thousands = "," if decimal == "." else "."
        if not _all_match(cells, f"{_thousands_pattern(thousands)}|^[^{thousands}]*$"):
            return column
        cells = pc.replace_substring(cells, thousands, "")
    numbers = _to_numbers(pc.replace_substring(cells, ",", ".") if semicolons or decimal else cells)
    if numbers is None:
        return column
    if not decimal and (cell := _may_be_thousands(cells, semicolons or among_commas)):
        fits_integers = _all_match(cells, f"{_thousands_pattern('.')}|{_WHOLE}|^$")
        if semicolons and among_commas and fits_integers and len(_matching(cells, _WHOLE)):
            return parse_numeric_column(column, where, semicolons, decimal=",")
        raise InputError(
            f"{where} has {cell} in row {pc.index(cells, cell).as_py() + 1}, which may mean "
            f'{cell.replace(".", "")}. Give the source its decimal mark: decimal: "," or ".".'
        )
    return numbers


def stays_text_note(column: pa.ChunkedArray, where: str, semicolons: bool) -> list[str]:
    """A note naming the cell, such as `1,500` or `n/a`, that keeps a column of numbers as text."""
    cells = pc.utf8_trim_whitespace(column)
    if 2 * len(_matching(cells, r"^[-+]?\d[\d.,\pZ]*$")) <= len(cells):
        return []
    points = pc.replace_substring(cells, ",", ".") if semicolons else cells
    if (row := pc.index(pc.match_substring_regex(points, _REAL), False).as_py()) < 0:
        return []
    return [
        f"{where} stays text, since row {row + 1} has {cells[row].as_py()!a}. Correct that, or if "
        "a point or comma sets off thousands, give the source its decimal mark."
    ]
