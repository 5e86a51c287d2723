"""Picking the best candidate, and judging whether its lead is larger than the noise."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ppa.advice.candidate import Candidate, first_per_split
from ppa.advice.objective import Objective
from ppa.advice.search import MIN_SPEEDUP, CandidateSearch, find_baseline
from ppa.stats import Estimate

ChoiceVerdict = Literal["clear", "tie", "undecided"]

TIE_TOLERANCE = 0.10
MIN_GAIN = 1.10
"""What a store must gain over storing nothing, and any change over what the user has today."""


@dataclass(frozen=True)
class CandidateChoice:
    """The best candidate, how sure its lead is, and the rivals that can't be told from it."""

    best: Candidate
    verdict: ChoiceVerdict
    rivals: list[Candidate]

    @property
    def ties(self) -> list[Candidate]:
        """A rival for each other split that is as good, as far as the profile can tell."""
        return first_per_split([self.best, *self.rivals])[1:]


def is_worth_it(gain: Estimate) -> bool:
    """Whether a gain is over 10%, with an interval that excludes no gain at all."""
    return gain.value > MIN_GAIN and gain.low > 1


def best_without_store(
    candidates: Iterable[Candidate], merit: Callable[[Candidate], float] | None = None
) -> Candidate | None:
    """Of the eligible candidates that store nothing, the fastest, or the one of most `merit`."""
    plain = (it for it in candidates if it.eligible and not it.stores)
    return max(plain, key=merit or (lambda it: it.samples_per_s), default=None)


def worthwhile(candidates: list[Candidate], objective: Objective | None = None) -> list[Candidate]:
    """Those of these eligible candidates whose gain is worth a change, with today's own.

    Each is held against what the user has today, and a store also against the best without one.
    The gain is in speed, unless an `objective` says otherwise.
    """
    today = find_baseline(candidates)
    plain = best_without_store(candidates, objective.merit if objective else None)
    gain = objective.gain if objective else Candidate.gain_over

    def beats(it: Candidate, other: Candidate | None) -> bool:
        return other is None or other is it or is_worth_it(gain(it, other))

    better = [it for it in candidates if beats(it, today)]
    # If a store surely beats today's loader, then a likely gain without one is taken too.
    if today and plain and len(better) > 1 and gain(plain, today).value > MIN_GAIN:
        better += [] if plain in better else [plain]
    return [it for it in better if not it.stores or beats(it, plain)]


def find_winner(search: CandidateSearch, candidates: Iterable[Candidate]) -> CandidateChoice | None:
    """The choice among the candidates, or None if none is eligible."""
    eligible = [candidate for candidate in candidates if candidate.eligible]
    return choose_best(search, eligible) if eligible else None


def choose_best(search: CandidateSearch, candidates: list[Candidate]) -> CandidateChoice:
    """Pick among eligible candidates, of which there must be at least one."""
    objective = Objective(candidates, search.query, search.model.setting)
    merit = objective.merit
    if enough := [c for c in candidates if c.meets_target]:
        enough = [c for c in enough if not c.rewrites] or enough
        if today := find_baseline(enough):
            return CandidateChoice(today, "clear", [])
        if not all(c.stores for c in enough):
            enough = worthwhile(enough, objective)
        # A change that only just lifts the rate to the target is no better than one without it.
        short = [c for c in candidates if not c.meets_target]
        if worth := [c for c in enough if c in worthwhile([c, *short])]:
            return CandidateChoice(max(worth, key=merit), "clear", [])
        best = max(worthwhile(short), key=lambda c: (not c.rewrites, c.samples_per_s))
        return CandidateChoice(best, "tie", enough)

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
    worth = worthwhile(safe, objective)
    leader = max(worth, key=lambda c: (merit(c), -c.bytes_total))
    ratios = [(c, c.ratio_to(leader)) for c in safe if c is not leader]
    close = [(c, r) for c, r in ratios if merit(c, r.high * leader.samples_per_s) >= merit(leader)]
    rivals = [candidate for candidate, _ in close]
    if not close:
        return CandidateChoice(leader, "clear", [])

    def is_narrow(rival: Candidate, ratio: Estimate) -> bool:
        centre = rival.samples_per_s / leader.samples_per_s
        centre = max(centre, 1) if objective.name == "speed" else centre
        return ratio.low / centre >= 1 - TIE_TOLERANCE and ratio.high / centre <= 1 + TIE_TOLERANCE

    if not all(is_narrow(*pair) for pair in close):
        return CandidateChoice(leader, "undecided", rivals)
    smallest = min([leader, *(c for c in rivals if c in worth)], key=lambda c: c.bytes_total)
    return CandidateChoice(smallest, "tie", [c for c in (leader, *rivals) if c is not smallest])
