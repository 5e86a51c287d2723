"""Connections to a results file.

DuckDB lets in one writer or any number of readers, so every connection is brief and waits its turn.
"""

import contextlib
import os
import random
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import duckdb
import tenacity

from ppa.errors import Error, InputError, os_error_text
from ppa.flags import database_path
from ppa.results import schema
from ppa.results.schema import Connection
from ppa.results.spool import RowSpool
from ppa.results.utf8 import escape_non_utf8

LOCK_TIMEOUT_S = 20.0
_LOCKED = re.compile("file handle conflict|lock on file|different configuration")
_NO_LOCKS = re.compile(
    "locks are not supported|No locks available|Function not implemented|lock on.*Invalid argument"
)
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large")
_SETTINGS = "SET autoinstall_known_extensions = false; SET python_enable_replacements = false"


class DatabaseBusyError(Error):
    """Another connection holds the results file."""


def relative_to_cwd(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def db_flag(db: Path) -> list[str]:
    """The `--db` flag with which a later command finds this file, if it needs one."""
    return [] if db == database_path(None) else ["--db", relative_to_cwd(str(db))]


def connect_in_memory() -> Connection:
    return duckdb.connect().execute(_SETTINGS)


def _open(path: Path, *, read_only: bool, draft: Path | None = None) -> Connection:
    """A connection to the results file, or to the `draft` that will become it."""
    if escape_non_utf8(str(path)) != str(path):
        raise InputError(
            f"{escape_non_utf8(str(path))} is a path that is not UTF-8, which DuckDB can't open. "
            "Name another with --db or $PPA_DB."
        )
    try:
        # Without the prefix, DuckDB would open a CSV or SQLite file as if it were a database.
        return duckdb.connect(f"duckdb:{draft or path}", read_only=read_only).execute(_SETTINGS)
    except duckdb.Error as error:
        if _NO_LOCKS.search(str(error)):
            raise InputError(
                f"{path} is on a file system without locks. Name a local one with --db or $PPA_DB."
            ) from None
        if _LOCKED.search(str(error)):
            raise DatabaseBusyError(
                f"{path} is held by another connection. Close that one, then try again."
            ) from error
        if "not a valid DuckDB" in str(error):
            raise _not_results_error(path) from None
        if _NO_ROOM.search(str(error)):
            raise _write_error(path, error) from None
        raise InputError(f"{path} can't be opened: {error}. Name another with --db.") from None


def _not_results_error(path: Path) -> InputError:
    return InputError(f"{path} is not a ppa results file. Name another with --db.")


def _no_results_error(path: Path) -> InputError:
    return InputError(f"{path} holds no results yet. Run `ppa profile`, or name another with --db.")


def _write_error(path: Path, error: Exception) -> Error:
    reason = os_error_text(error) if isinstance(error, OSError) else str(error).partition("\n")[0]
    if full := _NO_ROOM.search(reason):
        return Error(f"{path} can't be written: {full[0]}. Make room, or name another with --db.")
    return Error(f"{path} can't be written: {reason.rstrip('.')}. Name another with --db.")


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write to the results file or its spool into an error that says what to do."""
    try:
        yield
    except (OSError, duckdb.IOException, duckdb.FatalException) as error:
        raise _write_error(path, error) from None
    except duckdb.Error as error:  # such as that of a commit
        if not _NO_ROOM.search(str(error)):
            raise
        raise _write_error(path, error) from None


def _connect(path: Path, *, read_only: bool, patience_s: float) -> Connection:
    jitter = random.Random()  # tenacity's own jitter would draw from the user's global generator
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(DatabaseBusyError),
        stop=tenacity.stop_after_delay(patience_s),
        wait=lambda _: jitter.uniform(0.005, 0.03),
        reraise=True,
    )
    connection = retrying(_open, path, read_only=read_only)
    version = schema.schema_version(connection)
    if version is not None and version <= len(schema.MIGRATIONS):
        return connection
    # A database with nothing in it is as good as a new file.
    blank = version is None and not connection.execute("SHOW ALL TABLES").fetchall()
    if blank and not read_only:
        return connection
    connection.close()
    if version is None:
        raise _no_results_error(path) if blank else _not_results_error(path)
    raise InputError(
        f"{path} is from a newer release (format {version}; this one reads up to "
        f"{len(schema.MIGRATIONS)}). Upgrade ppa, or name another file with --db."
    )


def _is_new(path: Path) -> bool:
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


def _create(path: Path) -> None:
    """Create the file under another name and link it, so that nobody finds it without a schema."""
    if not os.access(path.parent, os.W_OK):
        raise InputError(
            f"{path.parent} is not a folder that can be written to. Name another --db."
        )
    draft = path.with_name(f".ppa-{uuid.uuid4().hex}.duckdb")
    try:
        with _open(path, read_only=False, draft=draft) as connection:
            schema.migrate(connection)
            connection.execute("CHECKPOINT")  # closing does too, but keeps quiet if that fails
        try:
            os.link(draft, path)
        except OSError:  # it exists by now, or the file system has no hard links
            if _is_new(path):
                draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
        draft.with_name(f"{draft.name}.wal").unlink(missing_ok=True)


@contextlib.contextmanager
def open_for_writing(path: Path, patience_s: float = LOCK_TIMEOUT_S) -> Iterator[Connection]:
    """Connect to the file, after creating or migrating it and moving in any spooled rows."""
    with explain_write_errors(path):
        if _is_new(path):
            _create(path)
        with _connect(path, read_only=False, patience_s=patience_s) as connection:
            schema.migrate(connection)
            RowSpool(path).drain(connection)
            yield connection


@contextlib.contextmanager
def open_for_reading(path: Path, patience_s: float = LOCK_TIMEOUT_S) -> Iterator[Connection]:
    """Connect without changing the file. An old schema or spooled rows get a copy in memory."""
    if _is_new(path):
        raise _no_results_error(path)
    with _connect(path, read_only=True, patience_s=patience_s) as connection:
        current = schema.schema_version(connection) == len(schema.MIGRATIONS)
        if current and not RowSpool(path).is_ahead_of(connection):
            yield connection
            return
        name = connection.execute("SELECT current_database()").fetchall()[0][0].replace('"', '""')
        connection.execute("ATTACH ':memory:' AS _copy (READ_WRITE)")
        connection.execute(f'COPY FROM DATABASE "{name}" TO _copy; USE _copy')
        schema.migrate(connection)
        RowSpool(path).replay(connection)
        yield connection
