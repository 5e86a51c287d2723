"""The `ppa export` command."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, option, out_option, show_transfer

EXAMPLES = ["ppa export -o runs-of-node7", "ppa export 3f2a -o trace.json --format chrome"]


def command(
    out: Annotated[str, out_option("PATH", "A new folder or file.")],
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs' ids; else all.")
    ] = None,
    format: Annotated[str, option("NAME", "parquet, or chrome for a watched job.")] = "parquet",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write runs as Parquet files, for `ppa import`, or a watched job as a Chrome trace."""
    show_transfer("Exported", ppa.export(out, runs or (), format=format, db=db), as_json)
