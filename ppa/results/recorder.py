"""Saving a run as it goes. A held lock never loses a row or stalls the run."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.results import database, schema
from ppa.results.records import BaseRunRecord, TableRecord
from ppa.results.run import Run
from ppa.results.spool import RowSpool, TableRows, upsert_in_transaction

_SAVE_TIMEOUT_S = 0.05


def record_rows(run_id: str, *records: TableRecord) -> TableRows:
    return [(record.table, {"run_id": run_id, **record.row()}) for record in records]


def save_rows(path: Path, rows: TableRows, patience_s: float = _SAVE_TIMEOUT_S) -> None:
    try:
        with database.open_for_writing(path, patience_s) as connection:
            upsert_in_transaction(connection, rows)
    except database.DatabaseBusyError:
        if rows:
            with database.explain_write_errors(path):
                RowSpool(path).add(rows)


class RunWriter:
    """A run that is saved as rows of plain tables. Saving again adds to it."""

    def __init__(self, path: Path, kind: str) -> None:
        self._path, self._kind, self._started = path, kind, time.monotonic()
        self._about = machine.new_run_metadata()
        self.run_id: str = self._about["run_id"]
        save_rows(path, [])  # refuses an unusable file before any work is done

    def save(
        self, name: str, options: object, status: Any = "finished",
        **tables: Iterable[Mapping[str, Any]],
    ) -> None:  # fmt: skip
        about = BaseRunRecord(
            kind=self._kind, name=name, status=status, options=json.dumps(options),
            elapsed_s=time.monotonic() - self._started, cpus=machine.usable_cpus(), **self._about,
        )  # fmt: skip
        own = {"run_id": self.run_id}
        kept = [(table, own | dict(row)) for table, rows in tables.items() for row in rows]
        save_rows(self._path, [*record_rows(self.run_id, about), *kept])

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


class ProfileWriter:
    """Also keeps the run in memory, so that it can be read whoever holds the file."""

    def __init__(self, path: Path, run_id: str) -> None:
        self._path, self._run_id = path, run_id
        save_rows(path, [])  # refuses an unusable file before any work is done
        self._memory = database.connect_in_memory()
        schema.migrate(self._memory)

    def save(self, *records: TableRecord, patience_s: float = _SAVE_TIMEOUT_S) -> None:
        upsert_in_transaction(self._memory, rows := record_rows(self._run_id, *records))
        save_rows(self._path, rows, patience_s)

    def run(self) -> Run:
        return Run.read(self._memory, self._run_id, self._path)
