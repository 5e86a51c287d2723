"""Analysing one trace file into rows for the results file."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ppa.errors import InputError, unknown_name_text
from ppa.jobs.traces.dependencies import DependencyTracker, HostEvent, StreamWork
from ppa.jobs.traces.events import TraceFile
from ppa.jobs.traces.replay import CriticalPathReplay, DeviceDelays, ReplayScenario
from ppa.jobs.traces.steps import StepRowBuilder
from ppa.results import database
from ppa.results.run import fetch_rows
from ppa.results.schema import Connection
from ppa.results.utf8 import escape_non_utf8
from ppa.tabular import Row

OVERHEADS = ("between_operators", "before_launches", "launch", "between_launches", "after_launches")
_KERNELS_SQL = """SELECT kind, name AS kernel, count(*) / $1 AS calls,
    sum(end_us - at_us) / 1e6 / $1 AS gpu_s
FROM work WHERE NOT earlier GROUP BY ALL"""
_BUSY_SQL = """SELECT bin, sum(least(to_part, bin + 1) - greatest(from_part, bin)) FROM (
    SELECT (at_us - $1) / $2 AS from_part, (end_us - $1) / $2 AS to_part,
        unnest(generate_series(floor(from_part)::BIGINT, floor(to_part)::BIGINT)) AS bin
    FROM stretches WHERE state != 'idle'
) GROUP BY bin"""


@dataclass(frozen=True)
class TraceAnalysis:
    """One trace's steps, kernels, operators, overheads and replays, as rows by table."""

    file: TraceFile
    start_us: float
    end_us: float
    tables: dict[str, list[Row]]
    """Their times are still by the trace's own clock."""
    device: DeviceDelays
    host_us: dict[str, float]
    """The total of each overhead, and as `cpu` the operators that launch nothing."""


def limit_memory(connection: Connection) -> None:
    connection.execute("SET memory_limit = '400MB'; SET threads = 2")


def _rows(connection: Connection, query: str) -> Iterator[tuple[Any, ...]]:
    cursor = connection.cursor().execute(query)
    while some := cursor.fetchmany(8192):
        yield from some


def _events(connection: Connection) -> Iterator[HostEvent]:
    for own, rows in itertools.groupby(_rows(connection, "FROM ordered"), lambda row: row[:5]):
        yield HostEvent._make((*own, [StreamWork(*row[6]) for row in rows if row[6]]))


def _readings(connection: Connection, steps: list[Row]) -> list[Row]:
    """The GPU's use, in as many equal parts as there are steps."""
    start_s, end_s = steps[0]["started_s"], steps[-1]["started_s"] + steps[-1]["wall_s"]
    if not (seconds := (end_s - start_s) / len(steps)):
        return []
    busy = dict(connection.execute(_BUSY_SQL, [1e6 * start_s, 1e6 * seconds]).fetchall())
    unknown = {"gpu_memory": [None], "gpu_memory_share": [None], "seconds": seconds}
    return [
        {"at_s": start_s + (n + 1) * seconds, "gpu": [100 * busy.get(n, 0)], **unknown}
        for n in range(len(steps))
    ]


def analyse_trace(file: TraceFile, scenarios: Mapping[str, ReplayScenario]) -> TraceAnalysis:
    with database.connect_in_memory() as connection:
        connection.execute("SET temp_directory = ?", [f"{file.table}.spill"])
        limit_memory(connection)
        connection.read_parquet(str(file.table)).create_view("events")
        connection.execute((resources.files(__package__) / "queries.sql").read_text("utf-8"))
        return _analyse(connection, file, scenarios)


def _analyse(
    connection: Connection, file: TraceFile, scenarios: Mapping[str, ReplayScenario]
) -> TraceAnalysis:
    (about,), (delays,) = (fetch_rows(connection, f"FROM {it}") for it in ("about", "delays"))
    device = DeviceDelays(**delays, is_gpu=bool(fetch_rows(connection, "FROM work LIMIT 1")))
    replays = {name: CriticalPathReplay(device, it) for name, it in scenarios.items()}
    exposed = "SELECT at_us, end_us FROM stretches WHERE state = 'comm' ORDER BY at_us"
    builder = StepRowBuilder(_rows(connection, exposed), about["loads"])
    main, start_us = about["main"], about["start_us"]
    tracker = DependencyTracker(main, start_us, device, replays.values(), builder.mark)
    for event in _events(connection):
        tracker.add(event)
    fused = {name for it in scenarios.values() for name in it.fused}
    if unknown := fused - tracker.operators.keys():
        problem = unknown_name_text("--fuse", min(unknown), tracker.operators)
        raise InputError(f"{file.path}: {problem}")

    steps, count = builder.rows, len(builder.rows) or 1
    host_us = {kind: tracker.host_work[kind].host_us for kind in (*OVERHEADS, "cpu")}

    def per_step(calls: int, **totals_us: float) -> Row:
        return {"calls": calls / count} | {key: us / 1e6 / count for key, us in totals_us.items()}

    summary: Row = {"file": escape_non_utf8(str(file.path)), "steps": len(steps)}
    if steps:
        summary["step_ms"] = 1000 * sum(it["wall_s"] for it in steps) / count
    if device.is_gpu:
        summary |= fetch_rows(connection, "FROM totals, idleness")[0]
    tables = {
        "_traces": [summary],
        "_steps": steps,
        "_readings": _readings(connection, steps) if device.is_gpu and steps else [],
        "_kernels": fetch_rows(connection, _KERNELS_SQL, count),
        "_operators": [
            {"operator": name, **per_step(it.calls, cpu_s=it.host_us, gpu_s=it.device_us)}
            for name, it in tracker.operators.items()
        ],
        "_overheads": [
            {"kind": kind, "mean_us": us / calls, **per_step(calls, host_s=us)}
            for kind, us in host_us.items()
            if kind in OVERHEADS and (calls := tracker.host_work[kind].calls)
        ],
        "_replays": [
            {"ordinal": ordinal, "scenario": name, "step_ms": replay.step_us / 1000}
            for ordinal, (name, replay) in enumerate(replays.items())
            if replay.step_us
        ],
    }
    return TraceAnalysis(file, start_us, about["end_us"], tables, device, host_us)
