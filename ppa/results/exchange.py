"""`ppa export` and `ppa import`: runs move as a folder with a Parquet file for each table."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet

from ppa.errors import Error, InputError, os_error_text
from ppa.printable import Printable
from ppa.results import database, schema
from ppa.results.run import fetch_rows, resolve_run_id
from ppa.results.schema import Connection

_VERSION = b"ppa.results_format"

Tables = dict[str, pa.Table]


@dataclass(frozen=True)
class RunTransfer(Printable):
    """The result of an export or import: which runs were copied, and to what path."""

    path: str
    runs: list[str]
    skipped: list[str]
    """The runs that were there already."""


def _run_table_names(connection: Connection) -> list[str]:
    """The tables that hold runs, less this machine's `_advice` and the user's own `_pictures`."""
    query = """SELECT DISTINCT table_name
        FROM duckdb_tables() JOIN duckdb_columns() USING (table_oid, table_name)
        WHERE column_name = 'run_id' AND regexp_full_match(table_name, '_[a-z_]+')
            AND table_name NOT IN ('_advice', '_pictures')"""
    return [name for (name,) in connection.execute(query).fetchall()]


def _read_tables(connection: Connection, ids: Sequence[str] = ()) -> Tables:
    where = "WHERE list_contains(?, run_id)" if ids else ""
    return {
        name: connection.sql(f"FROM {name} {where}", params=[ids] if ids else []).to_arrow_table()
        for name in _run_table_names(connection)
    }


def _parquet_path(folder: Path, table: str) -> Path:
    return folder / f"{table.removeprefix('_')}.parquet"


def export_runs(db: Path, runs: Sequence[str], out: Path) -> RunTransfer:
    """Write these runs, or all if none is named, into the new folder `out`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and nothing is overwritten. Name another --out.")
    with database.open_for_reading(db) as connection:
        tables = _read_tables(connection, [resolve_run_id(connection, db, run) for run in runs])
    partial = out.resolve().with_name(f".ppa-{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        for name, table in tables.items():
            marked = table.replace_schema_metadata({_VERSION: str(len(schema.MIGRATIONS))})
            with _parquet_path(partial, name).open("wb") as file:
                pyarrow.parquet.write_table(marked, file)
        partial.replace(out.resolve())
    except OSError as error:
        reason = os_error_text(error)
        raise Error(f"{out} can't be written: {reason}. Name another --out.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return RunTransfer(str(out), tables["_runs"]["run_id"].to_pylist(), [])


def _read_parquet(path: Path) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pyarrow.parquet.read_table(file, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        reason = os_error_text(error) if isinstance(error, OSError) else "it is not whole"
        raise InputError(
            f"{path} can't be read: {reason}. Give a folder as `ppa export` wrote it."
        ) from None


def _insert_table(connection: Connection, name: str, table: pa.Table) -> None:
    connection.register("incoming", table)
    connection.execute(f"INSERT INTO {name} BY NAME FROM incoming")


def _read_export(folder: Path) -> Tables:
    """Load an export into the schema that wrote it, and migrate it as a results file would be."""
    mark = (_read_parquet(_parquet_path(folder, "_runs")).schema.metadata or {}).get(_VERSION, b"")
    if not mark.isdigit() or int(mark) < 1:
        raise InputError(f"{folder} was not written by ppa. Give a folder from `ppa export`.")
    if int(mark) > len(schema.MIGRATIONS):
        raise InputError(f"{folder} is from a newer release. Upgrade ppa to import it.")
    with database.connect_in_memory() as memory:
        schema.migrate(memory, up_to=int(mark))
        for name in _run_table_names(memory):
            path = _parquet_path(folder, name)
            try:
                _insert_table(memory, name, _read_parquet(path))
            except duckdb.Error as error:
                why = str(error).splitlines()[0]
                message = f"{path} has been altered: {why}. Export the runs again."
                raise InputError(message) from None
        schema.migrate(memory)
        return _read_tables(memory)


def _read_source(source: Path) -> Tables:
    if source.is_dir():
        return _read_export(source)
    if not source.exists() or source.suffix == ".parquet":
        raise InputError(f"{source} is neither a folder from `ppa export` nor a results file.")
    with database.open_for_reading(source.resolve()) as connection:
        return _read_tables(connection)


def import_runs(db: Path, sources: Sequence[Path]) -> RunTransfer:
    """Add the sources' runs, all or none. One that was copied while running is updated."""
    incoming, added, skipped = [(it, _read_source(it)) for it in sources], list[str](), list[str]()
    with database.open_for_writing(db) as connection, schema.transaction(connection):
        for source, tables in incoming:
            existing = {row["run_id"]: row for row in fetch_rows(connection, "FROM _runs")}
            ids = list[str]()
            for run in tables["_runs"].to_pylist():
                ours = existing.get(run["run_id"])
                if ours and ours["started_at"] != run["started_at"]:
                    raise InputError(
                        f"{source} and {db} each hold another run with the id {run['run_id']}. "
                        "Export the others by their ids, or import into another --db."
                    )
                is_final = ours and ours["status"] != "running"
                (skipped if is_final else ids).append(run["run_id"])
            for name, table in tables.items():
                wanted = [it in ids for it in table["run_id"].to_pylist()]
                connection.execute(f"DELETE FROM {name} WHERE list_contains(?, run_id)", [ids])
                _insert_table(connection, name, table.filter(pa.array(wanted, pa.bool_())))
            added += ids
    return RunTransfer(str(db), added, skipped)
