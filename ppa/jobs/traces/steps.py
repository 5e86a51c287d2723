"""A trace's steps, in the rows that a watched job's have."""

import itertools
from collections.abc import Iterator

from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.hooks import tracer
from ppa.tabular import Row

_LETTERS = {
    "data": tracer.DATA, "forward": tracer.FORWARD, "backward": tracer.BACKWARD,
    "comm": tracer.COMM, "optimizer": tracer.OPTIMIZER, "other": tracer.OTHER,
}  # fmt: skip

Span = tuple[float, float]


class StepRowBuilder:
    def __init__(self, exposed: Iterator[Span], loads: bool) -> None:
        """`exposed` gives, in order, the times at which only communication ran."""
        self._exposed, self._loads = exposed, loads
        self._next = next(exposed, None)
        self._number, self._marks = "", list[tuple[str, float]]()
        self.rows: list[Row] = []
        """`started_s` is still by the trace's own clock."""

    def mark(self, name: str, at_us: float) -> None:
        """A phase's name; or a step's number, which is empty after the last."""
        at_us = max(at_us, self._marks[-1][1]) if self._marks else at_us
        if name in PHASES:
            self._marks.append((name, at_us))
            return
        if self._number:
            self.rows.append(self._row([*self._marks, ("", at_us)]))
        self._number, self._marks = name, [("other", at_us)]

    def _pieces(self, marks: list[tuple[str, float]]) -> Iterator[tuple[str, float]]:
        """Each with its end."""
        for (phase, start), (_, end) in itertools.pairwise(marks):
            while self._next and self._next[0] < end:
                if self._next[1] > start:
                    yield phase, max(self._next[0], start)
                    yield "comm", min(self._next[1], end)
                if self._next[1] > end:
                    break
                self._next = next(self._exposed, None)
            yield phase, end

    def _row(self, marks: list[tuple[str, float]]) -> Row:
        spent, letters, ends = dict.fromkeys(PHASES, 0.0), "", list[int]()
        start = reached = marks[0][1]
        for phase, end in self._pieces(marks):
            spent[phase] += end - reached
            if not letters or (_LETTERS[phase] != letters[-1] and end - reached >= tracer.BRIEF_US):
                letters += _LETTERS[phase]
                ends.append(0)
            ends[-1], reached = round(end - start), end
        trained, number = any(it in ("backward", "optimizer") for it, _ in marks), int(self._number)
        return {f"{phase}_s": us / 1e6 for phase, us in spent.items() if phase != "other"} | {
            "step": number, "train_step": number if trained else None,
            "mode": "train" if trained else "eval", "started_s": start / 1e6,
            "wall_s": (reached - start) / 1e6,
            "data_s": spent["data"] / 1e6 if self._loads else None,
            "gc_s": 0.0, "new_pass": False, "profiled": None, "phases": letters, "ends_us": ends,
        }  # fmt: skip
