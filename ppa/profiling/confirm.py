"""`ppa recommend --confirm`: timing the best strategy under the CPU and disk limits asked for."""

import contextlib
import json
import math

from ppa import machine
from ppa.advice.advice import Advice, ConfirmationResult
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import preview_samples
from ppa.engine.workers import watchdog
from ppa.errors import InputError
from ppa.flags import DiskRating, StrPath
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL
from ppa.profiling.options import ProfileOptions
from ppa.profiling.run_log import ProfileRunLog
from ppa.profiling.sample import choose_sample
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import TrialRunner, open_workspace
from ppa.progress import Progress
from ppa.stats import median_with_interval
from ppa.storage.locations import is_url
from ppa.units import format_rate
from ppa.wording import translate

ROUNDS = 5
_TRIAL_S = 1.0


def _untimed(reason: str) -> ConfirmationResult:
    return ConfirmationResult(None, None, translate(reason))


def _hardware_obstacle(advice: Advice) -> str | None:
    best, setting, run = advice.best, advice.setting, advice.run
    if best.workers > machine.usable_cpus():
        return f"it takes {best.workers} cores, and this machine has {machine.usable_cpus()}"
    if best.cache == "partial":
        return "a partly cached dataset can't be emulated"
    if best.cache != "cold" or not advice.question.names_a_disk:
        return None
    if not setting.same_disk and len(best.shares) > 1 and "none" in best.shares:
        return "two disks can't be emulated at once"
    needed = best.samples_per_s * sum(cost.read_bytes * share for cost, share in best.blend)
    probed = run.disks[0]["store_bytes_per_s"] if run.disks else None
    if probed and needed > probed:
        return f"it reads {format_rate(needed)}, and the profiled disk gives {format_rate(probed)}"
    return None


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def confirm_advice(
    advice: Advice, given: Pipeline | None, scratch: StrPath | None, progress: Progress
) -> ConfirmationResult:
    """Time the recommended strategy as a run of its own, or say why this machine can't."""
    if obstacle := _hardware_obstacle(advice):
        return _untimed(obstacle)
    best, setting, run = advice.best, advice.setting, advice.run
    try:
        pipeline = given or Pipeline(**json.loads(run.about.spec))
    except InputError:
        pipeline = None
    # A results file never runs code, and does not hold a torch dataset's list of files.
    from_torch = run.splits[0].split == ORIGINAL
    if not pipeline or (not given and (pipeline.runs_users_code() or from_torch)):
        return _untimed("the pipeline has your own code, so --spec has to name it")
    if not given and any(map(is_url, pipeline.source.options().values())):  # nor leads to a server
        return _untimed("the source is at a URL, so --spec has to name it")
    if setting.store.latency_s and best.split != NONE and not is_url(scratch):
        return _untimed("the store is at a URL, so --scratch has to name one")
    try:
        listing = preview_samples(pipeline)
    except InputError:
        return _untimed(f"the profiled source, {pipeline.source.path}, is not here")
    opaque = best.executor == "dataloader" or (NONE in best.shares and listing.records)
    if opaque and best.cache == "cold":
        return _untimed("its reads can't be made cold")
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)

    disk, rating = setting.source if best.split == NONE else setting.store, None
    if best.cache == "cold" and not disk.margin:  # one that the user named, and not a probed one
        rating = DiskRating(disk.bytes_per_s, disk.iops if disk.iops < math.inf else None)
    cpus = setting.cpus if setting.cpus < machine.usable_cpus() and machine.can_pin() else None
    options = ProfileOptions.of(
        pipeline,
        budget=ROUNDS * _TRIAL_S,
        batch_size=run.options["batch_size"],
        seed=0,
        scratch=scratch,
        cpus=cpus,
        disk=rating and rating.bytes_per_s,
    )
    config = TrialConfig(best.strategy, best.cache, cpus, rating)

    log = ProfileRunLog(run.db, "confirm", pipeline, options)
    progress.begin(f"Confirming {config}", ROUNDS)
    with contextlib.closing(log), open_workspace(options.scratch, pipeline) as space:
        tried = choose_sample(listing, run.about.sampled, run.options["seed"] + 1)
        sample, _ = space.profile_sample(tried, workers=options.cores)
        runner, good = TrialRunner(space, sample, options, _TRIAL_S), len(sample.original)
        runner.batch_size(config, best.samples_per_s)
        if not runner.prepare(config, best.samples_per_s):
            return _untimed(f"{options.scratch} has no room for its scratch shards")
        with log.running(source_samples=len(listing), sampled=good, bad_samples=len(tried) - good):
            for number in range(ROUNDS):
                runner.new_round()
                log.save(*runner.time(config, number))
                progress.advance(1)
        timed = log.read()
    rates = [trial.samples_per_s for trial in timed.trials]
    return ConfirmationResult(timed.run_id, median_with_interval(rates))
