"""The result of `ppa recommend`, and the function that works it out from a saved profile."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ppa.advice.breakdown import TimeBreakdown, break_down
from ppa.advice.candidate import NOT_TIMED, Candidate, first_per_split
from ppa.advice.choice import (
    CandidateChoice,
    ChoiceVerdict,
    best_without_store,
    choose_best,
    is_worth_it,
    worthwhile,
)
from ppa.advice.cost_model import CostModel
from ppa.advice.crossovers import DiskSpeedRange, explain_missed_target, winners_by_disk_speed
from ppa.advice.mix import best_mixes
from ppa.advice.objective import Objective
from ppa.advice.query import AdviceQuery
from ppa.advice.remedies import Remedy, rank_remedies
from ppa.advice.scenario import TrainingScenario
from ppa.advice.search import MIN_SPEEDUP, CandidateSearch, find_baseline
from ppa.advice.split_costs import split_costs
from ppa.errors import InputError
from ppa.pipeline.strategy import ORIGINAL
from ppa.results.records import Finding
from ppa.results.run import Run
from ppa.stats import Estimate
from ppa.tabular import Row, TabularResult
from ppa.units import format_number
from ppa.wording import translate


@dataclass(frozen=True)
class ConfirmationResult:
    """The result of `--confirm`: the best strategy, timed under the query's limits."""

    run_id: str | None
    rate: Estimate | None
    reason: str | None = None
    """Why this machine could not time it."""

    def to_dict(self) -> dict[str, Any]:
        rate = zip(("samples_per_s", "low", "high"), self.rate or [None] * 3, strict=True)
        return {"run": self.run_id, "reason": self.reason, **dict(rate)}


@dataclass(frozen=True)
class Advice(TabularResult):
    """The recommended strategy for a profiled pipeline, with all the others that were weighed.

    As a table, it has a row for each of its `candidates`.
    """

    run: Run
    verdict: ChoiceVerdict
    """`clear`; a `tie`, which the smaller store wins; or `undecided`, and the surest is named."""
    best: Candidate
    candidates: list[Candidate] = field(repr=False)
    rivals: list[Candidate] = field(repr=False)
    """Those that can't be told from the best, since they are close to it or were not timed."""
    slow: TimeBreakdown = field(repr=False)
    """Where the time goes today: in the `baseline`, or in the best if there is none."""
    remaining: TimeBreakdown = field(repr=False)
    """Where it goes with the best."""
    remedies: list[Remedy] = field(repr=False)
    """What each change to today's loader would give by itself, with the largest gain first."""
    objective: str = field(repr=False)
    mix: Candidate | None = field(repr=False)
    """The fastest mix, if it beats every single split."""
    flips: list[DiskSpeedRange] = field(repr=False)
    """Which split is the pick at which disk speeds."""
    assumptions: list[str] = field(repr=False)
    findings: list[Finding] = field(repr=False)
    question: AdviceQuery = field(repr=False)
    setting: TrainingScenario = field(repr=False)
    confirmation: ConfirmationResult | None = field(default=None, repr=False)

    def describe(self, *, verbose: bool = False) -> str:
        """The advice as its command prints it. `verbose` adds all that a screen has no room for."""
        from ppa.reporting.advice import describe_advice

        return describe_advice(self, verbose)

    @property
    def baseline(self) -> Candidate | None:
        """What the user has today: their own DataLoader, or reading the source every epoch."""
        return find_baseline(self.candidates)

    def remember(self) -> None:
        """Make this the advice that `build` takes when it is given no split."""
        self.run.remember(None if self.question == AdviceQuery() else self.best.strategy)

    def _rows(self) -> list[Row]:
        rows = [{"best": it == self.best, **it.to_dict()} for it in self.candidates]
        return [{key: row[key] for key in row if key != "shares"} for row in rows]  # `split` says

    def _shown(self) -> tuple[str, Sequence[str]]:
        columns = "strategy_id samples_per_s low high basis cache bottleneck bytes_total build_s"
        return " ".join(str(self).splitlines()[:3]), [*columns.split(), "reason"]

    def to_dict(self) -> dict[str, Any]:
        """The advice as `--json` prints it."""
        return {
            "run": self.run.run_id,
            "verdict": self.verdict,
            "best": self.best.to_dict(),
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "rivals": [candidate.strategy_id for candidate in self.rivals],
            "slow": asdict(self.slow),
            "remaining": asdict(self.remaining),
            "remedies": [asdict(remedy) for remedy in self.remedies],
            "objective": self.objective,
            "mix": self.mix and self.mix.to_dict(),
            "flips": [asdict(speeds) | {"ties": list(speeds.ties)} for speeds in self.flips],
            "assumptions": self.assumptions,
            "findings": [asdict(finding) for finding in self.findings],
            "confirmation": self.confirmation and self.confirmation.to_dict(),
            "stages": [asdict(stage) for stage in self.run.stages],
            "batch_stages": [asdict(stage) for stage in self.run.batch_stages],
            "original_stages": [asdict(stage) for stage in self.run.original_stages],
            "strategies": self.run.strategies,
        }


