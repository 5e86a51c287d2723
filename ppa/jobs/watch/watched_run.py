"""What the command and the watcher's process both know of a watch, and how either ends it."""

import json
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppa.jobs.watch.diagnosis import Diagnosis, diagnose_job
from ppa.jobs.watch.rules.rule_set import RuleSet
from ppa.results.job_logs import ENDED_FILE
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord
from ppa.results.spool import RowSpool

_LAST_PATIENCE_S = 2.0
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class WatchedRun:
    db: Path
    about: BaseRunRecord
    origin: float
    """The run's start on the monotonic clock, which all of a machine's processes share."""
    interval_s: float
    patience_s: float
    quiet: bool

    @property
    def folder(self) -> Path:
        return RowSpool(self.db).folder / self.about.run_id

    def finish(self, exit_status: int | None, book: RuleSet) -> Diagnosis:
        """A negative status is a signal's, and None is that of a job that vanished."""
        stopped = any(exit_status in (-it, 128 + it) for it in _INTERRUPTIONS)
        status: Any = "interrupted" if stopped else "finished" if exit_status == 0 else "failed"
        options = json.dumps(json.loads(self.about.options) | {"exit_status": exit_status})
        elapsed_s = time.monotonic() - self.origin
        about = replace(self.about, status=status, elapsed_s=elapsed_s, options=options)
        if self.folder.is_dir():
            (self.folder / ENDED_FILE).touch()
        save_rows(self.db, record_rows(about.run_id, about), _LAST_PATIENCE_S)
        return diagnose_job(self.db, about.run_id, book, patience_s=_LAST_PATIENCE_S).saved()
