"""What is said of a watched job, in the terminal and on its page."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console

from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.reporting.console import make_console, make_table, print_line
from ppa.reporting.job_tables import JobTable, job_tables
from ppa.results.database import db_flag
from ppa.units import format_count, format_duration, format_number

_STEPS = {"train": "training step", "eval": "evaluation step", "load": "step"}


@dataclass(frozen=True)
class JobSummary:
    headline: str
    details: list[str]
    sheets: list[JobTable]
    passing: list[str]
    """Rules that fired for a while, and not for the job as a whole."""
    next_steps: list[str]


def _headline(it: Diagnosis) -> str:
    if it.traces and not it.pace:
        return "No step is marked. Call the profiler's step() after each."
    if not (pace := it.pace):
        return "Too few steps were seen." if it.ranks else "No PyTorch step was seen."
    if pace.data_share is None or pace.step_s_without_input_wait is None:
        return f"A step takes {format_duration(pace.step_s)}. No loader's batches were seen."
    said = f"{_STEPS[pace.mode].capitalize()}s wait for data {pace.data_share:.0%} of the time."
    if pace.samples_per_s and pace.samples_per_s_without_input_wait:
        now, free = map(format_number, (pace.samples_per_s, pace.samples_per_s_without_input_wait))
        return f"{said} The job takes {now} samples a second, and would take {free} with no wait."
    now, free = map(format_duration, (pace.step_s, pace.step_s_without_input_wait))
    return f"{said} A step takes {now}, and would take {free} with no wait."


def _details(it: Diagnosis) -> list[str]:
    about, ranks = it.about, len({rank["rank"] for rank in it.ranks})
    steps = f"{format_count(it.pace.steps, f'steady {_STEPS[it.pace.mode]}')} " if it.pace else ""
    steps += f"on {format_count(ranks, 'rank')} " if ranks > 1 else ""
    took = format_duration(about.elapsed_s)
    said = [f"Run {it.run_id} of {about.name}, {about.status}: {steps}in {took}."]
    if it.unseen_ranks:
        remedy = "" if it.traces else " `ppa merge` joins nodes' runs."
        said.append(f"It lacks {format_count(it.unseen_ranks, 'rank')}.{remedy}")
    if it.straggler is not None:
        said.append(f"Rank {it.straggler} is the straggler: it waits the least for the others.")
    if it.traces and it.pace and not it.pace.samples_per_s:
        said.append("Give --batch-size for the input rate that it needs.")
    if not it.ranks:
        said.append("Python's -E, -I and -S options, and a new PYTHONPATH, keep the hooks out.")
    return said


def _next_steps(it: Diagnosis) -> list[str]:
    if not (commands := it.commands):
        return []
    keeps_up = any((f.rule, f.status) == ("input_bound", "passed") for f in it.findings)
    said = ["# The input keeps up. To see how much it has to spare:"] * keeps_up
    if not (rank := it.ranks[0])["spec"]:
        which = f" ({rank['dataset']})" if rank["dataset"] else ""
        said.append(f"# FUNCTION takes no arguments, and returns the dataset{which}.")
    profile, recommend = commands
    if keeps_up or it.traces or rank["gpus"]:
        return [*said, profile, recommend]
    # A split that only just meets the target would take from the model the cores that it needs.
    shared = "# The model shares the loader's cores, so take that advice. Or with cores to spare:"
    return [*said, profile, shared, recommend]


def summarise_job(it: Diagnosis) -> JobSummary:
    fired = {finding.rule for finding in it.findings if finding.status == "fired"}
    passing = [
        f"{alert['rule']} fired only for a while, at {format_duration(alert['at_s'])}: "
        + alert["message"]
        for alert in it.alerts
        if alert["rule"] not in fired
    ]
    return JobSummary(_headline(it), _details(it), job_tables(it), passing, _next_steps(it))


def print_job(out: Console, it: Diagnosis) -> None:
    summary = summarise_job(it)
    print_line(out, f"\n{summary.headline}", "bold")
    print_line(out, " ".join(summary.details))
    for sheet in summary.sheets:
        print_line(out, f"\n{sheet.title}:{'' if sheet.rows else f' {sheet.instead}.'}", "bold")
        if sheet.rows:
            out.print(make_table(sheet.headers, sheet.rows, right=sheet.headers[sheet.labels :]))
    print_line(out, "\nFindings:", "bold")
    for finding in it.findings:
        if finding.status == "fired" or finding.remedy:
            print_line(out, f"{finding.rule}: {finding.message} {finding.remedy or ''}", "yellow")
    for line in summary.passing:
        print_line(out, line)
    for status, title in (("passed", "Passed"), ("not_applicable", "Not applicable")):
        if names := [finding.rule for finding in it.findings if finding.status == status]:
            print_line(out, f"{title}: {', '.join(names)}.")
    print_line(out, "\nNext:", "bold")
    for line in (*summary.next_steps, shlex.join(["ppa", "report", it.run_id, *db_flag(it.db)])):
        print_line(out, f"  {line}")


def watch_printer(quiet: bool) -> Callable[[Diagnosis | str], None]:
    """For a watch's troubles and its end. Standard output is the job's."""

    def tell(news: Diagnosis | str) -> None:
        if isinstance(news, str):
            print_line(make_console(stderr=True), f"ppa: {news}", "yellow")
        elif not quiet:
            print_job(make_console(stderr=True), news)

    return tell
