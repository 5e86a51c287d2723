"""The results file's schema version, and the migrations that bring an older file up to it."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import resources

import duckdb

from ppa import stats

Connection = duckdb.DuckDBPyConnection


def _read_script(name: str) -> str:
    return (resources.files("ppa.results") / "sql" / name).read_text(encoding="utf-8")


_SCRIPTS = (
    "001_profiles",
    "002_jobs",
    "003_traces",
    "004_forecasts",
    "005_valid_json",
    "006_read_share",
    "007_loader_stages",
    "008_core_timings",
    "009_pauses",
    "010_timed_operators",
    "011_residuals",
)
MIGRATIONS: Sequence[str] = tuple(_read_script(f"{name}.sql") for name in _SCRIPTS)
"""A file's version is how many of these it has had. Only append, also when just a view changes."""


def schema_version(connection: Connection) -> int | None:
    """How many migrations the database has had, or None if it is not a results file."""
    try:
        rows = connection.execute("SELECT max(version) FROM _ppa_schema").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException):
        return None
    return rows[0][0] if rows else None


def migrate(connection: Connection, up_to: int | None = None) -> None:
    """Apply the missing migrations in one transaction, so that a failure changes nothing.

    The views fit only the latest version, so they are left out on the way to an earlier one.
    """
    done, up_to = schema_version(connection) or 0, up_to or len(MIGRATIONS)
    if done == up_to:
        return
    constants = {"lone_margin": stats.SINGLE_TIMING_MARGIN, "z90": stats.Z90}
    with transaction(connection):
        connection.execute("CREATE TABLE IF NOT EXISTS _ppa_schema (version INTEGER NOT NULL)")
        for version, script in enumerate(MIGRATIONS[done:up_to], start=done + 1):
            connection.execute(script)
            connection.execute("INSERT INTO _ppa_schema VALUES (?)", [version])
        if up_to == len(MIGRATIONS):
            connection.execute(_read_script("views.sql").format(**constants))
            connection.execute(_read_script("model.sql"))
            connection.execute(_read_script("jobs.sql"))


@contextlib.contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    connection.begin()
    try:
        yield
    except BaseException:
        with contextlib.suppress(duckdb.Error):  # a failed write may have ended it already
            connection.rollback()
        raise
    connection.commit()
