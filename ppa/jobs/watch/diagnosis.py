"""A watched or traced job, summed up and judged."""

import json
import math
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ppa.jobs.saved_jobs import find_job, read_timeline
from ppa.jobs.throughput import JobThroughput, job_throughput
from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.rules.rule_set import RuleSet
from ppa.results import database
from ppa.results.database import db_flag, relative_to_cwd
from ppa.results.recorder import record_rows, save_rows
from ppa.results.records import BaseRunRecord, Finding
from ppa.results.run import fetch_rows
from ppa.tabular import Row, TabularResult

UNCHANGED_SCENARIO, NO_WAIT_SCENARIO = "unchanged", "no input wait"
_GPU_STATES = ("compute", "exposed_comm", "hidden_comm", "exposed_copy", "idle", "total")
PHASES_SQL = f"""SELECT mode, rank, count(*) AS steps, avg(wall_s) AS wall_s,
    {", ".join(f"avg({it}_s) AS {it}_s" for it in PHASES)}
FROM steps WHERE run_id = ? AND steady GROUP BY ALL ORDER BY mode DESC, rank"""
OPERATORS_SQL = """SELECT operator, avg(calls) AS calls, avg(cpu_s) AS cpu_s, avg(gpu_s) AS gpu_s
FROM operators WHERE run_id = ? AND NOT regexp_matches(operator, '^enumerate.Data|^ppa.Loader')
GROUP BY ALL ORDER BY avg(gpu_s) DESC, avg(cpu_s) DESC LIMIT 10"""
_SYSTEM_SQL = """SELECT node, metric, unit, min(value) AS min, median(value) AS median,
    quantile_cont(value, 0.95) AS p95, max(value) AS max
FROM _metrics WHERE run_id = ? GROUP BY ALL ORDER BY node, unit, metric"""
_TRACES_SQL = (
    "SELECT * EXCLUDE (run_id) FROM traces WHERE run_id = ? ORDER BY rank",
    """SELECT kernel, avg(calls) AS calls, avg(gpu_s) AS gpu_s FROM kernels WHERE run_id = ?
    GROUP BY ALL ORDER BY gpu_s DESC LIMIT 10""",
    """SELECT kind, avg(calls) AS calls, avg(mean_us) AS mean_us, avg(host_s) AS host_s
    FROM overheads WHERE run_id = ? GROUP BY ALL ORDER BY host_s DESC""",
    """SELECT scenario, max(step_ms) AS step_ms FROM replays WHERE run_id = ?
    GROUP BY scenario, ordinal ORDER BY ordinal""",
)


