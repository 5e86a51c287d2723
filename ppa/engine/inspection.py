"""Inspecting stages for what only running them can show: randomness, state, and ragged fields.

A store would freeze randomness without a sign, so it is looked for in two ways. Every generator
in reach is watched, which catches a draw even when it changes nothing. And each stage is run again
and again from the same seeds, which catches a generator that it makes or that lies out of reach.
"""

import contextlib
import copy
import functools
import itertools
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from ppa.engine.collate import differing_axes, numbers_among
from ppa.engine.compile import compile_plan
from ppa.engine.python_step import Seeding, run_worker_init
from ppa.engine.sample_index import SampleIndex
from ppa.engine.steps import Sample
from ppa.engine.workers.activity import ThreadActivity
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import BadValueError, SampleError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.lazy import LazyValue
from ppa.pipeline.packing import DOCUMENTS
from ppa.pipeline.pipeline import Inspection, Pipeline
from ppa.pipeline.python import Python, StageTraits
from ppa.pipeline.strategy import SOURCE
from ppa.pipeline.type_check import name_clash
from ppa.store.values import serialize_value

SAMPLES = 32
RERUNS = 400
"""Something that happens 2% of the time then goes unseen with a chance of 0.03%."""
PATIENCE_S = 10.0
"""For each stage's reruns."""


def digest_samples(samples: list[Sample]) -> str:
    """A digest that is the same for samples that are equal bit for bit."""
    total = xxhash.xxh3_64()
    for name, value in (item for sample in samples for item in sorted(sample.items())):
        if isinstance(value, LazyValue):  # only ppa's own ops have seen it
            continue
        try:
            flat, *form = serialize_value(value)
            total.update(f"{name}{form}".encode())
            total.update(flat.data)
        except BadValueError:
            total.update(f"{name}{DependencyScan(value).digests}".encode())
    return total.hexdigest()


def inspect_stages(
    pipeline: Pipeline, sample_index: SampleIndex, *, reruns: bool, start_method: str | None = None
) -> Pipeline:
    """The pipeline with its `inspection`. Without `reruns`, that is enough only for loading."""
    if pipeline.inspection is not None:
        return pipeline
    inspect = functools.partial(_inspect, pipeline, sample_index, reruns)
    if pipeline.runs_users_code(sample_index.start):
        pipeline.fingerprint()  # before any of that code has run and changed its own state
        found = run_in_subprocess(inspect, start_method or pipeline.start_method)
    else:
        is_unknown = any(kind.guessed for kind in pipeline.fields().values())
        found = inspect() if is_unknown else Inspection()
    return replace(pipeline, inspection=found)


def _inspect(pipeline: Pipeline, sample_index: SampleIndex, reruns: bool) -> Inspection:
    run_worker_init(pipeline)
    ids, traits, outputs = sample_index.catalog.ids, dict[str, StageTraits](), []
    chosen = np.argpartition(ids, min(SAMPLES, len(ids)) - 1)[:SAMPLES]  # the same on any store
    for number, places in sample_index.by_part(chosen):
        start, rows = sample_index.parts[number].offline_stages, chosen[places]
        labelled, read = compile_plan(pipeline, start).takes_label, dict[int, Sample]()
        for row in rows.tolist():
            with contextlib.suppress(SampleError), ThreadActivity(sample_index, [row]):
                (read[row],) = sample_index.read_samples(np.array([row]), labelled)
        samples, origins, storable = list(read.values()), list(read), reruns
        if pipeline.before_packing(start) is not None:
            samples, origins = _single_documents(samples, origins)
        if not pipeline.runs_users_code(start, 0):
            traits[SOURCE] = StageTraits(unstorable=_unstorable(samples))
        for place in range(start, len(pipeline.stages)):
            for stage in pipeline.between(place, place + 1):
                inspector = _StageInspector(pipeline, place, sample_index, samples, origins)
                samples, found = inspector.traits(reruns, storable)
                origins = inspector.origins_made
                before = traits.get(stage.name, found)
                traits[stage.name] = before if before.needs_process else found
                so_far = replace(pipeline, inspection=Inspection(traits))
                storable = storable and not so_far.is_random(stage)
        outputs += samples
    ragged = {}
    for field in {name for sample in outputs for name in sample}:
        values = (sample.get(field) for sample in outputs)
        made = (it for it in values if not isinstance(it, LazyValue))
        ragged[field] = differing_axes(numbers_among(made))
    return Inspection(traits, ragged)


