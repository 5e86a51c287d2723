"""What a build achieved, beside what was predicted."""

import contextlib
from dataclasses import dataclass, replace

from ppa import machine
from ppa.advice.candidate import Candidate
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers import watchdog
from ppa.errors import SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.process import MeasuringProcess
from ppa.profiling.trial import Trial, TrialConfig, time_loading
from ppa.store.store import Store

_TIMED_S, _BATCH_S = 1.0, 0.1


@dataclass(frozen=True)
class BuildOutcome:
    built: int
    """How many source samples went through the stages. The rest were there already."""
    build_s: float
    predicted: Candidate | None = None
    samples_per_s: float | None = None
    """Loading, timed briefly, with the page cache as the build left it."""


class BuiltStore(Store):
    """A store as `build` returns it."""

    outcome: BuildOutcome


def _rate(trial: Trial) -> float:
    trial = trial.rewritten()
    sample_index = SampleIndex.from_store(trial.pipeline, Store(trial.store))
    pipeline = inspect_stages(trial.pipeline, sample_index, reruns=False)
    return time_loading(replace(trial, pipeline=pipeline), sample_index).rate


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def measure_loading_rate(
    pipeline: Pipeline, store: Store, predicted: Candidate, batch_size: int
) -> float | None:
    """None if an online stage fails or is stuck on some sample, which is no fault of the build's.

    None too for blocks from a URL, which take longer than this to settle.
    """
    if store.is_remote and store.strategy.shuffle == "block":
        return None
    workers = min(predicted.workers, machine.usable_cpus())
    cell = TrialConfig(
        replace(store.strategy, workers=workers, executor=predicted.executor), "warm"
    )
    size = max(2, min(batch_size, int(predicted.samples_per_s * _BATCH_S)))
    online_faults = SampleError, watchdog.StuckStageError
    with (
        contextlib.closing(MeasuringProcess(pipeline)) as process,
        contextlib.suppress(*online_faults),
    ):
        return process.call(_rate, Trial(pipeline, None, store.path, cell, size, _TIMED_S, 0, 0))
    return None
