"""The `ppa runs` command."""

import ppa
from ppa.cli.shared import DbOption, JsonOption

EXAMPLES = ["ppa runs --db results.duckdb"]


def command(db: DbOption = None, as_json: JsonOption = False) -> None:
    """List the saved runs, newest first."""
    from ppa.reporting.tables import print_result

    print_result(ppa.runs(db=db).to_arrow(), "json" if as_json else "table")
