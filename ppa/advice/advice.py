"""Advice: the answer to a question about a run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ppa.advice.candidate import NOT_TIMED, Candidate, first_per_split
from ppa.advice.choice import (
    CandidateChoice,
    ChoiceVerdict,
    choose_best,
    effective_objective,
    make_scorer,
    reaching_target,
)
from ppa.advice.cost_model import CostModel
from ppa.advice.crossovers import DiskSpeedRange, explain_missed_target, winners_by_disk_speed
from ppa.advice.mix import best_mixes
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import TrainingScenario
from ppa.advice.search import MIN_SPEEDUP, CandidateSearch, find_baseline
from ppa.advice.split_costs import split_costs
from ppa.errors import InputError
from ppa.pipeline.strategy import ORIGINAL
from ppa.results.records import Finding
from ppa.results.run import Run
from ppa.stats import Estimate
from ppa.tabular import Row, TabularResult
from ppa.units import format_count, format_number


@dataclass(frozen=True)
class ConfirmationResult:
    """The pick, timed under the limits that the advice is for."""

    run_id: str | None
    rate: Estimate | None
    reason: str | None = None
    """Why this machine could not time it."""


@dataclass(frozen=True)
class Advice(TabularResult):
    """As a table, it is its `candidates`."""

    run: Run
    verdict: ChoiceVerdict
    """`clear`; a `tie`, which the smaller store wins; or `undecided`, and the fastest is named."""
    best: Candidate
    candidates: list[Candidate] = field(repr=False)
    rivals: list[Candidate] = field(repr=False)
    """Those that can't be told from the best, since they are close to it or were not timed."""
    objective: str = field(repr=False)
    mix: Candidate | None = field(repr=False)
    """The fastest mix, if it beats every single split."""
    flips: list[DiskSpeedRange] = field(repr=False)
    assumptions: list[str] = field(repr=False)
    findings: list[Finding] = field(repr=False)
    question: AdviceQuery = field(repr=False)
    setting: TrainingScenario = field(repr=False)
    confirmation: ConfirmationResult | None = field(default=None, repr=False)

    def __str__(self) -> str:
        best = self.best
        rate = format_number(best.samples_per_s)
        return f"{best.strategy_id}: {rate} samples/s ({best.basis}, {self.verdict})"

    @property
    def baseline(self) -> Candidate | None:
        return find_baseline(self.candidates)

    def remember(self) -> None:
        """Make this the advice that `build` takes when it is given no split."""
        self.run.remember(None if self.question == AdviceQuery() else self.best.strategy)

    def _rows(self) -> list[Row]:
        rows = [{"best": it == self.best, **it.to_dict()} for it in self.candidates]
        return [{key: row[key] for key in row if key != "shares"} for row in rows]  # `split` says

    def _shown(self) -> tuple[str, Sequence[str]]:
        columns = "strategy_id samples_per_s low high basis cache bottleneck bytes_total build_s"
        return f"The best is {self}.", [*columns.split(), "reason"]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        confirmed = self.confirmation
        rate = (confirmed and confirmed.rate) or (None, None, None)
        return {
            "run": self.run.run_id,
            "verdict": self.verdict,
            "best": self.best.to_dict(),
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "rivals": [candidate.strategy_id for candidate in self.rivals],
            "objective": self.objective,
            "mix": self.mix and self.mix.to_dict(),
            "flips": [asdict(band) for band in self.flips],
            "assumptions": self.assumptions,
            "findings": [asdict(finding) for finding in self.findings],
            "confirmation": confirmed
            and {
                "run": confirmed.run_id,
                "reason": confirmed.reason,
                **dict(zip(("samples_per_s", "low", "high"), rate, strict=True)),
            },
            "stages": [asdict(stage) for stage in self.run.stages],
            "strategies": self.run.strategies,
        }


def candidate_search(run: Run, question: AdviceQuery) -> CandidateSearch:
    if not run.costs:
        raise InputError(f"run {run.run_id} ended before it measured anything. Profile again.")
    return CandidateSearch(
        CostModel(run, TrainingScenario.of(run, question)), question, split_costs(run)
    )


def why_no_advice(run: Run) -> str | None:
    """Why the run can give no advice at all, and what to do, or None if it can."""
    if any(trial.split != ORIGINAL for trial in run.trials):
        return None
    return f"it holds no trial of ppa's loader. {_why_untimed(run)}"


