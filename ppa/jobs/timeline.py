"""A training job's steps and system readings as NumPy record arrays, which the rules read."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ppa.tabular import Row

RecordArray = np.recarray[Any, Any]
"""A row for each step or reading, and a column for each attribute. What is unknown is NaN."""
ColumnGetter = Callable[[str], Any]

PHASES = ("data", "forward", "backward", "comm", "optimizer", "other")
MODES = ("train", "eval", "load")
_STEP_TIMES = ("started_s", "wall_s", *(f"{it}_s" for it in PHASES), "gc_s")
_STEP_SETUP = ("workers", "pinned", "new_pass", "steady")
STEP_COLUMNS = ("rank", "step", "train_step", "samples", *_STEP_TIMES, *_STEP_SETUP)
_CPU = ("cpu", "busiest_core", "io_wait", "core_io_wait", "steal")
TRAFFIC_COLUMNS = ("disk_read", "disk_write", "network_in", "network_out")
READING_COLUMNS = ("at_s", "seconds", *_CPU, *TRAFFIC_COLUMNS, "memory", "mapped_files")
GPU_COLUMNS = ("gpu", "gpu_memory", "gpu_memory_share")


def _record_array(columns: Mapping[str, Any]) -> RecordArray:
    kinds = [(name, it.dtype, it.shape[1:]) for name, it in columns.items()]
    return np.rec.fromarrays(list(columns.values()), kinds)


def step_records(column: ColumnGetter) -> RecordArray:
    numbers = {name: np.array(column(name), float) for name in STEP_COLUMNS}
    timed = np.array(column("pause"), object) == "timed"
    return _record_array(numbers | {"mode": np.array(column("mode"), "U5"), "timed": timed})


@dataclass(frozen=True)
class NodeTimeline:
    """One machine of a job: its ranks, its GPUs and its system readings over time."""

    name: str
    cpus: int
    ranks: list[int]
    uses_gpu: bool
    gpus: list[int]
    """NVML's numbers of the GPUs that the job uses. Each GPU column has a value for each."""
    readings: RecordArray

    @classmethod
    def of(cls, node: Row, ranks: Sequence[Row], column: ColumnGetter) -> Self:
        own = [rank for rank in ranks if rank["node"] == node["node"]]
        used = {uuid for rank in own for uuid in rank["gpus"]}  # an old torch gives "" for each
        listed = [uuid.removeprefix("GPU-") for uuid in node["gpus"]]
        gpus = [n for n, uuid in enumerate(listed) if uuid in used or "" in used]
        columns = {name: np.array(column(name), float) for name in READING_COLUMNS}
        for name in GPU_COLUMNS:
            values = np.array(list(column(name)) if listed else [], float)
            columns[name] = values.reshape(len(columns["at_s"]), len(listed))[:, gpus]
        numbers = sorted({rank["rank"] for rank in own})
        return cls(node["node"], node["cpus"], numbers, bool(used), gpus, _record_array(columns))


@dataclass(frozen=True)
class JobTimeline:
    """A job's steps, in order for each rank, and its nodes. Of a running job, only the latest."""

    all_steps: RecordArray
    nodes: list[NodeTimeline]
    elapsed_s: float
    running: bool = False
    traced: bool = False

    @functools.cached_property
    def steps(self) -> RecordArray:
        """The steady steps: not each rank's first, nor those that profiling or a pause affects."""
        return select(self.all_steps, self.all_steps.steady == 1)

    @functools.cached_property
    def ranks(self) -> dict[int, RecordArray]:
        return by_rank(self.steps)

    @functools.cached_property
    def synchronized_steps(self) -> RecordArray | None:
        """The training steps that all ranks have, with a row for each rank, if they communicate."""
        if len(self.ranks) < 2 or not self.steps.comm_s.any():
            return None
        return align_ranks(self.ranks.values())

    @functools.cached_property
    def readings_during_steps(self) -> dict[str, RecordArray]:
        """By the node's name, its readings that fall mostly within steps."""
        return {
            node.name: select(node.readings, self.time_share(node, node.readings, "wall_s") > 0.5)
            for node in self.nodes
        }

    def time_share(self, node: NodeTimeline, readings: RecordArray, column: str) -> Any:
        """The share of each reading's time that falls within the first `column` of a step."""
        shares = [np.zeros(len(readings))]
        for steps in (self.ranks[rank] for rank in node.ranks if rank in self.ranks):
            seconds = np.nan_to_num(steps[column])
            edges = np.stack([steps.started_s, steps.started_s + seconds], 1).ravel()
            spent = np.r_[0, np.cumsum(seconds).repeat(2)[:-1]]
            ends = np.interp([readings.at_s - readings.seconds, readings.at_s], edges, spent)
            shares.append((ends[1] - ends[0]) / readings.seconds)
        return np.sum(shares, 0) / max(len(shares) - 1, 1)


def select(records: RecordArray, chosen: Any) -> RecordArray:
    return records[chosen].view(np.recarray)  # type: ignore[no-any-return]


def by_rank(steps: RecordArray) -> dict[int, RecordArray]:
    return {int(rank): select(steps, steps.rank == rank) for rank in np.unique(steps.rank)}


def align_ranks(ranks: Iterable[RecordArray]) -> RecordArray | None:
    """The training steps that all these ranks have, with a row for each rank."""
    own = [_since_restart(select(it, it.mode == "train")) for it in ranks]
    shared = functools.reduce(np.intersect1d, (it.train_step for it in own))
    rows = [select(it, np.isin(it.train_step, shared)) for it in own]
    return np.stack(rows).view(np.recarray) if len(shared) else None


def _since_restart(steps: RecordArray) -> RecordArray:
    restarts = np.flatnonzero(np.diff(steps.train_step) <= 0)
    return select(steps, slice(restarts[-1] + 1 if len(restarts) else 0, None))
