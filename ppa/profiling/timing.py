"""Timing an executor's steady state, apart from its start."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field, replace

import psutil

from ppa import machine
from ppa.engine.batcher import TaskResult
from ppa.engine.executors.processes import WORKER_TIME
from ppa.engine.executors.threads import Executor, ThreadExecutor
from ppa.engine.readers.remote import BLOCKS_AHEAD
from ppa.engine.steps import CpuTimes
from ppa.flags import DiskRating
from ppa.pipeline.strategy import OPEN_BLOCKS
from ppa.storage.read_pool import SMALL_READS_IN_FLIGHT


@dataclass(frozen=True)
class TrialLength:
    """The number of batches that a trial needs: to warm up, to time, and to drop at its end."""

    depth: int
    warmup: int
    """The most left out at the start: they may be made before the first is asked for."""
    timed: int
    """The fewest to time."""
    unused: int
    """Left out at the end of a cold pass, where nothing more is requested."""
    stride: int
    """Processes each make a whole batch, so batches come this many at a time."""
    task_size: int
    settling: int = 0
    """The fewest left out at the start."""

    @classmethod
    def of(cls, executor: Executor, cache: str, task_size: int) -> "TrialLength":
        depth, cold = executor.depth, cache == "cold"
        stride = 1 if isinstance(executor, ThreadExecutor) else max(depth // 2, 1)
        ahead = depth + executor.read_ahead
        warmup = ahead if cold and stride == 1 else depth + stride
        warmup += 0 if isinstance(executor, ThreadExecutor) else stride  # until buffers come back
        return cls(
            depth, warmup, 2 * depth + (stride == 1), ahead if cold else 0, stride, task_size
        )

    def at_url(self, rows_per_block: float | None) -> "TrialLength":
        """The length at a URL, where replies come many at a time and blocks are fetched ahead."""
        rows = [2 * SMALL_READS_IN_FLIGHT, 8 * SMALL_READS_IN_FLIGHT, 0.0]
        if rows_per_block:
            blocks = (OPEN_BLOCKS, 8 * BLOCKS_AHEAD, OPEN_BLOCKS + BLOCKS_AHEAD)
            rows = [count * rows_per_block for count in blocks]
        settling, timed, unused = (math.ceil(count / self.task_size) for count in rows)
        return replace(
            self,
            settling=settling,
            warmup=max(self.warmup, settling),
            timed=max(self.timed, timed),
            unused=self.unused + unused,
        )

    def rows(self, timed: float | None = None) -> float:
        """How many rows a cold pass needs in all, in order to time `timed` of them."""
        edges = (self.warmup + self.unused) * self.task_size
        return edges + max(self.timed * self.task_size, timed or 0)


@dataclass
class TrialTiming:
    """The samples, time and bytes that were counted in a trial's steady state."""

    first_batch_s: float = 0.0
    warmup_batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    cpu_s: float = 0.0
    stolen_s: float = 0.0
    bytes_read: int = 0
    disk_bytes: int | None = None
    spent: CpuTimes = field(default_factory=Counter)

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def _childrens_cpu_s() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def time_tasks(
    made: Generator[TaskResult, None, None],
    length: TrialLength,
    seconds: float,
    last: int | None,
    disk: DiskRating | None = None,
    *,
    foreign: bool = False,
) -> TrialTiming:
    """Time the tasks that `made` gives, up to the `last`.

    A stall in the warm-up lets `disk` run ahead, so the timed tasks are charged its time.
    `foreign` workers don't report their CPU time, so the system is asked.
    """
    timing, disk_before, began = TrialTiming(), machine.disk_bytes_read(), time.perf_counter()
    busy_s = 0.0
    with contextlib.closing(made):
        for count, batch in enumerate(made, start=1):
            now, cpu_now = time.perf_counter(), time.process_time()
            timing.bytes_read += batch.bytes_read
            if count == 1:
                timing.first_batch_s = now - began
            # Batches pile up only behind a slow start, which a slow disk soon leaves behind.
            drained = (
                count > max(length.depth + 2 * length.stride - 1, length.settling)
                and now - began > 4 * timing.first_batch_s
            )
            if timing.warmup_batches == count - 1 and count <= length.warmup and not drained:
                timing.warmup_batches = count
                started, cpu_started, stolen_before = now, cpu_now, machine.cpu_steal_s()
                theirs_before = _childrens_cpu_s() if foreign else 0
                continue
            timing.spent.update(batch.spent)
            timing.samples += batch.delivered
            busy_s += disk.busy_s(batch.bytes_read, batch.reads) if disk else 0
            timed, timing.seconds = count - timing.warmup_batches, max(now - started, busy_s)
            enough = (
                timed >= length.timed and timing.seconds >= seconds and timed % length.stride == 0
            )
            if (enough and timing.samples) or (last and count >= last - length.unused):
                theirs = _childrens_cpu_s() - theirs_before if foreign else 0
                timing.cpu_s = cpu_now - cpu_started + theirs + timing.spent[WORKER_TIME] / 1e9
                timing.stolen_s = machine.cpu_steal_s() - stolen_before
                break
    disk_after = machine.disk_bytes_read()
    if disk_before is not None and disk_after is not None:
        timing.disk_bytes = disk_after - disk_before
    return timing
