"""`ppa compare`: how each stage's and strategy's speed changed. See docs/reference/compare.md."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple

from ppa.advice.core_speeds import CoreTime, MachineChange, core_times
from ppa.advice.run_config import ConfigDifference, config_differences
from ppa.errors import InputError
from ppa.pipeline.strategy import CACHES
from ppa.results.run import Run
from ppa.stats import SINGLE_TIMING_MARGIN, Z90, Estimate
from ppa.tabular import Row, TabularResult

FALSE_ALARM_RATE = 0.02
"""The chance that some strategy fails the gate though every true ratio is just at its threshold."""
_MIN_NOISE = 0.03
_STAGE_DRIFT = 1.5
"""Stages are timed in one short stretch, so they drift further than strategies."""
_POOLED_DEGREES = 4
"""Degrees of freedom that a strategy's spread takes from its run's, since it has few trials."""
_MEDIAN_ERROR_RATIO = 1.2
"""A median's standard error over a mean's."""
_SINGLE_VISIT_ERROR = 0.08
"""The deviation of a time on one core that was not repeated."""
_CORE_DRIFT = {"split": 0.015, "stage": 0.03}
"""Its deviation between runs. A brief stage depends more on what is left in the CPU's caches."""
_UNTRACKED_SHARE = 0.7
"""The share of a correction that counts as drift. A pipeline may slow twice as much as the
reference does, or not at all."""
_UNEXPLAINED_RATIO = 0.75
"""A split that mostly copies memory may be this slow for a whole run, with no stage slower."""
FASTEST, SPLIT, STAGE = "fastest", "split", "stage"


@dataclass(frozen=True)
class SpeedChange:
    """The speed of one stage, split or strategy in two runs, `a` and `b`, and their ratio."""

    kind: str
    """`stage`, `split`, `strategy`, or `fastest`: each run's fastest in a cache state."""
    name: str
    cache: str | None
    a: float | None
    b: float | None
    """Samples a second; for a stage or split, on one core. None where that run has none."""
    a_bytes: float | None
    b_bytes: float | None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    """b ÷ a, and its 90% interval."""
    verdict: str = "unmatched"
    """Else `faster`, `slower` or `unclear`."""
    fails: bool = False
    fails_under: float | None = None
    """The ratio under which it fails the gate, given these runs' noise."""
    added_wait_us: float | None = None
    """On one core: how much longer a sample is blocked in `b`, as by a sleep or a lock."""

    @property
    def added_us(self) -> float:
        """How much longer a sample takes in `b`."""
        return (1e6 / self.b if self.b else 0) - (1e6 / self.a if self.a else 0)


@dataclass(frozen=True)
class Comparison(TabularResult):
    """The result of `ppa compare`: how run `b` differs from run `a`, in setup and in speed."""

    a: Run
    b: Run
    differences: list[ConfigDifference] = field(repr=False)
    changes: list[SpeedChange] = field(repr=False)
    fail_below: float | None
    machine: MachineChange = field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether no split or strategy has fallen below `fail_below` times its rate in `a`."""
        return not any(change.fails for change in self.changes)

    @property
    def slowed_stages(self) -> list[SpeedChange]:
        """The stages that are new or surely slower, from the one that adds the most time."""
        stages = (it for it in self.changes if it.kind == STAGE)
        slowed = (it for it in stages if it.verdict == "slower" or it.a is None)
        return sorted(slowed, key=lambda it: -it.added_us)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as `--json` prints it."""
        return {
            "a": self.a.run_id,
            "b": self.b.run_id,
            "ok": self.ok,
            "fail_below": self.fail_below,
            "machine": asdict(self.machine),
            "slowed_stages": [it.name for it in self.slowed_stages],
            "differences": [asdict(it) for it in self.differences],
            "changes": self._rows(),
        }

    def _rows(self) -> list[Row]:
        return [asdict(change) for change in self.changes]

    def _shown(self) -> tuple[str, Sequence[str]]:
        changed = ", ".join(it.key for it in self.differences) or "nothing but their timings"
        return f"Run {self.b.run_id} against {self.a.run_id}. They differ in {changed}.", ()


class _Speed(NamedTuple):
    """The throughput of a stage, split or strategy in one run, with its errors and sample size."""

    name: str
    rate: float
    error: float
    drift: float
    """Deviations of the rate's logarithm: its own, and one that the whole run shares."""
    size: float | None
    wait_us: float | None = None


_Speeds = dict[tuple[str, str, str | None], _Speed]
"""By kind, name and cache."""


def _sum_of_squares(values: list[float]) -> float:
    return len(values) * statistics.pvariance(values)


def _pooled_noise(timings: Collection[list[float]], least: float, unknown: float) -> float:
    """The deviation of timings from their repeats, or `unknown` if none was repeated."""
    if not (freedom := sum(len(values) - 1 for values in timings)):
        return unknown
    return max(math.sqrt(sum(map(_sum_of_squares, timings)) / freedom), least)


def _median_error(values: list[float], noise: float) -> float:
    freedom = len(values) - 1 + _POOLED_DEGREES
    variance = (_sum_of_squares(values) + _POOLED_DEGREES * noise**2) / freedom
    # Three timings that agree are more often luck than a sign of steadiness.
    return _MEDIAN_ERROR_RATIO * max(math.sqrt(variance), noise) / math.sqrt(len(values))


