"""The summary of a watched or traced job, for the terminal and the HTML report."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console

from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.reporting.console import make_console, make_table, print_line
from ppa.results.database import db_flag, relative_to_cwd
from ppa.tabular import Row
from ppa.units import format_count, format_duration, format_number, format_rate, format_size
from ppa.wording import spell_command

_STEPS = {"train": "training step", "eval": "evaluation step", "load": "step"}
_FORMATTERS = {"%": "{:.0f}%".format, "B": format_size, "B/s": format_rate}
_SPREAD = ("min", "median", "p95", "max")
_GPU = ("compute", "exposed_comm", "exposed_copy", "idle", "total", "hidden_comm")
_IDLE = {
    "idle_data": "for data",
    "idle_sync": "after a sync",
    "idle_host": "for the host",
    "idle_queued": "though queued",
}
_LONGEST_NAME = 80
_LEAST_WAIT, _LEAST_STACKS, _LEAST_SHARE = 0.05, 20, 0.02


@dataclass(frozen=True)
class JobTable:
    """A titled table of text about a training job, such as its time by phase."""

    title: str
    headers: Sequence[str]
    rows: list[list[str]]
    instead: str = ""
    """What to say if it has no rows. Without that, it is left out."""
    labels: int = 1
    """How many of the first columns hold no numbers."""


@dataclass(frozen=True)
class JobSummary:
    """The text and tables of a job's summary, before they are rendered."""

    headline: str
    causes: list[str]
    """What the loader spends its time in, and why the rate with no wait is only predicted."""
    details: list[str]
    tables: list[JobTable]
    past_alerts: list[str]
    """Rules that fired for a while, and not for the job as a whole."""
    next_steps: list[str]


def _headline(job: Diagnosis) -> str:
    if job.traces and not job.pace:
        return "No step is marked. Call the profiler's step() after each."
    if not (pace := job.pace):
        return "Too few steps were seen." if job.ranks else "No PyTorch step was seen."
    if pace.data_share is None or pace.step_s_without_input_wait is None:
        return f"A step takes {format_duration(pace.step_s)}. No loader's batches were seen."
    waits = f"{_STEPS[pace.mode].capitalize()}s wait for data {pace.data_share:.0%} of the time."
    interval = pace.interval_without_input_wait
    if pace.samples_per_s and pace.samples_per_s_without_input_wait:
        now, free = map(format_number, (pace.samples_per_s, pace.samples_per_s_without_input_wait))
        how = f"measured, {'–'.join(map(format_number, interval))}" if interval else "predicted"
        rates = f"{now} samples a second, and would take {free} with no wait ({how})"
        return f"{waits} The job takes {rates}."
    now, free = map(format_duration, (pace.step_s, pace.step_s_without_input_wait))
    how = "measured" if interval else "predicted"
    return f"{waits} A step takes {now}, and would take {free} with no wait ({how})."


def _loader_profile(job: Diagnosis) -> list[Row]:
    """The rows worth showing: of a job that waits, and with enough stacks behind them."""
    if not job.pace or (job.pace.data_share or 0) < _LEAST_WAIT:
        return []
    rows = (it for it in job.loader_profile if it["of_stacks"] >= _LEAST_STACKS)
    modes = {it["mode"] for it in job.phases}
    return [it for it in rows if it["share"] >= _LEAST_SHARE and it["mode"] in modes]


def _place(row: Row) -> str:
    return f"{relative_to_cwd(row['file'])}:{row['line']}" if row["file"] else ""


def _causes(job: Diagnosis) -> list[str]:
    if job.traces or not (pace := job.pace) or (pace.data_share or 0) < _LEAST_WAIT:
        return []
    lines, slowest = [], [it for it in _loader_profile(job) if it["mode"] == pace.mode][:4]
    if slowest:
        names = (" at ".join(filter(None, (it["stage"], _place(it)))) for it in slowest)
        shares = (f"{name} {it['share']:.0%}" for name, it in zip(names, slowest, strict=True))
        lines.append(f"The loader's time goes to: {', '.join(shares)}.")
    reason = next(filter(None, (it["no_pause_reason"] for it in job.ranks)), None)
    if reason and not pace.interval_without_input_wait:
        lines.append(f"The rate with no wait is not measured: {reason}.")
    return lines


