"""Timing each split and stage on one core and fixed samples, in turn with the reference workload.

`ppa compare` rests on these. Every profile of a dataset does the very same work for them, so they
repeat far better than trials do.
"""

import contextlib
import functools
import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.python_step import Seeding
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.stage_profile import StageTimer
from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import InputError, SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import ORIGINAL, SOURCE, Strategy
from ppa.profiling.options import ProfileOptions
from ppa.profiling.preparation import ProfileSetup
from ppa.profiling.reference import (
    CrowdingMeter,
    ReferenceWorkload,
    ThreadStopwatch,
    ThreadTime,
    stop_returning_memory,
)
from ppa.profiling.sample import choose_sample
from ppa.profiling.scratch import build_scratch_store
from ppa.profiling.trial_runner import ProfileWorkspace
from ppa.results.records import CoreTimingRecord
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.store.store import Store

SAMPLE_COUNTS = (32, 8, 2)
"""Each set lies within the one before. A run times all it can afford, so two runs share one."""
SHORTEST_BUDGET_S = 10.0
_MOST_FOR_STAGES = 8
_PASS_SHARE, _VISIT_SHARE, _GAP_SHARE = 1 / 50, 1 / 150, 1 / 10
"""Of the budget: the most for one pass unfused, a visit's passes, and the time between visits."""
_FEWEST_VISITS, _GAP_VISITS = 4, 10
"""The first visits follow one trial each. Later, a gap is also at least so many visits long."""
_SHORTEST_NS = 3e6

_Key = tuple[str, str, int, str]
"""A `CoreTimingRecord`'s kind, name, samples and digest."""
_Job = Callable[[], dict[_Key, ThreadTime]]
"""Times a split or the stages once, for one output sample."""


@dataclass(frozen=True)
class FixedWork:
    """What every visit times: nested sets of samples, largest first, and the first set's stores."""

    sets: Sequence[SourceListing]
    stores: Mapping[Strategy, Path]
    batch_size: int


def _digest(ids: Iterable[int], batch_size: int = 1) -> str:
    text = f"{batch_size} {sorted(map(int, ids))}"
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _time_loading(engine: Engine, rows: Positions, batch_size: int) -> ThreadTime | None:
    """Load the rows on this thread, and again if that was too brief to time."""
    size = engine.batcher.task_size(batch_size, max(engine.sample_bytes))
    tasks = [BatchTask(0, rows[start : start + size]) for start in range(0, len(rows), size)]
    times = list[ThreadTime]()
    while sum(map(sum, times)) < _SHORTEST_NS:
        watch = ThreadStopwatch()
        made = engine.batcher.batches(map(engine.load, tasks), batch_size, 0, False)
        outputs = sum(result.delivered for result, _ in made)
        times.append(watch.read())
    return ThreadTime(*np.median(times, axis=0) / outputs) if outputs else None


def _split_job(pipeline: Pipeline, strategy: Strategy, work: FixedWork) -> _Job:
    pipeline, store = apply_rewrites(pipeline, strategy), Store(work.stores[strategy])
    store.trust()
    index = SampleIndex.from_store(pipeline, store, work.sets[0])
    collates = not (pipeline.origin and pipeline.origin.collate)
    engine = Engine(pipeline, index, EngineOptions(collates=collates, seeding=Seeding(True)))
    ids, rows = index.catalog.ids, np.argsort(index.catalog.ids)
    sets = {}
    for number, listing in enumerate(work.sets):
        if number:  # where a stored stage expands, its rows have other ids, and none is left
            rows = rows[np.isin(ids[rows], listing.catalog.ids)]
        digest = _digest(ids[rows], work.batch_size)
        sets["split", strategy.strategy_id, len(listing), digest] = rows

    def job() -> dict[_Key, ThreadTime]:
        times = {k: _time_loading(engine, it, work.batch_size) for k, it in sets.items() if len(it)}
        return {key: it for key, it in times.items() if it}

    return job


def _stages_job(pipeline: Pipeline, listing: SourceListing) -> _Job:
    timer, names = StageTimer(pipeline, listing), [SOURCE, *(it.name for it in pipeline.stages)]
    keys = [("stage", name, len(listing), _digest(listing.catalog.ids)) for name in names]

    def job() -> dict[_Key, ThreadTime]:
        times, outputs = np.zeros((len(keys), 2)), 0
        times[0, 0] = 1000 * timer.reading_us() * len(listing)
        for position in range(len(listing)):
            steps = timer.steps(position)
            for own in times:
                watch = ThreadStopwatch()
                cpu_ns, made = next(steps)
                own += cpu_ns, watch.read().wait_ns
            outputs += len(made)
        return dict(zip(keys, map(ThreadTime._make, times / max(outputs, 1)), strict=True))

    return job


