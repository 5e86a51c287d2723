"""Two runs' `core_timings` on equal terms: the same samples, and the same speed of the machine."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ppa.results.records import CoreTimingRecord
from ppa.results.run import Run

_Visits = dict[tuple[str, str], list[CoreTimingRecord]]
"""By kind and name."""


class CoreTimes(NamedTuple):
    """A split's or stage's microseconds for a sample in each visit, and its median wait."""

    total_us: list[float]
    wait_us: float


@dataclass(frozen=True)
class MachineChange:
    """How the machine itself differed between two runs, as far as they measured it."""

    reference_speed: float | None
    """The reference workload's speed in B ÷ in A. None unless both runs timed it."""
    same_reference: bool
    """Whether it ran on one model of CPU and one version of Python, and so can correct times."""
    crowding: tuple[float, float]
    """In each run, the share of the cores that other programs took."""

    @classmethod
    def between(cls, a: Run, b: Run) -> "MachineChange":
        old, new = (run.core_timings[-1].crowding if run.core_timings else 0.0 for run in (a, b))
        if not (a.core_timings and b.core_timings):
            return cls(None, False, (old, new))
        same = a.core_timings[0].reference == b.core_timings[0].reference
        return cls(_reference_us(a) / _reference_us(b), same, (old, new))

    @property
    def capacity(self) -> float:
        """What B's machine could do in a second, as a share of A's."""
        speed = self.reference_speed if self.same_reference else None
        return (speed or 1) * (1 - self.crowding[1]) / (1 - self.crowding[0])


def _reference_us(run: Run) -> float:
    return statistics.median(it.reference_us for it in run.core_timings)


def _on_shared_samples(run: Run, other: Run) -> _Visits:
    """The run's timings on the most samples that the other timed too, for each split and stage."""
    theirs = {(it.kind, it.name, it.digest) for it in other.core_timings}
    # All stages get the same samples, so those that only one run has are kept too.
    stage_digests = {digest for kind, _, digest in theirs if kind == "stage"}
    shared = defaultdict(list)
    for it in run.core_timings:
        is_stage = it.kind == "stage"
        if it.digest in stage_digests if is_stage else (it.kind, it.name, it.digest) in theirs:
            shared[it.kind, it.name].append(it)
    most = {key: max(it.samples for it in own) for key, own in shared.items()}
    return {key: [it for it in own if it.samples == most[key]] for key, own in shared.items()}


def core_times(run: Run, other: Run, corrected: bool) -> dict[tuple[str, str], CoreTimes]:
    """The run's times by kind and name. `corrected` puts them at the two runs' mean core speed."""
    found = {}
    for key, visits in _on_shared_samples(run, other).items():
        usual_us = math.sqrt(_reference_us(run) * _reference_us(other))
        total_us = [
            it.cpu_us * (usual_us / it.reference_us if corrected else 1) + it.wait_us
            for it in visits
        ]
        found[key] = CoreTimes(total_us, statistics.median(it.wait_us for it in visits))
    return found
