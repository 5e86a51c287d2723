"""Where the answer changes: at what disk speed, and what an unmet target would take."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace

from ppa.advice.candidate import Candidate
from ppa.advice.choice import choose_best
from ppa.advice.cost_model import CostModel
from ppa.advice.scenario import TrainingScenario
from ppa.advice.search import CandidateSearch
from ppa.units import format_count, format_number, format_rate

SCANNED_DISK_RATES = tuple(10.0**power for power in range(6, 12))
"""Disk speeds that are always tried, since one split may win at both ends and not between."""
MAX_CORES = 1024

Winner = tuple[str, str]
"""A split and its rewrites."""


@dataclass(frozen=True)
class DiskSpeedRange:
    """A range of disk speeds over which one split wins, when reads are cold."""

    split: str
    rewrites: str
    from_bytes_per_s: float | None
    to_bytes_per_s: float | None


def _in(search: CandidateSearch, setting: TrainingScenario) -> CandidateSearch:
    return replace(search, model=CostModel(search.model.run, setting))


def winners_by_disk_speed(search: CandidateSearch) -> list[DiskSpeedRange]:
    search = replace(search, costs=[cost for cost in search.preferred if cost.eligible])

    def winner(bytes_per_s: float) -> Winner:
        there = _in(search, search.model.setting.with_bandwidth(bytes_per_s))
        field = [c for c in there.singles(quick=True) if c.eligible]
        best = choose_best(field, there.question, there.model.setting).best if field else None
        return (best.split, best.rewrites) if best else ("", "")

    def edges(
        slow: float, at_slow: Winner, fast: float, at_fast: Winner
    ) -> list[tuple[float, Winner]]:
        middle = math.sqrt(slow * fast)
        if at_slow == at_fast:
            return []
        if fast / slow < 1.03:
            return [(middle, at_fast)]
        at_middle = winner(middle)
        return edges(slow, at_slow, middle, at_middle) + edges(middle, at_middle, fast, at_fast)

    rungs = [(rate, winner(rate)) for rate in SCANNED_DISK_RATES]
    changes = [edge for slow, fast in itertools.pairwise(rungs) for edge in edges(*slow, *fast)]
    starts = [(None, rungs[0][1]), *changes]
    ends = [*(rate for rate, _ in changes), None]
    return [
        DiskSpeedRange(*won, start, end)
        for (start, won), end in zip(starts, ends, strict=True)
        if won[0]
    ]


def explain_missed_target(search: CandidateSearch, fastest: Candidate, target: float) -> str:
    """What stops the fastest candidate short of the target, and what would get it there."""
    setting = search.model.setting

    def bounds(cores: int) -> dict[str, float]:
        """The lowest of each kind."""
        found = search.model.predict(
            fastest.blend, cores, fastest.shuffle, fastest.cache == "memory"
        )
        return {
            b.kind: b.samples_per_s for b in sorted(found.bounds, key=lambda b: -b.samples_per_s)
        }

    said = (
        f"Nothing reaches --target {format_number(target)}: the fastest, {fastest.split}, gives "
        f"{format_number(fastest.samples_per_s)} samples/s."
    )
    # A measured rate can lie below the model's, so the target is raised by as much.
    wanted = target * max(1, min(bounds(setting.cpus).values()) / fastest.samples_per_s)
    counts = range(setting.cpus, MAX_CORES)
    cores = setting.cpus + bisect.bisect_left(counts, wanted, key=lambda n: bounds(n)["cpu"])
    lack = {kind: wanted / rate for kind, rate in bounds(cores).items() if rate < wanted}
    disk = setting.disk_of(fastest.blend[0][0])
    needs = [f"{format_count(cores, 'core')} (--cpus)"] if cores > setting.cpus else []
    if "bandwidth" in lack:
        needs.append(f"{format_rate(disk.bytes_per_s * lack['bandwidth'])} (--disk)")
    if "iops" in lack:
        needs.append(f"{format_number(disk.iops * lack['iops'])} reads a second (--iops)")
    if lack.keys() & {"cpu", "serial"}:
        needs.append("several ranks to share the samples, since one process can't go that fast")
    return f"{said} It would need {' and '.join(needs)}." if needs else said
