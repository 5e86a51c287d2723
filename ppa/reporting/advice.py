"""Printing advice in the terminal: on one screen, or with all of its profile's measurements."""

import shlex

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppa.advice.advice import Advice, advise
from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery
from ppa.errors import InputError
from ppa.flags import flag_name
from ppa.pipeline.strategy import CACHES
from ppa.reporting import labels
from ppa.reporting.console import WIDTH, capture_text, make_table, print_line
from ppa.reporting.screen import SCREEN_LINES, Part, fit_to_screen, print_parts, shortened
from ppa.reporting.summary import AdviceSummary, summarize_advice
from ppa.results.database import db_flag
from ppa.results.records import LINE_RULES, SPLIT_CHANGE, Finding
from ppa.results.run import Run
from ppa.tabular import Row
from ppa.units import format_count, format_number, format_rate, format_size, format_time
from ppa.wording import audience

_BAR_WIDTH, _FEWEST_REMEDIES = 12, 3
_ON_THE_TIMING = {"undecided": 2, "beyond_cores": 2, "risky_codec": 4, "sample_size": 4}
_ON_THE_TIMING |= {"noise": 4, "budget": 4, "cold_cache": 4, "warm_cache": 4}
"""The ranks of the rules that only qualify the figures. Any other that fires is always shown."""


def describe_advice(advice: Advice, verbose: bool = False) -> str:
    """What `print_advice` prints, as plain text."""
    return capture_text(print_advice, advice, verbose)


def print_run(out: Console, run: Run) -> None:
    """Print a profile's advice for the machine that it ran on, or why it has none."""
    try:
        print_advice(out, advise(run, AdviceQuery()))
    except InputError as error:
        print_line(out, error)


def print_candidate(out: Console, it: Candidate) -> None:
    rate = "not timed"
    if it.basis != "untimed":
        interval = labels.format_interval(it.low, it.high)
        rate = f"{format_number(it.samples_per_s)} samples/s, {it.basis} ({interval})"
    cost = f"{format_size(it.bytes_total)}, and takes about {format_time(it.build_s)} to build"
    stored = f"It stores {cost}." if it.stores else "It stores nothing."
    print_line(out, f"{labels.candidate_label(it)}: {rate}. {stored}")


def print_advice(out: Console, advice: Advice, verbose: bool = False, lines_after: int = 0) -> None:
    """Print it all, or as much as leaves room on a screen for `lines_after` of the caller's."""
    summary = summarize_advice(advice)
    if verbose:
        _print_everything(out, advice, summary)
    else:
        print_parts(out, _screen(advice, summary, SCREEN_LINES - lines_after))


def _warnings(advice: Advice) -> list[Finding]:
    return [it for it in advice.findings if it.status == "fired" and it.rule not in LINE_RULES]


def _screen(advice: Advice, summary: AdviceSummary, most_lines: int) -> list[Part]:
    """The default output. A part's rank says how soon it gets room, and 0 that it always does."""
    slow, action, gain = summary.lead
    parts = [
        Part([[slow]], 0, "bold"),
        Part([[action]], 0, "bold green"),
        Part([[gain]], 0, "bold"),
    ]
    always = bool(advice.best.rewrites) + bool(advice.confirmation)
    for number, line in enumerate(summary.details):
        parts.append(Part([[it] for it in shortened(line)], 0 if number < always else 2))
    if rows := summary.remedies:
        counts = range(len(rows), min(len(rows), _FEWEST_REMEDIES) - 1, -1)
        parts.append(Part([["", _remedy_table(summary, count)] for count in counts], 3))
    parts.append(Part([["", _candidate_table(advice, summary.rows)]], 6))
    parts += _line_parts(advice.run)
    parts += [Part([[it]], 7) for it in summary.asides if not it.startswith("No mix")]
    doubts = []
    for it in _warnings(advice):
        forms = [[line] for line in shortened(f"! {it.message}", it.remedy or "")]
        parts.append(Part(forms, _ON_THE_TIMING.get(it.rule, 0), "yellow"))
        doubts += parts[-1:] if it.rule in _ON_THE_TIMING else []
    # The footer counts the warnings that find no room, so room is kept for it at its longest.
    setting = shortened(_describe_setting(advice))[-1]
    footer = Part([[setting, _describe_rest(advice, len(doubts))]], 0)
    steps = Part([["Next:", *(f"  {step}" for step in summary.next_steps)]], 0)
    fitted = fit_to_screen([*parts, footer, steps], most_lines)
    unseen = sum(not fitted[number].forms for number, it in enumerate(parts) if it in doubts)
    fitted[-2] = Part([[setting, _describe_rest(advice, unseen)]], 0, "dim")
    return fitted