def _details(job: Diagnosis) -> list[str]:
    about, pace, ranks = job.about, job.pace, len({rank["rank"] for rank in job.ranks})
    steps = f"{format_count(pace.steps, f'steady {_STEPS[pace.mode]}')} " if pace else ""
    steps += f"on {format_count(ranks, 'rank')} " if ranks > 1 else ""
    took = format_duration(about.elapsed_s)
    lines = [f"Run {job.run_id} of {about.name}, {about.status}: {steps}in {took}."]
    if job.unseen_ranks:
        remedy = "" if job.traces else " `ppa merge` joins nodes' runs."
        lines.append(f"It lacks {format_count(job.unseen_ranks, 'rank')}.{remedy}")
    if job.straggler is not None:
        lines.append(f"Rank {job.straggler} is the straggler: it waits the least for the others.")
    if job.traces and job.pace and not job.pace.samples_per_s:
        lines.append("Give --batch-size for the input rate that it needs.")
    if not job.ranks:
        lines.append("Python's -E, -I and -S options, and a new PYTHONPATH, keep the hooks out.")
    return lines


def _ms(row: Row, *names: str) -> list[str]:
    """The row's times as milliseconds, whether its columns end in `_ms` or `_s`."""
    values = (
        row[f"{it}_ms"] if f"{it}_ms" in row else row[f"{it}_s"] and 1000 * row[f"{it}_s"]
        for it in names
    )
    return ["-" if value is None else f"{value:,.1f}" for value in values]


def _name_and_calls(row: Row, name: str) -> list[str]:
    text = row[name] if len(row[name]) <= _LONGEST_NAME else f"{row[name][: _LONGEST_NAME - 1]}…"
    return [text, format_number(row["calls"])]


def _trace_tables(job: Diagnosis) -> list[JobTable]:
    gpus = [row for row in job.traces if row["total_ms"] is not None]
    replays = [
        [row["scenario"], *_ms(row, "step"), f"{job.replays[0]['step_ms'] / row['step_ms']:.2f}×"]
        for row in job.replays
        if row["step_ms"]
    ]
    kernels = [[*_name_and_calls(row, "kernel"), *_ms(row, "gpu")] for row in job.kernels]
    overheads = [
        [*_name_and_calls(row, "kind"), format_number(row["mean_us"]), *_ms(row, "host")]
        for row in job.overheads
    ]
    busy, idle = ([[str(row["rank"]), *_ms(row, *it)] for row in gpus] for it in (_GPU, _IDLE))
    unmarked = "no step is marked"
    return [
        JobTable("Replayed, in ms a step", ["scenario", "step", "speed"], replays, unmarked),
        JobTable("The GPU's time, in ms", ["rank", *_GPU], busy),
        JobTable("Why it was idle, in ms", ["rank", *_IDLE.values()], idle),
        JobTable("Time by kernel, in ms a step", ["kernel", "calls", "gpu"], kernels),
        JobTable("Host overheads in a step", ["kind", "calls", "each, µs", "all, ms"], overheads),
    ]


