"""`ppa learn`, which makes a resource predictor."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, option, print_json
from ppa.reporting.console import make_console

EXAMPLES = ["ppa learn --adapt bundled --ranks 4", "ppa learn --method p2p -o p2p.json"]


def command(
    ranks: Annotated[str, option("N", "Each with a GPU or a core of its own.")] = "2",
    method: Annotated[str, option("NAME", "allreduce or p2p.")] = "allreduce",
    adapt: Annotated[str | None, option("FILE", 'A predictor to start from, or "bundled".')] = None,
    models: Annotated[str | None, option("N", "How many to run; else 160, or 40 to adapt.")] = None,
    duration: Annotated[str, option("TIME", "For which each is sampled.")] = "500ms",
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="The predictor.")
    ] = "ppa-resources.json",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Learn how models use this machine's cores, memory and network, for `ppa forecast`."""
    from ppa.reporting.calibration import print_learnt

    result = ppa.learn(
        ranks=ranks, method=method, adapt=adapt, models=models, duration=duration, out=out, db=db
    )
    print_json(result.to_dict()) if as_json else print_learnt(make_console(), result)
