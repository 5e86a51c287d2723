"""What a profile learns before its trials: the sample, the stages' costs and the disks' speed."""

import os
from dataclasses import dataclass, replace

import numpy as np

from ppa import machine
from ppa.engine.document_groups import documents_of, samples_holding
from ppa.engine.spooling import summary_of
from ppa.engine.video import excerpt_share
from ppa.ops.image_decoding import seekable_fields
from ppa.pipeline.splits import Split, splits_of
from ppa.pipeline.strategy import NONE
from ppa.profiling import estimates, local_probes, lossy_rewrites, pillow_simd, remote_probes
from ppa.profiling.compression import measure_codecs
from ppa.profiling.options import ProfileOptions
from ppa.profiling.sample import choose_sample
from ppa.profiling.seek_tables import with_seek_tables
from ppa.profiling.trial_runner import ProfiledSample, ProfileWorkspace
from ppa.progress import Progress
from ppa.results.records import Finding, ProbeRecord, SplitRecord, StageRecord
from ppa.sources.listing import SourceListing
from ppa.sources.spool import SpoolSummary
from ppa.storage.locations import Location, storage_path
from ppa.units import format_time

FEWEST_SAMPLES, PILOT_SAMPLES, MOST_SAMPLES = 8, 32, 1000
_LOCAL_WRITE_BYTES_PER_S = 500e6
_ONE_PASS = "the source can be read only from the start"
_SETUP_SHARE = 0.2
"""The share of the budget that measuring the stages and building scratch stores should take."""


@dataclass(frozen=True)
class ProfileSetup:
    """The stage costs, split sizes, disk probes and findings gathered before any trial."""

    sample: ProfiledSample
    same_disk: bool
    stages: list[StageRecord]
    splits: list[SplitRecord]
    probes: list[ProbeRecord]
    findings: list[Finding]
    pass_us: float = 0.0
    """For each sample, the CPU time of the pass that a build makes over a stream."""


def set_up_profile(
    space: ProfileWorkspace, listing: SourceListing, options: ProfileOptions, progress: Progress
) -> ProfileSetup:
    """Probe the disks and memory, choose the sample, and measure stages, codecs and rewrites."""
    pipeline, process, probe_s = space.pipeline, space.process, options.trial_s / 3
    listed = (split for split in splits_of(pipeline) if split.name in options.splits)
    timed = [split for split in listed if split.allowed(options.allow_frozen)]
    variants = lossy_rewrites.choose_variants(pipeline, timed, options.rewrites)

    progress.describe("Probing the disks")
    if storage_path(space.cold).is_remote:
        probes = process.call(remote_probes.probe_store, space.cold, options.trial_s)
    else:
        probes = process.call(local_probes.probe_store, space.folder, probe_s, space.free_bytes())
    if listing.is_remote:
        some = choose_sample(documents_of(listing), remote_probes.PROBED_SAMPLES, options.seed)
        probes += process.call(remote_probes.probe_source, some, options.trial_s)
    probes += process.call(local_probes.probe_memory, options.cores, probe_s)

    progress.describe("Measuring each stage")
    asked = options.samples and samples_holding(listing, options.samples)
    count = asked or _affordable_samples(space, listing, timed, options, probes)
    tried = choose_sample(listing, count, options.seed)
    sample, costs = space.profile_sample(tried, workers=options.cores)
    local, brief_s = sample.local, options.budget_s / 30
    codecs = process.run_stages(
        measure_codecs, pipeline, local, timed, options.codecs, options.budget_s / 25
    )
    splits = estimates.split_records(pipeline, options, costs, codecs, bool(listing.spans))
    findings = []
    if any(seekable_fields(pipeline, split.offline_stages) for split in timed):
        splits = process.run_stages(with_seek_tables, pipeline, local, splits)
    if variants and options.allow_lossy:
        progress.describe("Trying inexact rewrites")
        splits += process.run_stages(
            lossy_rewrites.measure_variants, pipeline, local, variants, splits, brief_s
        )
    elif variants:
        findings.append(lossy_rewrites.untried_finding(variants))
    stages = estimates.stage_records(pipeline, costs)
    stages, simd = pillow_simd.compare_with_pillow(process, local, stages, brief_s)

    paths = sample.original.paths(np.arange(len(local)))
    if not listing.is_remote:
        probes += process.call(local_probes.probe_source, paths, probe_s)
    same_disk = _device(paths[0] if paths else space.folder) == _device(space.cold)
    setup = ProfileSetup(sample, same_disk, stages, splits, probes, [*findings, simd])
    return _with_pass(setup, summary) if (summary := summary_of(listing)) else setup


