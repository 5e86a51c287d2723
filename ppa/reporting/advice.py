"""Printing advice, and the measurements of its profile, in the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import CACHES
from ppa.reporting import labels
from ppa.reporting.console import make_table, print_line
from ppa.reporting.summary import summarize_advice
from ppa.results.records import LINE_RULES
from ppa.results.run import Run
from ppa.tabular import Row
from ppa.units import format_number, format_size, format_time

_BAR_WIDTH = 12


def print_advice(out: Console, advice: Advice, measurements: bool = False) -> None:
    summary = summarize_advice(advice)
    print_line(out, summary.headline, "bold green")
    for line in summary.details:
        print_line(out, line)
    out.print("", _candidate_table(advice, summary.rows))
    if any(row.basis == "predicted" for row in summary.rows):
        print_line(out, "~ predicted; the rest are measured. Intervals are 90%.", "dim")
    for line in summary.exclusions:
        print_line(out, line, "dim")
    _print_rewrites(out, summary.rows)
    if measurements:
        _print_measurements(out, advice.run)
    if advice.run.line_report:
        print_line(out, f"\n{advice.run.line_report}")

    print_line(out)
    for line in summary.asides:
        print_line(out, line)
    for finding in advice.findings:
        if finding.status == "fired" and finding.rule not in LINE_RULES:
            print_line(out, f"! {finding.message} {finding.remedy or ''}".rstrip(), "yellow")
    print_line(out, f"\nFrom {advice.run.about.label}, assuming:", "dim")
    for assumption in advice.assumptions:
        print_line(out, f"  {assumption}", "dim")
    print_line(out, "\nNext:", "bold")
    for step in summary.next_steps:
        print_line(out, f"  {step}")


def _candidate_table(advice: Advice, rows: list[Candidate]) -> Table:
    fastest = max(row.samples_per_s for row in rows)
    score_header = {"time": "total time", "cost": "cost", "weights": "score"}.get(advice.objective)
    format_score = format_time if advice.objective == "time" else format_number

    def cells(row: Candidate) -> dict[str, object]:
        eighths = max(1, round(8 * _BAR_WIDTH * row.samples_per_s / fastest))
        bar = "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()
        found = {
            "  split": f"{'>' if row is advice.best else ' '} {labels.candidate_label(row)}",
            "samples/s": labels.format_throughput(row.samples_per_s, row.basis == "predicted"),
            "": Text(bar, "green" if row is advice.best else "cyan"),
            "interval": labels.format_interval(row.low, row.high),
            **({"cores": row.workers} if advice.question.target else {}),
            "limit": row.bottleneck,
            "stored": format_size(row.bytes_total) if row.bytes_total else "-",
            "build": format_time(row.build_s) if row.bytes_total else "-",
        }
        if score_header:
            found[score_header] = "" if row.score is None else format_score(row.score)
        return found

    headers = list(cells(rows[0]))
    numbers = set(headers) - {"  split", "", "limit"}
    return make_table(headers, (list(cells(row).values()) for row in rows), right=numbers)


def _print_rewrites(out: Console, rows: list[Candidate]) -> None:
    lossy = [row for row in rows if row.rewrites and row.worst_error is not None]
    exact = [row for row in rows if row.eligible and not row.rewrites]
    if not (lossy and exact):
        return
    fastest = max(exact, key=lambda row: row.samples_per_s)
    title = f'Inexact rewrites, against "{labels.candidate_label(fastest)}" and the exact output:'
    print_line(out, f"\n{title}", "bold")
    cells = []
    for it in lossy:
        speedup = f"{it.ratio_to(fastest).value:.2f}×"
        cells.append((labels.candidate_label(it), speedup, labels.describe_inexactness(it)))
    out.print(make_table(["split", "speed", "distance"], cells, right=["speed"]))


def _print_measurements(out: Console, run: Run) -> None:
    print_line(out, "\nEach stage, for one sample on one core:", "bold")
    stages = [
        (s.stage, s.kind, format_number(s.cpu_us), format_size(s.bytes_out), s.output)
        for s in run.stages
    ]
    out.print(make_table(["stage", "kind", "µs", "size", "output"], stages, right=["µs", "size"]))

    title = "Samples a second as timed, and what each kind of work alone would allow:"
    print_line(out, f"\n{title}", "bold")
    caches = [cache for cache in CACHES if any(row["cache"] == cache for row in run.strategies)]
    ordinal = {cost["split"]: cost["ordinal"] for cost in run.costs}

    def order(row: Row) -> tuple[object, ...]:
        return ordinal.get(row["split"], 0), row["rewrites"], row["codec"] != "none", row["workers"]

    timed: dict[str, dict[str, Row]] = {}
    for row in sorted(run.strategies, key=order):
        timed.setdefault(row["strategy_id"], {})[row["cache"]] = row
    rows, kinds = [], ("decode", "transform", "augment")
    for strategy_id, by_cache in timed.items():
        coldest = next(by_cache[cache] for cache in caches if cache in by_cache)
        work = by_cache.get("warm", coldest)
        rates = [by_cache.get(cache, {}).get("samples_per_s") for cache in caches]
        rates += [coldest["storage_per_s"], *(work[f"{kind}_per_s"] for kind in kinds)]
        rows.append([strategy_id, *("-" if it is None else format_number(it) for it in rates)])
    headers = [*caches, "storage", *kinds]
    out.print(make_table(["strategy", *headers], rows, right=headers))
