"""Models of a kernel's time, fitted to timings: one for each operator, and for each kind."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from scipy.optimize import minimize_scalar

from ppa.jobs.forecast.kernels.correction import ENSEMBLE_SIZE, RooflineCorrection
from ppa.jobs.forecast.kernels.roofline import Roofline
from ppa.jobs.forecast.model_file import FrozenModel
from ppa.jobs.forecast.work import OperatorWork

T = TypeVar("T")
K = TypeVar("K")
_ENOUGH_TO_LEARN, _ENOUGH_TO_TEST, _SHORTEST_US = 40, 10, 2.0
_STALL_FACTOR = 5
"""A timing over this many times the usual says more about the machine than the kernel."""


class KernelTiming(NamedTuple):
    """One measured time of an operator call."""

    work: OperatorWork
    us: float
    position: float = 0.0
    """How far down its table it stands, from 0 to 1."""


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict[K, list[T]](list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def median_timings(timings: Iterable[KernelTiming]) -> list[KernelTiming]:
    """One timing for each distinct work, so that none is both fitted and tested."""
    return [
        statistics.median_low(same)._replace(us=statistics.median(it.us for it in same))
        for same in group_by(timings, lambda it: it.work).values()
    ]


def _drift_us(works: Sequence[OperatorWork], us: Any, positions: Any) -> float:
    """How much slower the calls grew from a table's first row to its last, if they clearly did."""

    def misfit(drift_us: float) -> float:
        extra_us = drift_us * positions
        fitted_us = Roofline.fit(works, us, None, extra_us).us(works) + extra_us
        return float(np.abs(np.log(fitted_us / us)).mean())

    size_ranks = np.argsort(np.argsort([it.flops for it in works]))
    if len(us) < _ENOUGH_TO_LEARN or abs(np.corrcoef(size_ranks, positions)[0, 1]) > 0.1:
        return 0  # in a table that is sorted by size, drift can't be told from the work
    best = minimize_scalar(misfit, bounds=(0, np.median(us)), options={"maxiter": 9})
    return float(best.x) if best.fun < 0.95 * misfit(0) else 0


class KernelModel(FrozenModel):
    """Predicts the kernel time of one operator or operator family: a roofline, maybe corrected."""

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
    """Each value of `OperatorWork.variant` that all timings shared, or else None."""
    roofline: Roofline
    correction: RooflineCorrection | None

    @property
    def estimator(self) -> str:
        return "learned" if self.correction else "cache" if self.kind == "lookup" else "roofline"

    def covers(self, work: OperatorWork) -> bool:
        """Whether it was timed with this work's dtype, window and stride, or with several."""
        return all(a in (None, b) for a, b in zip(self.variant, work.variant, strict=False))

    def extrapolates(self, work: OperatorWork) -> bool:
        return work.flops > self.most_flops or work.bytes > self.most_bytes

    def timed_us(self, works: Sequence[OperatorWork]) -> Any:
        """The times as its timings would show them, with the host's call."""
        factors = self.correction.factors(works) if self.correction else 1
        return self.roofline.us(works) * factors

    def us(self, works: Sequence[OperatorWork]) -> Any:
        """The kernels' mean times, without the host's call."""
        timed = self.timed_us(works) * self.mean_factor
        return np.maximum(timed - self.call_us, np.minimum(timed, _SHORTEST_US))

    @classmethod
    def fit(
        cls,
        timings: Sequence[KernelTiming],
        prior: Roofline | None = None,
        *,
        learn: bool = True,
        with_call: bool = False,
        with_stalls: bool = True,
    ) -> Self:
        """Fit to timings. `with_call` says that they include the call, which the quickest shows.

        Without `with_stalls` it gives the usual time, and not the mean.
        """
        works = [it.work for it in timings]
        us, positions = np.array([it[1:] for it in timings]).T
        extra_us = (drift_us := _drift_us(works, us, positions) if with_call else 0) * positions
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
        return cls(
            kind=works[0].kind,
            timings=len(us),
            error=None if unseen is None else np.abs(usual / us - 1).mean(),
            call_us=max(min(us.min(), roofline.latency_us) - _SHORTEST_US, 0) if with_call else 0,
            drift_us=drift_us,
            mean_factor=mean_factor if with_stalls else 1,
            most_flops=max(it.flops for it in works),
            most_bytes=max(it.bytes for it in works),
            variant=[it.pop() if len(it) == 1 else None for it in variants],
            roofline=roofline,
            correction=correction,
        )
