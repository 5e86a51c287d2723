"""The summary tables of a watched or traced job, for the terminal and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.tabular import Row
from ppa.units import format_number, format_rate, format_size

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


def job_tables(job: Diagnosis) -> list[JobTable]:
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
    by_phase = ["mode", "rank", "steps", "step", *PHASES]
    by_operator = ["operator", "calls", *devices]
    unprofiled = "" if job.traces else "not taken; --operators 5 profiles five steps"
    unread = "" if job.traces else "no reading was taken"
    tables = [
        JobTable("Time by phase, in ms a step", by_phase, phases, "no steady step"),
        *(_trace_tables(job) if job.traces else ()),
        JobTable("Time by operator, in ms a step", by_operator, operators, unprofiled),
        JobTable("System use", ["node", "metric", *_SPREAD], system, unread, labels=2),
    ]
    return [table for table in tables if table.rows or table.instead]
