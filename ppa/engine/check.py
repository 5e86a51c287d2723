"""A quick try of a pipeline on a few of its samples."""

from dataclasses import dataclass

import numpy as np

from ppa.engine.compile import compile_plan
from ppa.engine.document_groups import documents_of, samples_holding
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.exif_check import find_ignored_rotations
from ppa.engine.explain import PlanLine, explain_plan
from ppa.engine.grouping_check import tasks_to_check
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.python_step import Seeding
from ppa.engine.reorder import StageSwap
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import preview_samples, source_size
from ppa.engine.stage_profile import profile_stages
from ppa.engine.workers import watchdog
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import splits_of
from ppa.printable import Printable
from ppa.sources.listing import SourceListing
from ppa.wording import translate


@dataclass(frozen=True)
class CheckedStage:
    """One stage as a check found it: its output, its size and its CPU time."""

    stage: str
    kind: str
    random: bool
    output: str
    """The dtype and shape that it gave for the first good sample."""
    bytes_out: float
    cpu_us: float
    eligible: bool
    """Whether the pipeline may be split after it."""


@dataclass(frozen=True)
class Check(Printable):
    """The result of `ppa.check`: whether a pipeline works, what it costs, and its plan."""

    name: str
    fingerprint: str
    source_samples: int
    classes: list[str]
    sampled: int
    outputs_per_sample: float
    stages: list[CheckedStage]
    plan: list[PlanLine]
    """What runs, in order, when loading from the source."""
    fused: list[str]
    """The stages that a kernel runs as it writes into the batch."""
    reordered: list[StageSwap]
    """The exact rewrites, where both stages run online or both offline."""
    notes: list[str]
    failures: list[str]


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def check(pipeline: Pipeline, samples: int) -> Check:
    """Try the pipeline on so many samples, spread over its source."""
    listing = preview_samples(pipeline)
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)
    count = min(samples_holding(listing, samples), len(listing))
    spread = np.linspace(0, len(listing) - 1, count).astype(np.int64)
    tried = profile_stages(pipeline, chosen := listing.take(spread))
    eligible = [split.allowed(allow_frozen=False) for split in splits_of(pipeline)[1:]]
    plan = compile_plan(pipeline, pipeline.start, output=None if pipeline.recounting(0) else {})
    if pipeline.batch_stages:
        good = tried.good_part(chosen)
        run_in_subprocess(lambda: _load_a_batch(pipeline, good), pipeline.start_method)
    said = inspection_warnings(pipeline) | find_ignored_rotations(pipeline, listing)
    return Check(
        name=pipeline.name,
        fingerprint=pipeline.fingerprint(),
        source_samples=source_size(listing),
        classes=list(listing.catalog.classes),
        sampled=len(documents_of(chosen)),
        outputs_per_sample=tried.outputs_per_sample * (len(chosen) / len(documents_of(chosen))),
        stages=[
            CheckedStage(**cost._asdict(), eligible=stores)
            for cost, stores in zip(tried.costs(pipeline), eligible, strict=True)
        ],
        plan=explain_plan(plan, pipeline),
        fused=[step.stage.name for ops in plan.fused.values() for step in ops.steps],
        reordered=list(plan.swaps),
        notes=list(map(translate, (*listing.notes, *map(" ".join, said.values())))),
        failures=[str(failure) for failure in tried.failures],
    )


def _load_a_batch(pipeline: Pipeline, listing: SourceListing) -> None:
    """Run the batch stages, which raise if they can't work."""
    samples = SampleIndex.from_source(pipeline, listing)
    engine = Engine(pipeline, samples, EngineOptions(seeding=Seeding(owns_generators=True)))
    results = map(engine.load, tasks_to_check(pipeline, samples))
    list(engine.batcher.batches(results, len(samples), skip=0, drop_last=False))