def advise(run: Run, question: AdviceQuery) -> Advice:
    search = candidate_search(run, question)
    if lack := why_no_advice(run):
        raise InputError(f"run {run.run_id} gives no advice: {lack}")
    setting, candidates = search.model.setting, search.singles()
    fastest = max((c.samples_per_s for c in candidates if c.eligible), default=0)
    mixed = best_mixes(search)
    if not (question.mix and reaching_target(mixed)):
        mixed = [c for c in mixed if c.samples_per_s > MIN_SPEEDUP * fastest]
    mix = _preferred_mix(mixed)
    if question.mix and mix:
        candidates.append(mix)

    eligible = [candidate for candidate in candidates if candidate.eligible]
    if not eligible:
        nearest = min(candidates, key=lambda c: (not c.blend[0][0].eligible, c.bytes_total))
        raise InputError(
            f"no strategy fits. The nearest is {nearest.split}, but {nearest.reason}. "
            'Raise that limit, or profile with the split "none", which stores nothing.'
        )
    objective = effective_objective(question, eligible)
    score, plain = make_scorer(objective, question, setting, eligible), find_baseline(candidates)
    candidates = [
        replace(
            c,
            score=score(c, c.samples_per_s),
            break_even_epochs=_break_even_epochs(c, plain, setting),
        )
        if c.eligible
        else c
        for c in candidates
    ]
    choice = choose_best([c for c in candidates if c.eligible], question, setting)
    untimed = _untimed_rivals(run, candidates, choice.best)
    findings = [*run.findings, *_findings(search, choice, eligible)]
    if untimed:
        names = ", ".join(rival.strategy_id for rival in untimed)
        message = f"The best may be among those that no trial timed: {names}."
        findings.append(Finding("untimed", "fired", message, _why_untimed(run)))
    return Advice(
        run=run,
        verdict="undecided" if untimed else choice.verdict,
        best=choice.best,
        candidates=candidates,
        rivals=[*choice.rivals, *untimed],
        objective=objective,
        mix=mix,
        flips=[] if untimed else winners_by_disk_speed(search),
        assumptions=setting.assumptions(run) + _objective_assumptions(objective, question, setting),
        findings=findings,
        question=question,
        setting=setting,
    )


def _shared_memory_finding(run: Run) -> Finding | None:
    return next((finding for finding in run.findings if finding.rule == "shared_memory"), None)


def _why_untimed(run: Run) -> str:
    if lack := _shared_memory_finding(run):
        return f"{lack.message} {lack.remedy}"
    return "Profile again, to the end, with a larger --budget and room in --scratch."


def _untimed_rivals(run: Run, candidates: list[Candidate], best: Candidate) -> list[Candidate]:
    """The splits that only the lack of a trial keeps from being picked."""
    if best.bottleneck == "target" and best is find_baseline(candidates):  # nothing is cheaper
        return []
    untimed = [candidate for candidate in candidates if candidate.reason == NOT_TIMED]
    if _shared_memory_finding(run):  # torch's DataLoader can't run here
        untimed = [candidate for candidate in untimed if candidate.executor != "dataloader"]
    return first_per_split(untimed)


def _preferred_mix(mixed: list[Candidate]) -> Candidate | None:
    """The first codec's mix, unless another's is surely faster."""
    best = None
    for candidate in mixed:
        if best is None or candidate.cautious_rate > MIN_SPEEDUP * best.samples_per_s:
            best = candidate
    return best


def _break_even_epochs(
    candidate: Candidate, plain: Candidate | None, setting: TrainingScenario
) -> float | None:
    if plain is None or candidate.samples_per_s <= plain.samples_per_s:
        return None
    saved_s = setting.samples * (1 / plain.samples_per_s - 1 / candidate.samples_per_s)
    return candidate.build_s / saved_s


def _objective_assumptions(
    objective: str, question: AdviceQuery, setting: TrainingScenario
) -> list[str]:
    said = (
        [f"{format_count(question.epochs, 'epoch')} (--epochs)."]
        if objective in ("time", "cost")
        else []
    )
    if objective == "cost":
        said.append(
            f"A core costs {question.prices.cpu_hour:g} an hour (--cpu-price), and a GB "
            f"{question.prices.gb_month:g} a month (--storage-price), for at least one month."
        )
    if objective == "cost" and (setting.store.remote or setting.source.remote):
        said.append(f"1,000 requests cost {question.prices.thousand_requests:g} (--request-price).")
    return said


def _findings(
    search: CandidateSearch, choice: CandidateChoice, eligible: list[Candidate]
) -> list[Finding]:
    findings, best, target = [], choice.best, search.question.target
    if choice.verdict == "undecided":
        rivals = ", ".join(rival.strategy_id for rival in first_per_split(choice.rivals))
        remedy = "Profile with a larger --budget and more --samples, on a quiet machine."
        message = f"{best.strategy_id} can't be told from {rivals} to within 10%."
        findings.append(Finding("undecided", "fired", message, remedy))
    risky = max(eligible, key=lambda candidate: candidate.samples_per_s)
    passed_over = risky.samples_per_s > max(risky.cautious_rate, MIN_SPEEDUP * best.samples_per_s)
    if passed_over and search.question.objective == "speed":
        message = f"{risky.strategy_id} may be faster, but it would leave the CPU little to spare."
        remedy = f"To time it, profile with --codecs none,{risky.codec} and this --disk."
        findings.append(Finding("risky_codec", "fired", message, remedy))
    if best.beyond_cores:
        message = (
            f"The figures for {best.workers} cores are extrapolated from the "
            f"{best.beyond_cores} that were timed."
        )
        findings.append(
            Finding("beyond_cores", "fired", message, "Profile on that machine to be sure.")
        )
    if target and not reaching_target(eligible):
        fastest = max(eligible, key=lambda candidate: candidate.samples_per_s)
        findings.append(Finding("target", "fired", explain_missed_target(search, fastest, target)))
    return findings
