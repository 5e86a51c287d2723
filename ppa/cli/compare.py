"""The `ppa compare` command."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, option, show
from ppa.errors import Error

EXAMPLES = ["ppa compare 3f2a 9c41", "ppa compare --fail-below 0.9"]


def command(
    a: Annotated[
        str | None,
        typer.Argument(
            metavar="[A]", help="A run's id; else the same pipeline's profile before B."
        ),
    ] = None,
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A run's id; else the latest profile.")
    ] = None,
    fail_below: Annotated[
        str | None,
        option("RATIO", "Exit with 1 if a strategy is surely below this share of A's rate."),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what changed between two runs, and by how much each stage and strategy did."""
    from ppa.reporting.comparison import print_comparison

    comparison = ppa.compare(a, b, fail_below=fail_below, db=db)
    show(as_json, comparison.to_dict(), print_comparison, comparison)
    if not comparison.ok:
        raise typer.Exit(Error.exit_status)
