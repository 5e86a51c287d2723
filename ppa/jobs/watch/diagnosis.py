"""The summary of a watched or traced job: its throughput, its tables and its rules' findings."""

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
_TABLES_SQL = {
    "alerts": "SELECT * EXCLUDE (run_id) FROM alerts WHERE run_id = ? ORDER BY at_s",
    "ranks": "SELECT * EXCLUDE (run_id) FROM ranks WHERE run_id = ? ORDER BY rank",
    "phases": PHASES_SQL,
    "loader_profile": """SELECT mode, stage, file, line, arg_max(innermost, seconds) AS innermost,
        sum(seconds) / sum(sum(seconds)) OVER modes AS share,
        (sum(sum(stacks)) OVER modes)::BIGINT AS of_stacks
    FROM (SELECT mode, stage, file, line, innermost, sum(seconds) AS seconds, sum(stacks) AS stacks
        FROM loader_profile WHERE run_id = ? GROUP BY ALL)
    GROUP BY mode, stage, file, line WINDOW modes AS (PARTITION BY mode)
    QUALIFY row_number() OVER (modes ORDER BY sum(seconds) DESC) <= 10
    ORDER BY mode DESC, share DESC, stage""",
    "operators": """SELECT operator, avg(calls) AS calls, avg(cpu_s) AS cpu_s, avg(gpu_s) AS gpu_s
    FROM operators WHERE run_id = ? AND NOT regexp_matches(operator, '^enumerate.Data|^ppa.Loader')
    GROUP BY ALL ORDER BY avg(gpu_s) DESC, avg(cpu_s) DESC LIMIT 10""",
    "system": """SELECT node, metric, unit, min(value) AS min, median(value) AS median,
        quantile_cont(value, 0.95) AS p95, max(value) AS max
    FROM _metrics WHERE run_id = ? GROUP BY ALL ORDER BY node, unit, metric""",
}
_TRACE_TABLES_SQL = {
    "traces": "SELECT * EXCLUDE (run_id) FROM traces WHERE run_id = ? ORDER BY rank",
    "kernels": """SELECT kernel, avg(calls) AS calls, avg(gpu_s) AS gpu_s
    FROM kernels WHERE run_id = ? GROUP BY ALL ORDER BY gpu_s DESC, kernel LIMIT 10""",
    "overheads": """SELECT kind, avg(calls) AS calls, avg(mean_us) AS mean_us, avg(host_s) AS host_s
    FROM overheads WHERE run_id = ? GROUP BY ALL ORDER BY host_s DESC""",
    "replays": """SELECT scenario, max(step_ms) AS step_ms FROM replays WHERE run_id = ?
    GROUP BY scenario, ordinal ORDER BY ordinal""",
}
_FINDINGS_SQL = "SELECT * EXCLUDE (run_id) FROM findings WHERE run_id = ? ORDER BY rule"


@dataclass(frozen=True)
class Diagnosis(TabularResult):
    """A report on where a watched or traced job's time went. As a table, it is its findings."""

    run_id: str
    db: Path
    about: BaseRunRecord = field(repr=False)
    pace: JobThroughput | None
    """None if no step was seen."""
    findings: list[Finding] = field(repr=False)
    alerts: list[Row] = field(repr=False)
    ranks: list[Row] = field(repr=False)
    phases: list[Row] = field(repr=False)
    loader_profile: list[Row] = field(repr=False)
    """The transforms and lines that took the most of the loader's time, for each mode."""
    operators: list[Row] = field(repr=False)
    system: list[Row] = field(repr=False)
    traces: list[Row] = field(repr=False)
    """This table and those below are empty for a watched job."""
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
        """The rank of a trace that the others wait for: its collectives are the briefest."""
        waits = {row["rank"]: row["comm_s"] for row in self.phases if row["mode"] == "train"}
        is_telling = self.traces and len(waits) > 1 and all(waits.values())
        return min(waits, key=waits.__getitem__) if is_telling else None

    @property
    def commands(self) -> list[str]:
        """The `ppa` commands that find an input pipeline which keeps up with the job."""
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
        """Save the findings in the results file, and return this diagnosis."""
        save_rows(self.db, record_rows(self.run_id, *self.findings))
        return self

    def to_dict(self) -> dict[str, Any]:
        summary: Row = {"run": self.run_id, **_pick(self.about, "name", "status", "elapsed_s")}
        summary["exit_status"] = self.options.get("exit_status")
        summary |= {it.name: getattr(self.pace, it.name, None) for it in fields(JobThroughput)}
        summary |= {"findings": self._rows(), **_pick(self, *_TABLES_SQL, "commands")}
        return summary | self._trace_summary() if self.traces else summary

    def _trace_summary(self) -> Row:
        """What only a trace tells. GPU times are the ranks' mean, and a step is the slowest's."""
        gpus = [row for row in self.traces if row["total_ms"] is not None]
        keys = [f"{name}_ms" for name in _GPU_STATES]
        gpu = {key: statistics.mean(it[key] for it in gpus) for key in keys} if gpus else None
        summary: Row = {"gpu": gpu, **_pick(self, "straggler", *_TRACE_TABLES_SQL)}
        if replayed := {row["scenario"]: row["step_ms"] for row in self.replays}:
            summary["step_ms"] = max(row["step_ms"] or 0 for row in self.traces)
            summary["step_ms_without_input_wait"] = replayed[NO_WAIT_SCENARIO]
        return summary

    def _rows(self) -> list[Row]:
        return list(map(asdict, self.findings))

    def _shown(self) -> tuple[str, Sequence[str]]:
        return f"Run {self.run_id} of {self.about.name}, {self.about.status}.", ()


def _pick(owner: object, *names: str) -> Row:
    return {name: getattr(owner, name) for name in names}


def diagnose_job(
    db: Path, run: str | None, rules: RuleSet, timeout_s: float = database.LOCK_TIMEOUT_S
) -> Diagnosis:
    """Summarise a saved job, and run `rules` on it. Other rules keep their saved findings.

    A threshold that `rules` does not set is the one that the job was watched with.
    """
    with database.open_for_reading(db, timeout_s) as connection:
        record, queries = find_job(connection, db, run), _TABLES_SQL | _TRACE_TABLES_SQL
        tables = {name: fetch_rows(connection, sql, record.run_id) for name, sql in queries.items()}
        job = read_timeline(connection, record, tables["ranks"])
        saved = fetch_rows(connection, _FINDINGS_SQL, record.run_id)
    settings = json.loads(record.options)["settings"] | dict(rules.settings)
    findings = replace(rules, settings=settings).evaluate(job)
    findings += [Finding(**it) for it in saved if it["rule"] not in rules.rules]
    findings = [finding.translated() for finding in findings]
    replayed_s = {row["scenario"]: row["step_ms"] / 1000 for row in tables["replays"]}
    throughput = job_throughput(job, replayed_s.get(NO_WAIT_SCENARIO))
    return Diagnosis(record.run_id, db, record, throughput, findings, **tables)