def _single_documents(groups: list[Sample], rows: list[int]) -> tuple[list[Sample], list[int]]:
    """A few documents of these groups, each as a group of its own, and the row that it is from."""
    taken = [
        ({DOCUMENTS: [(key, number, _without_views(fields))]}, row)
        for group, row in zip(groups, rows, strict=True)
        for key, number, fields in group[DOCUMENTS][: SAMPLES // len(groups)]
    ]
    return [group for group, _ in taken], [row for _, row in taken]


def _without_views(sample: Sample) -> Sample:
    return {name: bytes(it) if isinstance(it, memoryview) else it for name, it in sample.items()}


def _unstorable(samples: list[Sample]) -> str | None:
    if clash := name_clash(name for sample in samples for name in sample):
        return clash
    for name, value in (item for sample in samples for item in sample.items()):
        try:
            serialize_value(b"" if isinstance(value, LazyValue) else value)
        except BadValueError:
            return f'"{name}" then holds a {type(value).__name__}, which can\'t be stored as it is'
    return None


class _StageInspector:
    """Runs one stage on the samples that reach it, and reports its traits."""

    def __init__(
        self,
        pipeline: Pipeline,
        place: int,
        sample_index: SampleIndex,
        samples: list[Sample],
        origins: list[int],
    ) -> None:
        """`origins` has the row of `sample_index` that each sample came from."""
        (self._stage,) = pipeline.between(place, place + 1)
        seeding = Seeding(True, lambda _, generator: setattr(self, "_generator", generator))
        self._plan = compile_plan(pipeline, place, place + 1, seeding=seeding)
        self._sample_index, self._origins = sample_index, origins
        self.origins_made = origins
        self._samples = list(map(_without_views, samples))
        self._draws = self._plan.draw(0, 0, np.arange(len(samples), dtype=np.uint64))
        self._generator: str | None = None

    def _run(self, row: int) -> list[Sample]:
        sample = copy.deepcopy(self._samples[row])  # a stage may write to it
        activity = ThreadActivity(self._sample_index, [self._origins[row]])
        with contextlib.suppress(SampleError), activity:
            return [it for _, it in self._plan.run(sample, self._draws, row, Counter())]
        return []

    def _state(self) -> Any:
        """Digests of all that a user's stage holds. None for an op of ppa's."""
        if not isinstance(stage := self._stage, Python):
            return None
        return DependencyScan((stage.function, stage.arguments)).digests

    def traits(self, reruns: bool, storable: bool) -> tuple[list[Sample], StageTraits]:
        """What the stage made of the samples, and its traits."""
        stage, state = self._stage, self._state()
        firsts = [self._run(row) for row in range(len(self._samples))]
        made = [sample for samples in firsts for sample in samples][:SAMPLES]
        if made:
            self.origins_made = [self._origins[row] for row, its in enumerate(firsts) for _ in its]
        if stage.stage_kind == "filter":
            made = made or self._samples  # so that the later stages get something
        traits = StageTraits(unstorable=_unstorable(made))
        if not isinstance(stage, Python):
            return made, traits

        runs, wanted = 0, 0
        if reruns and stage.random is not False:
            suspect = storable and not (stage.declared_random or stage.takes_rng or self._generator)
            wanted = RERUNS if suspect else SAMPLES
        digests, deadline = list(map(digest_samples, firsts)), time.monotonic() + PATIENCE_S
        for row in itertools.islice(itertools.cycle(range(len(firsts))), wanted):
            runs += 1
            if digest_samples(self._run(row)) != digests[row]:
                traits = replace(traits, unseeded=True)
            if traits.unseeded or time.monotonic() > deadline:
                break
        evidence = [
            self._generator and f"draws from {self._generator}",
            traits.unseeded and "gives different results for the same sample",
            stage.takes_rng and "takes rng",
        ]
        randomness = next((found for found in evidence if found), None)
        return made, replace(
            traits,
            randomness=randomness,
            needs_process=bool(self._generator) or self._state() != state,
            too_few_runs=runs if wanted == RERUNS > runs and not randomness else None,
        )


def inspection_warnings(pipeline: Pipeline) -> dict[str, tuple[str, str]]:
    """By rule, what the user should know about the stages, and what to do about it."""
    stages = {stage.name: stage for stage in pipeline.between(pipeline.start)}
    traits = {name: pipeline.traits_of(name) for name in stages}
    rules = {
        "hidden_randomness": (
            [
                f"{name} is random: it {it.randomness}."
                for name, it in traits.items()
                if pipeline.is_random(stages[name]) and not stages[name].declared_random
            ],
            "So it stays online. If its output never varies, give it random: false.",
        ),
        "unseeded": (
            [
                f"{name} varies even when every generator in reach is seeded, so no run can be "
                "repeated bit for bit."
                for name, it in traits.items()
                if it.unseeded
            ],
            "Let it draw from a parameter rng, which ppa fills.",
        ),
        "unproven": (
            [
                f"{name} was run only {it.too_few_runs} times, too few to rule out rare randomness."
                for name, it in traits.items()
                if it.too_few_runs is not None
            ],
            "Give it random: true or random: false.",
        ),
    }
    return {rule: (" ".join(said), remedy) for rule, (said, remedy) in rules.items() if said}
