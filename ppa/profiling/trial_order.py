"""The order of a trial's samples. Any few batches of it have the usual mix of sizes.

A trial times only a few hundred samples, whose costs follow their sizes. In a plain random order,
the luck of the draw would move its rate by several percent.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ppa.engine.grouped_sampler import GroupedSampler, oversized_samples
from ppa.engine.readers.source import SourceReader
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sample_sizes import SampleSizes
from ppa.engine.sampler import BatchTask, EpochSampler
from ppa.pipeline.grouping import grouping_among
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import Strategy
from ppa.sources.catalog import Positions

_GROUPED_BATCHES = 16
"""A sample is repeated until it fills so many batches, or its groups would all be small."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""Its multiples lie evenly between the whole numbers, however few are taken."""


def _spread_evenly(count: int, seed: int) -> Positions:
    """The numbers below `count`, in an order of which any stretch covers their range evenly."""
    turns = (np.arange(count) * _GOLDEN_RATIO + seed * np.pi) % 1
    return np.asarray(turns.argsort().argsort())


@dataclass(frozen=True)
class TrialOrder:
    """The tasks of one trial."""

    pipeline: Pipeline
    sample_index: SampleIndex
    strategy: Strategy
    is_cold: bool
    batch_size: int
    seed: int

    @property
    def _reads_once(self) -> bool:
        """Whether there is only one pass, since a second would find the shards cached."""
        store = self.sample_index.store
        return self.is_cold and bool(store and store.manifest.shards)

    def _sampler(self, rows: Positions) -> EpochSampler:
        index = self.sample_index
        blocks = index.blocks() if self.strategy.shuffle == "block" else None
        sampler = EpochSampler(index.catalog.ids, self.seed, chosen=rows)
        return replace(sampler, blocks=blocks, blocks_ahead=index.blocks_ahead)

    def _single_samples(self) -> EpochSampler:
        """Blocks keep their order, and a mix its chance runs of one split, as in training."""
        index, rows = self.sample_index, np.arange(len(self.sample_index))
        sampler, reader = self._sampler(rows), index.parts[0].reader
        sized_by_reading = isinstance(reader, SourceReader) and reader.listing.records
        if sampler.blocks is not None or len(index.parts) > 1 or sized_by_reading:
            return sampler
        rows = sampler.rows(0)
        by_size = rows[np.argsort(reader.sizes(np.arange(len(rows)))[rows], kind="stable")]
        return replace(sampler, chosen=by_size[_spread_evenly(len(rows), self.seed)], shuffle=False)

    def grouped(self) -> GroupedSampler | None:
        """The loader's sampler, if the pipeline groups samples by their sizes."""
        if not (stage := grouping_among(self.pipeline.batch_stages)):
            return None
        index, finder = self.sample_index, SampleSizes(self.pipeline, stage)
        if (sizes := finder.recorded_in(index.stores[0])) is None:
            sizes = finder.measure(index, self.strategy.workers or 1)
        rows = np.arange(len(index))
        oversized = oversized_samples(stage, sizes, index, rows)
        if len(oversized) == len(rows):
            raise oversized[0]
        rows = np.delete(rows, [*oversized])
        if not self._reads_once:
            rows = np.tile(rows, -(-_GROUPED_BATCHES * self.batch_size // len(rows)))
        return GroupedSampler(self._sampler(rows), stage, sizes, self.batch_size)

    def count(self, task_size: int) -> int | None:
        """How many tasks there are, or None if they never end."""
        if not self._reads_once:
            return None
        grouped = self.grouped()
        return grouped.batches() if grouped else len(self.sample_index) // task_size

    def tasks(self, task_size: int) -> Iterator[BatchTask]:
        """Full tasks, epoch after epoch."""
        epochs = range(1) if self._reads_once else itertools.count()
        if grouped := self.grouped():
            tasks = list(grouped.tasks(0))
            if grouped.order.blocks is None:
                tasks.sort(key=lambda task: grouped.sizes[task.rows[0]])
                tasks = [tasks[place] for place in _spread_evenly(len(tasks), self.seed)]
            return (replace(task, epoch=epoch) for epoch in epochs for task in tasks)
        sampler = self._single_samples()
        if self._reads_once:
            return sampler.tasks(0, task_size, whole=True)
        # In one fixed order, a cold file is not asked for again while it is still being read.
        return _looping(sampler.rows(0), task_size)


def _looping(rows: Positions, task_size: int) -> Iterator[BatchTask]:
    for first in itertools.count(step=task_size):
        places = np.arange(first, first + task_size)
        yield BatchTask(int(places[-1]) // len(rows), rows[places % len(rows)])
