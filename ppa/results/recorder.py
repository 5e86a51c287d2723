"""Writers that save a run as it goes. A locked file never loses a row or stalls the run."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppa.machine import new_run_metadata, usable_cpus
from ppa.results import database, schema
from ppa.results.records import BaseRunRecord, TableRecord
from ppa.results.run import Run
from ppa.results.spool import RowSpool, TableRows, upsert_in_transaction
from ppa.tabular import Row

_SAVE_TIMEOUT_S = 0.05
_Rows = Iterable[Mapping[str, Any]]


def record_rows(run_id: str, *records: TableRecord) -> TableRows:
    return [(record.table, {"run_id": run_id, **record.row()}) for record in records]


def save_rows(path: Path, rows: TableRows, patience_s: float = _SAVE_TIMEOUT_S) -> None:
    """Save rows in the results file, or in its spool if the file stays locked."""
    try:
        with database.open_for_writing(path, patience_s) as connection:
            upsert_in_transaction(connection, rows)
    except database.DatabaseBusyError:
        if rows:
            with database.explain_write_errors(path):
                RowSpool(path).add(rows)


class RunWriter:
    """Saves a run of `scale`, `forecast`, `calibrate` or `learn`, as plain rows by table."""

    def __init__(self, path: Path, kind: str) -> None:
        self._path, self._started = path, time.monotonic()
        self._about: Row = {**new_run_metadata(), "kind": kind}
        self.run_id: str = self._about["run_id"]
        save_rows(path, [])  # refuses an unusable file before any work is done

    def save(self, name: str, options: object, status: Any = "finished", **tables: _Rows) -> None:
        """Save the run's own row, and add the given rows to their tables."""
        about: Row = dict(self._about, elapsed_s=time.monotonic() - self._started, status=status)
        run = BaseRunRecord(name=name, options=json.dumps(options), cpus=usable_cpus(), **about)
        own = {"run_id": self.run_id}
        added = [(table, own | dict(row)) for table, rows in tables.items() for row in rows]
        save_rows(self._path, [*record_rows(self.run_id, run), *added])

    @contextlib.contextmanager
    def ending(self, name: str, options: object) -> Iterator[dict[str, Any]]:
        """Save the run as running, then as the block ends, with the tables in the dict yielded."""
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
    """Saves a profile's records, with a copy in memory to read while the file is locked."""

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
