"""Following a job as it runs, in memory that does not grow."""

import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ppa.jobs.timeline import PHASES, JobTimeline, NodeTimeline, step_records
from ppa.jobs.watch.rules.rule_set import RuleSet
from ppa.results.job_logs import log_table_name, read_complete_lines
from ppa.results.records import Finding
from ppa.tabular import Row

_MIN_WINDOW_S, _MAX_STEPS, _OLDER_READINGS = 60, 4096, 256


class LiveRules:
    def __init__(self, folder: Path, node: Row, book: RuleSet, patience_s: float) -> None:
        self._folder, self._node, self._book, self._patience_s = folder, node, book, patience_s
        self._window_s = max(_MIN_WINDOW_S, 6 * patience_s)
        self._read: dict[Path, int] = {}
        self._ranks: dict[int, Row] = {}
        self._first_steps: dict[int, Row] = {}
        self._steps, self._readings = deque[Row](maxlen=_MAX_STEPS), deque[Row]()
        self._older: list[Row] = []
        """Ever fewer of the earlier readings, in which a slow leak shows."""
        self._firing_since: dict[str, float] = {}
        self._told = set[str]()

    def add_reading(self, reading: Row) -> None:
        self._readings.append(reading)
        while self._readings[0]["at_s"] < reading["at_s"] - self._window_s:
            old = self._readings.popleft()
            gap_s = old["at_s"] - self._older[-1]["at_s"] if self._older else old["at_s"]
            if gap_s >= old["at_s"] / _OLDER_READINGS:
                self._older.append(old)
        if len(self._older) > 2 * _OLDER_READINGS:
            del self._older[1::2]

    def _fresh(self, table: str) -> Iterator[Row]:
        for file in sorted(self._folder.glob(f"{table}.*")):
            try:
                lines = (
                    read_complete_lines(file, start := self._read.get(file, 0))
                    if log_table_name(file)
                    else b""
                )
            except FileNotFoundError:  # another command has moved it into the results file
                continue
            self._read[file] = start + len(lines)
            yield from map(json.loads, lines.splitlines())

    def job(self, now_s: float) -> JobTimeline:
        self._read = {file: place for file, place in self._read.items() if file.exists()}
        for step in self._fresh("_steps"):
            del step["phases"], step["ends_us"]
            step["steady"] = bool(step["step"] and step["train_step"] != 0 and not step["profiled"])
            step["other_s"] = step["wall_s"] - sum(step.get(f"{it}_s") or 0 for it in PHASES)
            if step is not self._first_steps.setdefault(step["pid"], step):
                self._steps.append(step)
        # After the steps, so that the rank of each is known.
        self._ranks |= {
            it["pid"]: it | {"node": self._node["node"]} for it in self._fresh("_ranks")
        }
        while len(self._steps) > 100 and self._steps[0]["started_s"] < now_s - self._window_s:
            self._steps.popleft()
        steps, readings = (
            [*self._first_steps.values(), *self._steps],
            [*self._older, *self._readings],
        )
        for step in steps:
            step["rank"] = self._ranks[step["pid"]]["rank"]
        ranks = list(self._ranks.values())
        node = NodeTimeline.of(self._node, ranks, lambda name: [it.get(name) for it in readings])
        return JobTimeline(
            step_records(lambda name: [it.get(name) for it in steps]), [node], now_s, True
        )

    def alerts(self, now_s: float) -> list[Finding]:
        """The rules that have now been firing for long enough, each of them once in a job."""
        fired = [it for it in self._book.judge(self.job(now_s)) if it.status == "fired"]
        self._firing_since = {it.rule: self._firing_since.get(it.rule, now_s) for it in fired}
        due = [it for it in fired if now_s - self._firing_since[it.rule] >= self._patience_s]
        fresh = [it for it in due if it.rule not in self._told]
        self._told |= {it.rule for it in fresh}
        return fresh
