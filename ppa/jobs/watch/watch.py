"""Watching a command, or a block of this process."""

import contextlib
import json
import multiprocessing
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Self

import cloudpickle

from ppa import flags, machine
from ppa.errors import Error, InputError, os_error_text
from ppa.flags import Quantity
from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.jobs.watch.hooks import installer
from ppa.jobs.watch.rules.rule_set import Rules, RuleSet, Thresholds
from ppa.jobs.watch.signals import forwarding_signals
from ppa.jobs.watch.watched_run import WatchedRun
from ppa.results.job_logs import NODE_FILE
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord
from ppa.units import parse_time

_STARTUP = Path(__file__).parent / "startup"
_WATCHER_EXIT_S, _MIN_INTERVAL_S = 20, 0.05
_SECRET = re.compile(r"(?i)((?:token|secret|password|[_-]key)[= ])\S+|(://)[^/\s]*@")


@dataclass(frozen=True)
class WatchOptions:
    db: Path
    book: RuleSet
    interval_s: float
    patience_s: float
    operators: int
    node: str | None
    quiet: bool

    @classmethod
    def of(
        cls, db: Path, interval: Quantity, patience: Quantity, operators: Quantity | None,
        settings: Thresholds, rules: Rules, node: str | None, quiet: bool,
    ) -> Self:  # fmt: skip
        if (interval_s := flags.parse_value("--interval", parse_time, interval)) < _MIN_INTERVAL_S:
            raise InputError("--interval must be 50ms or more: the kernel counts in 10 ms ticks.")
        patience_s = flags.parse_value("--patience", parse_time, patience)
        steps = flags.parse_count("--operators", operators) if operators else 0
        return cls(db, RuleSet.of(rules, settings), interval_s, patience_s, steps, node, quiet)


class Watch:
    """`diagnosis` is there once it has ended, unless saving failed, which is then reported."""

    def __init__(self, wishes: WatchOptions, tell: Callable[[Diagnosis | str], None]) -> None:
        self._wishes, self._tell = wishes, tell
        self._watcher: subprocess.Popen[bytes] | None = None
        self.run_id = ""
        self.exit_status: int | None = None
        """A command's. It is negative if a signal ended it."""
        self.diagnosis: Diagnosis | None = None

    def _begin(self, command: Sequence[str]) -> dict[str, str]:
        """Saves the run, and gives the environment that makes Python processes record."""
        wishes, here, origin = self._wishes, machine.new_run_metadata(), time.monotonic()
        try:
            self._rules = cloudpickle.dumps(wishes.book.rules)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"a rule can't be sent to the watcher: {error}. Simplify it."
            ) from None
        here["host"] = wishes.node or here["host"]
        options = {
            "command": _SECRET.sub(r"\1\2***", shlex.join(command)),
            "interval_s": wishes.interval_s,
            "settings": wishes.book.settings,
        }
        name = next((word for word in command if word.endswith(".py")), command[0])
        about = BaseRunRecord(
            kind="watch", name=Path(name).name or "python", status="running", elapsed_s=0,
            options=json.dumps(options), cpus=machine.usable_cpus(),
            **here,
        )  # fmt: skip
        self._plan = plan = WatchedRun(
            wishes.db, about, origin, wishes.interval_s, wishes.patience_s, wishes.quiet
        )
        save_rows(plan.db, record_rows(about.run_id, about))
        try:
            os.makedirs(plan.folder)
            (plan.folder / NODE_FILE).write_text(about.row()["host"], "utf-8")
        except OSError as error:
            shutil.rmtree(plan.folder, ignore_errors=True)
            with contextlib.suppress(Error):
                save_rows(plan.db, record_rows(about.run_id, replace(about, status="failed")))
            raise InputError(
                f"{plan.folder} can't be made: {os_error_text(error)}. Name another --db."
            ) from None
        self.run_id = about.run_id
        settings = {"folder": str(plan.folder), "origin": origin, "operators": wishes.operators}
        path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        return {"PPA_WATCH": json.dumps(settings), "PYTHONPATH": path}

    def _start_watcher(self, pid: int) -> None:
        orders = self._plan, os.getpid(), pid, self._rules, self._wishes.book.settings
        environment = os.environ | dict.fromkeys(machine.THREAD_POOL_VARIABLES, "1")
        theirs, self._orders = multiprocessing.Pipe(duplex=False)
        try:
            with theirs:
                self._watcher = subprocess.Popen(
                    [sys.executable, "-P", "-m", "ppa.jobs.watch.watcher"], stdin=theirs.fileno(),
                    stdout=2, env=environment, start_new_session=True,
                )  # fmt: skip
            self._orders.send(orders)
        except OSError as error:
            self._tell(f"system use is not recorded: {os_error_text(error)}.")

    def _end(self, exit_status: int) -> None:
        """Nothing that goes wrong here may change how the job ends."""
        try:
            if watcher := self._watcher:
                with contextlib.suppress(subprocess.TimeoutExpired, OSError), self._orders:
                    self._orders.send(None)
                    watcher.wait(_WATCHER_EXIT_S)
                watcher.kill()
                if watcher.wait():
                    self._tell("the watcher ended early, so some system use is missing.")
            self.diagnosis = self._plan.finish(exit_status, self._wishes.book)
            self._tell(self.diagnosis)
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(OSError):
                again = f"ppa diagnose {self.run_id} --db {shlex.quote(str(self._plan.db))}"
                self._tell(f"{str(error) or 'Interrupted.'} The record is kept. Run: {again}")

    def run(self, words: Sequence[str | os.PathLike[str]] | str) -> Self:
        command = shlex.split(words) if isinstance(words, str) else list(map(str, words))
        if not command:
            raise InputError("name the job's command, as in: ppa watch -- python train.py")
        if not shutil.which(command[0]):
            remedy = "Put python before it." if command[0].endswith(".py") else "Check its name."
            raise InputError(f"{command[0]} is not a program that can be run. {remedy}")
        environment, jobs = os.environ | self._begin(command), list[subprocess.Popen[bytes]]()
        with forwarding_signals(jobs):
            try:
                jobs.append(subprocess.Popen(command, env=environment, close_fds=False))
            except OSError as error:
                self._plan.finish(126, self._wishes.book)
                raise InputError(f"{command[0]} can't be run: {os_error_text(error)}.") from None
            self._start_watcher(jobs[0].pid)
            self.exit_status = jobs[0].wait()
        self._end(self.exit_status)
        return self

    def __enter__(self) -> Self:
        environment, self._undo = self._begin(sys.argv or ["python"]), contextlib.ExitStack()
        self._start_watcher(os.getpid())
        for name, value in environment.items():  # for the ranks that it may spawn
            self._undo.callback(_restore, name, os.environ.get(name))
            os.environ[name] = value
        self._undo.callback(installer.install(environment["PPA_WATCH"]).remove)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._undo.close()
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._end(0 if clean else -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _restore(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value
