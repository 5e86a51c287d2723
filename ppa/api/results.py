"""Saved runs: queries, reports, comparisons and moving them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppa import flags
from ppa.api.training import diagnose
from ppa.errors import InputError
from ppa.flags import Place, Quantity
from ppa.tabular import Rows
from ppa.units import parse_number

if TYPE_CHECKING:
    import pyarrow as pa

    from ppa.advice.advice import Advice
    from ppa.advice.comparison import Comparison
    from ppa.reporting.page.page import Report
    from ppa.results.exchange import Transfer
    from ppa.results.run import Run
    from ppa.training.diagnosis import Diagnosis


def sql(query: str, *, write: bool = False, db: Place | None = None) -> pa.Table:
    """Query the results file. Any other statement needs `write`."""
    from ppa.results.database import database_path
    from ppa.results.query import run_sql

    return run_sql(database_path(db), query, write=write)


def runs(*, db: Place | None = None) -> Rows:
    """The saved runs, newest first."""
    query = """SELECT run_id, kind, name, status, started_at, elapsed_s, sampled, cpus, emulated,
        host, (SELECT count(*) FROM trials WHERE run_id = runs.run_id) AS trials
        FROM runs ORDER BY started_at DESC"""
    return Rows(sql(query, db=db))


def report(
    run: Advice | Run | Diagnosis | str | None = None,
    out: Place = "report.html",
    *,
    db: Place | None = None,
    **question: Any,
) -> Report:
    """Write one HTML page: of a watched job, of advice, or of `recommend(run, **question)`."""
    from ppa.advice.advice import advise, lack_of_trials
    from ppa.advice.question import Question
    from ppa.reporting.page.page import write_report
    from ppa.results.database import database_path
    from ppa.results.run import Run, find_run
    from ppa.training.recorded import means_a_job

    if run is None or isinstance(run, str):
        path = database_path(db)
        if Question.of(**question) == Question() and means_a_job(path, run):
            return write_report(diagnose(run, db=path), Path(out))
        run = find_run(path, run, timed=False)
    if isinstance(run, Run):
        asked, only_measured = Question.of(**question), run.costs and lack_of_trials(run)
        return write_report(run if only_measured else advise(run, asked), Path(out))
    if question:
        raise InputError("advice has its own limits and goal. To change them, give its run.")
    return write_report(run, Path(out))


def compare(
    a: Run | str | None = None,
    b: Run | str | None = None,
    *,
    fail_below: Quantity | None = None,
    db: Place | None = None,
) -> Comparison:
    """How run `b` differs from `a`: by default the latest profile, and its pipeline's one before.

    The result is not `ok` if a strategy is surely below `fail_below` times its rate in `a`.
    """
    from ppa.advice.comparison import compare
    from ppa.results.database import database_path
    from ppa.results.run import Run, find_run

    threshold = flags.optional("--fail-below", parse_number, fail_below)
    path = a.db if isinstance(a, Run) and db is None else database_path(db)
    second = b if isinstance(b, Run) else find_run(path, b)
    first = a if isinstance(a, Run) else find_run(path if a or db else second.db, a, before=second)
    if first.run_id == second.run_id:
        raise InputError(f"both are run {first.run_id}. Name two, as `ppa runs` lists them.")
    return compare(first, second, threshold)


def export(
    out: Place,
    runs: Run | str | Sequence[Run | str] = (),
    *,
    format: str = "parquet",
    db: Place | None = None,
) -> Transfer:
    """Write these runs, or else all, as Parquet files in the new folder `out`.

    `format="chrome"` instead writes one watched job, by default the latest, as a trace file.
    """
    from ppa.results.database import database_path
    from ppa.results.exchange import export_runs
    from ppa.results.run import Run

    chosen = [runs] if isinstance(runs, Run | str) else runs
    db = db or next((run.db for run in chosen if isinstance(run, Run)), None)
    ids = [run.run_id if isinstance(run, Run) else run for run in chosen]
    if flags.choice("--format", format, ("parquet", "chrome")) == "chrome":
        from ppa.training.chrome import export_trace

        return export_trace(database_path(db), ids, Path(out))
    return export_runs(database_path(db), ids, Path(out))


def import_(*sources: Place, db: Place | None = None) -> Transfer:
    """Add the runs of exported folders, or of other results files."""
    from ppa.results.database import database_path
    from ppa.results.exchange import import_runs

    return import_runs(database_path(db), list(map(Path, sources)))
