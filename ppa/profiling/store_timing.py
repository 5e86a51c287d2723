"""Timing the loading of a store that has just been built, to set beside the prediction."""

import contextlib
from dataclasses import replace

from ppa import machine
from ppa.building.build import BuiltStore
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers import watchdog
from ppa.errors import SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.profiling.process import MeasuringProcess
from ppa.profiling.trial import Trial, TrialConfig, time_loading
from ppa.store.store import Store

_TIMED_S, _BATCH_S = 1.0, 0.1


def _loading_rate(trial: Trial) -> float:
    trial, store = trial.rewritten(), Store(trial.store)
    store.trust()  # as the trials did that the prediction comes from
    sample_index = SampleIndex.from_store(trial.pipeline, store)
    pipeline = inspect_stages(trial.pipeline, sample_index, reruns=False)
    return time_loading(replace(trial, pipeline=pipeline), sample_index).rate


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def add_loading_rate(pipeline: Pipeline, store: BuiltStore) -> None:
    """Set `store.outcome.samples_per_s`, loading the store as its prediction assumed.

    It stays None if an online stage fails or is stuck, which is no fault of the build's, and for
    blocks from a URL, which take longer than this to settle.
    """
    predicted, batch_size = store.outcome.predicted, store.outcome.batch_size
    if not (predicted and batch_size) or (store.is_remote and store.strategy.shuffle == "block"):
        return
    workers = min(predicted.workers, machine.usable_cpus())
    strategy = replace(store.strategy, workers=workers, executor=predicted.executor)
    size = max(2, min(batch_size, int(predicted.samples_per_s * _BATCH_S)))
    trial = Trial(pipeline, None, store.path, TrialConfig(strategy, "warm"), size, _TIMED_S, 0, 0)
    with (
        contextlib.closing(MeasuringProcess(pipeline)) as process,
        contextlib.suppress(SampleError, watchdog.StuckStageError),
    ):
        store.outcome = replace(store.outcome, samples_per_s=process.call(_loading_rate, trial))