def _line_parts(run: Run) -> list[Part]:
    """The dataset's costly lines, and the change that lets it split: whole, or else in brief."""
    parts = []
    for it in run.findings:
        if it.rule == SPLIT_CHANGE and it.remedy:
            brief = f"! {it.message.partition('. ')[0]}. The rest has a change that lets it split."
            parts.append(Part([[f"! {it.message}", it.remedy], [brief]], 0, "yellow", grows_at=3))
        elif it.rule == SPLIT_CHANGE:
            parts.append(Part([[line] for line in shortened(f"! {it.message}")], 0, "yellow"))
        elif it.rule in LINE_RULES and it.status == "passed" and "\n" in it.message:
            parts.append(Part([["", it.message]], 1))
    return parts


def _describe_setting(advice: Advice) -> str:
    setting, about = advice.setting, advice.run.about
    given = [format_count(setting.cpus, "core"), format_count(setting.source_samples, about.noun)]
    if setting.store.bytes_per_s < float("inf"):
        given.append(f"a disk of {format_rate(setting.store.bytes_per_s)}")
    given.append(f"{format_size(setting.ram_bytes)} of RAM" if setting.ram_bytes else "cold reads")
    key = "Rates count windows" if about.sampled_documents else "~ marks an estimate"
    return f"For {labels.format_list(given)}. {key}."


def _describe_rest(advice: Advice, unseen: int) -> str:
    """How to see all that was left out. It takes one line, unless the file's path is long."""
    more = f", with {format_count(unseen, 'more warning')}" if unseen else ""
    is_plain = advice.question == AdviceQuery()
    how = f"{'ppa.recommend(run)' if is_plain else 'advice'}.describe(verbose=True)"
    if audience.on_command_line:
        how = "add " + flag_name("verbose")
        if is_plain:  # so that nobody profiles again for it
            how = shlex.join(
                [
                    "ppa",
                    "recommend",
                    advice.run.run_id,
                    *db_flag(advice.run.db),
                    flag_name("verbose"),
                ]
            )
    full = f"The rest of {advice.run.about.label}{more}: {how}"
    return full if len(full) <= WIDTH else f"The rest{more}: {how}"


def _remedy_table(summary: AdviceSummary, count: int) -> Table:
    headers = ["  each remedy alone", "gain", "90% interval", "samples/s", "costs"]
    rows = summary.remedies[:count]
    rows[-1:] = [it for it in summary.remedies[count:] if it.advised] or rows[-1:]
    cells = (
        (f"{'>' if it.advised else ' '} {it.label}", it.gain, it.interval, it.rate, it.cost)
        for it in rows
    )
    return _without_rule(make_table(headers, cells, right=headers[1:4]))


def _without_rule(table: Table) -> Table:
    table.box, table.header_style, table.collapse_padding = None, "bold underline", False
    return table


def _print_everything(out: Console, advice: Advice, summary: AdviceSummary) -> None:
    for line, style in zip(summary.lead, ("bold", "bold green", "bold"), strict=True):
        print_line(out, line, style)
    for line in summary.details:
        print_line(out, line)
    if summary.remedies:
        out.print("", _remedy_table(summary, len(summary.remedies)))
    out.print("", _candidate_table(advice, summary.rows))
    print_line(out, "~ is an estimate; the rest are measured. Intervals are 90%.", "dim")
    for line in summary.exclusions:
        print_line(out, line, "dim")
    _print_rewrites(out, summary.rows)
    _print_measurements(out, advice.run)
    if advice.run.line_report:
        print_line(out, f"\n{advice.run.line_report}")

    print_line(out)
    for line in summary.asides:
        print_line(out, line)
    for finding in _warnings(advice):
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
    values = (list(cells(row).values()) for row in rows)
    return _without_rule(make_table(headers, values, right=numbers))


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
    if run.original_stages:
        print_line(out, "\nYour DataLoader's own work, for one sample on one core:", "bold")
        total = sum(it.cpu_us for it in run.original_stages) or 1
        own = [
            (it.stage, it.kind, format_number(it.cpu_us), f"{it.cpu_us / total:.0%}")
            for it in run.original_stages
        ]
        out.print(make_table(["stage", "kind", "µs", "share"], own, right=["µs", "share"]))
    each = "packed window" if run.about.sampled_documents else "sample"
    print_line(out, f"\nEach of ppa's stages, unfused, for one {each} on one core:", "bold")
    stages = [
        (s.stage, s.kind, format_number(s.cpu_us), format_size(s.bytes_out), s.output)
        for s in run.stages
    ]
    stages += [(s.stage, s.kind, format_number(s.cpu_us), "", "a batch") for s in run.batch_stages]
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
