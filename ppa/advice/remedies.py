"""What each remedy would give by itself: a split, more cores, a faster disk, a stage made free."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ppa.advice.breakdown import DISK_BOUNDS, TimeBreakdown, prediction_for
from ppa.advice.candidate import Candidate, ratio_margin
from ppa.advice.choice import best_without_store
from ppa.advice.cost_model import ThroughputBound, ThroughputPrediction
from ppa.advice.search import CandidateSearch
from ppa.stats import Estimate

RemedyKind = Literal["split", "cores", "disk", "stage"]

STEP = 2
"""How many times the cores, or the disk's speed, a remedy has."""
_MOST_STAGES, _LEAST_SHARE, _MOST_SHARE = 3, 0.05, 0.99


@dataclass(frozen=True)
class Remedy:
    """One change to what the user has today, and the rate that it alone would give."""

    kind: RemedyKind
    name: str
    """A `strategy_id` or a stage; or the new value of `--cpus`; or for the disk, `2x`."""
    gain: float
    """How many times as fast it would be. `low` and `high` bound its 90% interval."""
    low: float
    high: float
    samples_per_s: float
    basis: str


def rank_remedies(
    search: CandidateSearch,
    candidates: list[Candidate],
    best: Candidate,
    today: Candidate,
    slow: TimeBreakdown,
) -> list[Remedy]:
    """The remedies for `today`, whose breakdown is `slow`, with the largest gain first."""
    if today.meets_target:
        return []
    rate, remedies = today.samples_per_s, []
    for it in _splits_to_show(candidates, best, today):
        basis = "measured" if it.basis == today.basis == "measured" else "predicted"
        gain = it.gain_over(today)
        remedies.append(Remedy("split", it.strategy_id, *gain, it.samples_per_s, basis))
    most = (search.query.target or math.inf) / rate
    for kind, name, uncapped in _predicted_gains(search, today, slow):
        gain = Estimate(*(min(it, most) for it in uncapped))
        remedies.append(Remedy(kind, name, *gain, rate * gain.value, "predicted"))
    return sorted(remedies, key=lambda it: -it.gain)


def _splits_to_show(
    candidates: list[Candidate], best: Candidate, today: Candidate
) -> list[Candidate]:
    """The pick, the best loader without a store, and else the store that was not worth it."""
    others = [it for it in candidates if it.eligible and not it.rewrites and it is not today]
    stores = [] if best.stores or best.meets_target else [it for it in others if it.stores]
    fastest = max(stores, key=lambda it: it.samples_per_s, default=None)
    shown = (best, best_without_store(others) if best.stores or best is today else None, fastest)
    return list({it.strategy_id: it for it in reversed(shown) if it and it is not today}.values())


def _predicted_gains(
    search: CandidateSearch, today: Candidate, slow: TimeBreakdown
) -> Iterator[tuple[RemedyKind, str, Estimate]]:
    model, setting = search.model, search.model.setting
    now = prediction_for(model, today)
    if not model.run.options.get("inline"):
        cores = STEP * setting.cpus
        larger = replace(model, setting=replace(setting, cpus=cores))
        yield "cores", str(cores), _gain(now, prediction_for(larger, today, cores), {})
    yield "disk", f"{STEP}x", _gain(now, now, dict.fromkeys(DISK_BOUNDS, Estimate(*[STEP] * 3)))
    if slow.basis == "unfused" and today.executor == "dataloader":
        return  # those times are of ppa's ops, which the DataLoader does not run
    # A DataLoader also spends CPU time on no stage, as in passing batches between processes.
    spent = [it.cpu_us for it in model.run.trials if it.split == today.split]
    covered = min(slow.cpu_us / statistics.median(spent), 1) if slow.basis == "original" else 1
    # At worst, none of the time for which the cores idle goes away with the stage.
    allowed = min(it.samples_per_s for it in now.bounds if it.kind == "cpu")
    busy = min(slow.cpu_us * allowed / 1e6 / min(today.workers, setting.cpus), covered)
    for it in slow.stages[:_MOST_STAGES]:
        if _LEAST_SHARE <= it.share <= 1 - _LEAST_SHARE:  # beyond that, nothing would be left
            shares = covered * it.share, busy * it.low, it.high
            speedup = Estimate(*(1 / (1 - min(share, _MOST_SHARE)) for share in shares))
            gain = _gain(now, now, {"cpu": speedup, "serial": speedup})
            if gain.value > 1 or it is slow.stages[0]:
                yield "stage", it.stage, gain


def _gain(
    before: ThroughputPrediction, after: ThroughputPrediction, raised: Mapping[str, Estimate]
) -> Estimate:
    """How much faster `after` is, with its bounds of some kinds `raised` by those factors."""
    limit = before.bottleneck

    def headroom(bound: ThroughputBound, factor: Estimate | None) -> list[float]:
        margin = ratio_margin(bound.uncertainty, limit.uncertainty)
        ratio = Estimate.around(bound.samples_per_s / limit.samples_per_s, margin)
        ratio = ratio._replace(low=ratio.low / math.exp(max(bound.downside - limit.downside, 0)))
        return [a * b for a, b in zip(ratio, factor or (1, 1, 1), strict=True)]

    each = (headroom(bound, raised.get(bound.kind)) for bound in after.bounds)
    gain = Estimate(*map(min, zip(*each, strict=True)))
    if after is not before:
        return gain
    # What is not the limit by the model may be so in truth, if their intervals meet.
    lowest = min(headroom(bound, None)[1] for bound in before.bounds)
    most = max((raised[it.kind].high for it in before.bounds if it.kind in raised), default=1)
    return Estimate(gain.value, max(gain.low, 1), max(min(gain.high / lowest, most), gain.value))
