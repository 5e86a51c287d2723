"""Inserting rows, and the spool in which they wait while the results file is locked."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ppa.results.job_logs import JobLogs
from ppa.results.schema import Connection, transaction
from ppa.results.utf8 import escape_non_utf8, escape_non_utf8_json

_TableRow = tuple[str, Mapping[str, Any]]
TableRows = list[_TableRow]
"""Rows, each with the name of its table."""
_JSON_COLUMNS = {("_runs", "options"), ("_runs", "spec")}


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def upsert_rows(connection: Connection, rows: Iterable[_TableRow]) -> None:
    """Insert rows. Each replaces any with its key, so inserting one twice does no harm."""
    for table, row in rows:
        columns, marks = ", ".join(map(_quote, row)), ", ".join("?" * len(row))
        statement = f"INSERT OR REPLACE INTO {_quote(table)} ({columns}) VALUES ({marks})"
        values = [
            escape_non_utf8_json(value) if value and (table, name) in _JSON_COLUMNS else value
            for name, value in row.items()
        ]
        connection.execute(statement, escape_non_utf8(values))


def upsert_in_transaction(connection: Connection, rows: TableRows) -> None:
    with transaction(connection):
        upsert_rows(connection, rows)


class RowSpool:
    """The folder `FILE.spool`, where rows wait until a writer moves them into the results file.

    It has a JSON file for each save that found the file locked, and the logs of watched jobs.
    """

    def __init__(self, database: Path) -> None:
        self.folder = database.with_name(database.name + ".spool")
        self._job_logs = JobLogs(self.folder)

    def waiting(self) -> list[Path]:
        return sorted(self.folder.glob("*.json"))

    def add(self, rows: TableRows) -> None:
        partial = self.folder / f"{time.time_ns():020d}-{os.getpid()}.partial"
        try:
            while not partial.exists():
                self.folder.mkdir(exist_ok=True)
                # A writer may just have removed the empty folder.
                with contextlib.suppress(FileNotFoundError), partial.open("w") as file:
                    json.dump(rows, file)
                    file.flush()
                    os.fsync(file.fileno())  # NFS reports a full disk only now
            partial.rename(partial.with_suffix(".json"))
        finally:
            partial.unlink(missing_ok=True)

    def is_ahead_of(self, connection: Connection) -> bool:
        """Whether the spool has rows that the database lacks."""
        return bool(self.waiting()) or self._job_logs.are_ahead_of(connection)

    def replay(self, connection: Connection) -> None:
        """Copy the rows into the database, and leave them in the spool."""
        for entry in self.waiting():
            upsert_in_transaction(connection, json.loads(entry.read_text()))
        self._job_logs.replay(connection)

    def drain(self, connection: Connection) -> None:
        """Move the rows into the file. Only the holder of its write lock may call this."""
        for entry in self.waiting():
            upsert_in_transaction(connection, json.loads(entry.read_text()))
            entry.unlink()
        self._job_logs.drain(connection)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