def _with_pass(setup: ProfileSetup, spool: SpoolSummary) -> ProfileSetup:
    """The setup with the costs of a source that is read in one pass, in place of its spool's."""
    pass_us = 1e6 * spool.cpu_s
    stages = [replace(setup.stages[0], cpu_us=pass_us), *setup.stages[1:]]
    splits = [
        replace(it, eligible=False, reason=_ONE_PASS) if it.split == NONE else it
        for it in setup.splits
    ]
    read = "A build first reads the source in one pass, on one core"
    if spool.source_samples is None:
        message = (
            f"{read}, at about {1 / spool.cpu_s:,.0f} samples a second. Its length is unknown, so "
            "sizes and build times are those of the samples that were read."
        )
        remedy = "Give their number to recommend as dataset_size, or to from_torch as count."
        finding = Finding("one_pass", "fired", message, remedy)
    else:
        message = f"{read}, which adds about {format_time(spool.cpu_s * spool.source_samples)}."
        finding = Finding("one_pass", "passed", message)
    findings = [*setup.findings, finding]
    return replace(setup, stages=stages, splits=splits, findings=findings, pass_us=pass_us)


def _device(place: Location | str) -> str | int:
    return storage_path(place).server or os.stat(str(place)).st_dev


def write_rate(probes: list[ProbeRecord], options: ProfileOptions) -> float:
    """How fast scratch stores are written. They go to a URL only for cold trials asked for."""
    if storage_path(options.scratch).is_remote and "cache" not in options.given:
        return _LOCAL_WRITE_BYTES_PER_S
    return next(record.bytes_per_s for record in probes if record.pattern == "write")


def _affordable_samples(
    space: ProfileWorkspace,
    listing: SourceListing,
    splits: list[Split],
    options: ProfileOptions,
    probes: list[ProbeRecord],
) -> int:
    """How many samples the budget, the scratch disk and the page cache allow, by a pilot run."""
    few = choose_sample(listing, PILOT_SAMPLES, options.seed)
    _, pilot = space.profile_sample(few, seconds=options.budget_s / 50)
    shares = [excerpt_share(pilot.read_share(done)) for done in range(pilot.cpu_us.shape[1])]
    cpu_s = pilot.build_us.mean(axis=0) / 1e6 * pilot.outputs_per_sample * shares
    sizes = pilot.bytes_out.mean(axis=0) * pilot.outputs_per_sample * shares
    built = [split.offline_stages for split in splits if split.name != NONE]
    stored = 2 * sizes[built].sum() + 1  # one copy for warm trials, and one for cold
    seconds = (cpu_s[-1] + cpu_s[built].sum()) / options.cores
    seconds += stored / write_rate(probes, options)
    for it in probes:  # so far, only a source at a URL has been probed
        if (it.medium, it.pattern) == ("source", "sequential"):
            seconds += pilot.source_bytes * pilot.outputs_per_sample / it.bytes_per_s
    room = min(space.free_bytes(), machine.usable_ram_bytes()) / 2
    most = min(_SETUP_SHARE * options.budget_s / seconds, room / stored)
    return int(np.clip(most, FEWEST_SAMPLES, MOST_SAMPLES))
