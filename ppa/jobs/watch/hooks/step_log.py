"""Logging one process's training steps and rank as JSON Lines, for the results file."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from . import loaders
from .cuda_clock import CudaClock
from .jsonl_writer import JsonlWriter
from .operator_profiler import OperatorProfiler
from .pauses import UNTIMED, PauseSchedule
from .tracer import BACKWARD, COMM, DATA, FORWARD, OPTIMIZER, TracedStep, summarize_phases


class StepLog:
    """Writes each finished step as a row, once the GPU has passed it."""

    def __init__(self, torch: Any, settings: dict[str, Any], safely: Callable[..., Any]) -> None:
        self._torch, self._settings, self._pid = torch, settings, os.getpid()
        self.clock = CudaClock(torch.cuda)
        self.pauses = PauseSchedule(torch, settings, safely)
        self._told_obstacles: set[str | None] = {None}
        self._profiler = OperatorProfiler(torch, settings["operators"])
        self._writer = JsonlWriter(settings["folder"], "_steps")
        self._waiting: deque[tuple[TracedStep, bool]] = deque()
        self._steps = self._trained = 0
        self._loader: loaders.LoaderInfo | None = None

    def add(self, step: TracedStep) -> None:
        self._waiting.append((step, self._profiler.slows_step))
        if step.trained and self._settings["operators"]:
            self._add_rows("_operators", self._profiler.advance())
        while self._waiting and self.clock.has_passed(self._waiting[0][0]):
            self._write(*self._waiting.popleft())

    def close(self) -> None:
        """Write what is ready. It does not wait for the GPU, which may have hung."""
        self.pauses.close()
        self._add_rows("_operators", self._profiler.close())
        for step, profiled in self._waiting:
            if self.clock.has_passed(step):
                self._write(step, profiled)
        self._waiting.clear()
        self._writer.close()

    def _add_rows(self, table: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            writer = JsonlWriter(self._settings["folder"], table)
            for row in rows:
                writer.add({"pid": self._pid, **row})
            writer.close()

    def _write_rank(self) -> None:
        group, loader = self._torch.distributed, self._loader
        joined = group.is_available() and group.is_initialized()
        row = {
            "step": self._steps,
            "rank": group.get_rank() if joined else _env_number("RANK", 0),
            "world_size": group.get_world_size() if joined else _env_number("WORLD_SIZE", 1),
            "gpus": self.clock.gpus(),
            "dataset": loader and loader.dataset,
            "spec": loader and (loader.spec or loaders.find_dataset_function(loader.dataset)),
            "data": loader and loader.data,
            "no_pause_reason": self.pauses.obstacle,
        }
        self._told_obstacles.add(self.pauses.obstacle)
        self._add_rows("_ranks", [row])

    def _write(self, step: TracedStep, profiled: bool) -> None:
        self._loader = loader = step.loader or self._loader
        has_news = not self._trained or self.pauses.obstacle not in self._told_obstacles
        if not self._steps or (step.trained and has_news):
            self._write_rank()
        (start, *times), origin = self.clock.times(step), self._settings["origin"]
        pairs = [(step.marks[n][0], int(1e6 * (end - start))) for n, end in enumerate(times)]
        us, phases, ends = summarize_phases(pairs)
        data_s = workers = pinned = pause = "null"
        if step.pause:
            pause = f'"{UNTIMED if profiled else step.pause}"'
        elif step.trained and self._trained and not profiled:
            self.pauses.count_step(sum(us.values()) / 1e6, (us[DATA] + us[COMM]) / 1e6)
        if loader:
            data_s, workers, pinned = f"{us[DATA]}e-6", str(loader.workers), f"{loader.pinned:d}"
        # After a step's work the caches are cold, and `json` then takes several times as long.
        self._writer.add_line(
            f'{{"pid":{self._pid},"step":{self._steps},"mode":"{step.mode}",'
            f'"train_step":{self._trained if step.trained else "null"},'
            f'"samples":{step.samples or "null"},"started_s":{start - origin:.6f},'
            f'"wall_s":{ends[-1] if ends else 0}e-6,"data_s":{data_s},"forward_s":{us[FORWARD]}e-6,'
            f'"backward_s":{us[BACKWARD]}e-6,"comm_s":{us[COMM]}e-6,"gc_s":{step.gc_s:.6f},'
            f'"optimizer_s":{us[OPTIMIZER]}e-6,"new_pass":{step.new_pass:d},"profiled":{profiled:d},'
            f'"workers":{workers},"pinned":{pinned},"pause":{pause},"phases":"{phases}",'
            f'"ends_us":{ends}}}'
        )
        self._steps, self._trained = self._steps + 1, self._trained + step.trained


def _env_number(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default
