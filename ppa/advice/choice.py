"""Objectives, and the verdict on the choice that they lead to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ppa.advice.candidate import Candidate
from ppa.advice.pricing import total_price
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import TrainingScenario
from ppa.advice.search import MIN_SPEEDUP, find_baseline

ChoiceVerdict = Literal["clear", "tie", "undecided"]
ScoreFn = Callable[[Candidate, float], float]
"""A candidate's score if it ran at the given rate."""

TIE_TOLERANCE = 0.10


@dataclass(frozen=True)
class CandidateChoice:
    best: Candidate
    verdict: ChoiceVerdict
    rivals: list[Candidate]
    """The others that can't be told from the leader."""


def make_scorer(
    objective: str, question: AdviceQuery, setting: TrainingScenario, field: list[Candidate]
) -> ScoreFn:
    def training_s(rate: float) -> float:
        return question.epochs * setting.samples / rate

    def weighted(candidate: Candidate, rate: float) -> float:
        def scaled(value: float, among: list[float]) -> float:
            spread = max(among) - min(among)
            return (value - min(among)) / spread if spread else 1.0

        quick = scaled(-candidate.build_s, [-c.build_s for c in field])
        small = scaled(-candidate.bytes_total, [-c.bytes_total for c in field])
        fast = scaled(rate, [c.samples_per_s for c in field])
        return sum(w * part for w, part in zip(question.weights, (quick, small, fast), strict=True))

    scores: dict[str, ScoreFn] = {
        "speed": lambda _, rate: rate,
        "time": lambda candidate, rate: candidate.build_s + training_s(rate),
        "cost": lambda candidate, rate: total_price(candidate, rate, question, setting),
        "weights": weighted,
    }
    return scores[objective]


def reaching_target(field: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in field if candidate.bottleneck == "target"]


def effective_objective(question: AdviceQuery, field: list[Candidate]) -> str:
    """Strategies that reach the target are all as fast, so among them the cheapest is best."""
    return (
        "cost" if question.objective == "speed" and reaching_target(field) else question.objective
    )


def choose_best(
    field: list[Candidate], question: AdviceQuery, setting: TrainingScenario
) -> CandidateChoice:
    """The best of the eligible candidates."""
    objective = effective_objective(question, field)
    score, sign = (
        make_scorer(objective, question, setting, field),
        -1 if objective in ("time", "cost") else 1,
    )

    def merit(candidate: Candidate, rate: float | None = None) -> float:
        return sign * score(candidate, rate or candidate.samples_per_s)

    if enough := reaching_target(field):
        enough = [c for c in enough if not c.rewrites] or enough
        return CandidateChoice(find_baseline(enough) or max(enough, key=merit), "clear", [])

    def is_safe(candidate: Candidate) -> bool:
        """A codec gains little and may lose much, so it has to be its split's best at worst."""
        alike = (c for c in field if c.shares == candidate.shares and not c.rewrites)
        worst = merit(candidate, candidate.cautious_rate)
        return candidate.cautious_rate >= candidate.samples_per_s or all(
            worst >= merit(c, c.cautious_rate) for c in alike
        )

    field = list(filter(is_safe, field))
    if exact := max((c for c in field if not c.rewrites), key=merit, default=None):
        # Exactness is given up only for a sure gain.
        field = [
            c
            for c in field
            if not c.rewrites
            or merit(c, c.ratio_to(exact).low * exact.samples_per_s / MIN_SPEEDUP) > merit(exact)
        ]
    leader = max(field, key=lambda candidate: (merit(candidate), -candidate.bytes_total))
    ratios = [(other, other.ratio_to(leader)) for other in field if other is not leader]
    close = [
        (c, ratio)
        for c, ratio in ratios
        if merit(c, ratio.high * leader.samples_per_s) >= merit(leader)
    ]
    rivals = [candidate for candidate, _ in close]
    if not close:
        return CandidateChoice(leader, "clear", [])

    def is_narrow(candidate: Candidate, low: float, high: float) -> bool:
        centre = 1 if objective == "speed" else candidate.samples_per_s / leader.samples_per_s
        return low / centre >= 1 - TIE_TOLERANCE and high / centre <= 1 + TIE_TOLERANCE

    if not all(is_narrow(candidate, ratio.low, ratio.high) for candidate, ratio in close):
        return CandidateChoice(leader, "undecided", rivals)
    smallest = min([leader, *rivals], key=lambda candidate: candidate.bytes_total)
    return CandidateChoice(smallest, "tie", [c for c in (leader, *rivals) if c is not smallest])
