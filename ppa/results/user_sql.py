"""`ppa sql`: running a user's SQL, which may only read unless `--write` is given."""

import re
from pathlib import Path

import duckdb
import pyarrow as pa

from ppa.errors import InputError
from ppa.results import database
from ppa.results.schema import Connection

_EXPLAIN = re.compile(r"\s*explain(\s+analy[sz]e)?\s", re.IGNORECASE)
_PIVOT_QUERY = re.compile(r"\s*(pivot|select|from|with)\b", re.IGNORECASE)


def run_sql(path: Path, query: str, *, write: bool) -> pa.Table:
    """Run the statements, and return the result of the last."""
    with (database.open_for_writing if write else database.open_for_reading)(path) as connection:
        try:
            if not connection.extract_statements(query):
                raise InputError('the query is empty. Try `ppa sql "FROM strategies"`.')
            if not write and not _only_reads(connection, query):
                raise InputError("this statement is not a query. Pass --write to run it.")
            result = connection.sql(query)
            return pa.table({}) if result is None else result.to_arrow_table()
        except (duckdb.Error, TypeError) as error:  # TypeError: the text is not Unicode
            raise InputError(f"the SQL failed: {str(error).strip()}") from None


def _only_reads(connection: Connection, query: str) -> bool:
    """Whether all statements are queries. `COPY ... TO` writes even on a read-only connection."""
    for statement in connection.extract_statements(query):
        if explained := _EXPLAIN.match(statement.query):  # EXPLAIN ANALYZE runs what it explains
            allowed = _only_reads(connection, statement.query[explained.end() :])
        elif statement.type == duckdb.StatementType.MULTI:  # how DuckDB parses a PIVOT
            allowed = bool(_PIVOT_QUERY.match(statement.query))
        else:
            allowed = statement.type == duckdb.StatementType.SELECT
        if not allowed:
            return False
    return True
