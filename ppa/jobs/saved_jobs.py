"""Finding a watched or traced job in the results file, and reading it back."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from ppa.errors import InputError
from ppa.jobs import timeline
from ppa.jobs.timeline import ColumnGetter, JobTimeline, NodeTimeline
from ppa.results import database
from ppa.results.records import BaseRunRecord
from ppa.results.run import fetch_rows, resolve_run_id
from ppa.results.schema import Connection
from ppa.tabular import Row

_JOB_KINDS = ("watch", "trace")
_UNMERGED = """run_id NOT IN (
    SELECT unnest(json_extract_string(options, '$.merged[*]')) FROM runs WHERE kind = 'watch')"""
_ELAPSED_SQL = """SELECT greatest((SELECT max(at_s) FROM _readings WHERE run_id = $1),
    (SELECT max(started_s + wall_s) FROM _steps WHERE run_id = $1), 0)"""


def find_job(connection: Connection, db: Path, run: str | None) -> BaseRunRecord:
    """The run whose id starts with `run`, or else the latest watch or trace."""
    names = ", ".join(it.name for it in fields(BaseRunRecord))
    query = f"""SELECT {names} FROM runs
        WHERE coalesce(run_id = ?, kind IN {_JOB_KINDS} AND {_UNMERGED})
        ORDER BY started_at DESC LIMIT 1"""
    if not (found := fetch_rows(connection, query, run and resolve_run_id(connection, db, run))):
        raise InputError(f"{db} holds no watched job. Run `ppa watch -- python train.py` first.")
    if (record := found[0])["kind"] not in _JOB_KINDS:
        wrong = f"run {record['run_id']} is a {record['kind']}, and"
        raise InputError(f"{wrong} this needs a watched job or a trace. `ppa runs` lists them.")
    if record["status"] == "running":
        record["elapsed_s"] = connection.execute(_ELAPSED_SQL, [record["run_id"]]).fetchall()[0][0]
    record["started_at"] = str(record["started_at"])
    return BaseRunRecord(**record)


def is_job_run(db: Path, run: str | None) -> bool:
    """Whether that run, or else the latest that has a report, is a watch or a trace."""
    query = f"""SELECT kind FROM runs WHERE coalesce(run_id = ?, kind IN {("profile", *_JOB_KINDS)})
        ORDER BY started_at DESC LIMIT 1"""
    with database.open_for_reading(db) as connection:
        found = fetch_rows(connection, query, run and resolve_run_id(connection, db, run))
    return any(row["kind"] in _JOB_KINDS for row in found)


def read_timeline(connection: Connection, record: BaseRunRecord, ranks: list[Row]) -> JobTimeline:
    def columns(names: tuple[str, ...], source: str, *parameters: str) -> ColumnGetter:
        query = f"SELECT {', '.join(names)} FROM {source}"
        table: Any = connection.sql(query, params=[record.run_id, *parameters]).to_arrow_table()
        return lambda name: table[name].to_numpy()

    saved = fetch_rows(connection, "FROM nodes WHERE run_id = ?", record.run_id)
    by_name = {it["node"]: {"node": it["node"], "cpus": record.cpus, "gpus": []} for it in ranks}
    metrics, nodes = timeline.READING_COLUMNS + timeline.GPU_COLUMNS, []
    for name, node in sorted((by_name | {it["node"]: it for it in saved}).items()):
        readings = columns(metrics, "_readings WHERE run_id = ? AND node = ? ORDER BY at_s", name)
        nodes.append(NodeTimeline.of(node, ranks, readings))
    names = ("mode", "pause", *timeline.STEP_COLUMNS)
    steps = columns(names, "steps WHERE run_id = ? ORDER BY rank, step")
    running, traced = record.status == "running", record.kind == "trace"
    return JobTimeline(timeline.step_records(steps), nodes, record.elapsed_s, running, traced)
