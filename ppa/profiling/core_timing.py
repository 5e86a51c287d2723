"""Timing each split and stage on one core and fixed samples, in turn with the reference workload.

`ppa compare` rests on these. Every profile of a dataset does the very same work for them, so they
repeat far better than trials do.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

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

GROUP_SIZE, MOST_GROUPS = 2, 8
"""Samples are timed in groups so small that some timing of each is likely to go undisturbed."""
SHORTEST_BUDGET_S = 10.0
_MOST_GROUPS_FOR_STAGES = 4
_PASS_SHARE, _VISIT_SHARE, _GAP_SHARE = 1 / 50, 1 / 200, 1 / 12
"""Of the budget: the most for one pass unfused, a visit's passes, and the time between visits."""
_FEWEST_VISITS, _GAP_VISITS = 2, 5
"""The first visits follow one trial each. Later, a gap is also at least so many visits long."""
_SHORTEST_NS = 1.5e6

_Key = tuple[str, str, str]
"""A `CoreTimingRecord`'s kind, name and digest."""
_Job = Callable[[], dict[_Key, ThreadTime]]
"""Times a split or the stages on one group, and gives the times for one output sample."""


@dataclass(frozen=True)
class FixedWork:
    """What every visit times: some samples, and a store of them at each split."""

    listing: SourceListing
    stores: Mapping[Strategy, Path]


def _groups(ids: NDArray[np.uint64], most: int) -> Iterator[tuple[str, Positions]]:
    """The digest and rows of each group. They go by id, so a run with fewer has the first ones."""
    rows = np.argsort(ids)[: most * GROUP_SIZE]
    for start in range(0, len(rows), GROUP_SIZE):
        group = rows[start : start + GROUP_SIZE]
        yield hashlib.blake2b(ids[group].tobytes(), digest_size=8).hexdigest(), group


def _time_loading(engine: Engine, key: _Key, rows: Positions) -> dict[_Key, ThreadTime]:
    """Load the rows on this thread, and again if that was brief. The quickest time counts."""
    times = list[ThreadTime]()
    while sum(map(sum, times)) < _SHORTEST_NS:
        watch = ThreadStopwatch()
        made = engine.batcher.batches([engine.load(BatchTask(0, rows))], len(rows), 0, False)
        outputs = sum(result.delivered for result, _ in made)
        times.append(watch.read())
    return {key: ThreadTime(*np.divide(min(times, key=sum), outputs))} if outputs else {}


def _split_jobs(pipeline: Pipeline, strategy: Strategy, work: FixedWork) -> list[_Job]:
    pipeline, store = apply_rewrites(pipeline, strategy), Store(work.stores[strategy])
    store.trust()
    index = SampleIndex.from_store(pipeline, store, work.listing)
    collates = not (pipeline.origin and pipeline.origin.collate)
    engine = Engine(pipeline, index, EngineOptions(collates=collates, seeding=Seeding(True)))
    return [
        functools.partial(_time_loading, engine, ("split", strategy.strategy_id, digest), rows)
        for digest, rows in _groups(index.catalog.ids, MOST_GROUPS)
    ]


def _stage_jobs(pipeline: Pipeline, listing: SourceListing) -> list[_Job]:
    timer, names = StageTimer(pipeline, listing), [SOURCE, *(it.name for it in pipeline.stages)]

    def job(digest: str, positions: Positions) -> dict[_Key, ThreadTime]:
        times, outputs = np.zeros((len(names), 2)), 0
        times[0, 0] = 1000 * timer.reading_us() * len(positions)
        for position in positions.tolist():
            steps = timer.steps(position)
            for own in times:
                watch = ThreadStopwatch()
                cpu_ns, made = next(steps)
                own += cpu_ns, watch.read().wait_ns
            outputs += len(made)
        each = zip(names, times / max(outputs, 1), strict=True)
        return {("stage", name, digest): ThreadTime(*own) for name, own in each}

    groups = _groups(listing.catalog.ids, _MOST_GROUPS_FOR_STAGES)
    return [functools.partial(job, *group) for group in groups]


def time_fixed_work(
    pipeline: Pipeline, work: FixedWork, seconds: float
) -> dict[_Key, tuple[float, float, float]]:
    """Each group's quickest timing: its CPU time, its wait and the reference's, in microseconds."""
    if pipeline.start_method != INLINE:  # which would be the user's own process
        stop_returning_memory()
    kinds = [_split_jobs(pipeline, strategy, work) for strategy in work.stores]
    kinds.append(_stage_jobs(pipeline, work.listing))
    reference, passes = ReferenceWorkload(), defaultdict[_Key, list[tuple[float, ...]]](list)
    for warm_up in (*(jobs[0] for jobs in kinds if jobs), reference.cpu_ns):
        warm_up()
    before, deadline = reference.cpu_ns(), time.monotonic() + seconds
    while True:
        for job in itertools.chain(*kinds):
            times, after = job(), reference.cpu_ns()
            for key, own in times.items():
                passes[key].append((*own, (before + after) / 2))
            before = after
        if time.monotonic() > deadline:
            break
    quickest = {key: min(own, key=lambda it: it[0] + it[1]) for key, own in passes.items()}
    return {key: tuple(np.divide(it, 1000).tolist()) for key, it in quickest.items()}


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
        if most < GROUP_SIZE:
            return None
        chosen = choose_sample(self._listing, GROUP_SIZE * MOST_GROUPS, options.seed)
        affordable = np.argsort(chosen.catalog.ids)[: int(most // GROUP_SIZE) * GROUP_SIZE]
        good = space.profile_sample(chosen.take(np.sort(affordable)))[0].local
        stores = {it: space.folder / f"fixed-{number}" for number, it in enumerate(stored)}
        for strategy, path in stores.items():
            space.process.call(build_scratch_store, space.pipeline, good, strategy, path, 1)
        return FixedWork(good, stores)
