"""Making rows of a trace's steps, like those of a watched job's."""

import itertools
from collections.abc import Iterator

from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.hooks import tracer
from ppa.jobs.watch.hooks.tracer import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, OTHER
from ppa.tabular import Row

_LETTERS = dict(zip(PHASES, (DATA, FORWARD, BACKWARD, COMM, OPTIMIZER, OTHER), strict=True))

Span = tuple[float, float]


class StepRowBuilder:
    """Collects a trace's changes of phase into a row for each step, on the trace's own clock."""

    def __init__(self, exposed: Iterator[Span], loads: bool) -> None:
        """`exposed` gives, in order, the times at which only communication ran."""
        self._exposed, self._loads = exposed, loads
        self._next = next(exposed, None)
        self._number, self._marks = "", list[tuple[str, float]]()
        self.rows: list[Row] = []

    def mark(self, name: str, at_us: float) -> None:
        """Begin a phase by its name, or a step by its number, which is empty after the last."""
        at_us = max(at_us, self._marks[-1][1]) if self._marks else at_us
        if name in PHASES:
            self._marks.append((name, at_us))
            return
        if self._number:
            self.rows.append(self._row([*self._marks, ("", at_us)]))
        self._number, self._marks = name, [("other", at_us)]

    def _pieces(self, marks: list[tuple[str, float]]) -> Iterator[tuple[str, float]]:
        """The phases with their ends, cut wherever only communication ran."""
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
        start, end, number = marks[0][1], marks[-1][1], int(self._number)
        pieces = ((_LETTERS[phase], at_us - start) for phase, at_us in self._pieces(marks))
        us, letters, ends = tracer.summarize_phases(pieces)
        trained = any(phase in ("backward", "optimizer") for phase, _ in marks)
        return {f"{it}_s": us[_LETTERS[it]] / 1e6 for it in PHASES if it != "other"} | {
            "step": number,
            "train_step": number if trained else None,
            "mode": "train" if trained else "eval",
            "started_s": start / 1e6,
            "wall_s": (end - start) / 1e6,
            "data_s": us[DATA] / 1e6 if self._loads else None,
            "gc_s": 0.0,
            "new_pass": False,
            "phases": letters,
            "ends_us": ends,
        }
