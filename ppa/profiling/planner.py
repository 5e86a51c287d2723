"""Which trials each round holds. All axes together are hundreds of cells, so it must choose."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ppa.advice.advice import candidate_search
from ppa.advice.choice import choose_best
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import DiskModel
from ppa.flags import DiskRating
from ppa.pipeline.strategy import NONE, ORIGINAL, SHARD_BYTES, Strategy
from ppa.profiling.options import ProfileOptions
from ppa.profiling.trial import TrialConfig
from ppa.results.run import Run
from ppa.storage.locations import is_url

SCREENING_ROUNDS = 3
MAX_ROUNDS = 12
CLOSE = 0.8
"""A strategy that may reach this share of the leader's rate is a contender."""
MAX_CONTENDERS = 4


@dataclass(frozen=True)
class PlannedTrial:
    cell: TrialConfig
    rate: float
    """Samples a second, as the model expects so far."""


class TrialPlanner:
    def __init__(self, options: ProfileOptions, run: Run, cold_source: bool) -> None:
        """`cold_source` is whether the source's reads can be made cold, and paced."""
        self._options, self._cold_source = options, cold_source
        self._search = replace(candidate_search(run, AdviceQuery()), guesses=True)
        self._costs = {cost.variant: cost for cost in self._search.preferred}
        self._executors = {it.variant: it.executors.split(",") for it in run.splits}
        self._remote_source = bool(run.disks and run.disks[0]["source_latency_s"])
        disk = options.disk_bytes_per_s
        self._disk = DiskRating(disk, options.iops) if disk else None

    def round(self, number: int) -> list[PlannedTrial]:
        """The cells, most important first."""
        field = [candidate for candidate in self._search.singles() if candidate.eligible]
        choice = choose_best(field, AdviceQuery(), self._search.model.setting)
        leader = max(field, key=lambda candidate: candidate.samples_per_s)
        state = self._state(leader.cache)
        cells = list(self._screening(state))
        if number:
            close = [
                c
                for c in field
                if c.ratio_to(leader).high >= CLOSE
                and c.samples_per_s >= CLOSE**2 * leader.samples_per_s
            ]
            close.sort(
                key=lambda candidate: (candidate is not choice.best, -candidate.samples_per_s)
            )
            contenders = [
                self._cell(c.strategy, self._state(c.cache)) for c in close[:MAX_CONTENDERS]
            ]
            if number >= SCREENING_ROUNDS and choice.verdict == "undecided":
                cells = contenders
            else:
                cells = [*contenders, *cells, *self._side_axes(choice.best.strategy)]
        return [PlannedTrial(cell, self._rate(cell)) for cell in dict.fromkeys(cells)]

    def _state(self, cache: str) -> str:
        """The state to time for a candidate whose dataset would be in `cache`."""
        wanted = "cold" if cache == "partial" else cache
        return wanted if wanted in self._options.cache else self._options.cache[0]

    def _cell(self, strategy: Strategy, cache: str) -> TrialConfig:
        in_source = strategy.split == NONE
        at_url = self._remote_source if in_source else is_url(self._options.scratch)
        # A trial at a URL takes seconds to settle, and the probe tells as much sooner.
        unasked = at_url and "cache" not in self._options.given
        opaque = strategy.executor == "dataloader" or (in_source and not self._cold_source)
        if (opaque or unasked) and (cache == "cold" or strategy.split == ORIGINAL):
            cache = "warm"  # from which the cold rate is predicted
        if cache == "cold" and at_url and not self._options.shuffles:
            strategy = replace(strategy, shuffle="full")  # blocks take longer still
        return TrialConfig(strategy, cache, self._options.cpus, self._disk)

    def _strategies(self) -> Iterator[Strategy]:
        """Every split, uncompressed unless codecs were listed, at the most workers."""
        options = self._options
        for key, cost in self._costs.items():
            frozen = "freeze" in (cost.reason or "") and options.allow_frozen
            if not (cost.eligible or frozen) or (
                cost.codec != "none" and "codecs" not in options.given
            ):
                continue
            layouts = itertools.product(options.shard_sizes, options.shuffles or ["full"])
            for size, shuffle in [(SHARD_BYTES, "full")] if cost.in_source else layouts:
                for executor in self._executors[key]:
                    shares = ((cost.split, 1.0),)
                    plain = Strategy(shares, cost.codec, size, shuffle, 1, executor, cost.rewrites)
                    yield replace(plain, workers=self._search.worker_counts(plain)[0])

    def _screening(self, deciding: str) -> Iterator[TrialConfig]:
        options, strategies = self._options, list(self._strategies())
        yield from (self._cell(strategy, deciding) for strategy in strategies)
        if "executors" not in options.given:  # the other cells go to the one that leads
            strategies = [s for s in strategies if s.executor == self._costs[s.variant].executor]
        if not {"cache", "workers"} & set(options.given):  # a rewrite gets more as a contender
            strategies = [strategy for strategy in strategies if not strategy.rewrites]
        for cache in options.cache:
            yield from (self._cell(strategy, cache) for strategy in strategies)
        caches = options.cache
        if "workers" not in options.given:  # one speed-up curve for each amount of online work
            caches = ("warm",) if "warm" in caches else caches[:1]
            first: dict[object, Strategy] = {}
            for strategy in strategies:
                work = self._costs[strategy.variant].offline_stages
                first.setdefault((work, strategy.rewrites, strategy.executor), strategy)
            strategies = list(first.values())
        counted = [
            replace(strategy, workers=workers)
            for strategy in strategies
            for workers in self._search.worker_counts(strategy)
        ]
        cells = (self._cell(strategy, cache) for cache in caches for strategy in counted)
        yield from sorted(cells, key=lambda cell: cell.workers)

    def _side_axes(self, best: Strategy) -> Iterator[TrialConfig]:
        """What else can be learnt from the best's store without building another."""
        if "cache" not in self._options.given:
            yield self._cell(best, "memory")
        if (
            best.split not in (NONE, ORIGINAL)
            and not self._options.shuffles
            and "cold" in self._options.cache
        ):
            yield self._cell(
                replace(best, shuffle="full" if best.shuffle == "block" else "block"), "cold"
            )

    def _rate(self, cell: TrialConfig) -> float:
        model, strategy = self._search.model, cell.strategy
        setting = replace(model.setting, ram_bytes=0 if cell.cache == "cold" else float("inf"))
        if cell.cache != "cold":  # then it is read here
            here = DiskModel(math.inf, math.inf, math.inf)
            setting = replace(setting, store=here, source=here)
        blend = [(self._costs[strategy.variant], 1.0)]
        cores = min(cell.workers, setting.cpus)
        return replace(model, setting=setting).predict(blend, cores, strategy.shuffle).rate.value