def time_fixed_work(
    pipeline: Pipeline, work: FixedWork, seconds: float
) -> dict[_Key, tuple[float, float, float]]:
    """For each split and stage, the median CPU time, wait and reference's time, in microseconds."""
    if pipeline.start_method != INLINE:  # which would be the user's own process
        stop_returning_memory()
    jobs = [_split_job(pipeline, strategy, work) for strategy in work.stores]
    jobs += [_stages_job(pipeline, it) for it in work.sets if len(it) <= _MOST_FOR_STAGES]
    reference, passes = ReferenceWorkload(), defaultdict[_Key, list[tuple[float, ...]]](list)
    deadline = time.monotonic() + seconds
    for warm_up in (*jobs, reference.cpu_ns):
        warm_up()
    before = reference.cpu_ns()
    while not passes or time.monotonic() < deadline:
        for job in jobs:
            times, after = job(), reference.cpu_ns()
            for key, own in times.items():
                passes[key].append((*own, (before + after) / 2))
            before = after
    return {key: tuple((np.median(own, axis=0) / 1000).tolist()) for key, own in passes.items()}


class CoreTimer:
    """Times the fixed work in brief visits between a profile's trials."""

    def __init__(
        self,
        space: ProfileWorkspace,
        listing: SourceListing,
        setup: ProfileSetup,
        options: ProfileOptions,
    ) -> None:
        self._space, self._listing, self._setup, self._options = space, listing, setup, options
        self._work: FixedWork | None = None
        self._crowding, self._visits = CrowdingMeter(), 0
        # The rates of a profile that is only cold may not follow the CPU's time at all.
        is_wanted = options.budget_s >= SHORTEST_BUDGET_S and options.cache != ("cold",)
        self._due_s = 0.0 if is_wanted else math.inf

    def visit_if_due(self, strategies: Iterable[Strategy]) -> list[CoreTimingRecord]:
        """The timings of one visit, or none. The first call settles which splits are timed."""
        if time.monotonic() < self._due_s:
            return []
        self._due_s, budget_s = math.inf, self._options.budget_s
        # A stage may fail on these samples alone. They were not asked for, so the profile goes on.
        with contextlib.suppress(SampleError, InputError):
            if work := self._work or self._prepare(strategies):
                self._work, started = work, time.monotonic()
                pipeline = self._space.pipeline
                visit = functools.partial(time_fixed_work, pipeline, work, _VISIT_SHARE * budget_s)
                times = self._space.process.call(run_in_subprocess, visit, pipeline.start_method)
                now, self._visits = time.monotonic(), self._visits + 1
                gap_s = max(_GAP_SHARE * budget_s, _GAP_VISITS * (now - started))
                self._due_s = now + gap_s if self._visits >= _FEWEST_VISITS else now
                about = ReferenceWorkload.name(), self._crowding.share()
                return [CoreTimingRecord(self._visits, *k, *it, *about) for k, it in times.items()]
        return []

    def _prepare(self, strategies: Iterable[Strategy]) -> FixedWork | None:
        """Choose the samples and build their stores. None if even the fewest take too long."""
        space, options = self._space, self._options
        stored = dict.fromkeys(it.stored_as for it in strategies if it.split != ORIGINAL)
        online_us = {it.variant: it.online_us + it.decompress_us for it in self._setup.splits}
        pass_us = sum(online_us[it.variant] for it in stored)
        pass_us += sum(it.cpu_us for it in self._setup.stages)
        most = (
            1e6 * _PASS_SHARE * options.budget_s / pass_us / self._setup.sample.outputs_per_sample
        )
        listing, sets = self._listing, {}
        for count in SAMPLE_COUNTS:
            listing = choose_sample(listing, count, options.seed)
            if len(listing) <= most:
                sets[len(listing)] = listing
        if not sets:
            return None
        largest, *others = sets.values()
        good = space.profile_sample(largest)[0].local
        others = [
            good.take(np.isin(good.catalog.ids, it.catalog.ids).nonzero()[0]) for it in others
        ]
        stores = {it: space.folder / f"fixed-{number}" for number, it in enumerate(stored)}
        for strategy, path in stores.items():
            space.process.call(build_scratch_store, space.pipeline, good, strategy, path, 1)
        nested = {len(it): it for it in (good, *others) if len(it)}
        return FixedWork(list(nested.values()), stores, options.batch_size)
