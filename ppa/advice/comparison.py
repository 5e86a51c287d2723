"""`ppa compare`: how each stage's and strategy's speed changed. docs/compare.md has the method."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple

from ppa.advice.run_config import ConfigDifference, config_differences
from ppa.errors import InputError
from ppa.pipeline.strategy import CACHES
from ppa.results.run import Run
from ppa.stats import SINGLE_TIMING_MARGIN, Z90, Estimate
from ppa.tabular import Row, TabularResult

FALSE_ALARM_RATE = 0.02
"""The chance that the gate fails though every true ratio is just at its threshold."""
_MIN_NOISE = 0.03
_STAGE_DRIFT = 1.5
"""Stages are timed in one short stretch, so they drift further than strategies."""
_POOLED_DEGREES = 4
"""Degrees of freedom that a strategy's spread takes from its run's, since it has few trials."""
_MEDIAN_ERROR_RATIO = 1.2
"""A median's standard error over a mean's."""
FASTEST = "fastest"


@dataclass(frozen=True)
class SpeedChange:
    """The speed of one stage or strategy in two runs, `a` and `b`, and the ratio between them."""

    kind: str
    """`stage`, `strategy`, or `fastest` for each run's fastest strategy in a cache state."""
    name: str
    cache: str | None
    a: float | None
    b: float | None
    """Samples a second; for a stage, on one core. None where that run has no such thing."""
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
    """The ratio under which it is surely below the gate's threshold."""


@dataclass(frozen=True)
class Comparison(TabularResult):
    """The result of `ppa compare`: how run `b` differs from run `a`, in setup and in speed."""

    a: Run
    b: Run
    differences: list[ConfigDifference] = field(repr=False)
    changes: list[SpeedChange] = field(repr=False)
    fail_below: float | None

    @property
    def ok(self) -> bool:
        """Whether no strategy is surely below `fail_below` times its rate in `a`."""
        return not any(change.fails for change in self.changes)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as `--json` prints it."""
        return {
            "a": self.a.run_id,
            "b": self.b.run_id,
            "ok": self.ok,
            "fail_below": self.fail_below,
            "differences": [asdict(it) for it in self.differences],
            "changes": self._rows(),
        }

    def _rows(self) -> list[Row]:
        return [asdict(change) for change in self.changes]

    def _shown(self) -> tuple[str, Sequence[str]]:
        changed = ", ".join(it.key for it in self.differences) or "nothing but their timings"
        return f"Run {self.b.run_id} against {self.a.run_id}. They differ in {changed}.", ()


class _Speed(NamedTuple):
    """The throughput of a stage or strategy in one run, with its errors and bytes a sample."""

    name: str
    rate: float
    error: float
    drift: float
    """Deviations of the rate's logarithm: its own, and one that the whole run shares."""
    size: float | None


_Speeds = dict[tuple[str, str, str | None], _Speed]
"""By kind, name and cache."""


def _sum_of_squares(values: list[float]) -> float:
    return len(values) * statistics.pvariance(values)


def _pooled_noise(timings: Collection[list[float]]) -> float:
    """The deviation of trials from their repeats. A whole run may drift as far from the next."""
    if not (freedom := sum(len(values) - 1 for values in timings)):
        return SINGLE_TIMING_MARGIN / Z90
    return max(math.sqrt(sum(map(_sum_of_squares, timings)) / freedom), _MIN_NOISE)


def _strategy_speed(row: Row, values: list[float], noise: float) -> _Speed:
    freedom = len(values) - 1 + _POOLED_DEGREES
    variance = (_sum_of_squares(values) + _POOLED_DEGREES * noise**2) / freedom
    # Three trials that agree are more often luck than a sign of steadiness.
    error = _MEDIAN_ERROR_RATIO * max(math.sqrt(variance), noise) / math.sqrt(len(values))
    rate = math.exp(statistics.median(values))
    return _Speed(row["strategy_id"], rate, error, noise, row["bytes_per_sample"])


def _speeds(run: Run) -> _Speeds:
    found: _Speeds = {}
    logs = defaultdict(list)
    for trial in run.trials:
        logs[trial.strategy_id, trial.cache].append(math.log(trial.samples_per_s))
    noise = _pooled_noise(logs.values())
    frozen = {split.split for split in run.splits if not (split.eligible or split.rewrites)}
    for cache in CACHES:
        timed, exact = [], []
        for row in (row for row in run.strategies if row["cache"] == cache):
            timed.append(_strategy_speed(row, logs[row["strategy_id"], cache], noise))
            if not (row["split"] in frozen or row["rewrites"]):
                exact.append(timed[-1])
        if exact:
            found[FASTEST, "", cache] = max(exact, key=lambda speed: speed.rate)
        found |= {("strategy", speed.name, cache): speed for speed in timed}
    for it in run.stages:
        rate, error = 1e6 / max(it.cpu_us, 0.001), it.cpu_variation / math.sqrt(run.about.sampled)
        speed = _Speed(it.stage, rate, error, _STAGE_DRIFT * noise, it.bytes_out)
        found["stage", it.stage, None] = speed
    return found


def compare_runs(a: Run, b: Run, fail_below: float | None) -> Comparison:
    """Compare two profiles, and mark the strategies that surely fell below `fail_below`."""
    before, after = _speeds(a), _speeds(b)
    gated = sum(kind != "stage" for kind, _, _ in before.keys() & after.keys())
    if fail_below and not gated:
        raise InputError(
            f"runs {a.run_id} and {b.run_id} timed nothing in the same cache state, so "
            "--fail-below has nothing to check. Profile both with the same options."
        )
    # Of dozens of intervals some always miss, so the gate widens each by their number.
    z_error, z_drift = (NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / n) for n in (max(gated, 1), 1))

    def change(kind: str, name: str, cache: str | None) -> SpeedChange:
        old, new = before.get((kind, name, cache)), after.get((kind, name, cache))
        name = " → ".join(dict.fromkeys(it.name for it in (old, new) if it))
        rates = (old.rate if old else None, new.rate if new else None)
        sizes = (old.size if old else None, new.size if new else None)
        if not (old and new):
            return SpeedChange(kind, name, cache, *rates, *sizes)
        error, drift = math.hypot(old.error, new.error), math.hypot(old.drift, new.drift)
        ratio = Estimate.around(new.rate / old.rate, Z90 * math.hypot(error, drift))
        verdict = "faster" if ratio.low > 1 else "slower" if ratio.high < 1 else "unclear"
        found = SpeedChange(kind, name, cache, *rates, *sizes, *ratio, verdict)
        if kind == "stage" or not fail_below:
            return found
        limit = fail_below / math.exp(math.hypot(z_error * error, z_drift * drift))
        return replace(found, fails=ratio.value < limit, fails_under=limit)

    changes = [change(*key) for key in after | before]
    return Comparison(a, b, config_differences(a, b), changes, fail_below)
