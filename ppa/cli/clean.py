"""The `ppa clean` command."""

from dataclasses import asdict
from typing import Annotated

import typer

import ppa
from ppa.cli.shared import JsonOption, show, switch
from ppa.reporting.stores import print_leftovers

EXAMPLES = ["ppa clean", "ppa clean /data --remove"]


def command(
    folder: Annotated[str, typer.Argument(metavar="[DIR|URL]", help="Where ppa worked.")] = ".",
    remove: Annotated[bool, switch("--remove", "Remove what is found.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List what killed commands left behind. What a running one uses is never listed."""
    leftovers = ppa.clean(folder, remove=remove)
    show(as_json, list(map(asdict, leftovers)), print_leftovers, leftovers, remove)
