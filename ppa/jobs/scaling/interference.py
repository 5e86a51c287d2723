"""What ranks cost each other apart from communication: contention, and waiting for stragglers."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from ppa.jobs.ranks.trainers import StepTiming


def expected_maximum(count: int) -> float:
    """The mean of the largest of so many draws from the standard normal distribution."""
    quantiles = (np.arange(1000) + 0.5) / 1000
    return float(np.mean([NormalDist().inv_cdf(it ** (1 / count)) for it in quantiles]))


class Interference(NamedTuple):
    """How ranks that step side by side differ from one alone, in shares of that one's step."""

    contention: float
    """How much longer the average rank takes, since they share caches, memory and a kernel."""
    spread: float
    """The standard deviation between the ranks within a step."""

    @classmethod
    def of(cls, alone_ms: float, side_by_side_ms: Sequence[Sequence[float]]) -> Self:
        """From each rank's steps. With only one rank, its next step stands in for a second."""
        steps = np.array(side_by_side_ms) / alone_ms
        contention = steps.mean() - 1
        if len(steps) == 1:
            steps = np.array([steps[0, :-1], steps[0, 1:]])
        wait = steps.max(axis=0).mean() - steps.mean()
        return cls(float(contention), float(wait / expected_maximum(len(steps))))

    def slowest_of(self, ranks: int, alone: StepTiming) -> StepTiming:
        """The step of the slowest of so many ranks, for which the others wait."""
        share = self.contention + self.spread * expected_maximum(ranks)
        ms = max(share, 0) * alone.step_ms
        return alone._replace(step_ms=alone.step_ms + ms, compute_ms=alone.compute_ms + ms)
