"""Saving a run to the results file as it goes. A lock never loses a row or stalls the run."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppa.machine import new_run_metadata, usable_cpus
from ppa.results import database
from ppa.results.records import BaseRunRecord, RunStatus, TableRecord
from ppa.results.spool import RowSpool, TableRows, upsert_in_transaction
from ppa.tabular import Row

SAVE_TIMEOUT_S = 0.05
_Rows = Iterable[Mapping[str, Any]]


def record_rows(run_id: str, *records: TableRecord) -> TableRows:
    return [(record.table, {"run_id": run_id, **asdict(record)}) for record in records]


def save_rows(path: Path, rows: TableRows, patience_s: float = SAVE_TIMEOUT_S) -> None:
    """Save rows in the results file, or in its spool if the file stays locked."""
    try:
        with database.open_for_writing(path, patience_s) as connection:
            upsert_in_transaction(connection, rows)
    except database.DatabaseBusyError:
        if rows:
            with database.explain_write_errors(path):
                RowSpool(path).add(rows)


@contextlib.contextmanager
def save_ending(save: Callable[[RunStatus], None]) -> Iterator[None]:
    """Call `save` with the status in which the block ends, however it ends."""
    status: RunStatus = "failed"
    try:
        yield
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        save(status)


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
        tables: dict[str, Any] = {}
        self.save(name, options, "running")
        with save_ending(lambda status: self.save(name, options, status, **tables)):
            yield tables
