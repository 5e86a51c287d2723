"""A quick try of a pipeline on a few of its samples."""

from dataclasses import dataclass

import numpy as np

from ppa.engine import watchdog
from ppa.engine.exif import turned_photos
from ppa.engine.inspection import inspect, remarks
from ppa.engine.plan import Plan
from ppa.engine.supply import Supply
from ppa.engine.survey import survey
from ppa.sources.kinds import list_source
from ppa.spec.pipeline import Pipeline
from ppa.spec.reorder import Swap, reordered
from ppa.spec.splits import splits_of


@dataclass(frozen=True)
class CheckedStage:
    stage: str
    kind: str
    random: bool
    output: str
    """Of the first good sample."""
    bytes_out: float
    cpu_us: float
    eligible: bool
    """Whether the pipeline may be split after it."""


@dataclass(frozen=True)
class Check:
    name: str
    fingerprint: str
    source_samples: int
    classes: list[str]
    sampled: int
    outputs_per_sample: float
    stages: list[CheckedStage]
    fused: list[str]
    """The stages that run as one pass."""
    reordered: list[Swap]
    """The exact rewrites, where both stages run online or both offline."""
    notes: list[str]
    failures: list[str]


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def check(pipeline: Pipeline, samples: int) -> Check:
    listing = list_source(pipeline)
    pipeline = inspect(pipeline, Supply.from_source(pipeline, listing), reruns=True)
    spread = np.linspace(0, len(listing) - 1, min(samples, len(listing))).astype(np.int64)
    tried = survey(pipeline, listing.take(spread))
    eligible = [split.objection is None for split in splits_of(pipeline)[1:]]
    tails = Plan(pipeline, 0, fuse=not pipeline.recounting(0)).tails.values()
    said = remarks(pipeline) | turned_photos(pipeline, listing)
    return Check(
        name=pipeline.name,
        fingerprint=pipeline.fingerprint(),
        source_samples=len(listing),
        classes=list(listing.catalog.classes),
        sampled=len(spread),
        outputs_per_sample=tried.outputs_per_sample,
        stages=[
            CheckedStage(**cost._asdict(), eligible=stores)
            for cost, stores in zip(tried.costs(pipeline), eligible, strict=True)
        ],
        fused=[step.stage.name for tail in tails for step in tail.steps],
        reordered=reordered(pipeline)[1],
        notes=[*listing.notes, *map(" ".join, said.values())],
        failures=[str(failure) for failure in tried.failures],
    )
