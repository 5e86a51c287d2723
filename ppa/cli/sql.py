"""The `ppa sql` command."""

import sys
from typing import Annotated

import typer

import ppa
from ppa import flags
from ppa.cli.shared import DbOption, JsonOption, option, switch
from ppa.errors import InputError

EXAMPLES = ['ppa sql "SELECT split, cache, workers, samples_per_s FROM strategies"']


def command(
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="DuckDB SQL over the views in docs/sql.md.")
    ],
    format: Annotated[str, option("NAME", "table, csv, json or parquet.")] = "table",
    write: Annotated[bool, switch("--write", "Allow statements other than queries.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Query the results."""
    from ppa.reporting.tables import FORMATS, print_result

    chosen = "json" if as_json else flags.parse_choice("--format", format, FORMATS)
    if chosen == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary. Send it to a file: ppa sql ... > result.parquet")
    print_result(ppa.sql(query, write=write, db=db), chosen)
