"""Finding a watched or traced job in the results file, and reading it back."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from ppa.errors import InputError
from ppa.jobs.timeline import (
    GPU_COLUMNS,
    READING_COLUMNS,
    STEP_COLUMNS,
    ColumnGetter,
    JobTimeline,
    NodeTimeline,
    step_records,
)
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
    """The one whose id starts with `run`, or else the latest."""
    names = ", ".join(it.name for it in fields(BaseRunRecord))
    query = f"""SELECT {names} FROM runs
        WHERE coalesce(run_id = ?, kind IN {_JOB_KINDS} AND {_UNMERGED})
        ORDER BY started_at DESC LIMIT 1"""
    if not (found := fetch_rows(connection, query, run and resolve_run_id(connection, db, run))):
        raise InputError(f"{db} holds no watched job. Run `ppa watch -- python train.py` first.")
    if (about := found[0])["kind"] not in _JOB_KINDS:
        raise InputError(
            f"run {about['run_id']} is a {about['kind']}, and this needs a watched job or a trace. "
            "`ppa runs` lists them."
        )
    if about["status"] == "running":
        about["elapsed_s"] = connection.execute(_ELAPSED_SQL, [about["run_id"]]).fetchall()[0][0]
    about["started_at"] = str(about["started_at"])
    return BaseRunRecord(**about)


def is_job_run(db: Path, run: str | None) -> bool:
    """Whether that run, or else the latest that has a report, is a watch or a trace."""
    query = f"""SELECT kind FROM runs WHERE coalesce(run_id = ?, kind IN {("profile", *_JOB_KINDS)})
        ORDER BY started_at DESC LIMIT 1"""
    with database.open_for_reading(db) as connection:
        found = fetch_rows(connection, query, run and resolve_run_id(connection, db, run))
    return any(row["kind"] in _JOB_KINDS for row in found)


def _columns(connection: Connection, query: str, *parameters: object) -> ColumnGetter:
    table: Any = connection.sql(query, params=parameters).to_arrow_table()
    return lambda name: table[name].to_numpy()


def read_timeline(connection: Connection, about: BaseRunRecord, ranks: list[Row]) -> JobTimeline:
    run, nodes = about.run_id, list[NodeTimeline]()
    named = {it["node"]: {"node": it["node"], "cpus": about.cpus, "gpus": []} for it in ranks}
    named |= {it["node"]: it for it in fetch_rows(connection, "FROM nodes WHERE run_id = ?", run)}
    for name, node in sorted(named.items()):
        query = f"""SELECT {", ".join(READING_COLUMNS + GPU_COLUMNS)} FROM _readings
            WHERE run_id = ? AND node = ? ORDER BY at_s"""
        nodes.append(NodeTimeline.of(node, ranks, _columns(connection, query, run, name)))
    query = (
        f"SELECT mode, {', '.join(STEP_COLUMNS)} FROM steps WHERE run_id = ? ORDER BY rank, step"
    )
    steps = step_records(_columns(connection, query, run))
    return JobTimeline(
        steps, nodes, about.elapsed_s, about.status == "running", about.kind == "trace"
    )
