"""Merging the runs that a job's nodes each recorded into one run, on one clock.

A collective ends at the same moment on all ranks, so its ends tell how the nodes' clocks differ,
with no traffic of ppa's own.
"""

import datetime
import json
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ppa.errors import InputError
from ppa.jobs.saved_jobs import find_job
from ppa.results import database
from ppa.results.exchange import import_runs
from ppa.results.recorder import record_rows
from ppa.results.run import fetch_rows
from ppa.results.schema import Connection, transaction
from ppa.results.spool import upsert_rows

_DRIFT_SHOWS_S, _AGREEMENT_S, _MIN_STEPS = 600, 0.05, 3
_TABLES = ("_ranks", "_operators", "_steps", "_alerts", "_loader_stacks")
_TIME_COLUMNS = {"_steps": "started_s"} | dict.fromkeys(
    ("_alerts", "_readings", "_loader_stacks"), "at_s"
)
_NODE_TABLES = ("_readings", "_nodes")
_COLLECTIVE_ENDS_SQL = """SELECT train_step, max(ended_s)
FROM phases JOIN steps USING (run_id, rank, step)
WHERE run_id = ? AND rank = ? AND phase = 'comm' AND train_step IS NOT NULL GROUP BY ALL"""


class _NodeRun:
    """The run that one node of a job recorded, with its ranks and the ends of its collectives."""

    def __init__(self, connection: Connection, db: Path, run: str) -> None:
        self.record = find_job(connection, db, run)
        self.run = run = self.record.run_id
        self.started = datetime.datetime.fromisoformat(self.record.started_at)
        self.ranks = fetch_rows(connection, "FROM ranks WHERE run_id = ? ORDER BY rank", run)
        if not self.ranks:
            raise InputError(f"run {run} saw no step, so it has no rank. Leave it out.")
        if self.record.kind != "watch":
            raise InputError(f"run {run} is a trace. Give `ppa trace` all ranks' files.")
        if "merged" in json.loads(self.record.options):
            raise InputError(f"run {run} is a merge itself. Name the nodes' own runs.")
        ends = connection.execute(_COLLECTIVE_ENDS_SQL, [run, self.ranks[0]["rank"]])
        self.collective_ends_s: dict[int, float] = dict(ends.fetchall())


def _not_one_job(first: _NodeRun, other: _NodeRun, reason: str) -> InputError:
    problem = f"runs {first.run} and {other.run} are not nodes of one job: {reason}."
    return InputError(f"{problem} `ppa runs` lists the others.")


def _fit_clock(first: _NodeRun, other: _NodeRun) -> tuple[float, float] | None:
    """The shift and the drift that take `other`'s times to `first`'s, if they communicated."""
    ours, theirs = first.collective_ends_s, other.collective_ends_s
    if len(shared := sorted(ours.keys() & theirs.keys())) < _MIN_STEPS:
        return None
    moments = np.array([theirs[step] for step in shared])
    gaps, drift = np.array([ours[step] for step in shared]) - moments, 0.0
    if np.ptp(moments) > _DRIFT_SHOWS_S:
        (x0, _, x1), (y0, _, y1) = (map(np.median, np.array_split(it, 3)) for it in (moments, gaps))
        drift = float((y1 - y0) / (x1 - x0))
    shift = float(np.median(gaps - drift * moments))
    scatter = np.median(np.abs(gaps - drift * moments - shift))
    if scatter > max(_AGREEMENT_S, np.median(np.diff(moments)) / 2) or abs(drift) > 1e-3:
        raise _not_one_job(first, other, "their steps do not keep time")
    return shift, drift


def _check_one_job(parts: list[_NodeRun]) -> None:
    owners: dict[object, _NodeRun] = {}
    for part in parts:
        if part.ranks[0]["world_size"] != parts[0].ranks[0]["world_size"]:
            raise _not_one_job(parts[0], part, "their world sizes differ")
        for rank in part.ranks:
            if (owner := owners.setdefault(rank["rank"], part)) is not part:
                raise _not_one_job(owner, part, f"both have rank {rank['rank']}")
            if (owner := owners.setdefault((rank["node"], rank["pid"]), part)) is not part:
                raise InputError(
                    f"two nodes are both named {rank['node']}. Watch each with a --node of its own."
                )


def _merge(connection: Connection, parts: list[_NodeRun]) -> str:
    _check_one_job(parts)
    first, run, nodes = parts[0], uuid.uuid4().hex[:8], set[str]()
    gaps = [(part.started - first.started).total_seconds() for part in parts]  # by wall clocks
    fits = [(0.0, 0.0), *(_fit_clock(first, part) for part in parts[1:])]
    clocks = [fit or (gap, 0.0) for fit, gap in zip(fits, gaps, strict=True)]
    start_s, end_s = min(shift for shift, _ in clocks), 0.0
    for part, (shift, drift), fit, gap in zip(parts, clocks, fits, gaps, strict=True):
        node, end_s = part.ranks[0]["node"], max(end_s, part.record.elapsed_s + shift)
        for table in _TABLES if node in nodes else _TABLES + _NODE_TABLES:
            column = _TIME_COLUMNS.get(table)
            moved = column and f", {column} * (1 + {drift}) + {shift - start_s} AS {column}"
            copy = f"SELECT * REPLACE (? AS run_id{moved or ''}) FROM {table} WHERE run_id = ?"
            connection.execute(f"INSERT INTO {table} {copy}", [run, part.run])
        if node not in nodes:
            update = "UPDATE _nodes SET clock_offset_s = ? WHERE run_id = ? AND node = ?"
            connection.execute(update, [fit and gap - shift, run, node])
        nodes.add(node)
    records = [part.record for part in parts]
    options = json.loads(first.record.options) | {"merged": [it.run_id for it in records]}
    merged = replace(
        first.record,
        run_id=run,
        status=next((it.status for it in records if it.status != "finished"), "finished"),
        started_at=(first.started + datetime.timedelta(seconds=start_s)).isoformat(),
        elapsed_s=end_s - start_s,
        options=json.dumps(options),
    )
    upsert_rows(connection, record_rows(run, merged))
    return run


def _import_run(db: Path, source: str) -> str:
    if not Path(source).is_file():
        return source
    with database.open_for_reading(path := Path(source).resolve()) as connection:
        run = find_job(connection, path, None).run_id
    if path != db:
        import_runs(db, [path])
    return run


def merge_runs(db: Path, sources: Sequence[str]) -> str:
    """Merge runs, and return the new id. A source is an id, or a file for its latest watch."""
    if len(sources) < 2:
        raise InputError("name two or more runs or results files, one for each node.")
    runs = [_import_run(db, source) for source in sources]
    with database.open_for_writing(db) as connection, transaction(connection):
        parts = [_NodeRun(connection, db, run) for run in runs]
        return _merge(connection, sorted(parts, key=lambda part: part.ranks[0]["rank"]))
