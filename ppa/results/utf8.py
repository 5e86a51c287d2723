"""Escaping arguments, paths and host names that are not UTF-8, which DuckDB's text must be.

Python has a lone surrogate for each byte that is not UTF-8. That is spelled out, as `\\udce9`.
"""

import re
from typing import Any

_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")
_SPELLED = re.compile(r"\\(\\udc[89a-f][0-9a-f])|\\\\")


def escape_non_utf8(value: Any) -> Any:
    """The value, with any text in it made valid."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return list(map(escape_non_utf8, value)) if isinstance(value, list) else value


def escape_non_utf8_json(text: str) -> str:
    """Escape the lone surrogates in what `json.dumps` gives, since DuckDB refuses them."""
    return _ESCAPE.sub(lambda it: f"\\{it[1]}" if it[1] else it[0], text)


def unescape_non_utf8_json(text: str) -> str:
    """The inverse of `escape_non_utf8_json`, so that a path in it leads to its file again."""
    return _SPELLED.sub(lambda it: it[1] or it[0], text)
