"""The batcher: it provides a batch's memory, and makes a batch of the samples that were loaded."""

import functools
import math
import time
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ppa.engine.buffers import Lend
from ppa.engine.collate import as_lists, collate, loaded_dtype, widened
from ppa.engine.draws import UInt64s, derive_seed
from ppa.engine.fused import FusedImageOps
from ppa.engine.plan import Plan
from ppa.engine.python_step import explain_user_error
from ppa.engine.readers.memory import MemoryReader
from ppa.engine.readers.shards import ShardReader
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.stacking import ArrayForm, stack_into, uniform_fields
from ppa.engine.steps import CpuTimes, Sample, copy_if_view
from ppa.errors import BadValueError, Error, InputError, SampleError
from ppa.pipeline.fields import ANY, Fields
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.catalog import Positions

_TASK_BYTES = 8 * 2**20
"""What a task reads when its rows may expand. It is all in memory at once."""
_COPIED_BYTES, _COPIED_ROWS = 4 * 2**20, 512
"""A task that only copies makes several batches, up to this. Else Python is most of the cost."""
Outputs = list[tuple[int, Sample]]
"""The samples that one row has given, each with its id."""


@dataclass
class TaskResult:
    """A batch in the making: one task's arrays, per-row outputs, skips and costs so far."""

    task: BatchTask
    fields: Sample = field(default_factory=dict)
    """The batch's arrays."""
    outputs: list[Outputs] = field(default_factory=list)
    """For each row, the values that are not in `fields` yet."""
    skipped: list[SampleError] = field(default_factory=list)
    spent: CpuTimes = field(default_factory=Counter)
    bytes_read: int = 0
    reads: int = 0
    delivered: int = 0
    """How many samples its rows gave."""

    def __post_init__(self) -> None:
        self.rows = self.task.rows.copy()
        """The task's rows, with any substitutes for bad samples in their places."""


class EpochCursor(NamedTuple):
    """A place in one rank's epoch, from which it can resume."""

    rows: int = 0
    outputs: int = 0
    """How many samples the next row has already given, if it expands."""


@dataclass
class LoadedBatch:
    """A finished batch, as the engine hands it to a loader."""

    rows: Positions
    fields: Sample
    samples: list[Sample]
    """Instead of `fields`, if the caller collates."""
    reached: EpochCursor


Batches = Generator[tuple[TaskResult, list[LoadedBatch]], None, None]
"""Each task's result, with the batches that it completed."""


