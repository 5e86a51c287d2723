"""Choosing which strategies a profile times in each round, since there are too many for all."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ppa.advice.advice import candidate_search
from ppa.advice.choice import choose_best
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import DiskModel
from ppa.flags import DiskRating
from ppa.pipeline.splits import UNPACKED
from ppa.pipeline.strategy import NONE, ORIGINAL, SHARD_BYTES, Strategy
from ppa.profiling.options import ProfileOptions
from ppa.profiling.trial import TrialConfig
from ppa.results.run import Run
from ppa.storage.locations import storage_path

SCREENING_ROUNDS = 3
MAX_ROUNDS = 12
CLOSE = 0.8
"""A strategy that may reach this share of the leader's rate is a contender."""
MAX_CONTENDERS = 4
DEAR_READS = 1.3
"""The ratio of cold to warm core time past which fewer workers are timed cold too."""


class TrialPlanner:
    """Chooses the trials of a profile's next round, from what the run has measured so far."""

    def __init__(self, options: ProfileOptions, run: Run, cold_source: bool) -> None:
        """`cold_source` is whether the source's reads can be made cold, and paced."""
        self._options, self._cold_source = options, cold_source
        self._search = replace(candidate_search(run, AdviceQuery()), guesses=True)
        self._costs = {cost.variant: cost for cost in self._search.preferred}
        self._executors = {it.variant: it.executors.split(",") for it in run.splits}
        self._remote_source = bool(run.disks and run.disks[0]["source_latency_s"])
        self._remote_scratch = storage_path(options.scratch).is_remote
        disk = options.disk_bytes_per_s
        self._disk = DiskRating(disk, options.iops) if disk else None

    def plan_round(self, number: int) -> dict[TrialConfig, float]:
        """The round's trials, most important first, each with the samples a second expected."""
        eligible = [candidate for candidate in self._search.singles() if candidate.eligible]
        leader = max(eligible, key=lambda candidate: candidate.samples_per_s)
        configs = list(self._screening(self._cache_state(leader.cache)))
        if number:
            choice = choose_best(self._search, eligible)
            fast = (it for it in eligible if it.samples_per_s >= CLOSE**2 * leader.samples_per_s)
            close = [it for it in fast if it.ratio_to(leader).high >= CLOSE]
            close += [] if choice.best in close else [choice.best]  # a store is held against it
            close.sort(key=lambda it: (it is not choice.best, -it.samples_per_s))
            del close[MAX_CONTENDERS:]
            contenders = [self._config(it.strategy, self._cache_state(it.cache)) for it in close]
            if number >= SCREENING_ROUNDS and choice.verdict == "undecided":
                configs = contenders
            else:
                configs = [*contenders, *configs, *self._side_axes(choice.best.strategy)]
        return {config: self._expected_rate(config) for config in dict.fromkeys(configs)}

    def plan_cold_leader(self, timed: Iterable[TrialConfig]) -> dict[TrialConfig, float]:
        """A cold trial of the fastest store, unless it was `timed`. The probe only hints at it."""
        done = list(timed)
        stores = [it for it in done if it.strategy.split not in (NONE, ORIGINAL)]
        if not stores or self._remote_scratch or "cold" not in self._options.cache:
            return {}
        config = self._config(max(stores, key=self._expected_rate).strategy, "cold")
        return {} if config in done else {config: self._expected_rate(config)}

    def plan_cold_curves(self, timed: Iterable[TrialConfig]) -> dict[TrialConfig, float]:
        """The cold trials that the first round has shown to be needed beside those it `timed`."""
        done = list(timed)
        configs = self._cold_curves(it.strategy for it in done if it.cache == "warm")
        return {it: self._expected_rate(it) for it in configs if it not in done}

    def _cache_state(self, cache: str) -> str:
        """The cache state to time for a candidate whose dataset would be in `cache`."""
        wanted = "cold" if cache == "partial" else cache
        return wanted if wanted in self._options.cache else self._options.cache[0]

    def _config(self, strategy: Strategy, cache: str) -> TrialConfig:
        in_source = strategy.split == NONE
        at_url = self._remote_source if in_source else self._remote_scratch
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
            unasked_codec = cost.codec != "none" and "codecs" not in options.given
            asked = cost.reason == UNPACKED and "splits" in options.given
            if unasked_codec or not (cost.eligible or frozen or asked):
                continue
            layouts = itertools.product(options.shard_sizes, options.shuffles or ["full"])
            for size, shuffle in [(SHARD_BYTES, "full")] if cost.in_source else layouts:
                for executor in self._executors[key]:
                    shares = ((cost.split, 1.0),)
                    plain = Strategy(shares, cost.codec, size, shuffle, 1, executor, cost.rewrites)
                    yield replace(plain, workers=self._search.worker_counts(plain)[0])

    def _screening(self, deciding: str) -> Iterator[TrialConfig]:
        """Every strategy, first in the `deciding` cache state, then in others and by workers."""
        options, strategies = self._options, list(self._strategies())
        yield from (self._config(strategy, deciding) for strategy in strategies)
        if "executors" not in options.given:  # the other trials go to the one that leads
            strategies = [s for s in strategies if s.executor == self._costs[s.variant].executor]
        if not {"cache", "workers"} & set(options.given):  # a rewrite gets more as a contender
            strategies = [strategy for strategy in strategies if not strategy.rewrites]
        for cache in options.cache:
            yield from (self._config(strategy, cache) for strategy in strategies)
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
        configs = (self._config(strategy, cache) for cache in caches for strategy in counted)
        yield from sorted(configs, key=lambda config: config.workers)
        yield from self._cold_curves(counted)

    def _cold_curves(self, strategies: Iterable[Strategy]) -> Iterator[TrialConfig]:
        """Cold trials of those whose reading is much of their work, and so scales otherwise."""
        if "cold" in self._options.cache:
            costs = ((it, self._costs[it.variant]) for it in strategies)
            dear = (it for it, cost in costs if cost.cold_us > DEAR_READS * cost.warm_us)
            yield from (self._config(strategy, "cold") for strategy in dear)

    def _side_axes(self, best: Strategy) -> Iterator[TrialConfig]:
        """Further trials that need only the best strategy's store."""
        if self._costs[best.variant].read_share < 1:  # both would take whole videos
            return
        if "cache" not in self._options.given:
            yield self._config(best, "memory")
        stored = best.split not in (NONE, ORIGINAL)
        if stored and not self._options.shuffles and "cold" in self._options.cache:
            other = "full" if best.shuffle == "block" else "block"
            yield self._config(replace(best, shuffle=other), "cold")

    def _expected_rate(self, config: TrialConfig) -> float:
        model, strategy = self._search.model, config.strategy
        setting = replace(model.setting, ram_bytes=0 if config.cache == "cold" else float("inf"))
        if config.cache != "cold":  # then it is read here
            here = DiskModel(math.inf, math.inf, math.inf)
            setting = replace(setting, store=here, source=here)
        blend = [(self._costs[strategy.variant], 1.0)]
        cores = min(config.workers, setting.cpus)
        return replace(model, setting=setting).predict(blend, cores, strategy.shuffle).rate.value
