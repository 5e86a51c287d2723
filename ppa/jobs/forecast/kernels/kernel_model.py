"""One operator's time, or one kind's, fitted to timings."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from scipy.optimize import minimize_scalar

from ppa.jobs.forecast.kernels.correction import ENSEMBLE_SIZE, RooflineCorrection
from ppa.jobs.forecast.kernels.roofline import Roofline
from ppa.jobs.forecast.model_file import FrozenModel
from ppa.jobs.forecast.work import OperatorWork

_ENOUGH_TO_LEARN, _ENOUGH_TO_TEST, _SHORTEST_US = 40, 10, 2.0
_STALL_FACTOR = 5
"""A timing that is more times its usual one says more about the machine than the kernel."""


class KernelTiming(NamedTuple):
    work: OperatorWork
    us: float
    place: float = 0.0
    """How far down its table it stands, from 0 to 1."""


def median_timings(timings: Iterable[KernelTiming]) -> list[KernelTiming]:
    """One for each work, so that none is both fitted and tested."""
    found = defaultdict[OperatorWork, list[KernelTiming]](list)
    for timing in timings:
        found[timing.work].append(timing)
    return [
        statistics.median_low(same)._replace(us=statistics.median(it.us for it in same))
        for same in found.values()
    ]


def _drift_us(works: Sequence[OperatorWork], us: Any, places: Any) -> float:
    """How much slower the calls grew from a table's first row to its last, if they clearly did."""

    def misfit(drift_us: float) -> float:
        extra_us = drift_us * places
        fitted_us = Roofline.fit(works, us, None, extra_us).us(works) + extra_us
        return float(np.abs(np.log(fitted_us / us)).mean())

    # In a table that is sorted by size, drift can't be told from the work.
    if (
        len(us) < _ENOUGH_TO_LEARN
        or abs(np.corrcoef(np.argsort(np.argsort([it.flops for it in works])), places)[0, 1]) > 0.1
    ):
        return 0
    best = minimize_scalar(misfit, bounds=(0, np.median(us)), options={"maxiter": 9})
    return float(best.x) if best.fun < 0.95 * misfit(0) else 0


class KernelModel(FrozenModel):
    kind: str
    timings: int
    error: NonNegativeFloat | None
    """The mean share by which it missed timings that were left out. None if there were few."""
    call_us: NonNegativeFloat
    """The part of each timing that was the host's call, and not the kernel."""
    drift_us: NonNegativeFloat
    """What that part had grown by at the table's end. The model is of the table's start."""
    mean_factor: PositiveFloat
    """From the usual time, which is fitted, to the mean, which is what adds up to a step."""
    most_flops: NonNegativeFloat
    most_bytes: NonNegativeFloat
    variant: list[int | None]
    """Where all timings had the same value, that value."""
    roofline: Roofline
    correction: RooflineCorrection | None

    @property
    def estimator(self) -> str:
        return "learned" if self.correction else "cache" if self.kind == "lookup" else "roofline"

    def covers(self, work: OperatorWork) -> bool:
        return all(a in (None, b) for a, b in zip(self.variant, work.variant, strict=False))

    def extrapolates(self, work: OperatorWork) -> bool:
        return work.flops > self.most_flops or work.bytes > self.most_bytes

    def timed_us(self, works: Sequence[OperatorWork]) -> Any:
        """As its timings would have it, with the call."""
        factors = self.correction.factors(works) if self.correction else 1
        return self.roofline.us(works) * factors

    def us(self, works: Sequence[OperatorWork]) -> Any:
        timed = self.timed_us(works) * self.mean_factor
        return np.maximum(timed - self.call_us, np.minimum(timed, _SHORTEST_US))

    @classmethod
    def fit(
        cls, timings: Sequence[KernelTiming], prior: Roofline | None = None, *, learn: bool = True,
        with_call: bool = False,
    ) -> Self:  # fmt: skip
        """`with_call` is for timings taken around a call, the quickest of which is all call."""
        works, (us, places) = [it.work for it in timings], np.array([it[1:] for it in timings]).T
        extra_us = (drift_us := _drift_us(works, us, places) if with_call else 0) * places
        roofline, correction, unseen = Roofline.fit(works, us, prior, extra_us), None, None
        folds = np.random.default_rng(0).permutation(len(us)) % ENSEMBLE_SIZE
        if learn and works[0].sizes and len(us) >= _ENOUGH_TO_LEARN:
            shares = np.array([roofline.us(works), extra_us]) / us
            correction, factors = RooflineCorrection.fit(works, shares, folds)
            unseen = roofline.us(works) * factors
        elif learn and len(us) >= _ENOUGH_TO_TEST:
            unseen = np.empty_like(us)
            for seen in (folds < 2, folds >= 2):
                some = list(itertools.compress(works, seen))
                unseen[~seen] = Roofline.fit(some, us[seen], prior, extra_us[seen]).us(works)[~seen]
        variants = [set(it) for it in zip(*(work.variant for work in works), strict=False)]
        usual = extra_us + (roofline.us(works) if unseen is None else unseen)
        mean_factor = np.average(np.minimum(us / usual, _STALL_FACTOR), weights=usual**0.5)
        least_us = min(us.min(), roofline.latency_us)
        return cls(
            kind=works[0].kind, timings=len(us), roofline=roofline, correction=correction,
            error=None if unseen is None else np.abs((unseen + extra_us) / us - 1).mean(),
            drift_us=drift_us, mean_factor=mean_factor,
            call_us=max(least_us - _SHORTEST_US, 0) if with_call else 0,
            most_flops=max(it.flops for it in works), most_bytes=max(it.bytes for it in works),
            variant=[it.pop() if len(it) == 1 else None for it in variants],
        )  # fmt: skip


def _group_by(
    timings: Iterable[KernelTiming], key: Callable[[OperatorWork], str]
) -> dict[str, list[KernelTiming]]:
    groups = defaultdict[str, list[KernelTiming]](list)
    for timing in timings:
        groups[key(timing.work)].append(timing)
    return dict(sorted(groups.items()))


KernelModels = dict[str, KernelModel]


def fit_kernel_models(
    timings: Iterable[KernelTiming], with_call: bool
) -> tuple[KernelModels, KernelModels]:
    """For each operator, and for each kind. An operator with few timings leans on its kind."""
    timings = median_timings(timings)
    kinds = {
        kind: KernelModel.fit(own, learn=False, with_call=with_call)
        for kind, own in _group_by(timings, lambda work: work.kind).items()
    }
    operators = {
        name: KernelModel.fit(own, kinds[own[0].work.kind].roofline, with_call=with_call)
        for name, own in _group_by(timings, lambda work: work.name).items()
    }
    return operators, kinds
