"""The public functions on saved runs: `sql`, `runs`, `report`, `compare`, `export`, `import_`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppa import flags
from ppa.api.jobs import diagnose
from ppa.errors import InputError
from ppa.flags import Quantity, StrPath, database_path
from ppa.tabular import RowList
from ppa.units import parse_number

if TYPE_CHECKING:
    import pyarrow as pa

    from ppa.advice.advice import Advice
    from ppa.advice.comparison import Comparison
    from ppa.jobs.watch.diagnosis import Diagnosis
    from ppa.reporting.page.report import HtmlReport
    from ppa.results.exchange import RunTransfer
    from ppa.results.run import Run


def sql(query: str, *, write: bool = False, db: StrPath | None = None) -> pa.Table:
    """Query the results file. Any other statement needs `write`."""
    from ppa.results.user_sql import run_sql

    return run_sql(database_path(db), query, write=write)


def runs(*, db: StrPath | None = None) -> RowList:
    """The saved runs, newest first."""
    query = """SELECT run_id, kind, name, status, started_at, elapsed_s, sampled, cpus, emulated,
        host, (SELECT count(*) FROM trials WHERE run_id = runs.run_id) AS trials
        FROM runs ORDER BY started_at DESC"""
    return RowList(sql(query, db=db))


def report(
    run: Advice | Run | Diagnosis | str | None = None,
    out: StrPath = "report.html",
    *,
    no_pictures: bool = False,
    db: StrPath | None = None,
    **question: Any,
) -> HtmlReport:
    """Write one HTML page: of a watched job, of advice, or of `recommend(run, **question)`."""
    from ppa.advice.advice import advise, why_no_advice
    from ppa.advice.query import AdviceQuery
    from ppa.jobs.saved_jobs import is_job_run
    from ppa.reporting.page.report import write_report
    from ppa.results.run import Run, find_run

    query = AdviceQuery.of(**question)
    if run is None or isinstance(run, str):
        path = database_path(db)
        if query == AdviceQuery() and is_job_run(path, run):
            return write_report(diagnose(run, db=path), Path(out))
        run = find_run(path, run, timed=False)
    if isinstance(run, Run):
        has_no_advice = run.costs and why_no_advice(run)
        return write_report(
            run if has_no_advice else advise(run, query), Path(out), not no_pictures
        )
    if question:
        raise InputError("advice has its own limits and goal. To change them, give its run.")
    return write_report(run, Path(out), not no_pictures)


def compare(
    a: Run | str | None = None,
    b: Run | str | None = None,
    *,
    fail_below: Quantity | None = None,
    db: StrPath | None = None,
) -> Comparison:
    """How run `b` differs from `a`: by default the latest profile, and its pipeline's one before.

    The result is not `ok` if a split or strategy has fallen below `fail_below` of its rate in `a`.
    """
    from ppa.advice.comparison import compare_runs
    from ppa.results.run import Run, find_run

    threshold = flags.parse_optional("--fail-below", parse_number, fail_below)
    path = a.db if isinstance(a, Run) and db is None else database_path(db)
    second = b if isinstance(b, Run) else find_run(path, b)
    first = a if isinstance(a, Run) else find_run(path if a or db else second.db, a, before=second)
    if first.run_id == second.run_id:
        raise InputError(f"both are run {first.run_id}. Name two, as `ppa runs` lists them.")
    return compare_runs(first, second, threshold)


def export(
    out: StrPath,
    runs: Run | str | Sequence[Run | str] = (),
    *,
    format: str = "parquet",
    db: StrPath | None = None,
) -> RunTransfer:
    """Write these runs, or else all, as Parquet files in the new folder `out`.

    `format="chrome"` instead writes one watched job, by default the latest, as a trace file.
    """
    from ppa.results.exchange import export_runs
    from ppa.results.run import Run

    chosen = [runs] if isinstance(runs, Run | str) else runs
    db = db or next((run.db for run in chosen if isinstance(run, Run)), None)
    ids = [run.run_id if isinstance(run, Run) else run for run in chosen]
    if flags.parse_choice("--format", format, ("parquet", "chrome")) == "chrome":
        from ppa.jobs.watch.chrome_trace import export_chrome_trace

        return export_chrome_trace(database_path(db), ids, Path(out))
    return export_runs(database_path(db), ids, Path(out))


def import_(*sources: StrPath, db: StrPath | None = None) -> RunTransfer:
    """Add the runs of exported folders, or of other results files."""
    from ppa.results.exchange import import_runs

    return import_runs(database_path(db), list(map(Path, sources)))
