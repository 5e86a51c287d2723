"""What each rank of `ppa scale` runs: timed training steps, and probes of the link."""

import contextlib
import ctypes
import gc
import random
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ppa.jobs.models import ModelReference, make_workload
from ppa.jobs.ranks.process_group import COLLECTIVE_TIMEOUT
from ppa.jobs.ranks.task import ReportFn
from ppa.jobs.ranks.trainers import TRAINERS, RankTrainer, StepTiming, median_seconds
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

    def seconds(count: int) -> float:
        data = torch.zeros(count // 4, device=device)
        median_seconds(device, lambda: exchange(data), 1)  # to warm up
        times = _PROBE_REPEATS * (1 if count > _MIN_PROBE_BYTES else 8)
        return median_seconds(device, lambda: exchange(data), times)

    least, full = seconds(4 * ranks), seconds(size)
    bandwidth = moved / max(full - least, full / 10)
    return {"method": method, "latency_s": least / hops, "bytes_per_s": bandwidth}


def _gradient_bytes(model: ModelReference, batch_size: int, device: torch.device) -> int | None:
    """The gradients' size, or None if a step runs out of memory. No rank waits here."""
    _reset_peak(device)
    try:
        trainer = RankTrainer(make_workload(model, batch_size), device)
        buffers = [torch.zeros_like(it) for it in trainer.weights for _ in range(3)]
        trainer.step()
        return sum(it.nbytes for it in buffers) // 3
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error)):
            return None
        raise


def _time_steps(
    options: ScalingOptions, config: ScalingConfig, device: torch.device, group: Any
) -> tuple[list[float], int | None]:
    """The mean of each part of a step, in milliseconds, and the peak memory."""
    _reset_peak(device)
    kind = TRAINERS[config.method]
    trainer = kind(make_workload(options.model, config.batch_size), device, group)
    times = [trainer.step() for _ in range(trainer.steps_in(options.seconds, _MIN_STEPS))]
    return list(map(statistics.mean, zip(*times, strict=True))), _peak_bytes(device)


def run_rank_trials(options: ScalingOptions, device: torch.device, report: ReportFn) -> None:
    """Time every configuration that fits in memory, in each round, in an order all ranks share."""
    configs, size = options.timed_configs(), 0
    everyone: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    groups = {n: dist.new_group(list(range(n))) for n in sorted({it.ranks for it in configs})}

    def all_gather(own: Any) -> list[Any]:
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, own, everyone)
        return found

    def trial(config: ScalingConfig) -> Row:
        takes_part = dist.get_rank() < config.ranks
        own = _time_steps(options, config, device, groups[config.ranks]) if takes_part else None
        times, peaks = zip(*all_gather(own)[: config.ranks], strict=True)
        slowest = {name: max(ms) for name, *ms in zip(StepTiming._fields, *times, strict=True)}
        return config._asdict() | slowest | {"peak_bytes": list(peaks)}

    for batch_size in sorted({config.batch_size for config in configs}):
        if None in (sizes := all_gather(_gradient_bytes(options.model, batch_size, device))):
            report("too_large", {"batch_size": batch_size})
            configs = [config for config in configs if config.batch_size < batch_size]
            break
        report("model", {"gradient_bytes": (size := sizes[0])})
    for number in range(options.rounds if configs else 0):
        for method in options.methods if dist.get_world_size() > 1 else ():
            report("link", {"round": number, **_probe_link(method, size, device)})
        for config in random.Random(number).sample(configs, len(configs)):
            report("trial", {"round": number, **trial(config)})
