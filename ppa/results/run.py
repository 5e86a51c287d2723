"""Finding a saved profile and reading it whole, so that its users don't hold the results file."""

import functools
import json
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ppa.errors import Error, InputError
from ppa.pipeline.strategy import Strategy
from ppa.results import database
from ppa.results.records import (
    LINES,
    SLOWEST_LINE,
    SPLIT_CHANGE,
    BatchStageRecord,
    CoreTimingRecord,
    Finding,
    OriginalStageRecord,
    ProbeRecord,
    ProfileRunRecord,
    SplitRecord,
    StageRecord,
    TrialRecord,
)
from ppa.results.schema import Connection
from ppa.results.spool import upsert_in_transaction
from ppa.results.utf8 import escape_non_utf8, unescape_non_utf8_json
from ppa.tabular import Row, TabularResult


def fetch_rows(connection: Connection, query: str, *parameters: object) -> list[Row]:
    cursor = connection.execute(query, escape_non_utf8(list(parameters)))
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


@dataclass(frozen=True)
class Run(TabularResult):
    """The measurements of one profile: its stages, splits, trials and disk probes.

    Its lists hold the rows of the SQL views of the same names. As a table, it is its `strategies`.
    """

    run_id: str
    db: Path
    about: ProfileRunRecord = field(repr=False)
    stages: list[StageRecord] = field(repr=False)
    batch_stages: list[BatchStageRecord] = field(repr=False)
    original_stages: list[OriginalStageRecord] = field(repr=False)
    splits: list[SplitRecord] = field(repr=False)
    trials: list[TrialRecord] = field(repr=False)
    """Without those that were disturbed."""
    probes: list[ProbeRecord] = field(repr=False)
    findings: list[Finding] = field(repr=False)
    strategies: list[Row] = field(repr=False)
    costs: list[Row] = field(repr=False)
    speedups: list[Row] = field(repr=False)
    disks: list[Row] = field(repr=False)
    advised: Strategy | None = field(repr=False)
    """The pick of the latest `ppa recommend`, if that was for other limits or goals."""
    core_timings: list[CoreTimingRecord] = field(repr=False, default_factory=list)

    @classmethod
    def read(cls, connection: Connection, run_id: str, db: Path) -> "Run":
        def rows(view: str, order: str) -> list[Row]:
            query = f"SELECT * EXCLUDE (run_id) FROM {view} WHERE run_id = ? ORDER BY {order}"
            return fetch_rows(connection, query, run_id)

        about = rows("_runs", "1")[0]
        if about["kind"] not in ("profile", "confirm"):
            raise InputError(
                f"run {run_id} is from `ppa {about['kind']}`, and this needs a profile. "
                "`ppa runs` lists them."
            )
        about |= {name: unescape_non_utf8_json(about[name]) for name in ("spec", "options")}
        about["started_at"] = str(about["started_at"])
        picks = [json.loads(row["strategy"]) for row in rows("_advice", "1") if row["strategy"]]
        return cls(
            advised=Strategy.from_dict(picks[0]) if picks else None,
            run_id=run_id,
            db=db,
            about=ProfileRunRecord(run_id=run_id, **about),
            stages=[StageRecord(**row) for row in rows("_stages", "ordinal")],
            batch_stages=[BatchStageRecord(**row) for row in rows("_batch_stages", "ordinal")],
            original_stages=[OriginalStageRecord(**row) for row in rows("_original_stages", "1")],
            splits=[SplitRecord(**row) for row in rows("_splits", "ordinal, rewrites, codec")],
            trials=[TrialRecord(**row) for row in rows("_trials", "trial") if not row["disturbed"]],
            probes=[ProbeRecord(**row) for row in rows("_probes", "medium, pattern, concurrency")],
            findings=[Finding(**row).translated() for row in rows("_findings", "rule")],
            strategies=rows("strategies", "strategy_id, cache"),
            costs=rows("costs", "ordinal, rewrites, codec != 'none', codec, executor DESC"),
            speedups=rows("speedups", "offline_stages, rewrites, executor, cores"),
            disks=rows("disks", "1"),
            core_timings=[CoreTimingRecord(**row) for row in rows("_core_timings", "visit")],
        )

    def remember(self, pick: Strategy | None) -> None:
        """Save the strategy that `build` takes by default, unless the file is read-only or busy."""
        if pick != self.advised and os.access(self.db, os.W_OK):
            row = {"run_id": self.run_id, "strategy": pick and json.dumps(pick.to_dict())}
            with suppress(Error), database.open_for_writing(self.db, patience_s=1) as connection:
                upsert_in_transaction(connection, [("_advice", row)])

    @functools.cached_property
    def options(self) -> Row:
        """The options of `profile`, with its defaults filled in."""
        return dict(json.loads(self.about.options))

    @property
    def slowest_line(self) -> str | None:
        """The dataset's slowest line in a sentence, if its own code was timed line by line."""
        return next((it.message for it in self.findings if it.rule == SLOWEST_LINE), None)

    @property
    def line_report(self) -> str:
        """The dataset's costly lines and any change that lets it split, or else an empty string."""
        found = (it for it in self.findings if it.status != "not_applicable")
        shown = (it for it in found if it.rule in (LINES, SPLIT_CHANGE))
        return "\n\n".join(f"{it.message}\n{it.remedy or ''}".rstrip() for it in shown)

    def _rows(self) -> list[Row]:
        return [{"run_id": self.run_id, **row} for row in self.strategies]

    def _shown(self) -> tuple[str, Sequence[str]]:
        about = self.about
        columns = "strategy_id cache samples_per_s low high trials cpu_us bytes_per_sample"
        return f"Run {self.run_id} of {about.name}, {about.status}.", columns.split()


