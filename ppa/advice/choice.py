"""Picking the best candidate, and judging whether its lead is larger than the noise."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ppa.advice.candidate import Candidate
from ppa.advice.objective import Objective
from ppa.advice.search import MIN_SPEEDUP, CandidateSearch, find_baseline
from ppa.stats import Estimate

ChoiceVerdict = Literal["clear", "tie", "undecided"]

TIE_TOLERANCE = 0.10


@dataclass(frozen=True)
class CandidateChoice:
    """The best candidate, how sure its lead is, and the rivals that can't be told from it."""

    best: Candidate
    verdict: ChoiceVerdict
    rivals: list[Candidate]


def find_winner(search: CandidateSearch, candidates: Iterable[Candidate]) -> Candidate | None:
    """The best of the candidates, or None if none is eligible."""
    eligible = [candidate for candidate in candidates if candidate.eligible]
    return choose_best(search, eligible).best if eligible else None


def choose_best(search: CandidateSearch, candidates: list[Candidate]) -> CandidateChoice:
    """Pick among eligible candidates, of which there must be at least one."""
    objective = Objective(candidates, search.query, search.model.setting)
    merit = objective.merit
    if enough := [c for c in candidates if c.meets_target]:
        enough = [c for c in enough if not c.rewrites] or enough
        return CandidateChoice(find_baseline(enough) or max(enough, key=merit), "clear", [])

    def is_safe(it: Candidate) -> bool:
        """A codec gains little and may lose much, so it has to be its split's best at worst."""
        alike = (c for c in candidates if c.shares == it.shares and not c.rewrites)
        worst = merit(it, it.cautious_rate)
        is_risky = it.cautious_rate < it.samples_per_s
        return not is_risky or all(worst >= merit(c, c.cautious_rate) for c in alike)

    def surely_beats(it: Candidate, other: Candidate) -> bool:
        return merit(it, it.ratio_to(other).low * other.samples_per_s / MIN_SPEEDUP) > merit(other)

    safe = list(filter(is_safe, candidates))
    if exact := max((c for c in safe if not c.rewrites), key=merit, default=None):
        safe = [c for c in safe if not c.rewrites or surely_beats(c, exact)]
    leader = max(safe, key=lambda c: (merit(c), -c.bytes_total))
    ratios = [(c, c.ratio_to(leader)) for c in safe if c is not leader]
    close = [(c, r) for c, r in ratios if merit(c, r.high * leader.samples_per_s) >= merit(leader)]
    rivals = [candidate for candidate, _ in close]
    if not close:
        return CandidateChoice(leader, "clear", [])

    def is_narrow(rival: Candidate, ratio: Estimate) -> bool:
        centre = 1 if objective.name == "speed" else rival.samples_per_s / leader.samples_per_s
        return ratio.low / centre >= 1 - TIE_TOLERANCE and ratio.high / centre <= 1 + TIE_TOLERANCE

    if not all(is_narrow(*pair) for pair in close):
        return CandidateChoice(leader, "undecided", rivals)
    smallest = min([leader, *rivals], key=lambda c: c.bytes_total)
    return CandidateChoice(smallest, "tie", [c for c in (leader, *rivals) if c is not smallest])
