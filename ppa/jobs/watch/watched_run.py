"""A watch's run in the results file: its options, its start and its end."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.errors import Error, InputError, os_error_text
from ppa.jobs.watch.diagnosis import Diagnosis, diagnose_job
from ppa.jobs.watch.rules.rule_set import RuleSet
from ppa.results.job_logs import ENDED_FILE, NODE_FILE
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord
from ppa.results.spool import RowSpool

_LOCK_TIMEOUT_S = 2.0
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECRET = re.compile(r"(?i)((?:token|secret|password|[_-]key)[= ])\S+|(://)[^/\s]*@")


@dataclass(frozen=True)
class WatchOptions:
    """The parsed options of `ppa watch`, apart from its rules."""

    db: Path
    interval_s: float
    patience_s: float
    operator_steps: int
    node: str | None
    quiet: bool
    pause_s: float

    def __post_init__(self) -> None:
        if self.interval_s < 0.05:
            raise InputError("--interval must be 50ms or more: the kernel counts in 10 ms ticks.")


class WatchedRun:
    """Saves the start and the end of a watched job as a run in the results file."""

    def __init__(self, options: WatchOptions, command: Sequence[str], rules: RuleSet) -> None:
        # The monotonic clock, which all of a machine's processes share.
        self.options, self.origin, metadata = options, time.monotonic(), machine.new_run_metadata()
        name = Path(next((word for word in command if word.endswith(".py")), command[0])).name
        shown = _SECRET.sub(r"\1\2***", shlex.join(command))
        saved = {"command": shown, "interval_s": options.interval_s, "settings": rules.settings}
        metadata |= {"host": options.node or metadata["host"], "cpus": machine.usable_cpus()}
        metadata |= {"name": name or "python", "options": json.dumps(saved)}
        self.record = BaseRunRecord(kind="watch", status="running", elapsed_s=0, **metadata)
        self.folder = RowSpool(options.db).folder / self.record.run_id

    def start(self) -> None:
        """Save the run as running, and make the folder that the job's processes write to."""
        db, record = self.options.db, self.record
        save_rows(db, record_rows(record.run_id, record))
        try:
            self.folder.mkdir(parents=True)
            (self.folder / NODE_FILE).write_text(record.host, "utf-8", "backslashreplace")
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            with contextlib.suppress(Error):
                save_rows(db, record_rows(record.run_id, replace(record, status="failed")))
            reason = os_error_text(error)
            raise InputError(f"{self.folder} can't be made: {reason}. Name another --db.") from None

    def finish(self, exit_status: int | None, rules: RuleSet) -> Diagnosis:
        """Save how the job ended. A negative status is a signal, and None means it vanished."""
        stopped = any(exit_status in (-it, 128 + it) for it in _INTERRUPTIONS)
        status: Any = "interrupted" if stopped else "finished" if exit_status == 0 else "failed"
        options = json.dumps(json.loads(self.record.options) | {"exit_status": exit_status})
        elapsed_s = time.monotonic() - self.origin
        record = replace(self.record, status=status, elapsed_s=elapsed_s, options=options)
        if self.folder.is_dir():
            (self.folder / ENDED_FILE).touch()
        save_rows(self.options.db, record_rows(record.run_id, record), _LOCK_TIMEOUT_S)
        return diagnose_job(self.options.db, record.run_id, rules, _LOCK_TIMEOUT_S).saved()
