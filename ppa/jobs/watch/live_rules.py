"""Running the rules on a job while it runs, in memory that does not grow."""

import contextlib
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
    """Runs the rules on a running job's latest steps and readings, and raises alerts."""

    def __init__(self, folder: Path, node: Row, rules: RuleSet, patience_s: float) -> None:
        self._folder, self._node, self._rules, self._patience_s = folder, node, rules, patience_s
        self._window_s = max(_MIN_WINDOW_S, 6 * patience_s)
        self._offsets: dict[Path, int] = {}
        self._ranks: dict[int, Row] = {}
        self._first_steps: dict[int, Row] = {}
        self._steps, self._readings = deque[Row](maxlen=_MAX_STEPS), deque[Row]()
        self._older: list[Row] = []
        """Ever fewer of the earlier readings, in which a slow leak shows."""
        self._firing_since: dict[str, float] = {}
        self._alerted = set[str]()

    def add_reading(self, reading: Row) -> None:
        self._readings.append(reading)
        while self._readings[0]["at_s"] < reading["at_s"] - self._window_s:
            old = self._readings.popleft()
            gap_s = old["at_s"] - self._older[-1]["at_s"] if self._older else old["at_s"]
            if gap_s >= old["at_s"] / _OLDER_READINGS:
                self._older.append(old)
        if len(self._older) > 2 * _OLDER_READINGS:
            del self._older[1::2]

    def _new_rows(self, table: str) -> Iterator[Row]:
        for file in sorted(filter(log_table_name, self._folder.glob(f"{table}.*"))):
            # Another command may have moved the file into the results file.
            with contextlib.suppress(FileNotFoundError):
                lines = read_complete_lines(file, start := self._offsets.get(file, 0))
                self._offsets[file] = start + len(lines)
                yield from map(json.loads, lines.splitlines())

    def timeline(self, now_s: float) -> JobTimeline:
        self._offsets = {file: place for file, place in self._offsets.items() if file.exists()}
        for step in self._new_rows("_steps"):
            del step["phases"], step["ends_us"]
            is_first = not step["step"] or step["train_step"] == 0
            step["steady"] = not (is_first or step["profiled"] or step.get("pause"))
            step["other_s"] = step["wall_s"] - sum(step.get(f"{it}_s") or 0 for it in PHASES)
            if step is not self._first_steps.setdefault(step["pid"], step):
                self._steps.append(step)
        # After the steps, so that the rank of each is known.
        for rank in self._new_rows("_ranks"):
            self._ranks[rank["pid"]] = rank | {"node": self._node["node"]}
        while len(self._steps) > 100 and self._steps[0]["started_s"] < now_s - self._window_s:
            self._steps.popleft()
        steps = [*self._first_steps.values(), *self._steps]
        readings = [*self._older, *self._readings]
        for step in steps:
            step["rank"] = self._ranks[step["pid"]]["rank"]
        ranks = list(self._ranks.values())
        node = NodeTimeline.of(self._node, ranks, lambda name: [it.get(name) for it in readings])
        records = step_records(lambda name: [it.get(name) for it in steps])
        return JobTimeline(records, [node], now_s, running=True)

    def alerts(self, now_s: float) -> list[Finding]:
        """The rules that have now been firing for long enough, each of them once in a job."""
        fired = [it for it in self._rules.evaluate(self.timeline(now_s)) if it.status == "fired"]
        self._firing_since = {it.rule: self._firing_since.get(it.rule, now_s) for it in fired}
        due = [it for it in fired if now_s - self._firing_since[it.rule] >= self._patience_s]
        fresh = [it for it in due if it.rule not in self._alerted]
        self._alerted |= {it.rule for it in fresh}
        return fresh
