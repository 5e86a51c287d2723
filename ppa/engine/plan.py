"""A plan: the frozen result of compiling a range of a pipeline's stages."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ppa.engine.draws import SampleDraws, UInt64s, child_ids, repeated_ids, uniform
from ppa.engine.fused import FusedImageOps
from ppa.engine.python_step import PythonStep
from ppa.engine.reorder import StageSwap
from ppa.engine.steps import CpuTimes, Sample, Step
from ppa.engine.workers.activity import current_activity
from ppa.pipeline.definitions import Stage
from ppa.pipeline.python import Python


@dataclass(frozen=True)
class Plan:
    """The compiled stages of a pipeline: steps for each sample, then kernels that fill a batch."""

    steps: tuple[Step, ...]
    """What runs on one sample at a time, in order."""
    fused: Mapping[str, FusedImageOps]
    """By field, the ops that then write images of a fixed size straight into the batch."""
    swaps: tuple[StageSwap, ...]
    """Where the stages run in another order than was written, to the same bits."""

    @functools.cached_property
    def direct_fields(self) -> tuple[str, ...]:
        """The fused fields that no step touches, which go from the reader to their kernels."""
        return tuple(name for name in self.fused if not any(it.touches(name) for it in self.steps))

    @functools.cached_property
    def takes_label(self) -> bool:
        """Whether a stage is given the label, which otherwise joins only the finished batch."""
        return any("label" in stage.inputs("") for stage in self._stages)

    @functools.cached_property
    def _stages(self) -> list[Stage]:
        fused = (step for ops in self.fused.values() for step in ops.steps)
        return [stage for step in (*self.steps, *fused) for stage in step.stages()]

    def draw(
        self, seed: int, epoch: int, ids: UInt64s, repeats: UInt64s | None = None
    ) -> SampleDraws:
        """The random numbers that the stages need for the samples with these ids."""
        tables = dict.fromkeys((stage.name for stage in self._stages), np.empty((len(ids), 0)))
        repeated = repeated_ids(ids, repeats)
        for stage in self._stages:
            # A stage that the user calls fixed is seeded alike online and offline.
            if isinstance(stage, Python) and stage.random is False:
                tables[stage.name] = uniform(0, 0, stage.name, ids, stage.draws)
            elif count := max(stage.draws, stage.op.draws):
                tables[stage.name] = uniform(seed, epoch, stage.name, repeated, count)
        return SampleDraws(seed, epoch, ids, tables, repeats)

    def run(
        self,
        sample: Sample,
        draws: SampleDraws,
        row: int,
        spent: CpuTimes,
        steps: Sequence[Step] | None = None,
    ) -> Iterator[tuple[int, Sample]]:
        """The samples that the steps make of one, each with its id. CPU time is added to `spent`.

        A `SampleError` from here names the stage, but not yet the sample.
        """
        steps = self.steps if steps is None else steps
        clock, activity = time.thread_time_ns(), current_activity()
        for done, step in enumerate(steps, start=1):
            activity.enter(step.stage.name, isinstance(step, PythonStep))
            made = step.run(sample, draws, row)
            activity.leave()
            started, clock = clock, time.thread_time_ns()
            spent[step.work] += clock - started
            if step.stage.stage_kind == "expand":
                ids = child_ids(draws.ids[row : row + 1], len(made))
                repeats = None if draws.repeats is None else draws.repeats[[row] * len(made)]
                theirs = self.draw(draws.seed, draws.epoch, ids, repeats)
                for number, child in enumerate(made):
                    yield from self.run(child, theirs, number, spent, steps[done:])
                return
            if not made:
                return
            sample = made[0]
        yield int(draws.ids[row]), sample
