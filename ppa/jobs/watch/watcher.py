"""The process that takes readings and runs the rules beside a job, and outlives its crash."""

import contextlib
import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ppa import machine
from ppa.jobs.watch.hooks.jsonl_writer import SEGMENT_BYTES, JsonlWriter
from ppa.jobs.watch.live_rules import LiveRules
from ppa.jobs.watch.rules.rule_set import BUILT_IN_RULES, RuleSet
from ppa.jobs.watch.system_monitor import SystemMonitor
from ppa.jobs.watch.watched_run import WatchedRun
from ppa.results.job_logs import log_table_name
from ppa.results.recorder import save_rows

_SEGMENTED = ("_steps", "_readings")


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"ppa: {text}\n".encode(errors="replace"))


class Watcher:
    """The watcher process's periodic work: system readings, live alerts and saving rows."""

    def __init__(self, run: WatchedRun, job: psutil.Process, rules: RuleSet) -> None:
        self._run, self._system, folder = run, SystemMonitor(job, run.origin), str(run.folder)
        self._readings, self._alerts = (JsonlWriter(folder, it) for it in ("_readings", "_alerts"))
        node = {"cpus": machine.usable_cpus(), "gpus": self._system.gpus.uuids}
        JsonlWriter(folder, "_nodes").add(node)
        node["node"] = run.record.host
        self._live = LiveRules(run.folder, node, rules, run.options.patience_s)
        self._evaluated_s, self._faults = 0.0, set[str]()

    def tick(self) -> None:
        self._try("system use is not recorded", self._read)
        now_s = time.monotonic() - self._run.origin
        if now_s - self._evaluated_s >= self._run.options.patience_s:
            self._evaluated_s = now_s
            self._try("the rules are not run live", lambda: self._alert(now_s))
            self._try("rows stay in the spool for now", self._drain)

    def _try(self, loss: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if loss not in self._faults:
                self._faults.add(loss)
                _warn(f"{loss}: {error!r}")

    def _read(self) -> None:
        self._live.add_reading(reading := self._system.read())
        self._readings.add(reading)

    def _alert(self, now_s: float) -> None:
        for it in self._live.alerts(now_s):
            self._alerts.add({"at_s": round(now_s, 1), "rule": it.rule, "message": it.message})
            if not self._run.options.quiet:
                _warn(f"{it.rule}: {it.message} {it.remedy or ''}")

    def _drain(self) -> None:
        logs = (it for it in self._run.folder.iterdir() if log_table_name(it) in _SEGMENTED)
        if any(file.stat().st_size >= SEGMENT_BYTES for file in logs):
            save_rows(self._run.options.db, [])


def _is_alive(job: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return job.is_running() and job.status() != psutil.STATUS_ZOMBIE
    return False


def _load_rules(pickled: bytes, settings: Any) -> RuleSet:
    try:
        return RuleSet(pickle.loads(pickled), settings)
    except Exception as error:
        _warn(f"your own rules are run only at the end: {error!r}")
        return RuleSet(BUILT_IN_RULES, settings)


def main() -> None:
    """Watch the job that is described on standard input, until a second message comes."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals all of a job's processes
    pipe = Connection(0, writable=False)
    run, parent, pid, pickled_rules, settings = pipe.recv()
    try:
        job = psutil.Process(pid)
    except psutil.NoSuchProcess:  # it has ended already
        job = psutil.Process()
    rules, interval_s = _load_rules(pickled_rules, settings), run.options.interval_s
    watcher = Watcher(run, job, rules)
    inputs, due = [pipe], time.monotonic() + interval_s
    while os.getppid() == parent or (job.pid == pid and _is_alive(job)):
        if not select.select(inputs, [], [], max(due - time.monotonic(), 0))[0]:
            watcher.tick()
            due = max(due + interval_s, time.monotonic() + interval_s / 2)
            continue
        with contextlib.suppress(EOFError):
            pipe.recv()
            return
        inputs = []  # the parent has died
    run.finish(None, rules)


if __name__ == "__main__":
    main()
