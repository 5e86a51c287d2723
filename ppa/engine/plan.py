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
from ppa.engine.steps import CpuTimes, OpStep, Sample, Step, value_of
from ppa.engine.workers.activity import current_activity
from ppa.errors import BadValueError, SampleError
from ppa.pipeline.definitions import Stage
from ppa.pipeline.packing import DOCUMENTS, Document, Pack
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
    before_packing: tuple[Stage, ...] | None = None
    """If it takes groups of documents: all of the pipeline's stages that run on a document."""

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
        bad_documents: list[SampleError] | None = None,
    ) -> Iterator[tuple[int, Sample]]:
        """The samples that the steps make of one, each with its id. CPU time is added to `spent`.

        A `SampleError` from here names the stage, but not yet the sample, unless that is a
        document in a group. Given `bad_documents`, a group goes on without such a one.
        """
        steps = self.steps if steps is None else steps
        if self.before_packing is None:
            return self._run_steps(sample, draws, row, spent, steps)
        place = next((n for n, it in enumerate(steps) if isinstance(it.stage, Pack)), len(steps))
        packer = next((it for it in steps[place : place + 1] if isinstance(it, OpStep)), None)
        documents, kept = sample[DOCUMENTS], list[Document]()
        ids = np.array([number for _, number, _ in documents], np.uint64)
        theirs = self._draw_beside(ids, draws, row)
        for own_row, (key, _, fields) in enumerate(documents):
            try:
                made = self._run_steps(fields, theirs, own_row, spent, steps[:place])
                kept += [(key, number, _to_pack(it, packer)) for number, it in made]
            except SampleError as error:
                named = SampleError(key, error.stage, error.reason, "", error.traceback)
                if bad_documents is None:
                    raise named from None
                bad_documents.append(named)
        if packer is None:
            return iter([(int(draws.ids[row]), {DOCUMENTS: kept})] if kept else [])
        assert isinstance(packer.stage, Pack)
        (field,), started = packer.inputs, time.thread_time_ns()
        values = [fields[field] for *_, fields in kept]
        windows = list(packer.stage.pack(values, field, self.before_packing))
        spent[packer.work] += time.thread_time_ns() - started
        return self._run_children(windows, draws, row, spent, steps[place + 1 :])

    def _draw_beside(self, ids: UInt64s, draws: SampleDraws, row: int) -> SampleDraws:
        """The random numbers of samples that come from the one at `row`."""
        repeats = None if draws.repeats is None else draws.repeats[[row] * len(ids)]
        return self.draw(draws.seed, draws.epoch, ids, repeats)

    def _run_children(
        self,
        children: Sequence[Sample],
        draws: SampleDraws,
        row: int,
        spent: CpuTimes,
        steps: Sequence[Step],
    ) -> Iterator[tuple[int, Sample]]:
        """Run the remaining steps on the samples that the one at `row` has expanded into."""
        theirs = self._draw_beside(child_ids(draws.ids[row : row + 1], len(children)), draws, row)
        for number, child in enumerate(children):
            yield from self._run_steps(child, theirs, number, spent, steps)

    def _run_steps(
        self, sample: Sample, draws: SampleDraws, row: int, spent: CpuTimes, steps: Sequence[Step]
    ) -> Iterator[tuple[int, Sample]]:
        clock, activity = time.thread_time_ns(), current_activity()
        for done, step in enumerate(steps, start=1):
            activity.enter(step.stage.name, isinstance(step, PythonStep))
            made = step.run(sample, draws, row)
            activity.leave()
            started, clock = clock, time.thread_time_ns()
            spent[step.work] += clock - started
            if step.stage.stage_kind == "expand":
                yield from self._run_children(made, draws, row, spent, steps[done:])
                return
            if not made:
                return
            sample = made[0]
        yield int(draws.ids[row]), sample


def _to_pack(fields: Sample, packer: OpStep | None) -> Sample:
    """A document's fields as the packing step takes them, if that runs next."""
    if packer is None or not isinstance(packer.stage, Pack):
        return fields
    try:
        return {name: packer.stage.convert(value_of(fields, name)) for name in packer.inputs}
    except BadValueError as error:
        raise SampleError("", packer.stage.name, str(error)) from None
