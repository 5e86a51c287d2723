"""The `ppa check` command."""

from dataclasses import asdict
from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DataOption, JsonOption, NoSwapOption, SpecArgument, option, show
from ppa.errors import InputError

EXAMPLES = ["ppa check pipelines/images.yaml --data photos"]


def command(
    spec: SpecArgument,
    data: DataOption = None,
    no_swap: NoSwapOption = False,
    samples: Annotated[str, option("N", "How many to try, spread over the source.")] = "8",
    as_json: JsonOption = False,
) -> None:
    """Validate a spec, run a few samples, and show each stage's output."""
    from ppa.reporting.check import print_check

    check = ppa.check(ppa.load(spec, data, swap=not no_swap), samples=samples)
    show(as_json, asdict(check), print_check, check)
    if check.failures:
        raise typer.Exit(InputError.exit_status)
