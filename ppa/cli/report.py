"""The `ppa report` command."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, out_option, show, with_flags_of
from ppa.reporting.console import print_line

EXAMPLES = ["ppa report -o report.html", "ppa report --cpus 16 --dataset-size 1300000"]


@with_flags_of(ppa.recommend)
def command(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest.")
    ] = None,
    out: Annotated[str, out_option("FILE", "The page to write.")] = "report.html",
    db: DbOption = None,
    as_json: JsonOption = False,
    **query: Any,
) -> None:
    """Write a profile and its advice, or a watched job, as one HTML page that works offline."""
    report = ppa.report(run, out, db=db, **query)
    data = {"run": report.about.run_id, "path": str(report.path)}
    show(as_json, data, print_line, f"Wrote {report.path}, from {report.about.label}.")
