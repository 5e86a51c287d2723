"""A strategy with its throughput, size and build time: measured if possible, else predicted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ppa.advice.cost_model import CostModel, SplitShares, Uncertainty
from ppa.pipeline.strategy import Strategy
from ppa.printable import Printable
from ppa.stats import Estimate, median_with_interval

NOT_TIMED = "no trial timed it"
"""The `reason` of a candidate that would otherwise be eligible."""


@dataclass(frozen=True)
class Candidate(Printable):
    """One way to store and load the dataset, with its throughput, size and build time.

    Each `low` and `high` bounds a 90% interval.
    """

    strategy_id: str
    split: str
    shares: dict[str, float]
    rewrites: str
    """The inexact rewrites that it applies, such as `jpeg90`, if any."""
    psnr_db: float | None
    worst_error: float | None
    """How far those take the output from the exact one, against the range of its values."""
    codec: str
    shard_bytes: int
    shuffle: str
    workers: int
    executor: str
    cache: str
    """cold, partial, warm or memory."""
    cached_share: float
    samples_per_s: float
    low: float
    high: float
    basis: Literal["measured", "predicted", "untimed"]
    """If untimed, the rate and its interval are NaN, and it is not eligible."""
    beyond_cores: int | None
    """The most cores timed, if this is a prediction for more."""
    bottleneck: str
    bytes_total: int
    bytes_low: int
    bytes_high: int
    build_s: float
    build_low_s: float
    build_high_s: float
    requests_per_epoch: int
    """Requests to object storage, which are paid for."""
    eligible: bool
    reason: str | None
    """Why it is not eligible."""
    break_even_epochs: float | None = None
    """After how many epochs it has saved its build time, against the best that stores nothing.

    None unless its gain over that is worth it.
    """
    score: float | None = None
    """Under the objective: samples a second, seconds, money, or the weighted sum."""
    cautious_rate: float = field(default=0.0, repr=False, compare=False)
    """The rate if a codec that was only predicted takes the most CPU time that it may."""
    blend: SplitShares = field(default=(), repr=False, compare=False)
    uncertainty: Uncertainty = field(default_factory=dict, repr=False, compare=False)
    rounds: Mapping[int, float] = field(default_factory=dict, repr=False, compare=False)
    """The measured rates, by round."""
    uncapped: "Candidate | None" = field(default=None, repr=False, compare=False)
    """If it meets a target: the same on all of its workers, with no model to wait for."""

    @property
    def stores(self) -> bool:
        return not all(cost.in_source for cost, _ in self.blend)

    @property
    def meets_target(self) -> bool:
        return self.bottleneck == "target"

    @property
    def strategy(self) -> Strategy:
        stored = (tuple(self.shares.items()), self.codec, self.shard_bytes, self.shuffle)
        return Strategy(*stored, self.workers, self.executor, self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        row = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        unknown = ("samples_per_s", "low", "high") if self.basis == "untimed" else ()
        return row | dict.fromkeys(unknown)

    def without_rate(self) -> "Candidate":
        """This candidate with only its size and build time, which need no trial."""
        reason, nan = self.reason or NOT_TIMED, math.nan
        untimed = replace(self, samples_per_s=nan, low=nan, high=nan, basis="untimed")
        return replace(untimed, bottleneck="unknown", eligible=False, reason=reason)

    def cap_rate(self, target: float) -> "Candidate":
        """This candidate as it would run for a model that takes `target` samples a second."""
        if self.samples_per_s < target:
            return self
        low = min(self.low, target)
        return replace(self, samples_per_s=target, low=low, high=target, bottleneck="target")

    def ratio_to(self, other: "Candidate") -> Estimate:
        """This rate ÷ the other's. Trials of one round are paired, so that drift cancels."""
        shared = self.rounds.keys() & other.rounds.keys()
        if len(shared) > 1:
            return median_with_interval([self.rounds[it] / other.rounds[it] for it in shared])
        margin = ratio_margin(self.uncertainty, other.uncertainty)
        return Estimate.around(self.samples_per_s / other.samples_per_s, margin)

    def gain_over(self, other: "Candidate") -> Estimate:
        """How many times as fast as the other this is, by the two rates that the user is shown."""
        value = self.samples_per_s / other.samples_per_s
        if other.meets_target:
            return Estimate(value, value, value)
        _, low, high = (self.uncapped or self).ratio_to(other)
        if self.meets_target:
            low = min(low, self.samples_per_s / other.high)
            high = min(high, self.samples_per_s / other.low)
        return Estimate(value, min(low, value), max(high, value))


