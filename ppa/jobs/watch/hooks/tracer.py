"""Cutting a thread's time into phases, and its phases into steps.

A step runs from one request for a batch to the next. Where updates come without new batches, it
runs from one update's end to the next's.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

OTHER, DATA, FORWARD, BACKWARD, COMM, OPTIMIZER = _LETTERS = "odfbcu"
_BRIEF_US = 20
"""A shorter phase counts in its total, but is not listed."""
_MAX_MARKS = 2048
"""Past that many in a step, as in generating text, brief phases count with those around them."""


def summarize_phases(ends: Iterable[tuple[str, float]]) -> tuple[dict[str, float], str, list[int]]:
    """From (letter, end in µs) pairs: each letter's total, and the phases to list, with ends."""
    totals, letters, listed, reached = dict.fromkeys(_LETTERS, 0.0), "", [], 0.0
    for phase, end in ends:
        totals[phase] += end - reached
        if not letters or (phase != letters[-1] and end - reached >= _BRIEF_US):
            letters += phase
            listed.append(0)
        listed[-1], reached = round(end), end
    return totals, letters, listed


class TracedStep:
    """One step as it is recorded: where its phases begin, and what it has done so far."""

    def __init__(self, marks: list[tuple[str, float, Any]]) -> None:
        self.marks = marks
        """Where each phase starts: its letter, the host's time, and perhaps a CUDA event."""
        self.loader: Any = None
        self.sources: list[int] = []
        """The iterators that gave its batches."""
        self.optimizers: list[int] = []
        self.samples, self.gc_s = 0, 0.0
        self.new_pass = self.computed = self.trained = self.is_over = False
        self.pause: str | None = None
        """`timed` or `untimed`, if a pause affects it."""

    @property
    def mode(self) -> str:
        return "train" if self.trained else "eval" if self.computed else "load"

    @property
    def is_step(self) -> bool:
        """Modules alone, as in a dataset's transforms or a model's summary, make no step."""
        return bool(self.sources) or self.trained


class StepTracer:
    """A state machine that follows the training thread's phases, and cuts them into steps."""

    def __init__(self, finish: Callable[[TracedStep], None], event: Callable[[], Any]) -> None:
        self._finish, self._event = finish, event
        self.restart()

    def restart(self) -> None:
        self.phase, self.thread = OTHER, threading.get_ident()
        self._step: TracedStep | None = None
        self._has_computed, self._collecting_since = False, 0.0

    def can_begin_phase(self) -> bool:
        """Whether a phase may begin. An optimiser is interrupted by its closure."""
        return self.phase in (OTHER, OPTIMIZER) and self.thread == threading.get_ident()

    def adopt_thread(self) -> None:
        """Follow the calling thread, since it trains, and not one that prefetches for it."""
        if self.thread != threading.get_ident():
            self.restart()

    def switch(self, phase: str) -> str:
        """Enter a phase, and return the one that it leaves."""
        left, self.phase, step = self.phase, phase, self._step
        if step is not None:
            marks = step.marks
            if len(marks) < _MAX_MARKS or phase not in (OTHER, COMM, marks[-1][0]):
                marks.append((phase, time.monotonic(), self._event()))
        return left

    def compute(self, phase: str) -> str:
        step = self._step
        if step is None:
            step = self._step = TracedStep([])
        elif step.is_over and phase != OPTIMIZER:
            step = self._cut(step)
        step.computed = self._has_computed = True
        step.trained |= phase != FORWARD
        return self.switch(phase)

    def updated(self, optimizer: int) -> None:
        self.switch(OTHER)
        step = self._step
        if step is not None:
            step.trained = True
            step.is_over = not step.sources or optimizer in step.optimizers
            step.optimizers.append(optimizer)

    def begin_pass(self) -> None:
        if self._step is not None and (self._step.sources or self._step.computed):
            self.close()
        self.request_batch().new_pass = True

    def request_batch(self) -> TracedStep:
        step = self._step = self._step or TracedStep([])
        self.switch(DATA)
        return step

    def received(self, source: int, loader: Any, samples: int) -> TracedStep | None:
        """Note a batch, and return its step. Only now is it known that the request began one."""
        step = self._step
        if step is not None:
            if step.computed or (source in step.sources and not self._has_computed):
                step = self._cut(step)
            step.sources.append(source)
            step.loader, step.samples = step.loader or loader, samples + step.samples
        self.switch(OTHER)
        return step

    def resume(self) -> None:
        """Let the step that has just got its batch begin now, so that a pause is in no step."""
        if self._step is not None:
            self._step.marks = []
            self.switch(OTHER)

    def exhausted(self) -> None:
        self.switch(OTHER)
        self.close()

    def close(self) -> None:
        """End the step with its last phase. What follows, such as a checkpoint, is in no step."""
        step, self._step = self._step, None
        if step is not None and step.is_step:
            if step.marks[-1][0] != OTHER:
                step.marks.append((OTHER, time.monotonic(), self._event()))
            self._finish(step)

    def _cut(self, step: TracedStep) -> TracedStep:
        """End the step at its last mark, and return the one that begins there."""
        self._step = following = TracedStep(step.marks[-1:])
        if step.is_step:
            self._finish(step)
        return following

    def on_gc(self, moment: str, _: Any) -> None:
        """Time the garbage collector, which stops every thread, in whichever it runs."""
        if moment == "start":
            self._collecting_since = time.monotonic()
        elif self._step is not None and self._collecting_since:
            self._step.gc_s += time.monotonic() - self._collecting_since