def _tables(job: Diagnosis) -> list[JobTable]:
    phases = [
        [row["mode"], str(row["rank"]), f"{row['steps']:,}", *_ms(row, "wall", *PHASES)]
        for row in job.phases
    ]
    devices = ["cpu", "gpu"] if any(row["gpu_s"] for row in job.operators) else ["cpu"]
    operators = [[*_name_and_calls(row, "operator"), *_ms(row, *devices)] for row in job.operators]
    system = [
        [row["node"], row["metric"], *(_FORMATTERS[row["unit"]](row[name]) for name in _SPREAD)]
        for row in job.system
    ]
    loading = [
        [row["mode"], row["stage"], _place(row), row["innermost"], f"{row['share']:.0%}"]
        for row in _loader_profile(job)
    ]
    by_stage = ["mode", "transform or function", "your line", "mostly in", "share"]
    by_phase = ["mode", "rank", "steps", "step", *PHASES]
    by_operator = ["operator", "calls", *devices]
    unprofiled = "" if job.traces else "not taken; --operators 5 profiles five steps"
    unread = "" if job.traces else "no reading was taken"
    tables = [
        JobTable("Time by phase, in ms a step", by_phase, phases, "no steady step"),
        JobTable("The loader's time", by_stage, loading, labels=4),
        *(_trace_tables(job) if job.traces else ()),
        JobTable("Time by operator, in ms a step", by_operator, operators, unprofiled),
        JobTable("System use", ["node", "metric", *_SPREAD], system, unread, labels=2),
    ]
    return [table for table in tables if table.rows or table.instead]


def _next_steps(job: Diagnosis) -> list[str]:
    if not (commands := job.commands):
        return []
    keeps_up = any((f.rule, f.status) == ("input_bound", "passed") for f in job.findings)
    lines = ["# The input keeps up. To see how much it has to spare:"] if keeps_up else []
    if not (rank := job.ranks[0])["spec"]:
        which = f" ({rank['dataset']})" if rank["dataset"] else ""
        lines.append(f"# FUNCTION takes no arguments, and returns the dataset{which}.")
    profile, recommend = (spell_command(*shlex.split(it)) for it in commands)
    if keeps_up or job.traces or rank["gpus"]:
        return [*lines, profile, recommend]
    # A split that only just meets the target would take from the model the cores that it needs.
    shared = "# Follow that profile's advice. Only if the model has a GPU or cores of its own:"
    return [*lines, profile, shared, recommend]


def summarise_job(job: Diagnosis) -> JobSummary:
    fired = {finding.rule for finding in job.findings if finding.status == "fired"}
    past_alerts = [
        f"{alert['rule']} fired only for a while, at {format_duration(alert['at_s'])}: "
        + alert["message"]
        for alert in job.alerts
        if alert["rule"] not in fired
    ]
    lead = _headline(job), _causes(job), _details(job)
    return JobSummary(*lead, _tables(job), past_alerts, _next_steps(job))


def print_job(out: Console, job: Diagnosis) -> None:
    summary = summarise_job(job)
    print_line(out, f"\n{summary.headline}", "bold")
    for line in (*summary.causes, " ".join(summary.details)):
        print_line(out, line)
    for table in summary.tables:
        print_line(out, f"\n{table.title}:{'' if table.rows else f' {table.instead}.'}", "bold")
        if table.rows:
            out.print(make_table(table.headers, table.rows, right=table.headers[table.labels :]))
    print_line(out, "\nFindings:", "bold")
    for finding in job.findings:
        if finding.status == "fired" or finding.remedy:
            print_line(out, f"{finding.rule}: {finding.message} {finding.remedy or ''}", "yellow")
    for line in summary.past_alerts:
        print_line(out, line)
    for status, title in (("passed", "Passed"), ("not_applicable", "Not applicable")):
        if names := [finding.rule for finding in job.findings if finding.status == status]:
            print_line(out, f"{title}: {', '.join(names)}.")
    print_line(out, "\nNext:", "bold")
    for line in (*summary.next_steps, spell_command("ppa", "report", job.run_id, *db_flag(job.db))):
        print_line(out, f"  {line}")


def watch_printer(quiet: bool) -> Callable[[Diagnosis | str], None]:
    """A function that prints a watch's warnings and summary. Standard output is the job's."""

    def report(news: Diagnosis | str) -> None:
        if isinstance(news, str):
            print_line(make_console(stderr=True), f"ppa: {news}", "yellow")
        elif not quiet:
            print_job(make_console(stderr=True), news)

    return report
