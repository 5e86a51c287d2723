"""Saving a profile to the results file as it runs, with its status however it ends."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.options import ProfileOptions
from ppa.results import database, schema
from ppa.results.recorder import SAVE_TIMEOUT_S, record_rows, save_ending, save_rows
from ppa.results.records import ProfileRunRecord, RunStatus, TableRecord
from ppa.results.run import Run
from ppa.results.spool import upsert_in_transaction

_LAST_PATIENCE_S = 2.0


class ProfileRunLog:
    """Saves a profile's records, with a copy in memory to read while the results file is locked."""

    def __init__(self, db: Path, kind: str, pipeline: Pipeline, options: ProfileOptions) -> None:
        self._db, self._started = db, time.monotonic()
        self._about = ProfileRunRecord(
            kind=kind,
            name=pipeline.name,
            status="running",
            elapsed_s=0.0,
            spec=json.dumps(pipeline.to_dict()),
            spec_path=pipeline.spec_path,
            data_path=pipeline.data_path,
            fingerprint=pipeline.fingerprint(),
            options=json.dumps(asdict(options)),
            cpus_limit=options.cpus,
            disk_limit=options.disk_bytes_per_s,
            cpus=options.cores,
            **machine.new_run_metadata(),
        )
        save_rows(db, [])  # refuses an unusable file before any work is done
        self._memory = database.connect_in_memory()
        schema.migrate(self._memory)

    def close(self) -> None:
        """Drop the copy. A DataLoader's forked worker crashes if it collects one left open."""
        self._memory.close()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def save(self, *records: TableRecord, patience_s: float = SAVE_TIMEOUT_S) -> None:
        upsert_in_transaction(self._memory, rows := record_rows(self._about.run_id, *records))
        save_rows(self._db, rows, patience_s)

    def read(self) -> Run:
        """The run as it has been saved so far."""
        return Run.read(self._memory, self._about.run_id, self._db)

    @contextlib.contextmanager
    def running(self, *records: TableRecord, **known: Any) -> Iterator[None]:
        """Save the run with what is now `known` of it, and at the end with how it ended."""
        self._about = replace(self._about, elapsed_s=self.elapsed_s, **known)
        with save_ending(self._end):
            self.save(self._about, *records)
            yield

    def _end(self, status: RunStatus) -> None:
        ended = replace(self._about, status=status, elapsed_s=self.elapsed_s)
        self.save(ended, patience_s=_LAST_PATIENCE_S)
