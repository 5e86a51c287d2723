"""Where a strategy's time goes: each stage's share of the CPU time, and the wait for the disk.

The shares are those of the loader that is spoken of. For the user's DataLoader, they come from
timing its own transforms. For ppa's, they come from the trials, since it fuses stages and decodes
only what a crop needs, and so the stages' times one by one are not what it spends.
"""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ppa.advice.candidate import Candidate
from ppa.advice.cost_model import CostModel, ThroughputPrediction
from ppa.advice.split_costs import SplitCost
from ppa.pipeline.strategy import ORIGINAL
from ppa.results.records import StageTimeRecord, TrialRecord
from ppa.results.run import Run
from ppa.stats import Z90, Estimate

DISK_BOUNDS = ("bandwidth", "iops")
_DRIFT_MARGIN = 0.08
"""How far one stage's time may move against the others', from one run to the next."""
_Basis = Literal["original", "trials", "unfused"]


@dataclass(frozen=True)
class StageShare:
    """A stage's share of a sample's CPU time, with its 90% interval."""

    stage: str
    kind: str
    share: float
    low: float
    high: float
    fused: bool = False
    """It was timed only together with others, whose time is divided as they take it unfused."""


@dataclass(frozen=True)
class TimeBreakdown:
    """What limits one strategy, and its stages with the slowest first."""

    strategy_id: str
    bottleneck: str
    disk_wait_share: float
    """The share of the time for which its cores wait for the disk."""
    basis: _Basis
    """The user's own transforms; ppa's trials; or, lacking those, ppa's stages run one by one."""
    cpu_us: float
    """What the shares are of."""
    stages: list[StageShare]

    def share_of(self, kind: str) -> float:
        """The share of all the stages of one kind, such as `augment`."""
        return sum(it.share for it in self.stages if it.kind == kind)


@dataclass(frozen=True)
class _StageTime:
    """A stage's CPU microseconds for a sample."""

    stage: str
    kind: str
    us: Estimate
    fused: bool = False
    may_fuse: bool = False

    @classmethod
    def of(cls, row: StageTimeRecord) -> "_StageTime":
        margin = math.hypot(row.margin, _DRIFT_MARGIN)
        return cls(row.stage, row.kind, Estimate.around(row.cpu_us, margin))

    def scaled(self, factor: float) -> "_StageTime":
        return replace(self, us=Estimate(*(factor * it for it in self.us)))


def prediction_for(model: CostModel, it: Candidate, cores: int = 0) -> ThroughputPrediction:
    """What the model says of a candidate, on its own cores or on so many."""
    cores = cores or min(it.workers, model.setting.cpus)
    return model.predict(it.blend, cores, it.shuffle, it.cache == "memory")


def break_down(model: CostModel, candidate: Candidate) -> TimeBreakdown:
    run, times = model.run, list[_StageTime]()
    basis: _Basis = "trials"
    for cost, weight in candidate.blend:
        if cost.split == ORIGINAL and run.original_stages:
            own, basis = list(map(_StageTime.of, run.original_stages)), "original"
        elif trials := _trials_of(run, cost, candidate):
            own = _as_timed(run, cost, trials)
        else:
            own, basis = _unfused(run, cost), "unfused"
        times += [it.scaled(weight) for it in own]
    waiting = 0.0
    if candidate.bottleneck in DISK_BOUNDS:
        bounds = prediction_for(model, candidate).bounds
        busy = min(it.samples_per_s for it in bounds if it.kind not in DISK_BOUNDS)
        waiting = max(1 - candidate.samples_per_s / busy, 0)
    total, stages = sum(it.us.value for it in times), _shares(times)
    return TimeBreakdown(candidate.strategy_id, candidate.bottleneck, waiting, basis, total, stages)


def _shares(times: Sequence[_StageTime]) -> list[StageShare]:
    """One share for each name, as a transform may run in several views. "" is no stage's time."""
    total, shares = sum(it.us.value for it in times), []
    for name in dict.fromkeys(it.stage for it in times if it.stage and it.us.value):
        own = [it for it in times if it.stage == name]
        spans = [sum(column) for column in zip(*(it.us for it in own), strict=True)]
        value, low, high = (us / (us + total - spans[0]) if us else 0.0 for us in spans)
        shares.append(StageShare(name, own[0].kind, value, low, high, any(it.fused for it in own)))
    return sorted(shares, key=lambda it: -it.share)


