"""Detecting the separator and the header row of a CSV or TSV file.

DuckDB parses the rows, but its sniffer is not asked. In 2.0 it takes `a;b` above `1,5;2,5` for
three columns, drops rows that start with `#` or lie above a wider one, and joins those between
apostrophes. Told to skip nothing, it fails on a title, and reads ragged rows as one column.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ppa.ops.audio import DecodeAudio
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.signal import DecodeHdf5
from ppa.ops.text import DecodeText, HtmlText
from ppa.sources.tables.text import TableSyntaxError

MEDIA_ENDINGS = {
    "image": DecodeImage.endings,
    "audio": DecodeAudio.endings,
    "html": HtmlText.endings,
    "signal": DecodeHdf5.endings,
    "text": DecodeText.endings,
    # Not all that `decode_video` takes: a .ts file is as often TypeScript.
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv"),
    "array": (".npy", ".npz"),
}
_UNDECODED_ENDINGS = (".pt", ".m4a", ".dcm")
FILE_ENDINGS = tuple(itertools.chain(*MEDIA_ENDINGS.values(), _UNDECODED_ENDINGS))

_SEPARATORS = "\t;,|"
"""In the order that settles a tie: a comma is the likeliest to be part of a cell."""
_HEAD_ROWS, _HEAD_CHARACTERS = 50, 2**22
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.I)
_FILE_NAME = re.compile(rf".*?({'|'.join(map(re.escape, FILE_ENDINGS))})(?=\s|$)", re.I)
_EXCELS_HINT = re.compile(r"sep=(.)(?=\r?\n)")

CellKind = Literal["blank", "number", "file", "text"]


@dataclass(frozen=True)
class CsvDialect:
    """A spec's options for how its text tables are written. None leaves that to the file."""

    encoding: str | None = None
    header: Sequence[str] | None = None
    separator: str | None = None
    quoted: bool | None = None


class CsvRow(NamedTuple):
    """A row of the file, with the number of its last line and the offsets of its ends."""

    cells: list[str]
    line: int
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class CsvLayout:
    """A CSV file's separator and first rows: any title, the header and the first samples."""

    separator: str
    title: list[CsvRow]
    header: CsvRow
    """If the spec names the columns, it takes up no text."""
    first_rows: list[CsvRow]


def fold_name(name: str) -> str:
    return name.strip().casefold()


def cell_kind(cell: str) -> CellKind:
    if not (cell := fold_name(cell)):
        return "blank"
    if _NUMBER.fullmatch(cell):
        return "number"
    return "file" if cell.endswith(FILE_ENDINGS) else "text"


def column_kinds(rows: Sequence[CsvRow]) -> dict[int, CellKind]:
    """By position, the columns that hold only numbers, or only the names of files."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    kinds = (set(map(cell_kind, column)) - {"blank"} for column in columns)
    return {n: found.pop() for n, found in enumerate(kinds) if found in ({"number"}, {"file"})}


def has_kinds(cells: Sequence[str], kinds: dict[int, CellKind]) -> bool:
    """Whether these cells have numbers and names of files where the table's rows do."""
    return all(cell_kind(cell) in (kinds[n], "blank") for n, cell in enumerate(cells) if n in kinds)


def cells_between_spaces(line: str, columns: int | None = None) -> list[str]:
    """The cells of a manifest's line. A leading file name and the last column may hold spaces."""
    line = line.strip()
    first = _FILE_NAME.match(line)
    if not first or (columns and (columns == 1 or first[0] == line)):
        return line.split(None, columns - 1 if columns else -1)
    return [first[0], *line[first.end() :].split(None, columns - 2 if columns else -1)]


def iter_rows(text: str, separator: str, quoted: bool, start: int = 0) -> Iterator[CsvRow]:
    """The rows that are not blank, read leniently, for looking at and not for delivering."""
    csv.field_size_limit(2**31 - 1)
    file = io.StringIO(text, newline="")
    file.seek(start)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(file, delimiter=separator, quoting=quoting, skipinitialspace=True)
    for cells in reader:
        if (row := CsvRow(cells, reader.line_num, start, start := file.tell())).filled:
            yield row