def resolve_run_id(connection: Connection, db: Path, start: str) -> str:
    """The full id of the one run whose id begins with `start`."""
    found = fetch_rows(connection, "SELECT run_id FROM runs WHERE starts_with(run_id, ?)", start)
    if len(found) == 1:
        return str(found[0]["run_id"])
    count = "several runs" if found else "no run"
    raise InputError(f'{db} holds {count} whose id starts with "{start}". `ppa runs` lists them.')


_LATEST = """
SELECT run_id FROM runs
WHERE kind = 'profile' AND (NOT $timed OR run_id IN (SELECT run_id FROM trials))
    AND fingerprint = coalesce($fingerprint, fingerprint)
    AND ($name IS NULL OR (name = $name AND started_at < $before::TIMESTAMP))
ORDER BY host = $host DESC, started_at DESC LIMIT 1"""


def find_run(
    db: Path,
    run_id: str | None = None,
    *,
    fingerprint: str | None = None,
    before: Run | None = None,
    timed: bool = True,
    patience_s: float = database.LOCK_TIMEOUT_S,
) -> Run:
    """The run whose id starts with `run_id`, or else the latest profile that fits.

    A `fingerprint` is for building, so this machine's profiles then come before imported ones.
    """
    wanted = {
        "timed": timed,
        "fingerprint": fingerprint,
        "host": fingerprint and escape_non_utf8(platform.node()),
        "name": before and before.about.name,
        "before": before and before.about.started_at,
    }
    with database.open_for_reading(db, patience_s) as connection:
        if run_id is not None:
            return Run.read(connection, resolve_run_id(connection, db, run_id), db)
        if latest := connection.execute(_LATEST, wanted).fetchone():
            return Run.read(connection, latest[0], db)
    if before:
        raise InputError(
            f"{db} holds no profile of {before.about.name} before run {before.run_id}. "
            "Name two runs, or add one with `ppa import`."
        )
    which = " of this pipeline" if fingerprint else " with trials" if timed else ""
    raise InputError(f"{db} holds no profile{which}. Run `ppa profile` first.")
