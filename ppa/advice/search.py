"""Listing candidates: each split and codec, with its best workers, shuffle mode and shard size."""

import bisect
import functools
from dataclasses import dataclass, replace

from ppa.advice.candidate import Candidate, evaluate_strategy
from ppa.advice.cost_model import CostModel, SplitShares
from ppa.advice.objective import total_price
from ppa.advice.query import AdviceQuery
from ppa.advice.split_costs import SplitCost
from ppa.pipeline.strategy import NONE, ORIGINAL, SHUFFLES, Strategy, Variant
from ppa.units import format_size
from ppa.wording import translate

MIN_SPEEDUP = 1.05
"""What another shuffle mode, shard size or worker count must surely gain to replace the first."""


@dataclass(frozen=True)
class CandidateSearch:
    """Turns a profile's splits into candidates, tuning each one's options with the cost model."""

    model: CostModel
    query: AdviceQuery
    costs: list[SplitCost]
    guesses: bool = False
    """Whether untimed splits get a rate from their stages' CPU times, to plan trials with."""

    @functools.cached_property
    def preferred(self) -> list[SplitCost]:
        """The costs of each split and codec on its first executor, or on a clearly faster one."""
        cores, best = self.model.setting.cpus, dict[Variant, SplitCost]()

        def rate(cost: SplitCost) -> float:
            return self.model.predict([(cost, 1.0)], cores, in_memory=True).rate.value

        for cost in self.costs:
            first = best.setdefault(cost.variant, cost)
            warm, theirs = (replace(it, memory_us=None) for it in (cost, first))
            if cost is not first and rate(warm) > MIN_SPEEDUP * rate(theirs):
                best[cost.variant] = cost
        return list(best.values())

    def singles(self, quick: bool = False) -> list[Candidate]:
        """The candidates that store a single split. `quick` tries only the usual worker count."""
        options, found = self.model.run.options, []
        for cost in self.costs if "executors" in options["given"] else self.preferred:
            if options["cache"] != ["memory"] or not cost.memory_us:
                found.append(self.best_of([(cost, 1.0)], quick=quick))
            if "memory" in options["cache"] and cost.memory_us:
                found.append(self.best_of([(cost, 1.0)], in_memory=True, quick=quick))
        return found

    def best_of(
        self, blend: SplitShares, in_memory: bool = False, quick: bool = False
    ) -> Candidate:
        """The candidate for these splits that has the best shard size, shuffle mode and workers."""
        options = self.model.run.options
        shares = tuple((cost.split, share) for cost, share in blend)
        stored = [cost for cost, _ in blend if not cost.in_source]
        executor = min(cost.executor for cost, _ in blend)  # processes can run what threads can
        plain = Strategy(shares, executor=executor, rewrites=blend[0][0].rewrites)
        strategies = [plain]
        if stored:
            strategies = [
                replace(plain, codec=stored[0].codec, shard_bytes=size, shuffle=shuffle)
                for size in options["shard_sizes"]
                for shuffle in options["shuffles"] or SHUFFLES
            ]
        best, *others = (
            evaluate_strategy(self.model, blend, replace(strategy, workers=count), in_memory)
            for strategy in strategies
            for count in self.worker_counts(strategy)[: 1 if quick else None]
        )
        if not (self.guesses or all(cost.is_timed for cost, _ in blend)):
            return self.apply_limits(best).without_rate()
        for other in others:
            ratio = other.ratio_to(best)
            # Fewer reads can only help where reads are the limit, however unsure the next limit is.
            faster = (ratio.value if best.bottleneck == "iops" else ratio.low) > MIN_SPEEDUP
            if faster or self._saves_requests(other, best):
                best = other
        if self.query.target:
            best = self._fewest_workers(best, self.query.target)
        return self.apply_limits(best)

    def worker_counts(self, strategy: Strategy) -> list[int]:
        """The worker counts to try, the usual first. The user's DataLoader gets all of ppa's."""
        options, cpus = self.model.run.options, self.model.setting.cpus
        if options.get("inline") and strategy.executor != "threads":
            return [1]
        counts = sorted(options["workers"], reverse=True)
        if cpus != self.model.run.about.cpus:
            counts = [cpus, *(count for count in counts if count < cpus)]
        # More workers than cores can pay, where a dataset waits for its reads.
        if strategy.split == ORIGINAL and (options["own_workers"] or 0) > counts[0]:
            counts.append(options["own_workers"])
        return counts

    def _saves_requests(self, other: Candidate, best: Candidate) -> bool:
        """Whether the objective is cost, and `other` is cheaper because it makes fewer requests."""
        query, setting = self.query, self.model.setting
        fewer = other.requests_per_epoch < best.requests_per_epoch
        if not (query.objective == "cost" and fewer and other.workers == best.workers):
            return False
        theirs, own = (total_price(it, it.samples_per_s, query, setting) for it in (other, best))
        return theirs < own

    def _fewest_workers(self, candidate: Candidate, target: float) -> Candidate:
        def with_workers(count: int) -> Candidate:
            strategy = replace(candidate.strategy, workers=count)
            return evaluate_strategy(self.model, candidate.blend, strategy, in_memory)

        counts, in_memory = range(1, candidate.workers), candidate.cache == "memory"
        fewest = bisect.bisect_left(counts, target, key=lambda n: with_workers(n).samples_per_s)
        enough = with_workers(counts[fewest]) if fewest < len(counts) else candidate
        capped = enough.cap_rate(target)
        return replace(capped, uncapped=candidate) if capped.meets_target else capped

    def apply_limits(self, candidate: Candidate) -> Candidate:
        """The candidate, made ineligible if it breaks `--exact`, `--storage` or `--ram`."""
        limit, setting = self.query.storage, self.model.setting
        held = setting.samples * sum(c.raw_bytes_per_sample * share for c, share in candidate.blend)
        if not candidate.eligible:
            return candidate
        if candidate.rewrites and self.query.exact:
            reason = "its output is not exact"
        elif limit and candidate.bytes_total > limit:
            needs = format_size(candidate.bytes_total)
            reason = translate(f"it needs {needs}, over --storage {format_size(limit)}")
        elif candidate.cache == "memory" and held > setting.ram_bytes:
            reason = translate(f"it needs --ram {format_size(held)} to hold its samples")
        else:
            return candidate
        return replace(candidate, eligible=False, reason=reason)


def find_baseline(candidates: list[Candidate]) -> Candidate | None:
    """What the user has today: their own DataLoader, or else reading the source every epoch."""
    today = (c for c in candidates if c.split in (ORIGINAL, NONE) and not c.rewrites)
    today = (c for c in today if c.blend[0][0].eligible)  # a stream can't be read as at `none`
    return next((c for c in today if c.cache != "memory" and c.basis != "untimed"), None)
