"""What a rule sees of a job: all of it afterwards, and its latest stretch while it runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.tabular import Row

RecordArray = np.recarray[Any, Any]
"""A row for each step or reading, and a column for each attribute. What is unknown is NaN."""
ColumnGetter = Callable[[str], Any]

PHASES = ("data", "forward", "backward", "comm", "optimizer", "other")
MODES = ("train", "eval", "load")
STEP_COLUMNS = (
    "rank", "step", "train_step", "samples", "started_s", "wall_s", *(f"{it}_s" for it in PHASES),
    "gc_s", "workers", "pinned", "new_pass", "steady",
)  # fmt: skip
READING_COLUMNS = (
    "at_s", "seconds", "cpu", "busiest_core", "io_wait", "core_io_wait", "steal", "disk_read",
    "disk_write", "network_in", "network_out", "memory", "mapped_files",
)  # fmt: skip
GPU_COLUMNS = ("gpu", "gpu_memory", "gpu_memory_share")


def _record_array(columns: Mapping[str, Any]) -> RecordArray:
    kinds = [(name, it.dtype, it.shape[1:]) for name, it in columns.items()]
    records = np.recarray(len(next(iter(columns.values()))), kinds)
    for name, values in columns.items():
        records[name] = values
    return records


def step_records(column: ColumnGetter) -> RecordArray:
    numbers = {name: np.array(column(name), float) for name in STEP_COLUMNS}
    return _record_array(numbers | {"mode": np.array(column("mode"), "U5")})


@dataclass(frozen=True)
class NodeTimeline:
    name: str
    cpus: int
    ranks: list[int]
    uses_gpu: bool
    gpus: list[int]
    """NVML's numbers of those that the job uses."""
    readings: RecordArray
    """The GPU columns have a value for each of `gpus`."""

    @classmethod
    def of(cls, about: Row, ranks: Sequence[Row], column: ColumnGetter) -> "NodeTimeline":
        own = [rank for rank in ranks if rank["node"] == about["node"]]
        used = {uuid for rank in own for uuid in rank["gpus"]}
        listed = [uuid.removeprefix("GPU-") for uuid in about["gpus"]]
        gpus = [
            n for n, uuid in enumerate(listed) if uuid in used or "" in used
        ]  # "": an old torch
        columns = {name: np.array(column(name), float) for name in READING_COLUMNS}
        shape = len(columns["at_s"]), len(listed)
        for name in GPU_COLUMNS:
            values = np.array(list(column(name)) if listed else [], float)
            columns[name] = values.reshape(shape)[:, gpus]
        numbers = sorted({rank["rank"] for rank in own})
        return cls(about["node"], about["cpus"], numbers, bool(used), gpus, _record_array(columns))


@dataclass(frozen=True)
class JobTimeline:
    every_step: RecordArray
    """Each rank's are in order."""
    nodes: list[NodeTimeline]
    elapsed_s: float
    running: bool = False
    traced: bool = False

    @functools.cached_property
    def steps(self) -> RecordArray:
        """Without each rank's first, and those that the profiler slowed."""
        return select(self.every_step, self.every_step.steady == 1)

    @functools.cached_property
    def ranks(self) -> dict[int, RecordArray]:
        steps = self.steps
        return {int(rank): select(steps, steps.rank == rank) for rank in np.unique(steps.rank)}

    @functools.cached_property
    def together(self) -> RecordArray | None:
        """The training steps that all ranks have, with a row for each rank, if they communicate."""
        own = [_since_restart(select(it, it.mode == "train")) for it in self.ranks.values()]
        if len(own) < 2 or not self.steps.comm_s.any():
            return None
        shared = functools.reduce(np.intersect1d, (it.train_step for it in own))
        rows = [select(it, np.isin(it.train_step, shared)) for it in own]
        return np.stack(rows).view(np.recarray) if len(shared) else None

    def steps_on(self, node: NodeTimeline) -> RecordArray:
        return select(self.steps, np.isin(self.steps.rank, node.ranks))

    def during_steps(self, node: NodeTimeline) -> RecordArray:
        """The node's readings that fall mostly within steps."""
        return self._during_steps[node.name]

    @functools.cached_property
    def _during_steps(self) -> dict[str, RecordArray]:
        return {
            node.name: select(node.readings, self.share_of(node, node.readings, "wall_s") > 0.5)
            for node in self.nodes
        }

    def share_of(self, node: NodeTimeline, readings: RecordArray, column: str) -> Any:
        """How much of each reading's time its ranks spent so. That is taken to start a step."""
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


def _since_restart(steps: RecordArray) -> RecordArray:
    restarts = np.flatnonzero(np.diff(steps.train_step) <= 0)
    return select(steps, slice(restarts[-1] + 1 if len(restarts) else 0, None))
