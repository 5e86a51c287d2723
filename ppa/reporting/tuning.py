"""The three lines that `ppa.tune` prints: what was slow, what it did, and the gain."""

from ppa.pipeline.strategy import NONE, PACKED, Strategy
from ppa.tuning.decisions import MIN_GAIN, TuningDecision
from ppa.tuning.tuner import TuneOutcome
from ppa.units import format_count, format_number, format_size, format_time

_LEAST_SHARE, _MOST_STAGES = 0.05, 3


def describe_tuning(outcome: TuneOutcome) -> list[str]:
    decision = outcome.decision
    slow, gain = (_slow(decision), _gain(decision)) if decision else ("not measured",) * 2
    did = _kept_original(outcome) if outcome.loader is None else _replaced_original(outcome)
    lines = f"Slow: {slow}", f"{did}{_limits(outcome)}", f"Gain: {gain}"
    return [f"ppa: {line}" if line.endswith((".", "…")) else f"ppa: {line}." for line in lines]


def _slow(decision: TuningDecision) -> str:
    shares = sorted(decision.stage_shares.items(), key=lambda it: -it[1])[:_MOST_STAGES]
    listed = (f"{it} {share:.0%}" for it, share in shares if share >= _LEAST_SHARE)
    said = f"{', '.join(listed) or 'no one stage takes much'} of a sample's CPU time"
    return f"{said}. {decision.slowest_line}" if decision.slowest_line else said


def _contents(strategy: Strategy) -> str:
    held = "the samples as they are read"
    if strategy.split != PACKED:
        held = f"the output of {strategy.split}"
    return held if strategy.codec == "none" else f"{held}, with {strategy.codec}"


def _kept_original(outcome: TuneOutcome) -> str:
    if outcome.reason or not outcome.decision:
        return f"Kept your DataLoader, since {outcome.reason}"
    if outcome.decision.obstacle:
        return "Kept your DataLoader"
    surely = "surely " if outcome.decision.gain.ratio.value >= MIN_GAIN else ""
    return f"Kept your DataLoader, since nothing is {surely}{MIN_GAIN - 1:.0%} faster"


def _replaced_original(outcome: TuneOutcome) -> str:
    store, decision = outcome.store, outcome.decision
    if not (store and decision):
        return "Using ppa's loader with no store" + (
            f", since {why}" if (why := outcome.reason) else ""
        )
    place = f"{store.path} ({format_size(store.total_bytes)})"
    took = "" if outcome.action == "reused" else f" in {format_time(outcome.build_s)}"
    return (
        f"{outcome.action.capitalize()} {place}{took}, which holds {_contents(decision.strategy)}"
    )


def _limits(outcome: TuneOutcome) -> str:
    decision, said = outcome.decision, ""
    if decision and decision.obstacle:
        said += f". No store could be built: {decision.obstacle}"
    elif decision and decision.wanted_bytes:
        said += f". There is no room for a faster store of {format_size(decision.wanted_bytes)}"
    if outcome.kept:
        said += f". {outcome.kept.path} stays, since it is in use or has samples that these lack"
    return said


def _gain(decision: TuningDecision) -> str:
    gain, (ratio, low, high) = decision.gain, decision.gain.ratio
    basis = (
        f"measured ({format_number(low)}–{format_number(high)})"
        if gain.basis == "measured"
        else "predicted"
    )
    rates = f"{format_number(gain.samples_per_s)} samples/s"
    if decision.keeps_original and decision.strategy.split != NONE:
        rates += f" from a store of {_contents(decision.strategy)}"
    own = f"your DataLoader with {format_count(decision.conditions.num_workers, 'worker')}"
    against = f"{format_number(gain.original_samples_per_s)} from {own}"
    would = "ppa would give " if decision.keeps_original else ""
    return f"{format_number(ratio)}×, {basis}: {would}{rates}, against {against}"
