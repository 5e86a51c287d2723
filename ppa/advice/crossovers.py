"""What-if analysis: at which disk speeds the best split changes, and what a target would need."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace

from ppa.advice.candidate import Candidate
from ppa.advice.choice import CandidateChoice, ChoiceVerdict, find_winner
from ppa.advice.search import CandidateSearch
from ppa.units import format_count, format_number, format_rate
from ppa.wording import spell

SCANNED_DISK_RATES = tuple(10.0**power for power in range(6, 12))
"""Disk speeds that are always tried, since one split may win at both ends and not between."""
MAX_CORES = 1024
NARROWEST_BAND = 1.25
"""A range of speeds whose ends are closer than this ratio is only the edge between two others."""

_Winner = tuple[str, str] | None
"""A split and its rewrites, or None if no strategy fits."""
_Point = tuple[float, _Winner]


@dataclass(frozen=True)
class DiskSpeedRange:
    """A range of disk speeds over which one split is the pick, when reads are cold."""

    split: str
    rewrites: str
    from_bytes_per_s: float | None
    to_bytes_per_s: float | None
    ties: tuple[str, ...] = ()
    """The other splits that are as good in the middle of the range."""
    verdict: ChoiceVerdict = "clear"
    """If it is `undecided`, there or higher up, they only may be."""


def winners_by_disk_speed(search: CandidateSearch) -> list[DiskSpeedRange]:
    """Find by bisection which split is the best at each disk speed, when reads are cold."""
    costs = [cost for cost in search.preferred if cost.eligible]

    def choice_at(bytes_per_s: float) -> CandidateChoice | None:
        setting = search.model.setting.with_bandwidth(bytes_per_s)
        there = replace(search, model=replace(search.model, setting=setting), costs=costs)
        return find_winner(there, there.singles(quick=True))

    def winner(bytes_per_s: float) -> _Winner:
        choice = choice_at(bytes_per_s)
        return (choice.best.split, choice.best.rewrites) if choice else None

    def band(won: tuple[str, str], start: float | None, end: float | None) -> DiskSpeedRange:
        low, high = start or SCANNED_DISK_RATES[0], end or SCANNED_DISK_RATES[-1]
        middle, upper = (choice_at(low * (high / low) ** way) for way in (0.5, 0.75))
        assert middle is not None  # what is eligible does not depend on the disk
        ties = dict.fromkeys(it.split for it in middle.ties if it.split != won[0])
        # What ties while the disk is the limit may only be in doubt once the cores are.
        verdict = "undecided" if upper and upper.verdict == "undecided" else middle.verdict
        return DiskSpeedRange(*won, start, end, tuple(ties), verdict)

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
    starts: list[tuple[float | None, _Winner]] = [(None, scanned[0][1])]
    for rate, won in changes:
        if (last := starts[-1][0]) and rate < NARROWEST_BAND * last:
            rate = math.sqrt(rate * last)
            starts.pop()
        if won != starts[-1][1]:
            starts.append((rate, won))
    edges = itertools.pairwise([*starts, (None, None)])
    return [band(won, start, end) for (start, won), (end, _) in edges if won]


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
