"""Cutting a thread's time into phases, and its phases into steps.

A step runs from one request for a batch to the next. Where updates come without new batches, it
runs from one update's end to the next's.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

OTHER, DATA, FORWARD, BACKWARD, COMM, OPTIMIZER = "odfbcu"
BRIEF_US = 20
"""A shorter phase counts in its total, but is not listed."""
_MOST_MARKS = 2048
"""Past that many in a step, as in generating text, brief phases count with those around them."""


class TracedStep:
    def __init__(self, marks: list[tuple[str, float, Any]]) -> None:
        self.marks = marks
        """Where each phase starts: its letter, the host's time, and perhaps a CUDA event."""
        self.loader: Any = None
        self.sources: list[int] = []
        """The iterators that gave its batches."""
        self.optimizers: list[int] = []
        self.samples, self.gc_s = 0, 0.0
        self.new_pass = self.computed = self.trained = self.spent = False

    @property
    def mode(self) -> str:
        return "train" if self.trained else "eval" if self.computed else "load"

    @property
    def counts(self) -> bool:
        """Modules alone, as in a dataset's transforms or a model's summary, make no step."""
        return bool(self.sources) or self.trained


class StepTracer:
    def __init__(self, finish: Callable[[TracedStep], None], event: Callable[[], Any]) -> None:
        self._finish, self._event = finish, event
        self.restart()

    def restart(self) -> None:
        self.phase, self.thread = OTHER, threading.get_ident()
        self._step: TracedStep | None = None
        self._has_computed, self._collecting_since = False, 0.0

    def is_free(self) -> bool:
        """Whether a phase may begin. An optimiser is interrupted by its closure."""
        return self.phase in (OTHER, OPTIMIZER) and self.thread == threading.get_ident()

    def adopt_thread(self) -> None:
        """The thread that trains is the one to follow, and not one that prefetches for it."""
        if self.thread != threading.get_ident():
            self.restart()

    def switch(self, phase: str) -> str:
        """Returns the phase that it leaves."""
        left, self.phase, step = self.phase, phase, self._step
        if step is not None:
            marks = step.marks
            if len(marks) < _MOST_MARKS or phase not in (OTHER, COMM, marks[-1][0]):
                marks.append((phase, time.monotonic(), self._event()))
        return left

    def compute(self, phase: str) -> str:
        step = self._step
        if step is None:
            step = self._step = TracedStep([])
        elif step.spent and phase != OPTIMIZER:
            step = self._cut(step)
        step.computed = self._has_computed = True
        step.trained |= phase != FORWARD
        return self.switch(phase)

    def updated(self, optimizer: int) -> None:
        self.switch(OTHER)
        step = self._step
        if step is not None:
            step.trained = True
            step.spent = not step.sources or optimizer in step.optimizers
            step.optimizers.append(optimizer)

    def begin_pass(self) -> None:
        if self._step is not None and (self._step.sources or self._step.computed):
            self.close()
        self.ask().new_pass = True

    def ask(self) -> TracedStep:
        step = self._step = self._step or TracedStep([])
        self.switch(DATA)
        return step

    def received(self, source: int, loader: Any, samples: int) -> None:
        """Only now is it known that the request began a step, and did not end a pass."""
        step = self._step
        if step is not None:
            if step.computed or (source in step.sources and not self._has_computed):
                step = self._cut(step)
            step.sources.append(source)
            step.loader, step.samples = step.loader or loader, samples + step.samples
        self.switch(OTHER)

    def exhausted(self) -> None:
        self.switch(OTHER)
        self.close()

    def close(self) -> None:
        """At the end of its last phase. What follows, such as a checkpoint, is in no step."""
        step, self._step = self._step, None
        if step is not None and step.counts:
            if step.marks[-1][0] != OTHER:
                step.marks.append((OTHER, time.monotonic(), self._event()))
            self._finish(step)

    def _cut(self, step: TracedStep) -> TracedStep:
        """At the last mark."""
        self._step = following = TracedStep(step.marks[-1:])
        if step.counts:
            self._finish(step)
        return following

    def collecting(self, moment: str, _: Any) -> None:
        """The garbage collector stops every thread, in whichever it runs."""
        if moment == "start":
            self._collecting_since = time.monotonic()
        elif self._step is not None and self._collecting_since:
            self._step.gc_s += time.monotonic() - self._collecting_since
