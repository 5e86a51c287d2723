"""What a build achieved, beside what was predicted."""

import contextlib
from dataclasses import dataclass, replace

from ppa import machine
from ppa.advice.candidate import Candidate
from ppa.engine import watchdog
from ppa.engine.inspection import inspect
from ppa.engine.supply import Supply
from ppa.errors import SampleError
from ppa.measure.process import Process
from ppa.measure.trial import Cell, Trial, time_supply
from ppa.shards.store import Store
from ppa.spec.pipeline import Pipeline

_TIMED_S, _BATCH_S = 1.0, 0.1


@dataclass(frozen=True)
class Outcome:
    built: int
    """How many source samples went through the stages. The rest were there already."""
    build_s: float
    predicted: Candidate | None = None
    samples_per_s: float | None = None
    """Loading, timed briefly, with the page cache as the build left it."""


class BuiltStore(Store):
    """A store as `build` returns it."""

    outcome: Outcome


def _rate(trial: Trial) -> float:
    trial = trial.rewritten()
    supply = Supply.from_store(trial.pipeline, Store(trial.store))
    pipeline = inspect(trial.pipeline, supply, reruns=False)
    return time_supply(replace(trial, pipeline=pipeline), supply).rate


@watchdog.time_limit(watchdog.TRIAL_LIMIT_S)
def loading_rate(
    pipeline: Pipeline, store: Store, predicted: Candidate, batch_size: int
) -> float | None:
    """None if an online stage fails or is stuck on some sample, which is no fault of the build's.

    None too for blocks from a URL, which take longer than this to settle.
    """
    if store.is_remote and store.strategy.shuffle == "block":
        return None
    workers = min(predicted.workers, machine.usable_cpus())
    cell = Cell(replace(store.strategy, workers=workers, executor=predicted.executor), "warm")
    size = max(2, min(batch_size, int(predicted.samples_per_s * _BATCH_S)))
    online_faults = SampleError, watchdog.StuckError
    with contextlib.closing(Process(pipeline)) as process, contextlib.suppress(*online_faults):
        return process.call(_rate, Trial(pipeline, None, store.path, cell, size, _TIMED_S, 0, 0))
    return None
