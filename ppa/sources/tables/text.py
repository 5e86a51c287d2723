"""Decoding a CSV or JSON file's text, and the DuckDB connection that parses it."""

import contextlib
import functools
import json
import os
import tempfile
from typing import Any

import pyarrow as pa

from ppa.errors import InputError, ReadError, os_error_text
from ppa.storage.locations import storage_path
from ppa.storage.url import descriptor_path

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "arrow_large_buffer_size": True,
    "preserve_insertion_order": True,
    "temp_directory": "",
    "threads": 1,
}


class TableSyntaxError(ValueError):
    """A fault in a table's text, at a line. The message ends with the remedy."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"{line}: {message}")


def uncompressed_name(path: str) -> str:
    """The path without an ending such as `.gz`."""
    stem, ending = os.path.splitext(path)
    return stem if ending.lower() in COMPRESSIONS else path


def read_text(path: str, encoding: str | None) -> str:
    """The whole file, decompressed and decoded, without a byte-order mark.

    A mark of UTF-16 overrules `encoding`. DuckDB 2.0 is not left to do this: it misses a wrong
    gzip checksum, and reads neither bzip2 nor, without downloading an extension, cp1252.
    """
    data = storage_path(path).read_bytes()
    if compression := COMPRESSIONS.get(os.path.splitext(path)[1].lower()):
        try:
            data = pa.input_stream(pa.py_buffer(data), compression).read()
        except OSError as error:
            raise InputError(f"{path} is damaged: {error}. Copy it again.") from None
    if (marked := json.detect_encoding(data)) in ("utf-16", "utf-32"):  # else it only guesses
        encoding = marked
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or give the "
            "source its encoding, such as encoding: cp1252."
        ) from None


def line_at(text: str, offset: int) -> int:
    """The number of the line that holds this character."""
    return text.count("\n", 0, offset) + 1


def utf8_size_bound(text: str) -> int:
    """A number of bytes that is enough for this text, and so for its longest row."""
    return len(text) * (1 if text.isascii() else 4) + 1024


class DuckDbParser(contextlib.ExitStack):
    """One DuckDB connection for the files of a source, opened when the first needs it.

    DuckDB's threads end with the `with` block, so none is running when workers are forked.
    """

    @functools.cached_property
    def _connection(self) -> Any:
        import duckdb

        return self.enter_context(duckdb.connect(config=dict(_SETTINGS)))

    def query(self, sql: str, cells: pa.ChunkedArray | None = None, **parameters: Any) -> pa.Table:
        """Run a query, which may read `cell FROM cells`. Raises `ValueError` for bad data."""
        import duckdb

        try:
            if cells is not None:
                self._connection.register("cells", pa.table({"cell": cells}))
            return self._connection.sql(sql, params=parameters).to_arrow_table()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.Error as error:
            raise ValueError(str(error).partition("\n")[0]) from None

    def parse(self, sql: str, *texts: str, **parameters: Any) -> pa.Table:
        """The result of a query in which `$file` holds these texts, one after the other.

        DuckDB gets a copy, since it would take a user's path for a glob, and a URL for a reason to
        load an extension.
        """
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(text.encode() for text in texts)
                file.seek(0)
            except OSError as error:
                raise ReadError(
                    f"a table can't be copied to {tempfile.gettempdir()}: {os_error_text(error)}. "
                    "Set TMPDIR to a folder with room."
                ) from None
            return self.query(sql, file=descriptor_path(file), **parameters)
