"""Saving a run as it goes. A held lock never loses a row or stalls the run."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.results import database, schema
from ppa.results.records import JobRecord, Record
from ppa.results.run import Run
from ppa.results.spool import Rows, Spool, insert

_PATIENCE_S = 0.05


def rows_of(run_id: str, *records: Record) -> Rows:
    return [(record.table, {"run_id": run_id, **record.row()}) for record in records]


def save(path: Path, rows: Rows, patience_s: float = _PATIENCE_S) -> None:
    try:
        with database.writing(path, patience_s) as connection:
            insert(connection, rows)
    except database.BusyError:
        if rows:
            with database.write_errors(path):
                Spool(path).add(rows)


class Entry:
    """A run that is saved as rows of plain tables. Saving again adds to it."""

    def __init__(self, path: Path, kind: str) -> None:
        self._path, self._kind, self._started = path, kind, time.monotonic()
        self._about = machine.here_and_now()
        self.run_id: str = self._about["run_id"]
        save(path, [])  # refuses an unusable file before any work is done

    def save(
        self, name: str, options: object, status: Any = "finished",
        **tables: Iterable[Mapping[str, Any]],
    ) -> None:  # fmt: skip
        about = JobRecord(
            kind=self._kind, name=name, status=status, options=json.dumps(options),
            elapsed_s=time.monotonic() - self._started, cpus=machine.usable_cpus(), **self._about,
        )  # fmt: skip
        own = {"run_id": self.run_id}
        kept = [(table, own | dict(row)) for table, rows in tables.items() for row in rows]
        save(self._path, [*rows_of(self.run_id, about), *kept])

    @contextlib.contextmanager
    def ending(self, name: str, options: object) -> Iterator[dict[str, Any]]:
        """Save how the block ends, with the tables that are by then in what it is given."""
        status, tables = "failed", dict[str, Any]()
        self.save(name, options, "running")
        try:
            yield tables
            status = "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            self.save(name, options, status, **tables)


class Recorder:
    """Also keeps the run in memory, so that it can be read whoever holds the file."""

    def __init__(self, path: Path, run_id: str) -> None:
        self._path, self._run_id = path, run_id
        save(path, [])  # refuses an unusable file before any work is done
        self._memory = database.in_memory()
        schema.migrate(self._memory)

    def save(self, *records: Record, patience_s: float = _PATIENCE_S) -> None:
        insert(self._memory, rows := rows_of(self._run_id, *records))
        save(self._path, rows, patience_s)

    def run(self) -> Run:
        return Run.read(self._memory, self._run_id, self._path)
