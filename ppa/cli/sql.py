import sys
from typing import Annotated

import typer

import ppa
from ppa import flags
from ppa.cli.shared import DbOption, JsonOption, option
from ppa.errors import InputError
from ppa.reporting.console import make_console

EXAMPLES = ['ppa sql "SELECT split, cache, workers, samples_per_s FROM strategies"']


def command(
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="DuckDB SQL over the views in docs/sql.md.")
    ],
    format: Annotated[str, option("NAME", "table, csv, json or parquet.")] = "table",
    write: Annotated[
        bool, typer.Option("--write", help="Allow statements other than queries.")
    ] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Query the results."""
    from ppa.reporting import tables

    chosen = "json" if as_json else flags.parse_choice("--format", format, tables.FORMATS)
    if chosen == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary. Send it to a file: ppa sql ... > result.parquet")
    result = ppa.sql(query, write=write, db=db)
    if chosen == "parquet":
        tables.write_parquet(sys.stdout.buffer, result)
    elif chosen == "table":
        tables.print_table(make_console(), result)
    else:
        (tables.write_csv if chosen == "csv" else tables.write_json)(sys.stdout, result)
