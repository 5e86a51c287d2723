"""`ppa calibrate`, which makes a device profile."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, out_option, show, with_flags_of

EXAMPLES = ["ppa calibrate", "ppa calibrate linear.csv trace.json --device V100 -o v100.json"]
_FILES = "Tables of kernel timings, or traces with shapes. Without any, this machine is timed."


@with_flags_of(ppa.calibrate)
def command(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE...]", help=_FILES)] = None,
    *,
    out: Annotated[str, out_option("FILE", "The profile.")] = "ppa-device.json",
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Time a device's kernels, and save the profile that `ppa forecast` needs."""
    from ppa.reporting.calibration import print_calibration

    result = ppa.calibrate(*files or (), out=out, db=db, **options)
    show(as_json, result.to_dict(), print_calibration, result)
