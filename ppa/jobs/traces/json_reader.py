"""A trace file's events, one at a time, in memory that does not grow with the file."""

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
_decode = json.JSONDecoder(strict=False).raw_decode  # stack traces have raw control characters


class _JsonCursor:
    """It steps through the outer object and list. `json` reads each value in them."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._place, self._ended = file, "", 0, False

    def _more(self) -> bool:
        rest = self._text[self._place :]
        self._text, self._place = rest + self._file.read(max(_CHUNK_CHARS, len(rest))), 0
        self._ended = len(self._text) == len(rest)
        return not self._ended

    def peek(self) -> str:
        while True:
            self._place = _NEXT.match(self._text, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._text):
                return self._text[self._place]
            if not self._more():
                raise EOFError

    def skip(self) -> None:
        self._place += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._place)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not cut or len(self._text) > _LARGEST_VALUE:
                    raise
                if not self._more():
                    raise EOFError from None
                continue
            if len(self._text) - end > 2 or self._ended:  # else a number may go on
                self._place = end
                return value
            self._more()

    def items(self) -> Iterator[Any]:
        self.skip()
        while self.peek() != "]":
            yield self.value()
        self.skip()


def _events(cursor: _JsonCursor, path: Path, about: dict[str, Any]) -> Iterator[Any]:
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
                about[key] = cursor.value()
    else:
        raise InputError(f"{path} is not JSON. {_REMEDY}")


def read_events(path: Path, about: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The file's other keys are put in `about` as they pass."""
    try:
        with path.open("rb") as raw:
            source: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            cursor = _JsonCursor(io.TextIOWrapper(source, "utf-8-sig", "replace"))
            yield from (it for it in _events(cursor, path, about) if isinstance(it, dict))
    except EOFError:
        raise InputError(
            f"{path} is cut off. Copy it again, or let the profiler finish writing it."
        ) from None
    except (json.JSONDecodeError, RecursionError) as error:
        said = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{path} is not valid JSON: {said}. {_REMEDY}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"{path} can't be read: {os_error_text(error)}. Correct the path."
        ) from None
