"""What each rank of `ppa scale` runs: timed training steps, and probes of the link."""

import contextlib
import ctypes
import gc
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ppa.jobs.models import make_workload
from ppa.jobs.ranks.process_group import COLLECTIVE_TIMEOUT
from ppa.jobs.ranks.task import ReportFn
from ppa.jobs.ranks.trainers import TRAINERS, RankTrainer, StepTiming
from ppa.jobs.scaling.communication import BUCKET_BYTES
from ppa.jobs.scaling.options import ScalingConfig, ScalingOptions
from ppa.tabular import Row

_MIN_STEPS, _MIN_PROBE_BYTES, _PROBE_REPEATS = 2, 2**20, 5
_OUT_OF_MEMORY = "out of memory|allocate memory|bad_alloc"


def _reset_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(found[1]) if found else None
    return None


def _median_seconds(
    exchange: Callable[[torch.Tensor], None], size: int, device: torch.device
) -> float:
    data, times = torch.zeros(size // 4, device=device), []
    for _ in range(1 + _PROBE_REPEATS * (1 if size > _MIN_PROBE_BYTES else 8)):
        started = time.perf_counter()
        exchange(data)
        data[0].item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _round_trip(data: torch.Tensor) -> None:
    if dist.get_rank() == 0:
        dist.recv(data, 1)
        data += data
        dist.send(data, 1)
    elif dist.get_rank() == 1:
        dist.send(data, 0)
        dist.recv(data, 0)


def _probe_link(method: str, gradient_bytes: int, device: torch.device) -> Row:
    """Time a tiny and a large exchange, and solve the communication model for its constants."""
    ranks, size = (
        dist.get_world_size(),
        min(max(gradient_bytes, _MIN_PROBE_BYTES), 2 * BUCKET_BYTES),
    )
    exchange: Callable[[torch.Tensor], Any] = _round_trip
    hops, moved = 2, 2.0 * size
    if method == "allreduce":
        size = min(size, BUCKET_BYTES)
        exchange, hops, moved = dist.all_reduce, 2 * (ranks - 1), 2 * (ranks - 1) * size / ranks
    least, full = (_median_seconds(exchange, it, device) for it in (4 * ranks, size))
    bandwidth = moved / max(full - least, full / 10)
    return {"method": method, "latency_s": least / hops, "bytes_per_s": bandwidth}


class RankTrials:
    """One rank's part in timing all configurations, and in probing the link."""

    def __init__(self, options: ScalingOptions, device: torch.device, report: ReportFn) -> None:
        self._options, self._device, self._report = options, device, report
        self._everyone: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        counts = sorted({config.ranks for config in options.timed_configs()})
        self._groups: dict[int, Any] = {n: dist.new_group(list(range(n))) for n in counts}

    def _all_gather(self, own: Any) -> list[Any]:
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, own, self._everyone)
        return found

    def _gradient_bytes(self, batch_size: int) -> int | None:
        """The gradients' size, or None if a step runs out of memory. No rank waits here."""
        try:
            trainer = RankTrainer(make_workload(self._options.model, batch_size), self._device)
            buffers = [torch.zeros_like(it) for it in trainer.weights for _ in range(3)]
            trainer.step()
            return sum(it.nbytes for it in buffers) // 3
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error)):
                return None
            raise

    def _time(self, config: ScalingConfig) -> tuple[list[float], int | None]:
        """The mean of each part of a step, in milliseconds, and the peak memory."""
        _reset_peak(self._device)
        kind, group = TRAINERS[config.method], self._groups[config.ranks]
        trainer = kind(make_workload(self._options.model, config.batch_size), self._device, group)
        times = [trainer.step() for _ in range(trainer.steps_in(self._options.seconds, _MIN_STEPS))]
        return list(map(statistics.mean, zip(*times, strict=True))), _peak_bytes(self._device)

    def _trial(self, config: ScalingConfig) -> Row:
        own = self._time(config) if dist.get_rank() < config.ranks else None
        times, peaks = zip(*self._all_gather(own)[: config.ranks], strict=True)
        slowest = {name: max(ms) for name, *ms in zip(StepTiming._fields, *times, strict=True)}
        return config._asdict() | slowest | {"peak_bytes": list(peaks)}

    def run(self) -> None:
        """Time every configuration in each round, in an order that all ranks share."""
        configs, size = self._options.timed_configs(), 0
        for batch_size in sorted({config.batch_size for config in configs}):
            _reset_peak(self._device)
            if None in (sizes := self._all_gather(self._gradient_bytes(batch_size))):
                self._report("too_large", {"batch_size": batch_size})
                configs = [config for config in configs if config.batch_size < batch_size]
                break
            self._report("model", {"gradient_bytes": (size := sizes[0])})
        for number in range(self._options.rounds if configs else 0):
            for method in self._options.methods if dist.get_world_size() > 1 else ():
                self._report("link", {"round": number, **_probe_link(method, size, self._device)})
            for config in random.Random(number).sample(configs, len(configs)):
                self._report("trial", {"round": number, **self._trial(config)})


def run_rank_trials(options: ScalingOptions, device: torch.device, report: ReportFn) -> None:
    RankTrials(options, device, report).run()
