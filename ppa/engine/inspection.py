"""Learning what only running the stages can show: randomness, state, and ragged fields.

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

from ppa.engine.activity import Activity
from ppa.engine.collate import differing_axes, numbers_among
from ppa.engine.plan import Plan
from ppa.engine.steps import Call, Sample, Step
from ppa.engine.supply import Supply
from ppa.engine.workers import apart
from ppa.errors import BadValueError, SampleError
from ppa.shards.store import fresh
from ppa.shards.values import flatten
from ppa.spec.flow import name_clash
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Traits
from ppa.spec.reach import Reach
from ppa.spec.strategy import SOURCE

SAMPLES = 32
RERUNS = 400
"""Something that happens 2% of the time then goes unseen with a chance of 0.03%."""
PATIENCE_S = 10.0
"""For each stage's reruns."""


def digest(samples: list[Sample]) -> str:
    """The same for samples that are equal bit for bit."""
    total = xxhash.xxh3_64()
    for name, value in (item for sample in samples for item in sorted(sample.items())):
        try:
            flat, *form = flatten(value)
            total.update(f"{name}{form}".encode())
            total.update(flat.data)
        except BadValueError:
            total.update(f"{name}{Reach(value).digests}".encode())
    return total.hexdigest()


def inspect(
    pipeline: Pipeline, supply: Supply, *, reruns: bool, start_method: str | None = None
) -> Pipeline:
    """Without `reruns` it learns enough for loading, but not enough for storing."""
    if pipeline.traits is not None:
        return pipeline
    look = functools.partial(_look, pipeline, supply, reruns)
    if pipeline.runs_users_code(supply.start):
        pipeline.fingerprint()  # before any of that code has run and changed its own state
        return pipeline.inspected(*apart(look, start_method or pipeline.start_method))
    unknown = any(kind.guessed for kind in pipeline.fields().values())
    return pipeline.inspected(*look()) if unknown else pipeline.inspected({}, {})


def _look(
    pipeline: Pipeline, supply: Supply, reruns: bool
) -> tuple[dict[str, Traits], dict[str, list[int]]]:
    ids, traits, outputs = supply.catalog.ids, dict[str, Traits](), []
    chosen = np.argpartition(ids, min(SAMPLES, len(ids)) - 1)[:SAMPLES]  # the same on any store
    for number, places in supply.by_part(chosen):
        part, rows = supply.parts[number], chosen[places]
        plan = Plan(pipeline, part.offline_stages, seeds=True)
        with Activity(supply, rows):
            columns = part.feed.request(rows).read(slice(None), fresh)
        samples = [supply.sample(columns, n, row, plan.takes_label) for n, row in enumerate(rows)]
        if not pipeline.runs_users_code(part.offline_stages, 0):
            traits[SOURCE] = Traits(unstorable=_unstorable(samples))
        storable, origins = reruns, rows.tolist()
        for step in plan.steps:
            trial = _Trial(plan, step, samples, supply, origins)
            samples, found = trial.traits(reruns, storable)
            origins = trial.origins_made
            before = traits.get(step.stage.name, found)
            traits[step.stage.name] = before if before.needs_process else found
            random = pipeline.inspected(traits, {}).is_random(step.stage)
            storable = storable and not random
        outputs += samples
    ragged = {}
    for field in {name for sample in outputs for name in sample}:
        ragged[field] = differing_axes(numbers_among(sample.get(field) for sample in outputs))
    return traits, ragged


def _unstorable(samples: list[Sample]) -> str | None:
    if clash := name_clash(name for sample in samples for name in sample):
        return clash
    for name, value in (item for sample in samples for item in sample.items()):
        try:
            flatten(value)
        except BadValueError:
            return f'"{name}" then holds a {type(value).__name__}, which can\'t be stored as it is'
    return None


class _Trial:
    """One stage on the samples that reach it."""

    def __init__(
        self, plan: Plan, step: Step, samples: list[Sample], supply: Supply, origins: list[int]
    ) -> None:
        """`origins` has the row of `supply` that each sample came from."""
        self._plan, self._step, self._supply, self._origins = plan, step, supply, origins
        self.origins_made = origins
        self._samples = [
            {k: bytes(v) if isinstance(v, memoryview) else v for k, v in sample.items()}
            for sample in samples
        ]
        self._drawn = plan.draw(0, 0, np.arange(len(samples), dtype=np.uint64))
        self._generator: str | None = None

    def _run(self, row: int) -> list[Sample]:
        sample = copy.deepcopy(self._samples[row])  # a stage may write to it
        with contextlib.suppress(SampleError), Activity(self._supply, [self._origins[row]]):
            return [
                it for _, it in self._plan.run(sample, self._drawn, row, Counter(), [self._step])
            ]
        return []

    def _state(self) -> Any:
        assert isinstance(self._step, Call)
        return Reach((self._step.stage.function, self._step.stage.arguments)).digests

    def traits(self, reruns: bool, storable: bool) -> tuple[list[Sample], Traits]:
        """With what it made of the samples."""
        call = self._step if isinstance(self._step, Call) else None
        state = call and self._state()
        if call:
            call.on_draw = lambda _, generator: setattr(self, "_generator", generator)
        firsts = [self._run(row) for row in range(len(self._samples))]
        made = [sample for samples in firsts for sample in samples][:SAMPLES]
        if made:
            self.origins_made = [self._origins[row] for row, its in enumerate(firsts) for _ in its]
        if self._step.stage.action == "filter":
            made = made or self._samples  # so that the later stages get something
        traits = Traits(unstorable=_unstorable(made))
        if not call:
            return made, traits

        stage, runs, wanted = call.stage, 0, 0
        if reruns and stage.random is not False:
            suspect = storable and not (stage.declared_random or stage.takes_rng or self._generator)
            wanted = RERUNS if suspect else SAMPLES
        digests, deadline = list(map(digest, firsts)), time.monotonic() + PATIENCE_S
        for row in itertools.islice(itertools.cycle(range(len(firsts))), wanted):
            runs += 1
            if digest(self._run(row)) != digests[row]:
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


def remarks(pipeline: Pipeline) -> dict[str, tuple[str, str]]:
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
