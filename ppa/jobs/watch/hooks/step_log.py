"""One process's record: its steps, and what rank it is."""

from __future__ import annotations

import os
from collections import deque
from typing import Any

from . import loaders
from .cuda_clock import CudaClock
from .jsonl_writer import JsonlWriter
from .operator_profiler import OperatorProfiler
from .tracer import BACKWARD, BRIEF_US, COMM, DATA, FORWARD, OPTIMIZER, OTHER, TracedStep

_LINE = (  # after a step's work the caches are cold, and `json` then takes several times as long
    '{"pid":%d,"step":%d,"mode":"%s","train_step":%s,"samples":%s,"started_s":%de-6,'
    '"wall_s":%de-6,"data_s":%s,"forward_s":%de-6,"backward_s":%de-6,"comm_s":%de-6,'
    '"optimizer_s":%de-6,"gc_s":%de-6,"new_pass":%d,"profiled":%d,"workers":%s,"pinned":%s,'
    '"phases":"%s","ends_us":%s}'
)


class StepLog:
    def __init__(self, torch: Any, settings: dict[str, Any]) -> None:
        self._torch, self._settings, self._pid = torch, settings, os.getpid()
        self.clock, self._window = (
            CudaClock(torch.cuda),
            OperatorProfiler(torch, settings["operators"]),
        )
        self._stream = JsonlWriter(settings["folder"], "_steps")
        self._waiting: deque[tuple[TracedStep, bool]] = deque()
        self._steps = self._trained = 0
        self._loader: loaders.About | None = None

    def add(self, step: TracedStep) -> None:
        self._waiting.append((step, self._window.disturbs))
        if step.trained and self._settings["operators"]:
            self._add_rows("_operators", self._window.advance())
        while self._waiting and self.clock.has_passed(self._waiting[0][0]):
            self._write(*self._waiting.popleft())

    def close(self) -> None:
        """It does not wait for the GPU, which a failed job may have left hanging."""
        self._add_rows("_operators", self._window.close())
        for step, profiled in self._waiting:
            if self.clock.has_passed(step):
                self._write(step, profiled)
        self._waiting.clear()
        self._stream.close()

    def _add_rows(self, table: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            stream = JsonlWriter(self._settings["folder"], table)
            for row in rows:
                stream.add({"pid": self._pid, **row})
            stream.close()

    def _introduce(self) -> None:
        group, loader = self._torch.distributed, self._loader
        joined = group.is_available() and group.is_initialized()
        row = {
            "step": self._steps,
            "rank": group.get_rank() if joined else _number("RANK", 0),
            "world_size": group.get_world_size() if joined else _number("WORLD_SIZE", 1),
            "gpus": self.clock.gpus(),
            "dataset": loader and loader.dataset,
            "spec": loader and (loader.spec or loaders.maker_of(loader.dataset)),
            "data": loader and loader.data,
        }
        self._add_rows("_ranks", [row])

    def _write(self, step: TracedStep, profiled: bool) -> None:
        self._loader = loader = step.loader or self._loader
        if not self._steps or (step.trained and not self._trained):
            self._introduce()
        times = self.clock.times(step)
        spent = {DATA: 0, FORWARD: 0, BACKWARD: 0, COMM: 0, OPTIMIZER: 0, OTHER: 0}
        phases, ends, reached = "", [], 0
        for place in range(1, len(times)):
            phase, end = step.marks[place - 1][0], int(1e6 * (times[place] - times[0]))
            spent[phase] += end - reached
            if not phases or (phase != phases[-1] and end - reached >= BRIEF_US):
                phases += phase
                ends.append(end)
            ends[-1] = reached = end
        values = (
            self._pid, self._steps, step.mode,
            self._trained if step.trained else "null", step.samples or "null",
            1e6 * (times[0] - self._settings["origin"]), reached,
            f"{spent[DATA]}e-6" if loader else "null",
            spent[FORWARD], spent[BACKWARD], spent[COMM], spent[OPTIMIZER], 1e6 * step.gc_s,
            step.new_pass, profiled, loader.workers if loader else "null",
            int(loader.pinned) if loader else "null", phases, ends,
        )  # fmt: skip
        self._stream.add_line(_LINE % values)
        self._steps, self._trained = self._steps + 1, self._trained + step.trained


def _number(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default
