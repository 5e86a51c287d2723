import sys

import ppa
from ppa.cli.shared import DbOption, JsonOption
from ppa.reporting.console import make_console

EXAMPLES = ["ppa runs --db results.duckdb"]


def command(db: DbOption = None, as_json: JsonOption = False) -> None:
    """List the saved runs, newest first."""
    from ppa.reporting import tables

    result = ppa.runs(db=db).to_arrow()
    if as_json:
        tables.write_json(sys.stdout, result)
    else:
        tables.print_table(make_console(), result)