@dataclass(frozen=True)
class Batcher:
    """Makes the batch of each task, on the worker that loads it. Each row gives one sample."""

    pipeline: Pipeline
    sample_index: SampleIndex
    fused: Mapping[str, FusedImageOps]
    seed: int
    collates: bool
    """False leaves the samples single, for the caller's own collate function."""
    lend: Lend
    plans: Sequence[Plan] = ()

    @functools.cached_property
    def _types(self) -> Fields:
        return self.pipeline.fields()

    @functools.cached_property
    def _ragged(self) -> dict[str, list[int]]:
        seen = self.pipeline.inspection.ragged if self.pipeline.inspection else {}
        types = self._types.items()
        known = {name: kind.ragged_axes for name, kind in types if kind.ragged_axes_are_known}
        return {**seen, **known}

    @functools.cached_property
    def stacked(self) -> dict[str, ArrayForm]:
        """The fields whose stored arrays go into the batch a chunk at a time, as they are there."""
        as_arrays = self.collates and not any(it.takes_lists for it in self.pipeline.batch_stages)
        forms = uniform_fields(self.sample_index, self.plans) if self.plans and as_arrays else {}
        return {
            name: ArrayForm(shape, loaded_dtype(dtype, self._types.get(name, ANY)))
            for name, (shape, dtype) in forms.items()
            if not self._ragged.get(name)
        }

    @functools.cached_property
    def only_stacks(self) -> bool:
        """Whether no stage runs, and `stacked` is all that there is to ppa's own batches."""
        pipeline, parts = self.pipeline, self.sample_index.parts
        has_work = pipeline.batch_stages or any(plan.steps or plan.fused for plan in self.plans)
        are_all = self.stacked and all(part.fields == len(self.stacked) for part in parts)
        return bool(are_all and not (has_work or pipeline.origin))

    @property
    def image_bytes(self) -> int:
        """What the fused kernels write for one sample."""
        sizes = ((it.shape, np.dtype(it.format.dtype).itemsize) for it in self.fused.values())
        return sum(math.prod(shape) * itemsize for shape, itemsize in sizes)

    def task_size(self, batch_size: int, sample_bytes: float) -> int:
        """How many rows a task should have: a batch's, or those of several small batches."""
        readers = (part.reader for it in self.sample_index.members for part in it.parts)
        are_cached = all(isinstance(it, ShardReader | MemoryReader) for it in readers)
        if not (self.only_stacks and are_cached):  # a disk or a server is slower than the Python
            return batch_size
        size = sum(math.prod(form.shape) * form.dtype.itemsize for form in self.stacked.values())
        return batch_size * max(min(_COPIED_BYTES // size, _COPIED_ROWS) // batch_size, 1)

    def allocate(self, result: TaskResult) -> None:
        """Provide the arrays that the fused kernels and `stack` write into."""
        result.outputs = [[]] * len(result.rows)
        for name, ops in self.fused.items():
            shape = (len(result.rows), *ops.shape)
            result.fields[name] = self.lend(name, shape, np.dtype(ops.format.dtype))
        for name, form in self.stacked.items():
            result.fields[name] = self.lend(name, (len(result.rows), *form.shape), form.dtype)

    def stack(self, result: TaskResult, slots: Positions, columns: dict[str, Any]) -> None:
        """Move those of a chunk's columns that need no step from `columns` into the batch."""
        for name in self.stacked:
            stack_into(result.fields[name], slots, columns.pop(name))

    def finish(self, result: TaskResult) -> None:
        """Once every row is loaded: add the labels, collate the rest, and run the batch stages."""
        result.delivered = len(result.rows)
        ids = self.sample_index.catalog.ids[result.rows]
        if not self.collates:
            result.outputs = [
                [(int(ids[slot]), widened(made[0][1], self._types) if made else {})]
                for slot, made in enumerate(result.outputs)
            ]
            self._to_samples(result)
            return
        others = self.collate([made[0][1] for made in result.outputs if made])
        others |= {name: result.fields.pop(name) for name in self.stacked}
        result.fields |= self._labels(result.rows) | dict(sorted(others.items()))
        result.outputs = []
        self._run_batch_stages(result.fields, ids, result)

    def batches(
        self, results: Iterable[TaskResult], batch_size: int, skip: int, drop_last: bool
    ) -> Batches:
        """The finished batches. This runs in the loader's own process."""
        for result in results:
            samples = [sample for ((_, sample),) in result.outputs]
            reached = EpochCursor(result.task.offset + len(result.rows))
            batches = [LoadedBatch(result.rows, result.fields, samples, reached)]
            if self.only_stacks:
                batches = _cut_into_batches(result, batch_size, drop_last)
            result.fields, result.outputs = {}, []  # so that only the caller holds the buffers
            del samples
            yield result, batches

    def collate(self, samples: list[Sample]) -> Sample:
        if any(stage.takes_lists for stage in self.pipeline.batch_stages):
            return as_lists(samples, self._types)
        stack = self.pipeline.origin.stack if self.pipeline.origin else None
        return collate(samples, self._ragged, self.lend, stack, self._types)

    def _labels(self, rows: Positions) -> Sample:
        labels = self.sample_index.catalog.labels
        return {} if labels is None else {"label": labels[rows].astype(np.int64)}

    def _to_samples(self, result: TaskResult) -> None:
        """Give each sample its own label and images, and leave it no view of a reader's memory."""
        labels = self._labels(result.rows)
        for slot, made in enumerate(result.outputs):
            shared = {name: array[slot] for name, array in result.fields.items()}
            shared |= {name: int(array[slot]) for name, array in labels.items()}
            result.outputs[slot] = [
                (number, shared | {name: copy_if_view(value) for name, value in sample.items()})
                for number, sample in made
            ]
        result.fields = {}

    def _run_batch_stages(self, batch: Sample, ids: UInt64s, result: TaskResult) -> None:
        """A stage's draws depend only on the seed, the epoch, its name and the batch's samples."""
        for stage in self.pipeline.batch_stages:
            started = time.thread_time_ns()
            seed = derive_seed(self.seed, result.task.epoch, stage.name)
            rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(ids.data)])
            stage = stage.model_copy(update={"field": self.pipeline.field_of(stage)})
            made: Sample = {}
            try:
                for name, value in stage.apply(batch, rng).items():
                    made[name] = value if value is batch.get(name) else copy_if_view(value)
            except Exception as error:
                fault = error if isinstance(error, Error) else explain_user_error(stage.name, error)
                if not isinstance(fault, BadValueError):
                    raise fault from None
                said = f"{stage.name} failed on a batch: {fault}.\n{fault.traceback}"
                raise InputError(said.rstrip()) from None
            batch |= made
            result.spent[self.pipeline.work_of(stage)] += time.thread_time_ns() - started


