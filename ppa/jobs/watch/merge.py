"""Making one run of the records that a job's nodes each wrote.

A collective ends at the same moment on all ranks, so its ends tell how the nodes' clocks differ,
with no traffic of ppa's own.
"""

import datetime
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ppa.errors import InputError
from ppa.jobs.saved_jobs import find_job
from ppa.results import database
from ppa.results.exchange import import_runs
from ppa.results.recorder import record_rows
from ppa.results.records import BaseRunRecord
from ppa.results.run import fetch_rows
from ppa.results.schema import Connection, transaction
from ppa.results.spool import upsert_rows
from ppa.tabular import Row

_DRIFT_SHOWS_S, _AGREEMENT_S, _MIN_STEPS = 600, 0.05, 3
_TIME_COLUMNS = {
    "_ranks": None, "_operators": None, "_steps": "started_s", "_alerts": "at_s",
    "_readings": "at_s", "_nodes": None,
}  # fmt: skip
_NODE_TABLES = ("_readings", "_nodes")
_COLLECTIVE_ENDS_SQL = """SELECT train_step, max(ended_s)
FROM phases JOIN steps USING (run_id, rank, step)
WHERE run_id = ? AND rank = ? AND phase = 'comm' AND train_step IS NOT NULL GROUP BY ALL"""


@dataclass(frozen=True)
class _NodeRun:
    about: BaseRunRecord
    ranks: list[Row]

    @property
    def started(self) -> datetime.datetime:
        return datetime.datetime.fromisoformat(self.about.started_at)


def _node_run(connection: Connection, db: Path, run: str) -> _NodeRun:
    about = find_job(connection, db, run)
    if not (
        ranks := fetch_rows(connection, "FROM ranks WHERE run_id = ? ORDER BY rank", about.run_id)
    ):
        raise InputError(f"run {about.run_id} saw no step, so it has no rank. Leave it out.")
    if about.kind != "watch":
        raise InputError(f"run {about.run_id} is a trace. Give `ppa trace` all ranks' files.")
    if "merged" in json.loads(about.options):
        raise InputError(f"run {about.run_id} is a merge itself. Name the nodes' own runs.")
    return _NodeRun(about, ranks)


def _not_one_job(first: _NodeRun, other: _NodeRun, reason: str) -> InputError:
    return InputError(
        f"runs {first.about.run_id} and {other.about.run_id} are not nodes of one job: {reason}. "
        "`ppa runs` lists the others."
    )


def _fit_clock(
    connection: Connection, first: _NodeRun, other: _NodeRun
) -> tuple[float, float] | None:
    """The shift and the drift that take `other`'s times to `first`'s, if they communicated."""
    ours, theirs = (
        dict(
            connection.execute(
                _COLLECTIVE_ENDS_SQL, [it.about.run_id, it.ranks[0]["rank"]]
            ).fetchall()
        )
        for it in (first, other)
    )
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


def _copy_rows(
    connection: Connection, part: _NodeRun, run: str, line: tuple[float, float], node_is_new: bool
) -> None:
    for table, moment in _TIME_COLUMNS.items():
        if node_is_new or table not in _NODE_TABLES:
            moved = f", {moment} * (1 + {line[1]!r}) + {line[0]!r} AS {moment}" if moment else ""
            connection.execute(
                f"INSERT INTO {table} SELECT * REPLACE (? AS run_id{moved}) FROM {table} "
                "WHERE run_id = ?",
                [run, part.about.run_id],
            )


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
    first, run, nodes = parts[0], uuid.uuid4().hex[:8], set[str]()
    _check_one_job(parts)
    claimed = [(part.started - first.started).total_seconds() for part in parts]
    found = [(0.0, 0.0), *(_fit_clock(connection, first, part) for part in parts[1:])]
    lines = [line or (gap, 0.0) for line, gap in zip(found, claimed, strict=True)]
    earliest = min(shift for shift, _ in lines)
    for part, (shift, drift), line, gap in zip(parts, lines, found, claimed, strict=True):
        node = part.ranks[0]["node"]
        _copy_rows(connection, part, run, (shift - earliest, drift), node not in nodes)
        if node not in nodes:
            update = "UPDATE _nodes SET clock_offset_s = ? WHERE run_id = ? AND node = ?"
            connection.execute(update, [line and gap - shift, run, node])
        nodes.add(node)
    merged = {"merged": [part.about.run_id for part in parts]}
    about = replace(
        first.about,
        run_id=run,
        status=next((it.about.status for it in parts if it.about.status != "finished"), "finished"),
        started_at=(first.started + datetime.timedelta(seconds=earliest)).isoformat(),
        elapsed_s=max(it.about.elapsed_s + line[0] for it, line in zip(parts, lines, strict=True))
        - earliest,
        options=json.dumps(json.loads(first.about.options) | merged),
    )
    upsert_rows(connection, record_rows(run, about))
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
    """Each source is a run's id, or a results file whose latest watch is meant."""
    if len(sources) < 2:
        raise InputError("name two or more runs or results files, one for each node.")
    runs = [_import_run(db, source) for source in sources]
    with database.open_for_writing(db) as connection, transaction(connection):
        parts = [_node_run(connection, db, run) for run in runs]
        return _merge(connection, sorted(parts, key=lambda part: part.ranks[0]["rank"]))