def _unfused(run: Run, cost: SplitCost) -> list[_StageTime]:
    """Reading, and the stages that the split leaves online, as they were timed one by one."""
    specs = json.loads(run.about.spec)["stages"]
    calls_python = [False, *(isinstance(it, dict) and "python" in it for it in specs)]
    runs_code = any(it["offline_stages"] == -1 for it in run.costs)
    reading = "the dataset's own code" if runs_code else "reading files"
    times = []
    for it, is_python in zip(run.stages, calls_python, strict=False):
        if it.ordinal == 0 or it.ordinal > cost.offline_stages:
            margin = Z90 * it.cpu_variation / math.sqrt(run.about.sampled)
            name = it.stage if it.ordinal else reading if cost.in_source else "reading the store"
            time = _StageTime.of(StageTimeRecord(it.ordinal, name, it.kind, it.cpu_us, margin))
            is_read = it.ordinal or cost.in_source  # a store's reading has no time of its own
            times.append(replace(time.scaled(1 if is_read else 0), may_fuse=not is_python))
    return [*times, *map(_StageTime.of, run.batch_stages)]


def _trials_of(run: Run, cost: SplitCost, candidate: Candidate) -> list[TrialRecord]:
    """Of the trials that timed the split's online stages, those most like the candidate."""
    online = {it.split for it in run.splits if it.offline_stages == cost.offline_stages}
    trials = [it for it in run.trials if it.split in online and it.rewrites == cost.rewrites]
    trials = [it for it in trials if it.executor != "dataloader"]  # which has no kinds of work
    cache = "cold" if candidate.cache == "partial" else candidate.cache

    def likeness(it: TrialRecord) -> tuple[int, ...]:
        same = it.split == cost.split, it.codec == cost.codec, it.executor == cost.executor
        return *same, it.cache == cache, it.cache == "warm", it.workers

    most = max(map(likeness, trials), default=None)
    trials = [it for it in trials if likeness(it) == most]
    has_stages = cost.offline_stages + 1 < len(run.stages)
    has_kinds = any(it.decode_us + it.transform_us + it.augment_us for it in trials)
    return trials if has_kinds or not has_stages else []


def _as_timed(run: Run, cost: SplitCost, trials: list[TrialRecord]) -> list[_StageTime]:
    """The trials' time for each kind of work, divided among the stages of that kind."""
    names = ("storage", "decode", "transform", "augment", "cpu")
    spent = {name: statistics.median(getattr(it, f"{name}_us") for it in trials) for name in names}
    if trials[0].codec != cost.codec:
        spent["storage"] += next(s.decompress_us for s in run.splits if s.variant == cost.variant)
    reading, *stages = _unfused(run, cost)

    def of_kind(*kinds: str) -> list[_StageTime]:
        return [it for it in stages if it.kind in kinds]

    # A fused kernel counts as augmentation if any of its stages is random, so those two are one.
    times = [
        replace(reading, us=Estimate.around(spent["storage"], _DRIFT_MARGIN)),
        *_divide(spent["decode"], of_kind("decode"), "decode"),
        *_divide(
            spent["transform"] + spent["augment"], of_kind("transform", "augment"), "transform"
        ),
    ]
    # Trials don't time collating apart, and stored arrays of one shape need none.
    rest = max(spent["cpu"] - sum(it.us.value for it in times), 0)
    for it in of_kind("collate"):
        times.append(it.scaled(min(rest / (it.us.value or 1), 1)))
        rest -= times[-1].us.value
    return [*times, _StageTime("", "other", Estimate(*[max(rest, 0)] * 3))]


def _divide(total_us: float, stages: list[_StageTime], kind: str) -> list[_StageTime]:
    """Divide a time among stages. Those that never fuse keep their own, as far as it goes."""
    if not sum(it.us.value for it in stages):  # the work of a rewrite, such as decoding its JPEGs
        return [_StageTime(kind, kind, Estimate.around(total_us, _DRIFT_MARGIN))]
    fusible = [it for it in stages if it.may_fuse and it.us.value]
    apart = [it for it in stages if not it.may_fuse]
    unfused_us, apart_us = (sum(it.us.value for it in group) for group in (fusible, apart))
    if not fusible or apart_us >= total_us:
        return [it.scaled(total_us / (unfused_us + apart_us)) for it in stages]
    left_us, times = total_us - apart_us, apart
    for it in fusible:
        # Fusing slows no stage, so the others can have taken at most their own times.
        scaled, others_us = it.scaled(left_us / unfused_us).us, unfused_us - it.us.value
        low, high = max(left_us - others_us, 0), min(left_us, it.us.value)
        us = Estimate(scaled.value, min(low, scaled.low), max(high, scaled.high))
        times.append(replace(it, us=us, fused=len(fusible) > 1))
    return times
