"""90% confidence intervals. Timing noise multiplies, so they are worked out on logarithms."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Z90 = 1.645

SINGLE_TIMING_MARGIN = 0.3
"""The margin given to a single timing, which has no spread of its own."""

STRATIFIED_POOL = 8
"""For each sample that a profile wants, how many files' sizes it looks at."""


class Estimate(NamedTuple):
    """A figure and its 90% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, margin: float) -> "Estimate":
        """The estimate whose interval reaches `margin` each way, in natural logarithms."""
        return cls(value, value * math.exp(-margin), value * math.exp(margin))


def median_with_interval(values: Sequence[float]) -> Estimate:
    """The median of independent timings or ratios, with Student's interval."""
    from scipy.special import stdtrit  # here, since importing it takes 0.15 s

    median = statistics.median(values)
    if len(values) == 1:
        return Estimate.around(median, SINGLE_TIMING_MARGIN)
    logs = [math.log(value) for value in values]
    t = float(stdtrit(len(logs) - 1, 0.95))
    margin = t * statistics.stdev(logs) / math.sqrt(len(logs))
    mean = Estimate.around(math.exp(statistics.fmean(logs)), margin)
    return Estimate(median, min(mean.low, median), max(mean.high, median))


def sampling_margin(
    variation: float, residual: float, sampled: int, source: int, population: float
) -> float:
    """How far the mean of a stratified sample of a source may lie from a population's.

    `variation` is deviation ÷ mean, and `residual` the same within a stratum. The sample is spread
    evenly over a random pool, so the rest of the variation counts only by the size of that pool.
    """
    pool, between = min(source, STRATIFIED_POOL * sampled), max(variation**2 - residual**2, 0)
    within = residual**2 + between / sampled  # one offset moves all samples within their strata
    variance = within * max(1 / sampled - 1 / population, 0)
    return Z90 * math.sqrt(variance + between * max(1 / pool - 1 / population, 0))
