"""90% confidence intervals. Timing noise multiplies, so they are worked out on logarithms."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Z90 = 1.645

SINGLE_TIMING_MARGIN = 0.3
"""The margin given to a single timing, which has no spread of its own."""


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


def sampling_margin(variation: float, sampled: int, population: int) -> float:
    """How far a sample's mean may lie from the population's, given deviation ÷ mean."""
    unseen = max(0.0, 1 - sampled / population)
    return Z90 * variation * math.sqrt(unseen / sampled)
