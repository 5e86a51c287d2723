"""What a profile learns before its trials: the sample, the stages' costs and the disks' speed."""

import os
from dataclasses import dataclass

import numpy as np

from ppa import machine
from ppa.engine.stage_profile import StageProfile, profile_stages
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, splits_of
from ppa.pipeline.strategy import NONE
from ppa.profiling import (
    compression,
    estimates,
    local_probes,
    lossy_rewrites,
    pillow_simd,
    remote_probes,
)
from ppa.profiling.options import ProfileOptions
from ppa.profiling.sample import choose_sample
from ppa.profiling.trial_runner import ProfileWorkspace, free_bytes
from ppa.progress import Progress
from ppa.results.records import Finding, ProbeRecord, SplitRecord, StageRecord
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, Url, is_url

FEWEST_SAMPLES, PILOT_SAMPLES, MOST_SAMPLES = 8, 32, 1000
_LOCAL_WRITE_BYTES_PER_S = 500e6
_SETUP_SHARE = 0.2
"""The share of the budget that surveying and materialising the sample should take."""


@dataclass(frozen=True)
class ProfileSetup:
    sample: SourceListing
    """Without the samples that failed."""
    near: SourceListing
    """The same, or if it lies at a URL, a copy."""
    survey: StageProfile
    same_disk: bool
    stages: list[StageRecord]
    splits: list[SplitRecord]
    probes: list[ProbeRecord]
    findings: list[Finding]


def set_up_profile(
    pipeline: Pipeline,
    listing: SourceListing,
    options: ProfileOptions,
    space: ProfileWorkspace,
    progress: Progress,
) -> ProfileSetup:
    folder, process, probe_s = space.folder, space.process, options.trial_s / 3
    timed = [
        s
        for s in splits_of(pipeline)
        if s.name in options.splits and s.allowed(options.allow_frozen)
    ]
    variants = lossy_rewrites.wanted(pipeline, timed, options)

    progress.describe("Probing the disks")
    if isinstance(space.cold, Url):
        probes = process.call(remote_probes.probe_store, space.cold, options.trial_s)
    else:
        probes = process.call(local_probes.probe_store, folder, probe_s, free_bytes(folder))
    if listing.is_remote:
        some = choose_sample(listing, remote_probes.PROBED_SAMPLES, options.seed)
        probes += process.call(remote_probes.probe_source, some, options.trial_s)
    probes += process.call(local_probes.probe_memory, options.cores, probe_s)

    progress.describe("Measuring each stage")
    count = options.samples
    if count is None:
        few = space.near(choose_sample(listing, PILOT_SAMPLES, options.seed))
        pilot = process.call(profile_stages, pipeline, few, seconds=options.budget_s / 50)
        count = _affordable(pilot, timed, options, probes, free_bytes(folder))
    tried = choose_sample(listing, count, options.seed)
    near = space.near(tried)
    surveyed = process.call(profile_stages, pipeline, near, options.cores)
    far, sample = tried.take(surveyed.good), near.take(surveyed.good)
    squeezed = process.run_stages(
        compression.measure_codecs, pipeline, sample, timed, options.codecs, options.budget_s / 25
    )

    splits, findings = estimates.split_records(pipeline, options, surveyed, squeezed), []
    if variants and options.allow_lossy:
        progress.describe("Trying inexact rewrites")
        splits += process.run_stages(
            lossy_rewrites.try_rewrites, pipeline, sample, variants, splits, options.budget_s / 30
        )
    elif variants:
        findings.append(lossy_rewrites.hint(variants))
    stages, simd = pillow_simd.compare(
        pipeline,
        sample,
        estimates.stage_records(pipeline, surveyed),
        process,
        options.budget_s / 30,
    )

    paths = far.paths(np.arange(len(far)))
    if not listing.is_remote:
        probes += process.call(local_probes.probe_source, paths, probe_s)
    return ProfileSetup(
        sample=far,
        near=sample,
        survey=surveyed,
        same_disk=_device(paths[0] if paths else space.folder) == _device(space.cold),
        stages=stages,
        splits=splits,
        probes=probes,
        findings=[*findings, simd],
    )


def _device(place: Location | str) -> str | int:
    return Url(str(place)).server if is_url(place) else os.stat(str(place)).st_dev


def write_rate(probes: list[ProbeRecord], options: ProfileOptions) -> float:
    """Of scratch stores, which go to a URL only for cold trials that were asked for."""
    if is_url(options.scratch) and "cache" not in options.given:
        return _LOCAL_WRITE_BYTES_PER_S
    return next(record.bytes_per_s for record in probes if record.pattern == "write")


def _affordable(
    pilot: StageProfile,
    splits: list[Split],
    options: ProfileOptions,
    probes: list[ProbeRecord],
    room: int,
) -> int:
    """How many samples the budget, the scratch disk and the page cache allow."""
    cpu_s = np.cumsum(pilot.cpu_us.mean(axis=0)) / 1e6 * pilot.outputs_per_sample
    sizes = pilot.bytes_out.mean(axis=0) * pilot.outputs_per_sample
    built = [split.offline_stages for split in splits if split.name != NONE]
    stored = 2 * sizes[built].sum() + 1  # one copy for warm trials, and one for cold
    seconds = (cpu_s[-1] + cpu_s[built].sum()) / options.cores + stored / write_rate(
        probes, options
    )
    for it in probes:  # so far, only a source at a URL has been probed
        if (it.medium, it.pattern) == ("source", "sequential"):
            seconds += pilot.source_bytes * pilot.outputs_per_sample / it.bytes_per_s
    limits = (
        _SETUP_SHARE * options.budget_s / seconds,
        room / 2 / stored,
        machine.usable_ram_bytes() / 2 / stored,
    )
    return int(np.clip(min(limits), FEWEST_SAMPLES, MOST_SAMPLES))
