"""`ppa calibrate`, which makes a device profile."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, option, print_json
from ppa.reporting.console import make_console

EXAMPLES = ["ppa calibrate", "ppa calibrate linear.csv trace.json --device V100 -o v100.json"]
_FILES = "Tables of kernel timings, or traces with shapes. Without any, this machine is timed."


def command(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE...]", help=_FILES)] = None,
    device: Annotated[
        str | None, option("NAME", "cpu or cuda; or one that the files name.")
    ] = None,
    budget: Annotated[str, option("TIME", "How long timing this machine takes.")] = "90s",
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="The profile.")
    ] = "ppa-device.json",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time a device's kernels, and save the profile that `ppa forecast` needs."""
    from ppa.reporting.calibration import print_calibration

    result = ppa.calibrate(*files or (), device=device, budget=budget, out=out, db=db)
    print_json(result.to_dict()) if as_json else print_calibration(make_console(), result)
