"""`ppa diagnose`: sum up a watched job."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, RulesOption, ThresholdsOption, show_job

EXAMPLES = ["ppa diagnose", "ppa diagnose 3f2a --set input_bound.percent=5 --rule rules.py:slow"]


def command(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest watch.")
    ] = None,
    settings: ThresholdsOption = None,
    rules: RulesOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sum up a watched job and run its rules again, even while it runs."""
    show_job(ppa.diagnose(run, settings=settings or (), rules=rules or (), db=db), as_json)
