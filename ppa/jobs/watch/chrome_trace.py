"""Exporting a watched job in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ppa.errors import Error, InputError, os_error_text
from ppa.jobs.saved_jobs import find_job
from ppa.results import database
from ppa.results.exchange import RunTransfer
from ppa.results.schema import Connection
from ppa.storage.durable import atomic_output
from ppa.tabular import Row

_SPANS_SQL = """SELECT node, rank, name, category, from_s, to_s FROM (
    SELECT node, rank, step, mode || ' step ' || step AS name, 'step' AS category,
        min(started_s) AS from_s, max(ended_s) AS to_s
    FROM phases WHERE run_id = $1 GROUP BY ALL
    UNION ALL
    SELECT node, rank, step, phase, 'phase', started_s, ended_s FROM phases WHERE run_id = $1
) ORDER BY rank, step, category DESC, from_s"""
_COUNTERS_SQL = """SELECT node, metric, unit, at_s - seconds, value FROM system_samples
WHERE run_id = $1 ORDER BY at_s"""
_THREADS_SQL = "SELECT DISTINCT node, rank FROM ranks WHERE run_id = $1"


def _events(connection: Connection, run: str) -> Iterator[Row]:
    """The run's trace events, in which a node is a process and a rank a thread."""
    nodes: dict[str, int] = {}  # no id is 0, which Perfetto keeps for idling

    def rows(query: str) -> Iterator[tuple[Any, ...]]:
        cursor = connection.execute(query, [run])
        while some := cursor.fetchmany(10_000):
            yield from ((nodes.setdefault(node, len(nodes) + 1), *rest) for node, *rest in some)

    for pid, rank in rows(_THREADS_SQL):
        about = {"name": "thread_name", "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "pid": pid, "tid": 1000 + rank, **about}
    reached: dict[int, int] = {}
    for pid, rank, name, category, from_s, to_s in rows(_SPANS_SQL):
        # Rounding must not let a span begin inside the one before it.
        start = max(round(from_s * 1e6), reached.get(rank, 0))
        end = max(round(to_s * 1e6), start)
        reached[rank] = end if category == "phase" else start
        place = {"pid": pid, "tid": 1000 + rank, "ts": start, "dur": end - start}
        yield {"ph": "X", "name": name, "cat": category, **place}
    for pid, name, unit, at_s, value in rows(_COUNTERS_SQL):
        yield {"ph": "C", "name": name, "pid": pid, "ts": round(at_s * 1e6), "args": {unit: value}}
    for node, pid in nodes.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": node}}


def export_chrome_trace(db: Path, runs: Sequence[str], out: Path) -> RunTransfer:
    if len(runs) > 1:
        raise InputError("a trace holds one run. Name one, or join a job's nodes with `ppa merge`.")
    if out.exists():
        raise InputError(f"{out} exists already, and nothing is overwritten. Name another --out.")
    try:
        with database.open_for_reading(db) as connection:
            run = find_job(connection, db, runs[0] if runs else None).run_id
            with atomic_output(out) as partial, partial.open("w") as file:
                file.write('{"displayTimeUnit": "ms", "traceEvents": [')
                for number, event in enumerate(_events(connection, run)):
                    file.write((",\n" if number else "\n") + json.dumps(event))
                file.write("\n]}\n")
    except OSError as error:
        reason = os_error_text(error)
        raise Error(f"{out} can't be written: {reason}. Name another --out.") from None
    return RunTransfer(str(out), [run], [])
