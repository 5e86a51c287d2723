"""Advice and profiles in the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import CACHES
from ppa.reporting.console import make_table, print_line
from ppa.reporting.summary import (
    candidate_label,
    describe_inexactness,
    format_interval,
    summarize_advice,
)
from ppa.results.run import Run
from ppa.units import format_number, format_size, format_time

_BAR_WIDTH = 12


def print_advice(out: Console, advice: Advice, *, measurements: bool = False) -> None:
    summary, about = summarize_advice(advice), advice.run.about
    print_line(out, summary.headline, "bold green")
    for line in summary.details:
        print_line(out, line)
    out.print("", _candidates(advice, summary.rows))
    if any(row.basis == "predicted" for row in summary.rows):
        print_line(out, "~ predicted; the rest are measured. Intervals are 90%.", "dim")
    for line in summary.exclusions:
        print_line(out, line, "dim")
    _print_rewrites(out, summary.rows)
    if measurements:
        _print_measurements(out, advice.run)

    print_line(out)
    for line in summary.asides:
        print_line(out, line)
    for finding in advice.findings:
        if finding.status == "fired":
            print_line(out, f"! {finding.message} {finding.remedy or ''}".rstrip(), "yellow")
    status = "" if about.status == "finished" else f", {about.status}"
    print_line(out, f"\nFrom run {about.run_id} ({about.name}{status}), assuming:", "dim")
    for assumption in advice.assumptions:
        print_line(out, f"  {assumption}", "dim")
    print_line(out, "\nNext:", "bold")
    for step in summary.next_steps:
        print_line(out, f"  {step}")


def _candidates(advice: Advice, rows: list[Candidate]) -> Table:
    fastest = max(row.samples_per_s for row in rows)
    scored = {"time": "total time", "cost": "cost", "weights": "score"}.get(advice.objective)

    def cells(row: Candidate) -> list[object]:
        eighths = max(1, round(8 * _BAR_WIDTH * row.samples_per_s / fastest))
        bar = "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()
        score = (
            ""
            if row.score is None
            else (format_time if advice.objective == "time" else format_number)(row.score)
        )
        return [
            f"{'>' if row is advice.best else ' '} {candidate_label(row)}",
            ("~" if row.basis == "predicted" else "") + format_number(row.samples_per_s),
            Text(bar, "green" if row is advice.best else "cyan"),
            format_interval(row.low, row.high),
            *([row.workers] if advice.question.target else []),
            row.bottleneck,
            format_size(row.bytes_total) if row.bytes_total else "-",
            format_time(row.build_s) if row.bytes_total else "-",
            *([score] if scored else []),
        ]

    headers = [
        "  split",
        "samples/s",
        "",
        "interval",
        *(["cores"] if advice.question.target else []),
        "limit",
        "stored",
        "build",
    ]
    numbers = ("samples/s", "interval", "cores", "stored", "build", scored or "")
    return make_table(
        [*headers, *([scored] if scored else [])], map(cells, rows), right=filter(None, numbers)
    )


def _print_rewrites(out: Console, rows: list[Candidate]) -> None:
    lossy = [row for row in rows if row.rewrites and row.worst_error is not None]
    exact = [row for row in rows if row.eligible and not row.rewrites]
    if not (lossy and exact):
        return
    fastest = max(exact, key=lambda row: row.samples_per_s)
    print_line(
        out,
        f'\nInexact rewrites, against "{candidate_label(fastest)}" and the exact output:',
        "bold",
    )
    cells = [
        (candidate_label(it), f"{it.ratio_to(fastest).value:.2f}×", describe_inexactness(it))
        for it in lossy
    ]
    out.print(make_table(["split", "speed", "distance"], cells, right=["speed"]))


def _rate(value: float | None) -> str:
    return "-" if value is None else format_number(value)


def _print_measurements(out: Console, run: Run) -> None:
    print_line(out, "\nEach stage, for one sample on one core:", "bold")
    stages = [
        (s.stage, s.kind, format_number(s.cpu_us), format_size(s.bytes_out), s.output)
        for s in run.stages
    ]
    out.print(make_table(["stage", "kind", "µs", "size", "output"], stages, right=["µs", "size"]))

    print_line(
        out, "\nSamples a second as timed, and what each kind of work alone would allow:", "bold"
    )
    caches = [cache for cache in CACHES if any(row["cache"] == cache for row in run.strategies)]
    ordinal = {cost["split"]: cost["ordinal"] for cost in run.costs}
    timed: dict[str, dict[str, dict[str, float | None]]] = {}
    for row in sorted(
        run.strategies,
        key=lambda row: (
            ordinal.get(row["split"], 0),
            row["rewrites"],
            row["codec"] != "none",
            row["workers"],
        ),
    ):
        timed.setdefault(row["strategy_id"], {})[row["cache"]] = row
    rows = []
    for strategy_id, by_cache in timed.items():
        coldest = next(by_cache[cache] for cache in caches if cache in by_cache)
        work = by_cache.get("warm", coldest)
        rates = [by_cache.get(cache, {}).get("samples_per_s") for cache in caches]
        apart = [
            coldest["storage_per_s"],
            *(work[f"{kind}_per_s"] for kind in ("decode", "transform", "augment")),
        ]
        rows.append([strategy_id, *map(_rate, rates + apart)])
    headers = [*caches, "storage", "decode", "transform", "augment"]
    out.print(make_table(["strategy", *headers], rows, right=headers))
