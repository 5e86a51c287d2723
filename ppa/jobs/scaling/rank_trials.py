"""What each rank does: every cell in each round, in an order that they all share."""

import contextlib
import ctypes
import gc
import random
import re
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ppa.jobs import models
from ppa.jobs.ranks.process_group import COLLECTIVE_TIMEOUT
from ppa.jobs.ranks.task import ReportFn
from ppa.jobs.ranks.trainers import TRAINERS, RankTrainer, StepSeconds
from ppa.jobs.scaling.link_probe import probe_link
from ppa.jobs.scaling.options import ScalingConfig, ScalingOptions
from ppa.tabular import Row

_MIN_STEPS = 2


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


class RankTrials:
    def __init__(self, plan: ScalingOptions, device: torch.device, report: ReportFn) -> None:
        self._plan, self._device, self._report = plan, device, report
        self._everyone: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        counts = sorted({cell.ranks for cell in plan.cells()})
        self._groups: dict[int, Any] = {
            count: dist.new_group(list(range(count))) for count in counts
        }

    def _gathered(self, own: Any) -> list[Any]:
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, own, self._everyone)
        return found

    def _gradient_bytes(self, batch_size: int) -> int | None:
        """None if it runs out of memory. No rank waits for another here, so none can hang."""
        try:
            trainer = RankTrainer(models.make_workload(self._plan.model, batch_size), self._device)
            buffers = [torch.zeros_like(it) for it in trainer.weights for _ in range(3)]
            trainer.step()
            return sum(it.nbytes for it in buffers) // 3
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or re.search(
                "out of memory|allocate memory|bad_alloc", str(error)
            ):
                return None
            raise

    def _time(self, cell: ScalingConfig) -> tuple[StepSeconds, int | None]:
        _reset_peak(self._device)
        group = self._groups[cell.ranks]
        trainer = TRAINERS[cell.method](
            models.make_workload(self._plan.model, cell.batch_size), self._device, group
        )
        times = [trainer.step() for _ in range(trainer.steps_in(self._plan.seconds, _MIN_STEPS))]
        return StepSeconds(*map(statistics.mean, zip(*times, strict=True))), _peak_bytes(
            self._device
        )

    def _trial(self, cell: ScalingConfig) -> Row:
        own = self._time(cell) if dist.get_rank() < cell.ranks else None
        times, peaks = zip(*self._gathered(own)[: cell.ranks], strict=True)
        slowest = {
            f"{name}_ms": 1000 * max(getattr(it, name) for it in times)
            for name in StepSeconds._fields
        }
        return cell._asdict() | slowest | {"peak_bytes": list(peaks)}

    def run(self) -> None:
        cells, size = self._plan.cells(), 0
        for batch_size in sorted({cell.batch_size for cell in cells}):
            _reset_peak(self._device)
            if None in (sizes := self._gathered(self._gradient_bytes(batch_size))):
                self._report("too_large", {"batch_size": batch_size})
                cells = [cell for cell in cells if cell.batch_size < batch_size]
                break
            self._report("model", {"gradient_bytes": (size := sizes[0])})
        for number in range(self._plan.rounds if cells else 0):
            for method in self._plan.methods if dist.get_world_size() > 1 else ():
                self._report("link", {"round": number, **probe_link(method, size, self._device)})
            for cell in random.Random(number).sample(cells, len(cells)):
                self._report("trial", {"round": number, **self._trial(cell)})


def run_rank_trials(plan: ScalingOptions, device: torch.device, report: ReportFn) -> None:
    RankTrials(plan, device, report).run()
