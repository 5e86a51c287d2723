"""Printing the result of `ppa compare` in the terminal."""

import json
import statistics
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from ppa.advice.comparison import FASTEST, SPLIT, STAGE, Comparison, SpeedChange
from ppa.reporting.console import make_table, print_line
from ppa.units import format_count, format_number, format_size

_STYLES = {"faster": "green", "slower": "red", "unclear": "dim"}
_NAMED_STAGES = 3


def format_config_value(value: Any) -> str:
    """Text for the value of a spec's key or a profile's option."""
    if isinstance(value, list) and value and all(isinstance(it, str | int) for it in value):
        return ", ".join(map(str, value))
    if value is None or isinstance(value, str):
        return value or "-"
    return json.dumps(value, ensure_ascii=False)


def _ratio_cells(change: SpeedChange) -> list[object]:
    if change.ratio is None:
        return ["", "", Text("only in A" if change.b is None else "only in B", "dim")]
    verdict = Text(change.verdict + (", fails" if change.fails else ""), _STYLES[change.verdict])
    return [f"{change.ratio:.2f}×", f"{change.low:.2f}–{change.high:.2f}", verdict]


def _format_us(samples_per_s: float | None) -> str:
    return format_number(1e6 / samples_per_s) if samples_per_s else "-"


def _sizes(change: SpeedChange) -> str:
    sizes = (format_size(it) for it in (change.a_bytes, change.b_bytes) if it is not None)
    return " → ".join(dict.fromkeys(sizes))


def _headline(change: SpeedChange) -> str:
    verdicts = {"faster": "B is faster", "slower": "B is slower", "unclear": "No sure change"}
    detail = f"{change.low:.2f}–{change.high:.2f}; {change.name}"
    best = f"its best is {change.ratio:.2f}× as fast as A's ({detail})"
    return f"{verdicts[change.verdict]}, {change.cache}: {best}."


def _slow_down(stage: SpeedChange) -> str:
    if stage.a is None:
        return f"{stage.name} is new, and takes {_format_us(stage.b)} µs a sample"
    text = f"{stage.name} went from {_format_us(stage.a)} to {_format_us(stage.b)} µs a sample"
    is_waiting = (stage.added_wait_us or 0) > stage.added_us / 2
    return f"{text}, mostly by waiting" if is_waiting else text


def _cause(comparison: Comparison) -> str | None:
    """The stages that account for most of the added time, in a sentence."""
    if not (stages := comparison.slowed_stages[:_NAMED_STAGES]):
        return None
    named = (it for it in stages if it.added_us >= stages[0].added_us / 5)
    return f"The stage {'; the stage '.join(map(_slow_down, named))}."


def _machine_notes(comparison: Comparison) -> Iterator[str]:
    machine = comparison.machine
    if not any(it.kind == SPLIT for it in comparison.changes):
        yield (
            "The runs timed no fixed samples in common, so only wall time is compared. For a finer "
            "comparison, profile both afresh: the same data and seed, for 10 s or more."
        )
    elif machine.same_reference:
        yield (
            f"B's cores ran a reference workload {machine.reference_speed:.2f}× as fast as A's. "
            "The times on one core are corrected for that."
        )
    else:
        yield "The runs differ in CPU, Python or zlib, so no time is corrected for a core's speed."
    if max(machine.crowding) >= 0.1:
        yield "Other programs took {:.0%} of the cores in A, and {:.0%} in B.".format(
            *machine.crowding
        )


def print_comparison(out: Console, comparison: Comparison) -> None:
    changes = comparison.changes
    for change in changes:
        if change.kind == FASTEST and change.ratio is not None:
            print_line(out, _headline(change), "bold")
    is_slower = any(it.verdict == "slower" for it in changes if it.kind != STAGE)
    if is_slower and (cause := _cause(comparison)):
        print_line(out, cause, "bold")
    for letter, run in (("A", comparison.a.about), ("B", comparison.b.about)):
        print_line(out, f"{letter}: {run.label}, {run.started_at[:16]} UTC, {run.host}", "dim")

    if changed := comparison.differences:
        print_line(out, "\nWhat changed:", "bold")
        cells = [(it.section, it.key, *map(format_config_value, (it.a, it.b))) for it in changed]
        out.print(make_table(["", "", "A", "B"], cells))
    else:
        same = "The spec, the data's size, the machine, the versions and the options match."
        print_line(out, f"\n{same}")

    numbers = ["A", "B", "B's speed", "interval"]
    print_line(out, "\nEach stage, in µs for one sample on one core:", "bold")
    rows = [
        [it.name, _format_us(it.a), _format_us(it.b), *_ratio_cells(it), _sizes(it)]
        for it in changes
        if it.kind == STAGE
    ]
    out.print(make_table(["stage", *numbers, "", "output"], rows, right=numbers))

    if splits := [it for it in changes if it.kind == SPLIT]:
        print_line(out, "\nLoading from each split, in µs for one sample on one core:", "bold")
        rows = [[it.name, _format_us(it.a), _format_us(it.b), *_ratio_cells(it)] for it in splits]
        out.print(make_table(["split", *numbers, ""], rows, right=numbers))

    timed = [it for it in changes if it.kind == "strategy"]
    if shared := [it for it in timed if it.ratio is not None]:
        print_line(out, "\nEach strategy, in samples a second:", "bold")
        rows = [
            [it.name, it.cache, *(format_number(x or 0) for x in (it.a, it.b)), *_ratio_cells(it)]
            for it in shared
        ]
        out.print(make_table(["strategy", "cache", *numbers, ""], rows, right=numbers))
    if alone := len(timed) - len(shared):
        print_line(out, f"Left out: {format_count(alone, 'timing')} that only one run made.", "dim")
    print_line(out, "Intervals are 90%, and allow for drift between runs.", "dim")
    for note in _machine_notes(comparison):
        print_line(out, note, "dim")
    if comparison.fail_below:
        _print_gate(out, comparison)


def _print_gate(out: Console, comparison: Comparison) -> None:
    threshold = comparison.fail_below or 0
    gated = [it for it in comparison.changes if it.fails_under]

    def names(changes: list[SpeedChange]) -> str:
        named = (f"{it.name}, {it.cache or 'on one core'}" for it in changes)
        return "; ".join(dict.fromkeys(named))

    if failing := [it for it in gated if it.fails]:
        print_line(out, f"\nFailed: below {threshold:g}× are {names(failing)}.", "bold red")
        elsewhere = "No stage alone is surely slower: look at reads, locks, the GIL and versions."
        print_line(out, _cause(comparison) or elsewhere)
        return
    print_line(out, f"\nPassed: nothing is surely below {threshold:g}×.", "bold green")
    if doubtful := [it for it in gated if it.high and it.high < threshold]:
        print_line(out, f"These may be: {names(doubtful)}.", "yellow")
    limits = [
        f"a {kind} fails only when it is timed under about {statistics.median(own):.2f}×"
        for kind in (SPLIT, "strategy")
        if (own := [it.fails_under or 0 for it in gated if (it.kind == SPLIT) == (kind == SPLIT)])
    ]
    remedy = "A quieter machine or a larger --budget tightens that."
    print_line(out, f"With these runs' noise, {', and '.join(limits)}. {remedy}")