@dataclass(frozen=True)
class Diagnosis(TabularResult):
    """What a job did with its time. As a table, it is its findings."""

    run_id: str
    db: Path
    about: BaseRunRecord = field(repr=False)
    pace: JobThroughput | None
    """None if no step was seen."""
    findings: list[Finding] = field(repr=False)
    alerts: list[Row] = field(repr=False)
    ranks: list[Row] = field(repr=False)
    phases: list[Row] = field(repr=False)
    operators: list[Row] = field(repr=False)
    system: list[Row] = field(repr=False)
    traces: list[Row] = field(repr=False)
    """It and those below are empty for a watched job."""
    kernels: list[Row] = field(repr=False)
    overheads: list[Row] = field(repr=False)
    replays: list[Row] = field(repr=False)

    @property
    def options(self) -> Row:
        return dict(json.loads(self.about.options))

    @property
    def unseen_ranks(self) -> int:
        world = max((it["world_size"] for it in self.ranks), default=0)
        return max(world - len({it["rank"] for it in self.ranks}), 0)

    @property
    def straggler(self) -> int | None:
        """Of a trace's ranks. A collective is briefest for the one that joins it last."""
        waits = {row["rank"]: row["comm_s"] for row in self.phases if row["mode"] == "train"}
        is_telling = self.traces and len(waits) > 1 and all(waits.values())
        return min(waits, key=waits.__getitem__) if is_telling else None

    @property
    def commands(self) -> list[str]:
        """Those that find an input pipeline which keeps up."""
        if not (self.pace and self.pace.target):
            return []
        rank, db = self.ranks[0], db_flag(self.db)
        spec = rank["spec"] or "FILE.py:FUNCTION"
        data = ["--data", relative_to_cwd(rank["data"])] if rank["data"] else []
        return [
            shlex.join(["ppa", "profile", relative_to_cwd(spec), *data, *db]),
            shlex.join(["ppa", "recommend", "--target", str(math.ceil(self.pace.target)), *db]),
        ]

    def saved(self) -> "Diagnosis":
        save_rows(self.db, record_rows(self.run_id, *self.findings))
        return self

    def to_dict(self) -> dict[str, Any]:
        about = {name: getattr(self.about, name) for name in ("name", "status", "elapsed_s")}
        pace = (
            asdict(self.pace)
            if self.pace
            else dict.fromkeys(it.name for it in fields(JobThroughput))
        )
        lists = ("alerts", "ranks", "phases", "operators", "system", "commands")
        return {
            "run": self.run_id, **about, "exit_status": self.options.get("exit_status"), **pace,
            "findings": self._rows(), **{name: getattr(self, name) for name in lists},
        } | (self._traced() if self.traces else {})  # fmt: skip

    def _traced(self) -> dict[str, Any]:
        """The GPU's times are the ranks' mean, and a step's is the slowest rank's."""
        gpus = [row for row in self.traces if row["total_ms"] is not None]
        keys = [f"{name}_ms" for name in _GPU_STATES]
        said: dict[str, Any] = {
            "gpu": {key: statistics.mean(it[key] for it in gpus) for key in keys} if gpus else None,
            "straggler": self.straggler,
            **{name: getattr(self, name) for name in ("traces", "kernels", "overheads", "replays")},
        }
        if replayed := {row["scenario"]: row["step_ms"] for row in self.replays}:
            said["step_ms"] = max(row["step_ms"] or 0 for row in self.traces)
            said["step_ms_without_input_wait"] = replayed[NO_WAIT_SCENARIO]
        return said

    def _rows(self) -> list[Row]:
        return list(map(asdict, self.findings))

    def _shown(self) -> tuple[str, Sequence[str]]:
        return f"Run {self.run_id} of {self.about.name}, {self.about.status}.", ()


def diagnose_job(
    db: Path, run: str | None, book: RuleSet, patience_s: float = database.LOCK_TIMEOUT_S
) -> Diagnosis:
    """Thresholds are the watch's unless `book` sets them. Other rules keep their saved findings."""
    with database.open_for_reading(db, patience_s) as connection:
        about = find_job(connection, db, run)

        def rows(query: str) -> list[Row]:
            return fetch_rows(connection, query, about.run_id)

        ranks = rows("SELECT * EXCLUDE (run_id) FROM ranks WHERE run_id = ? ORDER BY rank")
        job = read_timeline(connection, about, ranks)
        earlier = rows("SELECT * EXCLUDE (run_id) FROM findings WHERE run_id = ? ORDER BY rule")
        alerts = rows("SELECT * EXCLUDE (run_id) FROM alerts WHERE run_id = ? ORDER BY at_s")
        summaries = [
            rows(query) for query in (PHASES_SQL, OPERATORS_SQL, _SYSTEM_SQL, *_TRACES_SQL)
        ]
    book = replace(book, settings=json.loads(about.options)["settings"] | dict(book.settings))
    findings = book.judge(job) + [Finding(**it) for it in earlier if it["rule"] not in book.rules]
    replayed = [
        row["step_ms"] / 1000 for row in summaries[-1] if row["scenario"] == NO_WAIT_SCENARIO
    ]
    return Diagnosis(
        about.run_id, db, about, job_throughput(job, *replayed), findings, alerts, ranks, *summaries
    )
