"""The tables of a watched or traced job, as text."""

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
    "idle_data": "for data", "idle_sync": "after a sync", "idle_host": "for the host",
    "idle_queued": "though queued",
}  # fmt: skip
_LONGEST_NAME = 80


@dataclass(frozen=True)
class JobTable:
    title: str
    headers: Sequence[str]
    rows: list[list[str]]
    instead: str = ""
    """What to say if it has no rows. Without that, it is left out."""
    labels: int = 1
    """How many of the first columns hold no numbers."""


def _ms(row: Row, *names: str) -> list[str]:
    values = (
        row[f"{it}_ms"] if f"{it}_ms" in row else row[f"{it}_s"] and 1000 * row[f"{it}_s"]
        for it in names
    )
    return ["-" if value is None else f"{value:,.1f}" for value in values]


def _name_and_calls(row: Row, name: str) -> list[str]:
    long = len(row[name]) > _LONGEST_NAME
    return [row[name][: _LONGEST_NAME - long] + "…" * long, format_number(row["calls"])]


def _trace_tables(it: Diagnosis) -> list[JobTable]:
    gpus = [row for row in it.traces if row["total_ms"] is not None]
    replays = [
        [row["scenario"], *_ms(row, "step"), f"{it.replays[0]['step_ms'] / row['step_ms']:.2f}×"]
        for row in it.replays
        if row["step_ms"]
    ]
    kernels = [[*_name_and_calls(row, "kernel"), *_ms(row, "gpu")] for row in it.kernels]
    overheads = [
        [*_name_and_calls(row, "kind"), format_number(row["mean_us"]), *_ms(row, "host")]
        for row in it.overheads
    ]
    return [
        JobTable(
            "Replayed, in ms a step", ["scenario", "step", "speed"], replays, "no step is marked"
        ),
        JobTable(
            "The GPU's time, in ms",
            ["rank", *_GPU],
            [[str(it["rank"]), *_ms(it, *_GPU)] for it in gpus],
        ),
        JobTable(
            "Why it was idle, in ms",
            ["rank", *_IDLE.values()],
            [[str(it["rank"]), *_ms(it, *_IDLE)] for it in gpus],
        ),
        JobTable("Time by kernel, in ms a step", ["kernel", "calls", "gpu"], kernels),
        JobTable("Host overheads in a step", ["kind", "calls", "each, µs", "all, ms"], overheads),
    ]


def job_tables(it: Diagnosis) -> list[JobTable]:
    phases = [
        [row["mode"], str(row["rank"]), f"{row['steps']:,}", *_ms(row, "wall", *PHASES)]
        for row in it.phases
    ]
    devices = ["cpu", "gpu"] if any(row["gpu_s"] for row in it.operators) else ["cpu"]
    operators = [[*_name_and_calls(row, "operator"), *_ms(row, *devices)] for row in it.operators]
    system = [
        [row["node"], row["metric"], *(_FORMATTERS[row["unit"]](row[name]) for name in _SPREAD)]
        for row in it.system
    ]
    by_phase = ["mode", "rank", "steps", "step", *PHASES]
    unprofiled = "" if it.traces else "not taken; --operators 5 profiles five steps"
    unread = "" if it.traces else "no reading was taken"
    sheets = [
        JobTable("Time by phase, in ms a step", by_phase, phases, "no steady step"),
        *(_trace_tables(it) if it.traces else ()),
        JobTable(
            "Time by operator, in ms a step", ["operator", "calls", *devices], operators, unprofiled
        ),
        JobTable("System use", ["node", "metric", *_SPREAD], system, unread, labels=2),
    ]
    return [sheet for sheet in sheets if sheet.rows or sheet.instead]
