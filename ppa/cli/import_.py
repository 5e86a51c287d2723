"""The `ppa import` command."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, show_transfer

EXAMPLES = ["ppa import runs-of-node7 --db team.duckdb"]


def command(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Folders from `ppa export`, or results files."),
    ],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add other machines' runs to the results file."""
    show_transfer("Imported", ppa.import_(*sources, db=db), as_json)