def _layout_of_rows(
    rows: list[CsvRow], separator: str, wanted: str | None, names: Sequence[str] | None
) -> CsvLayout:
    if names:
        return CsvLayout(separator, [], CsvRow(list(names), 0, 0, rows[0].start), rows)
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    naming = [n for n, row in enumerate(rows) if wanted in set(map(fold_name, row.cells))]
    # A title may be the column's name too, and a header may leave the cell above an index empty.
    full = [n for n, row in enumerate(rows) if row.filled >= max(min(width, 2), width - 1)]
    place = next(itertools.chain((n for n in naming if n in full), naming, full), 0)
    if separator == " " and not naming:  # where the last cell's words make a row seem wider
        place = 0
    return CsvLayout(separator, rows[:place], rows[place], rows[place + 1 :])


def _score_layout(layout: CsvLayout, wanted: str | None) -> tuple[bool, int, int]:
    """Whether the header has the wanted column, how many rows are as wide as it, and how wide."""
    width = len(layout.header.cells)
    agreeing = 1 + sum(len(row.cells) == width for row in layout.first_rows) if width > 1 else 0
    return wanted in set(map(fold_name, layout.header.cells)), agreeing, width


def _refuse_samples_in_title(layout: CsvLayout) -> None:
    kinds, width = column_kinds(layout.first_rows), len(layout.header.cells)
    for row in layout.title:
        if row.filled == width and has_kinds(row.cells, kinds):
            touches = row.end == layout.header.start and (width > 1 or len(layout.title) > 1)
            if kinds or touches:
                raise TableSyntaxError(
                    row.line,
                    "this looks like a sample, but the header seems to be line "
                    f"{layout.header.line}. Put the header first, or if there is none, name the "
                    "columns under header.",
                )


def _is_spaced(line: str, columns: int | None) -> bool:
    """Whether spaces separate a line's cells: in `a.png A dog, asleep`, not in `a.png , 0`.

    A line that ends with the file's name counts only if it is said to have several `columns`.
    """
    name = _FILE_NAME.match(line := line.strip())
    if not name or not set(name[0]).isdisjoint(_SEPARATORS):
        return False
    if name[0] == line:
        return bool(columns) and " " in line
    return bool(re.match(rf" +[^\s{_SEPARATORS}]", line[name.end() :]))


def _spaced_rows(head: str, names: Sequence[str] | None) -> list[CsvRow]:
    """The first rows of a list of files whose cells are separated by spaces, and else none."""
    lines = list(itertools.islice(iter_rows(head, "\0", quoted=False), _HEAD_ROWS))
    columns = len(names) if names else None
    spaced = sum(_is_spaced(line.cells[0], columns) for line in lines)
    if columns == 1 or 2 * spaced < max(len(lines), 1):
        return []
    return [line._replace(cells=cells_between_spaces(line.cells[0], columns)) for line in lines]


def find_layout(text: str, wanted: str | None, dialect: CsvDialect, ending: str) -> CsvLayout:
    """Detect a file's layout. The header is the row that names `wanted`, or the first full one.

    A table of one column gets the separator that is usual for its file's `ending`.
    """
    head, wanted = text[:_HEAD_CHARACTERS], wanted and fold_name(wanted)
    hint = _EXCELS_HINT.match(head)
    stated = dialect.separator or (hint and hint[1])
    may_be_spaced = not stated and (dialect.header or ending not in (".csv", ".tsv"))
    if may_be_spaced and (spaced := _spaced_rows(head, dialect.header)):
        layouts = [_layout_of_rows(spaced, " ", wanted, dialect.header)]
    else:
        layouts = []
        for separator in stated or _SEPARATORS:
            rows = iter_rows(
                head, separator, dialect.quoted is not False, hint.end() if hint else 0
            )
            if first := list(itertools.islice(rows, _HEAD_ROWS)):
                layouts.append(_layout_of_rows(first, separator, wanted, dialect.header))
    if not layouts:
        raise TableSyntaxError(1, "the file is empty. Name the table that has the rows.")
    usual = "," if ending == ".csv" else "\t"
    layout = max(layouts, key=lambda it: (*_score_layout(it, wanted), it.separator == usual))
    if dialect.header and all(len(row.cells) < len(dialect.header) for row in layout.first_rows):
        raise TableSyntaxError(
            layout.first_rows[0].line,
            f"header names {len(dialect.header)} columns, and the rows have fewer. Correct it, "
            "or give the source its separator.",
        )
    if _score_layout(layout, wanted)[0]:
        _refuse_samples_in_title(layout)
    return layout