def ratio_margin(ours: Uncertainty, theirs: Uncertainty) -> float:
    """The margin of two rates' ratio, in which the errors that they share cancel."""
    return math.hypot(*(ours.get(it, 0) - theirs.get(it, 0) for it in {*ours, *theirs}))


def first_per_split(candidates: list[Candidate]) -> list[Candidate]:
    """The first candidate of each split, which has the default options, for a short list."""
    first: dict[tuple[str, str], Candidate] = {}
    for candidate in candidates:
        first.setdefault((candidate.split, candidate.rewrites), candidate)
    return list(first.values())


def _cache_state(cached_share: float) -> str:
    return "warm" if cached_share == 1 else "cold" if cached_share < 0.01 else "partial"


def _measured_rates(model: CostModel, strategy: Strategy, cache: str) -> dict[int, float]:
    """By round, the rates of the trials that ran this strategy on the same cores and disk."""
    workers = strategy.workers or 0
    other_cores = min(workers, model.run.about.cpus) != min(workers, model.setting.cpus)
    if other_cores or (cache == "cold" and not model.setting.as_profiled):
        return {}
    wanted = strategy.strategy_id
    return {
        trial.round: trial.samples_per_s
        for trial in model.run.trials
        if trial.cache == cache and trial.strategy_id == wanted
        if trial.cache_verified or cache != "cold" or trial.disk_limit
    }


def evaluate_strategy(
    model: CostModel, blend: SplitShares, strategy: Strategy, in_memory: bool = False
) -> Candidate:
    """Work out a strategy's figures, from its own trials if it has any and else from the model."""
    workers = strategy.workers or model.setting.cpus
    prediction = model.predict(blend, min(workers, model.setting.cpus), strategy.shuffle, in_memory)
    cache = "memory" if in_memory else _cache_state(prediction.cached_share)
    rate, uncertainty = prediction.rate, prediction.bottleneck.uncertainty
    if rounds := _measured_rates(model, strategy, cache):
        rate = median_with_interval(list(rounds.values()))
        uncertainty = {f"{strategy.strategy_id} {cache}": math.log(rate.high / rate.low) / 2}
    size, build = model.store_size(blend), model.build_time(blend)
    reason = next((cost.reason for cost, _ in blend if not cost.eligible), None)
    return Candidate(
        strategy_id=strategy.strategy_id,
        split=strategy.split,
        shares=dict(strategy.shares),
        rewrites=strategy.rewrites,
        psnr_db=blend[0][0].psnr_db,
        worst_error=blend[0][0].worst_error,
        codec=strategy.codec,
        shard_bytes=strategy.shard_bytes,
        shuffle=strategy.shuffle,
        workers=workers,
        executor=strategy.executor or "threads",
        cache=cache,
        cached_share=prediction.cached_share,
        samples_per_s=rate.value,
        low=rate.low,
        high=rate.high,
        basis="measured" if rounds else "predicted",
        beyond_cores=prediction.beyond_cores,
        bottleneck=prediction.bottleneck.kind,
        bytes_total=round(size.value),
        bytes_low=round(size.low),
        bytes_high=round(size.high),
        build_s=build.value,
        build_low_s=build.low,
        build_high_s=build.high,
        requests_per_epoch=round(model.requests_per_epoch(blend, strategy.shuffle, in_memory)),
        eligible=reason is None,
        reason=reason,
        cautious_rate=rate.value if rounds else prediction.cautious_rate,
        blend=blend,
        uncertainty=uncertainty,
        rounds=rounds,
    )
