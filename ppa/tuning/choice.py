"""Profiling a DataLoader's pipeline, and picking among the strategies for which there is room."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ppa import machine
from ppa.advice.advice import advise
from ppa.advice.candidate import Candidate
from ppa.advice.choice import worthwhile
from ppa.advice.query import AdviceQuery
from ppa.engine.spooling import needs_spool, preview_samples
from ppa.engine.stage_profile import profile_stages
from ppa.errors import Error
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pipeline.strategy import ORIGINAL, SOURCE, Strategy
from ppa.profiling.options import ProfileOptions
from ppa.profiling.profile import run_profile
from ppa.profiling.sample import choose_sample
from ppa.progress import Progress
from ppa.results.run import Run
from ppa.tuning.decisions import MIN_GAIN, RESULTS_FILE
from ppa.tuning.timing import cores_of_rank
from ppa.units import format_size

_PROFILE_SHARE, _STAGES_SHARE = 0.7, 0.02
"""Of the budget. The rest is for timing whole loaders."""
_STAGE_SAMPLES = 64


def profile(pipeline: Pipeline, folder: Path, budget_s: float, progress: Progress) -> Run:
    """Profile on this rank's cores, with the scratch stores and the results file in `folder`."""
    cores = cores_of_rank()
    options = ProfileOptions.of(
        pipeline,
        budget=_PROFILE_SHARE * budget_s,
        seed=0,
        scratch=folder,
        cpus=cores,
        workers=cores or machine.usable_cpus(),
        shuffles="full",  # blocks are not the DataLoader's shuffle, and differ between stores
    )
    return run_profile(pipeline, options, folder / RESULTS_FILE, progress)


def original_stage_shares(
    pipeline: Pipeline, run: Run, unswapped: Callable[[], Pipeline], budget_s: float
) -> dict[str, float]:
    """Each stage's share of a sample's CPU time, with the user's transforms and not ppa's ops."""
    if total := sum(it.cpu_us for it in run.original_stages):
        names = dict.fromkeys(it.stage for it in run.original_stages)
        return {
            n: sum(it.cpu_us for it in run.original_stages if it.stage == n) / total for n in names
        }
    own, times = pipeline, {it.stage: it.cpu_us for it in run.stages}
    if not all(isinstance(stage, Python) for stage in pipeline.stages):
        own = unswapped()
        sample = choose_sample(preview_samples(own), _STAGE_SAMPLES, 0)
        costs = profile_stages(own, sample, seconds=_STAGES_SHARE * budget_s).costs(own)
        times = {it.stage: it.cpu_us for it in costs}
        if needs_spool(own):  # whose reading only the profile has timed
            times[SOURCE] = run.stages[0].cpu_us
    reading = "reading files" if own.source.plain else "the dataset's own code"
    times["reading the stream" if needs_spool(own) else reading] = times.pop(SOURCE)
    return {stage: cpu_us / (sum(times.values()) or 1) for stage, cpu_us in times.items()}


@dataclass(frozen=True)
class StrategyChoice:
    """The candidate to load with, and the size of a faster one for which there is no room."""

    best: Candidate
    wanted_bytes: int | None


def choose(run: Run, room_bytes: float, built: Collection[Strategy]) -> StrategyChoice:
    """Of the candidates that fit and are about as fast as any, the one with least to build.

    `built` are the stores that exist already.
    """

    def to_build(candidate: Candidate) -> int:
        return 0 if candidate.strategy.stored_as in built else candidate.bytes_high

    listed = advise(run, AdviceQuery(exact=True)).candidates
    candidates = [it for it in listed if it.eligible and it.split != ORIGINAL]
    if not candidates:
        raise Error("no strategy was timed within the budget.")
    worth = worthwhile(candidates)
    candidates = [it for it in candidates if it in worth or not to_build(it)]
    if not (fitting := [it for it in candidates if to_build(it) <= room_bytes]):
        raise Error(
            f"there is no room for a store of {format_size(min(map(to_build, candidates)))}."
        )
    fastest = max(it.cautious_rate for it in fitting)
    close = (it for it in fitting if MIN_GAIN * it.cautious_rate >= fastest)
    faster = (it.bytes_high for it in candidates if it.cautious_rate > MIN_GAIN * fastest)
    best = min(close, key=lambda it: (to_build(it), -it.cautious_rate))
    return StrategyChoice(best, min(faster, default=None))
