"""90% intervals. Timing noise multiplies, so they are worked out on logarithms."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Z90 = 1.645
T90 = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812)
"""Student's t at 0.95, from one degree of freedom on. Importing SciPy for it would take 0.4 s."""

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


def t90(degrees: int) -> float:
    return T90[degrees - 1] if degrees <= len(T90) else Z90 + 1.65 / degrees


def median_with_interval(values: Sequence[float]) -> Estimate:
    """The median of independent timings or ratios, with Student's interval."""
    median = statistics.median(values)
    if len(values) == 1:
        return Estimate.around(median, SINGLE_TIMING_MARGIN)
    logs = [math.log(value) for value in values]
    margin = t90(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    mean = Estimate.around(math.exp(statistics.fmean(logs)), margin)
    return Estimate(median, min(mean.low, median), max(mean.high, median))


def sampling_margin(variation: float, sampled: int, population: int) -> float:
    """How far a sample's mean may lie from the population's, given deviation ÷ mean."""
    unseen = max(0.0, 1 - sampled / population)
    return Z90 * variation * math.sqrt(unseen / sampled)
