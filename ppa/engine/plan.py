"""A range of a pipeline's stages, ready to run on a few samples at a time."""

import time
from collections.abc import Iterator

import numpy as np

from ppa.engine.activity import current_activity
from ppa.engine.draws import Drawn, Words, child_ids, repeated_ids, uniform
from ppa.engine.steps import Call, OnDraw, Sample, SharedDrawsStep, Spent, Step
from ppa.engine.tail import Tail
from ppa.errors import BadValueError, SampleError
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Python
from ppa.spec.reorder import reordered


class Plan:
    """`seeds` is for a process that has its generators to itself."""

    def __init__(
        self, pipeline: Pipeline, start: int, stop: int | None = None, *,
        fuse: bool = False, seeds: bool = False, on_draw: OnDraw | None = None,
    ) -> None:  # fmt: skip
        if seeds and pipeline.origin and pipeline.origin.worker_init:
            pipeline.origin.worker_init()
        pipeline, _ = reordered(pipeline, start, stop)
        self._stages = pipeline.between(start, stop)
        self.steps: list[Step] = []
        """What runs on one sample at a time."""
        places = {stage.name: place for place, stage in enumerate(pipeline.stages)}
        for stage in self._stages:
            before = pipeline.fields(places.get(stage.name, 0))
            own = SharedDrawsStep if stage.fields else Step
            self.steps.append((Call if isinstance(stage, Python) else own)(pipeline, stage, before))
            if isinstance(call := self.steps[-1], Call):
                call.seeds, call.on_draw = seeds, on_draw
        self.takes_label = any("label" in step.given for step in self.steps)
        self.tails: dict[str, Tail] = {}
        for field, output in pipeline.fields(stop).items() if fuse else ():
            if output.form in ("pixels", "tensor") and not output.ragged_axes:
                self.tails[field] = Tail(self.steps, field, output)

    def draw(self, seed: int, epoch: int, ids: Words, repeats: Words | None = None) -> Drawn:
        tables = dict.fromkeys((stage.name for stage in self._stages), np.empty((len(ids), 0)))
        repeated = repeated_ids(ids, repeats)
        for stage in self._stages:
            # A stage that the user calls fixed is seeded alike online and offline.
            if isinstance(stage, Python) and stage.random is False:
                tables[stage.name] = uniform(0, 0, stage.name, ids, stage.draws)
            elif stage.draws:
                tables[stage.name] = uniform(seed, epoch, stage.name, repeated, stage.draws)
        return Drawn(seed, epoch, ids, tables, repeats)

    def run(
        self, sample: Sample, drawn: Drawn, row: int, spent: Spent, steps: list[Step] | None = None
    ) -> Iterator[tuple[int, Sample]]:
        """What all but the tails make of one sample, each with its id.

        A `SampleError` from here does not name its sample yet.
        """
        steps = self.steps if steps is None else steps
        clock, activity = time.thread_time_ns(), current_activity()
        for done, step in enumerate(steps, start=1):
            activity.enter(step.stage.name, isinstance(step, Call))
            try:
                made = step(sample, drawn.tables[step.stage.name][row])
            except BadValueError as error:
                raise SampleError("", step.stage.name, str(error), "", error.traceback) from None
            activity.leave()
            started, clock = clock, time.thread_time_ns()
            spent[step.work] += clock - started
            if step.stage.action == "expand":
                ids = child_ids(drawn.ids[row : row + 1], len(made))
                repeats = None if drawn.repeats is None else drawn.repeats[[row] * len(made)]
                theirs = self.draw(drawn.seed, drawn.epoch, ids, repeats)
                for number, child in enumerate(made):
                    yield from self.run(child, theirs, number, spent, steps[done:])
            if not made or step.stage.action == "expand":
                return
            sample = made[0]
        yield int(drawn.ids[row]), sample
