"""Running `torch.profiler` for a few steps of a watched job, for `--operators`."""

from __future__ import annotations

import os
import warnings
from typing import Any

_WARMUP_STEPS = 10


class OperatorProfiler:
    """Profiles a number of training steps after a warm-up, and sums up each operator's time."""

    def __init__(self, torch: Any, steps: int) -> None:
        self._torch, self._steps = torch, steps
        self._trained = self._taken = 0
        self._profiler: Any = None
        self.slows_step = False
        """Whether the step under way is slowed, by profiling or by its summing up."""

    def advance(self) -> list[dict[str, Any]]:
        """Count a training step. After the last profiled one, return a row for each operator."""
        self._trained += 1
        self._taken += self._profiler is not None
        self.slows_step = _WARMUP_STEPS <= self._trained <= _WARMUP_STEPS + self._steps
        torch = self._torch
        if self._trained == _WARMUP_STEPS and not torch.autograd._profiler_enabled():
            kinds = torch.profiler.ProfilerActivity
            activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it writes to the job's output
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._profiler = torch.profiler.profile(activities=activities)
                self._profiler.start()
        return self.close() if self._taken == self._steps else []

    def close(self) -> list[dict[str, Any]]:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return []
        profiler.stop()
        return [
            {
                "operator": it.key,
                "calls": it.count / self._taken,
                "cpu_s": it.self_cpu_time_total / 1e6 / self._taken,
                "gpu_s": _device_us(it) / 1e6 / self._taken,
            }
            for it in (profiler.key_averages() if self._taken else ())
            if it.device_type == self._torch.autograd.DeviceType.CPU  # a kernel counts in its own
        ]


def _device_us(average: Any) -> float:
    name = "self_device_time_total"
    return float(getattr(average, name if hasattr(average, name) else "self_cuda_time_total"))
