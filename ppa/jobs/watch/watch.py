"""Watching a command, or a `with` block of this process."""

import contextlib
import json
import multiprocessing
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import cloudpickle

from ppa import machine
from ppa.errors import InputError, os_error_text
from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.jobs.watch.hooks import installer
from ppa.jobs.watch.rules.rule_set import RuleSet
from ppa.jobs.watch.signals import forwarding_signals
from ppa.jobs.watch.watched_run import WatchedRun, WatchOptions
from ppa.wording import spell_command

_STARTUP = Path(__file__).parent / "startup"
_WATCHER_EXIT_S = 20


class Watch:
    """A recording of a training job, given as a command to `run` or as a `with` block.

    `diagnosis` is set once the job has ended, unless saving failed, which is then reported.
    """

    def __init__(
        self, options: WatchOptions, rules: RuleSet, report: Callable[[Diagnosis | str], None]
    ) -> None:
        self._options, self._rules, self._report = options, rules, report
        self._watcher: subprocess.Popen[bytes] | None = None
        self.run_id = ""
        self.exit_status: int | None = None  # a command's; negative if a signal ended it
        self.diagnosis: Diagnosis | None = None

    def __str__(self) -> str:
        return str(self.diagnosis or "This watch has no summary, since its job has not ended.")

    def _begin(self, command: Sequence[str]) -> dict[str, str]:
        """Save the run, and return the variables that make Python processes record their steps."""
        try:
            self._pickled_rules = cloudpickle.dumps(self._rules.rules)
        except (pickle.PicklingError, TypeError) as error:
            message = f"a rule can't be sent to the watcher: {error}. Simplify it."
            raise InputError(message) from None
        self._run = run = WatchedRun(self._options, command, self._rules)
        run.start()
        self.run_id, steps = run.record.run_id, self._options.operator_steps
        settings = {"folder": str(run.folder), "origin": run.origin, "operators": steps}
        settings["pause_s"] = self._options.pause_s
        path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        return {"PPA_WATCH": json.dumps(settings), "PYTHONPATH": path}

    def _start_watcher(self, pid: int) -> None:
        command = [sys.executable, "-P", "-m", "ppa.jobs.watch.watcher"]
        env = os.environ | dict.fromkeys(machine.THREAD_POOL_VARIABLES, "1")
        theirs, self._pipe = multiprocessing.Pipe(duplex=False)
        try:
            with theirs:
                self._watcher = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=2, env=env, start_new_session=True
                )
            self._pipe.send(
                (self._run, os.getpid(), pid, self._pickled_rules, self._rules.settings)
            )
        except OSError as error:
            self._report(f"system use is not recorded: {os_error_text(error)}.")

    def _end(self, exit_status: int) -> None:
        """Stop the watcher and save the run. No fault here may change how the job ends."""
        try:
            if watcher := self._watcher:
                with contextlib.suppress(subprocess.TimeoutExpired, OSError), self._pipe:
                    self._pipe.send(None)
                    watcher.wait(_WATCHER_EXIT_S)
                watcher.kill()
                if watcher.wait():
                    self._report("the watcher ended early, so some system use is missing.")
            self.diagnosis = self._run.finish(exit_status, self._rules)
            self._report(self.diagnosis)
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(OSError):
                again = spell_command("ppa", "diagnose", self.run_id, "--db", str(self._options.db))
                self._report(f"{str(error) or 'Interrupted.'} The record is kept. Run: {again}")

    def run(self, words: Sequence[str | os.PathLike[str]] | str) -> Self:
        """Run a command to its end, and record it."""
        command = shlex.split(words) if isinstance(words, str) else list(map(str, words))
        if not command:
            raise InputError("name the job's command, as in `ppa watch -- python train.py`.")
        if not shutil.which(command[0]):
            remedy = "Put python before it." if command[0].endswith(".py") else "Check its name."
            raise InputError(f"{command[0]} is not a program that can be run. {remedy}")
        environment, jobs = os.environ | self._begin(command), list[subprocess.Popen[bytes]]()
        with forwarding_signals(jobs):
            try:
                jobs.append(subprocess.Popen(command, env=environment, close_fds=False))
            except OSError as error:
                self._run.finish(126, self._rules)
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._end(0 if clean else -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _restore(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value
