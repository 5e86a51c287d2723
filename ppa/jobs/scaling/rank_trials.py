"""What each rank of `ppa scale` runs: timed training steps, and probes of the link."""

import contextlib
import ctypes
import gc
import random
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ppa.jobs.models import ModelReference, make_workload
from ppa.jobs.ranks.process_group import COLLECTIVE_TIMEOUT
from ppa.jobs.ranks.task import ReportFn
from ppa.jobs.ranks.trainers import TRAINERS, RankTrainer, StepTiming, median_seconds
from ppa.jobs.scaling.communication import BUCKET_BYTES, bucket_count
from ppa.jobs.scaling.interference import Interference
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


def _all_reduce(data: torch.Tensor) -> None:
    """As DDP does, start each bucket without waiting for the last, so that their waits overlap."""
    for work in [dist.all_reduce(it, async_op=True) for it in torch.split(data, BUCKET_BYTES // 4)]:
        work.wait()


def _probe_link(method: str, gradient_bytes: int, device: torch.device) -> Row:
    """Time a tiny and a large exchange, and solve the communication model for its constants."""
    ranks = dist.get_world_size()
    size = min(max(gradient_bytes, _MIN_PROBE_BYTES), 4 * BUCKET_BYTES)
    exchange: Callable[[torch.Tensor], Any] = _round_trip
    hops, messages, moved = 2, 1, 2.0 * size
    if method == "allreduce":
        exchange, hops, messages = _all_reduce, 2 * (ranks - 1), bucket_count(size)
        moved = hops * size / ranks

    def seconds(count: int) -> float:
        """The mean, as a step's time is. Brief exchanges now and then stall for milliseconds."""
        data = torch.zeros(count // 4, device=device)
        median_seconds(device, lambda: exchange(data), 1)  # to warm up
        times = _PROBE_REPEATS * (1 if count > _MIN_PROBE_BYTES else 8)
        return statistics.fmean(
            median_seconds(device, lambda: exchange(data), 1) for _ in range(times)
        )

    least, full = seconds(4 * ranks), seconds(size)
    bandwidth = moved / max(full - messages * least, full / 10)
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


def _trainer(
    options: ScalingOptions, config: ScalingConfig, device: torch.device, group: Any
) -> RankTrainer:
    _reset_peak(device)
    return TRAINERS[config.method](make_workload(options.model, config.batch_size), device, group)


def _summary(steps: Sequence[Sequence[StepTiming]], peaks: Sequence[int | None]) -> Row:
    """A trial's figures, from each rank's steps. Which rank computes longest changes by step."""
    times = np.array(steps)
    step_ms, _, _, optimizer_ms = times.mean(axis=1).max(axis=0).tolist()
    _, compute_ms, backward_ms, _ = times.max(axis=0).mean(axis=0).tolist()
    timing = StepTiming(step_ms, compute_ms, backward_ms, optimizer_ms)
    return timing._asdict() | {"peak_bytes": list(peaks)} | dict.fromkeys(Interference._fields)


def run_rank_trials(options: ScalingOptions, device: torch.device, report: ReportFn) -> None:
    """Time every configuration that fits in memory, in each round, in an order all ranks share."""
    configs, size = options.timed_configs(), 0
    rank, world = dist.get_rank(), dist.get_world_size()
    everyone: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    groups = {n: dist.new_group(list(range(n))) for n in sorted({it.ranks for it in configs} - {1})}
    groups[1], _ = dist.new_subgroups(1)
    predicted_from = options.predicted_from()

    def all_gather(own: Any) -> list[Any]:
        found: list[Any] = [None] * world
        dist.all_gather_object(found, own, everyone)
        return found

    def trial(config: ScalingConfig) -> Row:
        steps = []
        if rank < config.ranks:
            trainer = _trainer(options, config, device, groups[config.ranks])
            steps = [trainer.step() for _ in range(trainer.steps_in(options.seconds, _MIN_STEPS))]
        return _summary(
            *zip(*all_gather((steps, _peak_bytes(device)))[: config.ranks], strict=True)
        )

    def trial_with_interference(config: ScalingConfig) -> Row:
        """Every rank trains a model of its own. In turn, rank 0 steps alone, and all at once."""
        trainer = _trainer(options, config, device, groups[1])
        alone, side_by_side_ms = [], []
        for _ in range(trainer.steps_in(options.seconds, _MIN_STEPS, dist.group.WORLD)):
            dist.barrier(everyone)
            if rank == 0:
                alone.append(trainer.step())
            dist.barrier(everyone)
            side_by_side_ms.append((trainer.step() if world > 1 else alone[-1]).step_ms)
        alone, peak = all_gather((alone, _peak_bytes(device)))[0]
        row = _summary([alone], [peak])
        return row | Interference.of(row["step_ms"], all_gather(side_by_side_ms))._asdict()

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
            row = (trial_with_interference if config in predicted_from else trial)(config)
            report("trial", {"round": number, **config._asdict(), **row})
