"""`ppa merge`: join the runs of a job's nodes."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, show_job

EXAMPLES = ["ppa merge node0.duckdb node1.duckdb", "ppa merge 3f2a 90bc"]


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="RUN|FILE...", help="Each node's run or results file.")
    ],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make one run of a job that was watched on several nodes, on one clock."""
    show_job(ppa.merge(*sources, db=db), as_json)