def _cut_into_batches(result: TaskResult, size: int, drop_last: bool) -> list[LoadedBatch]:
    batches, count = [], len(result.rows)
    for first in range(0, count - (size - 1 if drop_last else 0), size):
        rows = result.rows[first : first + size]
        fields = {name: array[first : first + size] for name, array in result.fields.items()}
        reached = EpochCursor(result.task.offset + first + len(rows))
        batches.append(LoadedBatch(rows, fields, [], reached))
    return batches


class _WaitingSample(NamedTuple):
    """A sample that waits for its batch to fill."""

    row: int
    id: int
    values: Sample
    reached: EpochCursor


class RegroupingBatcher(Batcher):
    """A batcher for when filters or expansions run online, so that a task is not a batch.

    Workers give single samples, and the loader's own process cuts their stream into batches.
    """

    @functools.cached_property
    def stacked(self) -> dict[str, ArrayForm]:
        return {}

    def task_size(self, batch_size: int, sample_bytes: float) -> int:
        if self.pipeline.before_packing(self.sample_index.start) is not None:
            return 1  # a group of documents fills several batches
        return int(np.clip(_TASK_BYTES / sample_bytes, 1, batch_size))

    def finish(self, result: TaskResult) -> None:
        result.delivered = sum(map(len, result.outputs))
        self._to_samples(result)

    def batches(
        self, results: Iterable[TaskResult], batch_size: int, skip: int, drop_last: bool
    ) -> Batches:
        """`skip` leaves out the first row's first samples."""
        waiting: list[_WaitingSample] = []
        for result in results:
            outputs, result.outputs = result.outputs, []
            for place, (row, made) in enumerate(zip(result.rows.tolist(), outputs, strict=True)):
                waiting += [
                    _WaitingSample(row, *output, EpochCursor(result.task.offset + place, count))
                    for count, output in enumerate(made, start=1)
                ][skip:]
                skip = 0
            full = len(waiting) // batch_size
            yield result, [self._cut(waiting, batch_size, result) for _ in range(full)]
        if waiting and not drop_last:
            last = TaskResult(BatchTask(result.task.epoch, np.empty(0, np.int64)))
            yield last, [self._cut(waiting, batch_size, last)]

    def _cut(self, waiting: list[_WaitingSample], size: int, result: TaskResult) -> LoadedBatch:
        rows, ids, samples, places = zip(*waiting[:size], strict=True)
        del waiting[:size]
        if not self.collates:
            singles = [widened(sample, self._types) for sample in samples]
            return LoadedBatch(np.array(rows), {}, singles, places[-1])
        fields = self.collate(list(samples))
        self._run_batch_stages(fields, np.array(ids, np.uint64), result)
        return LoadedBatch(np.array(rows), fields, [], places[-1])
