"""Timing a recommendation under the limits that it was made for."""

import json
import math
import os
from pathlib import Path

from ppa import machine
from ppa.advice.advice import Advice, ConfirmationResult
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.stage_profile import profile_stages
from ppa.engine.workers import watchdog
from ppa.errors import InputError
from ppa.flags import DiskRating
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL
from ppa.profiling.options import ProfileOptions
from ppa.profiling.run_log import ProfileRunLog
from ppa.profiling.sample import choose_sample
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import TrialRunner, open_workspace
from ppa.progress import Progress
from ppa.sources.dispatch import list_source
from ppa.stats import median_with_interval
from ppa.storage.locations import is_url
from ppa.units import format_rate

ROUNDS = 5
_TRIAL_S = 1.0


def _obstacle(advice: Advice) -> str | None:
    best, setting, run = advice.best, advice.setting, advice.run
    if best.workers > machine.usable_cpus():
        return f"it takes {best.workers} cores, and this machine has {machine.usable_cpus()}"
    if best.cache == "partial":
        return "a partly cached dataset can't be emulated"
    if best.cache != "cold" or not advice.question.names_a_disk:
        return None
    if not setting.same_disk and len(best.shares) > 1 and "none" in best.shares:
        return "two disks can't be emulated at once"
    needed = best.samples_per_s * sum(cost.bytes_per_sample * share for cost, share in best.blend)
    probed = run.disks[0]["store_bytes_per_s"] if run.disks else None
    if probed and needed > probed:
        return f"it reads {format_rate(needed)}, and the profiled disk gives {format_rate(probed)}"
    return None


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def confirm(
    advice: Advice,
    given: Pipeline | None,
    scratch: str | os.PathLike[str] | None,
    db: Path,
    progress: Progress,
) -> ConfirmationResult:
    if obstacle := _obstacle(advice):
        return ConfirmationResult(None, None, obstacle)
    best, setting, about = advice.best, advice.setting, advice.run.about
    try:
        pipeline = given or Pipeline(**json.loads(about.spec))
    except InputError:
        pipeline = None
    # A results file never runs code, and does not hold a torch dataset's list of files.
    if not pipeline or (
        not given and (pipeline.runs_users_code() or advice.run.splits[0].split == ORIGINAL)
    ):
        return ConfirmationResult(
            None, None, "the pipeline has your own code, so --spec has to name it"
        )
    if not given and any(map(is_url, pipeline.source.options().values())):  # nor leads to a server
        return ConfirmationResult(None, None, "the source is at a URL, so --spec has to name it")
    if setting.store.latency_s and best.split != NONE and not is_url(scratch):
        return ConfirmationResult(None, None, "the store is at a URL, so --scratch has to name one")
    try:
        listing = list_source(pipeline)
    except InputError:
        return ConfirmationResult(
            None, None, f"the profiled source, {pipeline.source.path}, is not here"
        )
    opaque = best.executor == "dataloader" or (NONE in best.shares and listing.records)
    if opaque and best.cache == "cold":
        return ConfirmationResult(None, None, "its reads can't be made cold")
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)

    disk = setting.source if best.split == "none" else setting.store
    named = best.cache == "cold" and not disk.margin
    rating = (
        DiskRating(disk.bytes_per_s, disk.iops if disk.iops < math.inf else None) if named else None
    )
    cpus = setting.cpus if setting.cpus < machine.usable_cpus() and machine.can_pin() else None
    options = ProfileOptions.of(
        pipeline,
        scratch=scratch,
        cpus=cpus,
        disk=rating and rating.bytes_per_s,
        batch_size=advice.run.options["batch_size"],
    )
    cell = TrialConfig(best.strategy, best.cache, cpus, rating)

    journal = ProfileRunLog(db, "confirm", pipeline, options)
    progress.begin(f"Confirming {cell}", ROUNDS)
    with open_workspace(options.scratch, pipeline) as space:
        tried = choose_sample(listing, about.sampled, advice.run.options["seed"] + 1)
        surveyed = space.process.call(
            profile_stages, pipeline, near := space.near(tried), options.cores
        )
        sample = tried.take(surveyed.good)
        bench = TrialRunner(
            pipeline, sample, near.take(surveyed.good), space, cores=options.cores,
            batch_size=options.batch_size, trial_s=_TRIAL_S,
            outputs_per_sample=surveyed.outputs_per_sample,
        )  # fmt: skip
        bench.batch_size(cell, best.samples_per_s)
        if not bench.prepare(cell, best.samples_per_s):
            return ConfirmationResult(
                None, None, f"{options.scratch} has no room for its scratch shards"
            )
        with journal.running(
            source_samples=len(listing), sampled=len(sample), bad_samples=len(tried) - len(sample)
        ):
            for number in range(ROUNDS):
                bench.new_round()
                journal.recorder.save(*bench.time(cell, number))
                progress.advance(1)
    run = journal.recorder.run()
    return ConfirmationResult(
        run.run_id, median_with_interval([trial.samples_per_s for trial in run.trials])
    )