def candidate_search(run: Run, query: AdviceQuery) -> CandidateSearch:
    """A search over the run's strategies, for the machine and dataset that the query describes."""
    if not run.costs:
        raise InputError(f"run {run.run_id} ended before it measured anything. Profile again.")
    return CandidateSearch(CostModel(run, TrainingScenario.of(run, query)), query, split_costs(run))


def why_no_advice(run: Run) -> str | None:
    """Why the run can give no advice at all, and what to do, or None if it can."""
    if any(trial.split != ORIGINAL for trial in run.trials):
        return None
    return f"it holds no trial of ppa's loader. {_why_untimed(run)}"


def advise(run: Run, query: AdviceQuery) -> Advice:
    """Rate every strategy of a profile for the query, and pick the best."""
    search = candidate_search(run, query)
    if reason := why_no_advice(run):
        raise InputError(f"run {run.run_id} gives no advice: {reason}")
    setting, candidates = search.model.setting, search.singles()
    mix = _worthwhile_mix(search, candidates)
    if query.mix and mix:
        candidates.append(mix)
    eligible = [candidate for candidate in candidates if candidate.eligible]
    if not eligible:
        nearest = min(candidates, key=lambda c: (not c.blend[0][0].eligible, c.bytes_total))
        raise InputError(
            f"no strategy fits. The nearest is {nearest.split}, but {nearest.reason}. "
            'Raise that limit, or profile with the split "none", which stores nothing.'
        )
    objective, plain = Objective(eligible, query, setting), best_without_store(eligible)

    def with_score(it: Candidate) -> Candidate:
        epochs, other = None, plain if it.stores else find_baseline(candidates)
        if other and is_worth_it(it.gain_over(other)):
            saved_s = setting.samples * (1 / other.samples_per_s - 1 / it.samples_per_s)
            epochs = it.build_s / saved_s
        return replace(it, score=objective.score(it), break_even_epochs=epochs)

    candidates = [with_score(c) if c.eligible else c for c in candidates]
    choice = choose_best(search, [c for c in candidates if c.eligible])
    untimed = _untimed_rivals(run, candidates, choice.best)
    findings = [*run.findings, *_findings(search, choice, eligible)]
    if untimed:
        names = ", ".join(rival.strategy_id for rival in untimed)
        message = f"The best may be among those that no trial timed: {names}."
        findings.append(Finding("untimed", "fired", message, _why_untimed(run)))
    today = find_baseline(candidates) or choice.best
    slow = break_down(search.model, today)
    return Advice(
        run=run,
        verdict="undecided" if untimed else choice.verdict,
        best=choice.best,
        candidates=candidates,
        rivals=[*choice.rivals, *untimed],
        slow=slow,
        remaining=break_down(search.model, choice.best),
        remedies=rank_remedies(search, candidates, choice.best, today, slow),
        objective=objective.name,
        mix=mix,
        flips=[] if untimed else winners_by_disk_speed(search),
        assumptions=list(map(translate, (*setting.assumptions(run), *objective.assumptions()))),
        findings=[finding.translated() for finding in findings],
        question=query,
        setting=setting,
    )