def _trial_speeds(run: Run) -> _Speeds:
    """Each strategy's speed by the wall clock, and each stage's as the profile first timed it."""
    found: _Speeds = {}
    logs = defaultdict(list)
    for trial in run.trials:
        logs[trial.strategy_id, trial.cache].append(math.log(trial.samples_per_s))
    # A whole run may drift from the next as far as a trial from its repeats.
    noise = _pooled_noise(logs.values(), _MIN_NOISE, SINGLE_TIMING_MARGIN / Z90)
    if run.core_timings:  # other programs come and go, and slow some trials far more than others
        noise = math.hypot(noise, run.core_timings[-1].crowding)
    frozen = {split.split for split in run.splits if not (split.eligible or split.rewrites)}
    for cache in CACHES:
        timed, exact = [], []
        for row in (row for row in run.strategies if row["cache"] == cache):
            own = logs[row["strategy_id"], cache]
            rate, error = math.exp(statistics.median(own)), _median_error(own, noise)
            timed.append(_Speed(row["strategy_id"], rate, error, noise, row["bytes_per_sample"]))
            if not (row["split"] in frozen or row["rewrites"]):
                exact.append(timed[-1])
        if exact:
            found[FASTEST, "", cache] = max(exact, key=lambda speed: speed.rate)
        found |= {("strategy", speed.name, cache): speed for speed in timed}
    for it in run.stages:
        rate, error = 1e6 / max(it.cpu_us, 0.001), it.cpu_variation / math.sqrt(run.about.sampled)
        speed = _Speed(it.stage, rate, error, _STAGE_DRIFT * noise, it.bytes_out)
        found[STAGE, it.stage, None] = speed
    return found


def _core_speeds(a: Run, b: Run, machine: MachineChange) -> tuple[_Speeds, _Speeds]:
    """In each run, the speed of each split and stage on one core, on the samples of both."""
    old, new = (core_times(*pair, machine.same_reference) for pair in ((a, b), (b, a)))

    def speeds(run: Run, times: dict[tuple[str, str], CoreTime]) -> _Speeds:
        sizes, found = {(STAGE, it.stage): it.bytes_out for it in run.stages}, _Speeds()
        for key, own in times.items():
            kind, name = key
            change = math.log(new.get(key, own).reference_us / old.get(key, own).reference_us)
            # Times that the reference can't correct may be off by all of the machine's change.
            untracked = change * (_UNTRACKED_SHARE if machine.same_reference else 1)
            drift = math.hypot(_CORE_DRIFT[kind], untracked / math.sqrt(2))  # each run's part
            error = _SINGLE_VISIT_ERROR if own.repeat_gap is None else own.repeat_gap
            speed = _Speed(name, 1e6 / own.total_us, error, drift, sizes.get(key), own.wait_us)
            found[kind, name, None] = speed
        return found

    return speeds(a, old), speeds(b, new)


def compare_runs(a: Run, b: Run, fail_below: float | None) -> Comparison:
    """Compare two profiles, and mark the splits and strategies that fell below a ratio."""
    machine = MachineChange.between(a, b)
    before, after = _core_speeds(a, b, machine)
    before, after = _trial_speeds(a) | before, _trial_speeds(b) | after
    shared = Counter(kind for kind, _, _ in before.keys() & after.keys())
    if fail_below and shared.keys() <= {STAGE}:
        raise InputError(
            f"runs {a.run_id} and {b.run_id} timed nothing in the same cache state, so "
            "--fail-below has nothing to check. Profile both with the same options."
        )

    def change(kind: str, name: str, cache: str | None) -> SpeedChange:
        old, new = before.get((kind, name, cache)), after.get((kind, name, cache))
        name = " → ".join(dict.fromkeys(it.name for it in (old, new) if it))
        rates = (old.rate if old else None, new.rate if new else None)
        sizes = (old.size if old else None, new.size if new else None)
        if not (old and new):
            return SpeedChange(kind, name, cache, *rates, *sizes)
        error, drift = math.hypot(old.error, new.error), math.hypot(old.drift, new.drift)
        ratio, low, high = Estimate.around(new.rate / old.rate, Z90 * math.hypot(error, drift))
        # A strategy may have followed the machine's change wholly, or not at all.
        capacity = machine.capacity if cache else 1
        low, high = low / max(capacity, 1), high / min(capacity, 1)
        verdict = "faster" if low > 1 else "slower" if high < 1 else "unclear"
        found = SpeedChange(kind, name, cache, *rates, *sizes, ratio, low, high, verdict)
        if old.wait_us is not None and new.wait_us is not None:
            found = replace(found, added_wait_us=new.wait_us - old.wait_us)
        if kind == STAGE or not fail_below:
            return found
        if kind == SPLIT:
            limit = min(fail_below, ratio / high)  # below the threshold, and surely slower
            return replace(found, fails=ratio < limit, fails_under=limit)
        # Of dozens of strategies' intervals some always miss, so each is widened by their number.
        count = shared["strategy"] + shared[FASTEST]
        z_error, z_drift = (NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / n) for n in (count, 1))
        margin = math.hypot(z_error * error, z_drift * drift)
        limit = fail_below * min(capacity, 1) / math.exp(margin)
        return replace(found, fails=ratio < limit, fails_under=limit)

    changes = [change(*key) for key in after | before]
    found = Comparison(a, b, config_differences(a, b), changes, fail_below, machine)
    stage_us = max((it.added_us for it in found.slowed_stages), default=0)
    return replace(found, changes=[_with_corroboration(it, stage_us) for it in changes])


def _with_corroboration(change: SpeedChange, stage_us: float) -> SpeedChange:
    """The change, with a looser limit if it is a split that fails though no stage explains it."""
    if change.kind != SPLIT or not change.fails or stage_us >= change.added_us / 2:
        return change
    limit = (change.fails_under or 0) * _UNEXPLAINED_RATIO
    return replace(change, fails=(change.ratio or 0) < limit, fails_under=limit)
