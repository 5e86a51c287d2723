"""The `ppa report` command."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli.advice_options import with_advice_options
from ppa.cli.shared import DbOption, JsonOption, print_json
from ppa.reporting.console import make_console, print_line

EXAMPLES = ["ppa report -o report.html", "ppa report --cpus 16 --dataset-size 1300000"]


@with_advice_options
def command(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest.")
    ] = None,
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")
    ] = "report.html",
    db: DbOption = None,
    as_json: JsonOption = False,
    **question: Any,
) -> None:
    """Write a profile and its advice, or a watched job, as one HTML page that works offline."""
    report = ppa.report(run, out, db=db, **question)
    if as_json:
        print_json({"run": report.about.run_id, "path": str(report.path)})
    else:
        print_line(make_console(), f"Wrote {report.path}, from {report.about.label}.")