def _shared_memory_finding(run: Run) -> Finding | None:
    return next((finding for finding in run.findings if finding.rule == "shared_memory"), None)


def _why_untimed(run: Run) -> str:
    if finding := _shared_memory_finding(run):
        return f"{finding.message} {finding.remedy}"
    return "Profile again, to the end, with a larger --budget and room in --scratch."


def _untimed_rivals(run: Run, candidates: list[Candidate], best: Candidate) -> list[Candidate]:
    """The splits that could be picked if only a trial had timed them."""
    if best.meets_target and best is find_baseline(candidates):  # nothing is cheaper
        return []
    untimed = [candidate for candidate in candidates if candidate.reason == NOT_TIMED]
    if _shared_memory_finding(run):  # torch's DataLoader can't run here
        untimed = [candidate for candidate in untimed if candidate.executor != "dataloader"]
    return first_per_split(untimed)


def _worthwhile_mix(search: CandidateSearch, singles: list[Candidate]) -> Candidate | None:
    """The mix worth offering: the first codec's, unless another's is surely faster."""
    eligible, best = [c for c in singles if c.eligible], None
    mixes = [mix for mix in best_mixes(search) if mix in worthwhile([mix, *eligible])]
    if not (search.query.mix and any(mix.meets_target for mix in mixes)):
        fastest = max(eligible, key=lambda c: c.samples_per_s, default=None)
        gains = [(mix, fastest and mix.gain_over(fastest)) for mix in mixes]
        mixes = [mix for mix, it in gains if not it or (it.value > MIN_SPEEDUP and it.low > 1)]
    for mix in mixes:
        if best is None or mix.cautious_rate > MIN_SPEEDUP * best.samples_per_s:
            best = mix
    return best


def _findings(
    search: CandidateSearch, choice: CandidateChoice, eligible: list[Candidate]
) -> Iterator[Finding]:
    """Warnings about the choice itself, beyond those of the profile."""
    best, query = choice.best, search.query
    fastest = max(eligible, key=lambda candidate: candidate.samples_per_s)
    if choice.verdict == "undecided":
        rivals = ", ".join(rival.strategy_id for rival in first_per_split(choice.rivals))
        remedy = "Profile with a larger --budget and more --samples, on a quiet machine."
        message = f"{best.strategy_id} can't be told from {rivals} to within 10%."
        yield Finding("undecided", "fired", message, remedy)
    is_risky = fastest.samples_per_s > max(fastest.cautious_rate, MIN_SPEEDUP * best.samples_per_s)
    if (
        is_risky
        and fastest in worthwhile(eligible)
        and query.objective == "speed"
        and not query.weights
    ):
        name = fastest.strategy_id
        message = f"{name} may be faster, but it would leave the CPU little to spare."
        remedy = f'To time it, profile with --codecs "none,{fastest.codec}" and this --disk.'
        yield Finding("risky_codec", "fired", message, remedy)
    if timed := best.beyond_cores:
        figures = f"The figures for {best.workers} cores"
        message = f"{figures} are extrapolated from the {timed} that were timed."
        yield Finding("beyond_cores", "fired", message, "Profile on that machine to be sure.")
    if query.target and not any(candidate.meets_target for candidate in eligible):
        yield Finding("target", "fired", explain_missed_target(search, fastest, query.target))
    elif query.target and not best.meets_target:
        rate, other = format_number(best.samples_per_s), choice.rivals[0].strategy_id
        message = f"{other} would reach the target, but is not surely 10% over {rate} samples/s."
        yield Finding("target", "fired", message)
