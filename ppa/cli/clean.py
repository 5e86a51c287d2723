"""The `ppa clean` command."""

from dataclasses import asdict
from typing import Annotated

import typer

import ppa
from ppa.cli.shared import JsonOption, print_json
from ppa.reporting.console import make_console
from ppa.reporting.stores import print_leftovers

EXAMPLES = ["ppa clean", "ppa clean /data --remove"]


def command(
    folder: Annotated[str, typer.Argument(metavar="[DIR|URL]", help="Where ppa worked.")] = ".",
    remove: Annotated[bool, typer.Option("--remove", help="Remove what is found.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List what killed commands left behind. What a running one uses is never listed."""
    leftovers = ppa.clean(folder, remove=remove)
    if as_json:
        print_json([asdict(leftover) for leftover in leftovers])
    else:
        print_leftovers(make_console(), leftovers, remove)
