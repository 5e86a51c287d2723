"""What-if analysis: at which disk speeds the best split changes, and what a target would need."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace

from ppa.advice.candidate import Candidate
from ppa.advice.choice import find_winner
from ppa.advice.search import CandidateSearch
from ppa.units import format_count, format_number, format_rate
from ppa.wording import spell

SCANNED_DISK_RATES = tuple(10.0**power for power in range(6, 12))
"""Disk speeds that are always tried, since one split may win at both ends and not between."""
MAX_CORES = 1024

_Winner = tuple[str, str] | None
"""A split and its rewrites, or None if no strategy fits."""
_Point = tuple[float, _Winner]


@dataclass(frozen=True)
class DiskSpeedRange:
    """A range of disk speeds over which one split wins, when reads are cold."""

    split: str
    rewrites: str
    from_bytes_per_s: float | None
    to_bytes_per_s: float | None


def winners_by_disk_speed(search: CandidateSearch) -> list[DiskSpeedRange]:
    """Find by bisection which split is the best at each disk speed, when reads are cold."""
    costs = [cost for cost in search.preferred if cost.eligible]

    def winner(bytes_per_s: float) -> _Winner:
        setting = search.model.setting.with_bandwidth(bytes_per_s)
        there = replace(search, model=replace(search.model, setting=setting), costs=costs)
        best = find_winner(there, there.singles(quick=True))
        return (best.split, best.rewrites) if best else None

    def crossovers(slow: _Point, fast: _Point) -> list[_Point]:
        if slow[1] == fast[1]:
            return []
        rate = math.sqrt(slow[0] * fast[0])
        if fast[0] / slow[0] < 1.03:
            return [(rate, fast[1])]
        middle = (rate, winner(rate))
        return crossovers(slow, middle) + crossovers(middle, fast)

    scanned = [(rate, winner(rate)) for rate in SCANNED_DISK_RATES]
    changes = [point for pair in itertools.pairwise(scanned) for point in crossovers(*pair)]
    edges = itertools.pairwise([(None, scanned[0][1]), *changes, (None, None)])
    return [DiskSpeedRange(*won, start, end) for (start, won), (end, _) in edges if won]


def explain_missed_target(search: CandidateSearch, fastest: Candidate, target: float) -> str:
    """Say what cores and disk the fastest candidate would need to reach the target."""
    setting = search.model.setting

    def bounds(cores: int) -> dict[str, float]:
        """The lowest bound of each kind."""
        in_memory = fastest.cache == "memory"
        found = search.model.predict(fastest.blend, cores, fastest.shuffle, in_memory).bounds
        return {b.kind: b.samples_per_s for b in sorted(found, key=lambda b: -b.samples_per_s)}

    message = (
        f"Nothing reaches --target {format_number(target)}: the fastest, {fastest.split}, gives "
        f"{format_number(fastest.samples_per_s)} samples/s."
    )
    # A measured rate can lie below the model's, so the target is raised by as much.
    wanted = target * max(1, min(bounds(setting.cpus).values()) / fastest.samples_per_s)
    counts = range(setting.cpus, MAX_CORES)
    cores = setting.cpus + bisect.bisect_left(counts, wanted, key=lambda n: bounds(n)["cpu"])
    short_by = {kind: wanted / rate for kind, rate in bounds(cores).items() if rate < wanted}
    disk = setting.disk_of(fastest.blend[0][0])
    needs = [f"{format_count(cores, 'core')} ({spell('--cpus')})"] if cores > setting.cpus else []
    if "bandwidth" in short_by:
        needs.append(f"{format_rate(disk.bytes_per_s * short_by['bandwidth'])} ({spell('--disk')})")
    if "iops" in short_by:
        needs.append(f"{format_number(disk.iops * short_by['iops'])} reads a second (--iops)")
    if short_by.keys() & {"cpu", "serial"}:
        needs.append("several ranks to share the samples, since one process can't go that fast")
    return f"{message} It would need {' and '.join(needs)}." if needs else message
