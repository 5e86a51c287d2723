"""Streaming a trace file's JSON events, in memory that does not grow with the file.

ijson is no faster on real traces, and needs a second pass for the keys beside the events. It also
refuses raw control characters, which torch's stack traces have, and bytes that are not UTF-8.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ppa.errors import InputError, os_error_text

_CHUNK_CHARS, _LARGEST_VALUE = 2**20, 2**27
_REMEDY = "Give a file from torch.profiler's export_chrome_trace."
_NEXT = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class _JsonCursor:
    """Steps through a JSON file's outer object and list, and lets `json` read each value."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._position, self._ended = file, "", 0, False

    def _more(self) -> bool:
        rest = self._text[self._position :]
        self._text, self._position = rest + self._file.read(max(_CHUNK_CHARS, len(rest))), 0
        self._ended = len(self._text) == len(rest)
        return not self._ended

    def peek(self) -> str:
        while True:
            self._position = _NEXT.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._more():
                raise EOFError

    def skip(self) -> None:
        self._position += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not cut or len(self._text) > _LARGEST_VALUE:
                    raise
                if not self._more():
                    raise EOFError from None
                continue
            if len(self._text) - end > 2 or self._ended:  # else a number may go on
                self._position = end
                return value
            self._more()

    def items(self) -> Iterator[Any]:
        self.skip()
        while self.peek() != "]":
            yield self.value()
        self.skip()


def _events(cursor: _JsonCursor, path: Path, metadata: dict[str, Any]) -> Iterator[Any]:
    try:
        opening = cursor.peek()
    except EOFError as error:
        if error.args:  # gzip's
            raise
        raise InputError(f"{path} is empty. {_REMEDY}") from None
    if opening == "[":
        yield from cursor.items()
    elif opening == "{":
        cursor.skip()
        while cursor.peek() != "}":
            if (key := str(cursor.value())) == "traceEvents" and cursor.peek() == "[":
                yield from cursor.items()
            else:
                metadata[key] = cursor.value()
    else:
        raise InputError(f"{path} is not JSON. {_REMEDY}")


def read_events(path: Path, metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a plain or gzipped trace's events, and put its other keys in `metadata`."""
    try:
        with path.open("rb") as raw:
            source: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            cursor = _JsonCursor(io.TextIOWrapper(source, "utf-8-sig", "replace"))
            yield from (it for it in _events(cursor, path, metadata) if isinstance(it, dict))
    except EOFError:
        raise InputError(
            f"{path} is cut off. Copy it again, or let the profiler finish writing it."
        ) from None
    except (json.JSONDecodeError, RecursionError) as error:
        reason = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{path} is not valid JSON: {reason}. {_REMEDY}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"{path} can't be read: {os_error_text(error)}. Correct the path."
        ) from None
