"""Two runs' `core_timings` on equal terms: the same samples, and the same speed of the machine."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ppa.results.records import CoreTimingRecord
from ppa.results.run import Run

_Visits = list[CoreTimingRecord]
"""The timings of one group of samples, in one split or stage."""


class CoreTime(NamedTuple):
    """A split's or stage's microseconds for a sample, when nothing disturbed it."""

    total_us: float
    wait_us: float
    reference_us: float
    """The reference workload's quickest time beside these timings."""
    repeat_gap: float | None
    """How far the second quickest visits' time is from it, in logarithms. None with one visit."""


@dataclass(frozen=True)
class MachineChange:
    """How the machine itself differed between two runs, as far as they measured it."""

    reference_speed: float | None
    """The reference workload's usual speed in B ÷ in A. None unless both runs timed it."""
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
        a_us, b_us = (statistics.median(it.reference_us for it in r.core_timings) for r in (a, b))
        return cls(a_us / b_us, same, (old, new))

    @property
    def capacity(self) -> float:
        """What B's machine could do in a second, as a share of A's."""
        speed = self.reference_speed if self.same_reference else None
        return (speed or 1) * (1 - self.crowding[1]) / (1 - self.crowding[0])


def _by_group(timings: Iterable[CoreTimingRecord]) -> dict[tuple[str, str, str], _Visits]:
    """The timings by kind, name and digest, each from the quickest."""
    groups = defaultdict(list)
    for it in sorted(timings, key=lambda it: it.cpu_us + it.wait_us):
        groups[it.kind, it.name, it.digest].append(it)
    return dict(groups)


def core_times(run: Run, other: Run, corrected: bool) -> dict[tuple[str, str], CoreTime]:
    """The run's times by kind and name, on the samples that the other run timed too.

    Other programs only ever add time, so each group of samples counts with its quickest visit.
    `corrected` puts the CPU's part at the two runs' mean core speed.
    """
    theirs, shared = _by_group(other.core_timings), defaultdict(list)
    # All stages get the same samples, so those that only one run has are kept too.
    stage_digests = {digest for kind, _, digest in theirs if kind == "stage"}
    for key, visits in _by_group(run.core_timings).items():
        kind, name, digest = key
        if key in theirs or (kind == "stage" and digest in stage_digests):
            own_us, other_us = (_reference_us(it, 0) for it in (visits, theirs.get(key, visits)))
            shared[kind, name].append((visits, math.sqrt(own_us * other_us)))
    return {key: _core_time(groups, corrected) for key, groups in shared.items()}


def _reference_us(visits: _Visits, rank: int) -> float:
    return sorted(it.reference_us for it in visits)[rank]


def _core_time(groups: list[tuple[_Visits, float]], corrected: bool) -> CoreTime:
    """The mean over groups of samples. Each has the reference's time to correct its own to."""

    def group_us(visits: _Visits, usual_us: float, rank: int) -> float:
        factor = usual_us / _reference_us(visits, rank) if corrected else 1
        return visits[rank].cpu_us * factor + visits[rank].wait_us

    def total_us(rank: int) -> float:
        return max(statistics.fmean(group_us(*it, rank) for it in groups), 0.001)

    is_repeated = all(len(visits) > 1 for visits, _ in groups)
    return CoreTime(
        total_us(0),
        statistics.fmean(visits[0].wait_us for visits, _ in groups),
        statistics.fmean(_reference_us(visits, 0) for visits, _ in groups),
        abs(math.log(total_us(1) / total_us(0))) if is_repeated else None,
    )
