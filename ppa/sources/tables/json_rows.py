"""Parsing JSON Lines, or a JSON array, with an object for each row.

DuckDB splits the rows and cuts out the wanted cells, but does not guess their types. In 2.0
`read_json` makes a date of "2024-01-01", rounds 2**53 + 1 beside 0.5, gives every object the keys
of all the others, and even with fixed columns takes a line `null` for a row.
"""

import contextlib
import json
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ppa.sources.tables.text import DuckDbParser, TableSyntaxError, line_at, utf8_size_bound

AS_JSON = {b"ppa": b"json"}
"""The metadata of a field whose cells are kept as JSON text, since no Arrow type holds them all."""

_READ = """SELECT json::VARCHAR AS json FROM read_json_objects(
    $file, format = $format, maximum_object_size = $size, compression = 'uncompressed'
)"""
_USUAL_SIZE = 2**24
_NUMBERS = {"UBIGINT", "BIGINT", "HUGEINT", "DOUBLE"}
_LONG_INTEGER = r"(^|[\[,])-?\d{16,}($|[,\]])"
_SPACE = re.compile(r"\s*")

# Python writes half a surrogate pair where text was cut short, and DuckDB refuses the file for it.
_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\u(?=d[89a-f])", re.I)
_HIDDEN_ESCAPE = "\ufdd0\ufdd1"


def _find_fault(text: str, otherwise: str) -> TableSyntaxError:
    """The error for the line that DuckDB rejected, which counts records and not lines."""
    decoder, place = json.JSONDecoder(parse_int=str), 0
    try:
        while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            start = place
            row, place = decoder.raw_decode(text, place)
            if not isinstance(row, dict | list):
                return TableSyntaxError(line_at(text, start), "this is no JSON object. Correct it.")
    except json.JSONDecodeError as error:
        return TableSyntaxError(
            line_at(text, start) if text[start] == "{" else error.lineno,
            f"this is not valid JSON ({error.msg}, in line {error.lineno}). Correct it.",
        )
    except RecursionError:
        return TableSyntaxError(line_at(text, start), "this is nested too deeply. Correct it.")
    return TableSyntaxError(
        1, f'{otherwise}. Save an object for each row, such as {{"text": "..."}}.'
    )


class JsonRows:
    """The rows of one JSON file, kept as text from which columns are cut when they are needed."""

    def __init__(self, text: str, parser: DuckDbParser) -> None:
        self._parser, parsed = parser, text
        if re.search(r"\\u[dD][89a-fA-F]", text):
            parsed = _ESCAPE.sub(lambda found: found[1] or _HIDDEN_ESCAPE, text)
        self.is_array = bool(re.match(r"\s*\[", text))
        form = "array" if self.is_array else "unstructured"
        try:
            try:
                self._objects = parser.parse(_READ, parsed, format=form, size=_USUAL_SIZE)
            except ValueError:  # DuckDB's buffers are as large as the largest object it expects
                size = min(utf8_size_bound(parsed), 2**32 - 1)
                self._objects = parser.parse(_READ, parsed, format=form, size=size)
        except ValueError as error:
            raise _find_fault(text, str(error)) from None
        are_objects = pc.starts_with(self._objects[0], "{").fill_null(False)
        if (row := pc.index(are_objects, False).as_py()) >= 0:
            raise _find_fault(text, f"row {row + 1} is no JSON object")

    def __len__(self) -> int:
        return len(self._objects)

    def _select(self, expression: str, **parameters: str) -> pa.ChunkedArray:
        sql = f"SELECT {expression} FROM cells"
        return self._parser.query(sql, self._objects[0], **parameters)[0]

    def names(self) -> list[str]:
        """The keys of all rows, in the order of their first use."""
        return list(pc.unique(self._select("unnest(json_keys(cell))")).to_pylist())

    def is_one_document(self) -> bool:
        """Whether it is a single object with lists or objects in it, as COCO's annotations are."""
        if self.is_array or len(self) != 1:
            return False
        kinds = self._select("json_type(cell, '$.*')")[0].as_py()
        return not {"ARRAY", "OBJECT"}.isdisjoint(kinds)

    def row_that_repeats(self, name: str) -> int | None:
        """The number of the first row that has this key twice."""
        twice = "len(list_filter(json_keys(cell), lambda key: key = $name)) > 1"
        return pc.index(self._select(twice, name=name), True).as_py() + 1 or None

    def cells(self, name: str) -> pa.ChunkedArray:
        """A column as JSON text, with null for `null` and for a row that lacks the key."""
        pointer = "/" + name.replace("~", "~0").replace("/", "~1")
        return self._select("nullif(json_extract(cell, $key)::VARCHAR, 'null')", key=pointer)


def _sql_types(structures: Sequence[str], has_long_integers: bool) -> list[str]:
    """The types that may hold every value, by DuckDB's `json_structure` of each, best first."""
    if any("{" in structure for structure in structures):
        return []
    shapes = {(it.count("["), it.strip('[]"')) for it in structures}
    leaves = {leaf for _, leaf in shapes} - {"NULL"}
    depth = max((depth for depth, _ in shapes), default=0)
    if any(level != depth for level, leaf in shapes if leaf != "NULL"):
        return []
    if leaves in ({"VARCHAR"}, {"BOOLEAN"}):
        scalars = list(leaves)
    elif not leaves <= _NUMBERS or not leaves:
        scalars = []
    elif "DOUBLE" in leaves:
        scalars = [] if has_long_integers else ["DOUBLE"]
    else:
        scalars = ["BIGINT", "UBIGINT"]
    return [scalar + "[]" * depth for scalar in scalars]


def parse_json_column(
    name: str, cells: pa.ChunkedArray, parser: DuckDbParser
) -> tuple[pa.Field, pa.ChunkedArray]:
    """Convert a column of JSON text to the Arrow type that holds all its values, if one does."""
    if not pc.any(pc.match_substring(cells, _HIDDEN_ESCAPE)).as_py():
        query = "SELECT DISTINCT if(cell ^@ '{', '{', json_structure(cell)::VARCHAR) FROM cells"
        structures = parser.query(query, cells)[0].drop_null().to_pylist()
        long = pc.any(pc.match_substring_regex(cells, _LONG_INTEGER)).as_py()
        for kind in _sql_types(structures, long):
            value = "cell ->> '$'" if kind == "VARCHAR" else f"cell::JSON::{kind}"
            with contextlib.suppress(ValueError):
                column = parser.query(f"SELECT {value} FROM cells", cells)[0]
                return pa.field(name, column.type), column
    cells = pc.replace_substring(cells, _HIDDEN_ESCAPE, "\\u")
    return pa.field(name, cells.type, metadata=AS_JSON), cells
