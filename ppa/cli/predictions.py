"""The commands that predict a training job's speed and resources."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, show

_FILES = "Tables of kernel timings, or traces with shapes. Without any, this machine is timed."
commands = shared.CommandGroup("Predict how fast a job needs its data")


@commands.add("ppa scale lenet", "ppa scale model.py:make --batch-sizes 16,32 --link 100Gbit/s")
@shared.with_flags_of(ppa.scale)
def scale(
    model: shared.ModelArgument, *, db: DbOption = None, as_json: JsonOption = False, **options: Any
) -> None:
    """Measure how a model's training scales over ranks, and the input rate that it needs."""
    from ppa.reporting.scaling import print_scaling

    if result := ppa.scale(model, db=db, **options):
        show(as_json, result.to_dict(), print_scaling, result)


@commands.add("ppa calibrate", "ppa calibrate linear.csv trace.json --device V100 -o v100.json")
@shared.with_flags_of(ppa.calibrate)
def calibrate(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE...]", help=_FILES)] = None,
    *,
    out: Annotated[str, shared.out_option("FILE", "The profile.")] = "ppa-device.json",
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Time a device's kernels, and save the profile that `ppa forecast` needs."""
    from ppa.reporting.calibration import print_calibration

    result = ppa.calibrate(*files or (), out=out, db=db, **options)
    show(as_json, result.to_dict(), print_calibration, result)


@commands.add(
    "ppa forecast resnet50 --batch 64",
    "ppa forecast model.py:make --device-profile v100.json --ranks 16",
)
@shared.with_flags_of(ppa.forecast)
def forecast(
    model: shared.ModelArgument,
    batch_size: Annotated[
        str, typer.Option("--batch-size", "--batch", metavar="N", help="Of each rank.")
    ] = "32",
    *,
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Predict a model's step time, and the input rate that it needs, without training it."""
    from ppa.reporting.forecast import print_forecast

    result = ppa.forecast(model, batch_size=batch_size, db=db, **options)
    show(as_json, result.to_dict(), print_forecast, result)


@commands.add("ppa learn --adapt bundled --ranks 4", "ppa learn --method p2p -o p2p.json")
@shared.with_flags_of(ppa.learn)
def learn(
    *,
    out: Annotated[str, shared.out_option("FILE", "The predictor.")] = "ppa-resources.json",
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Learn how models use this machine's cores, memory and network, for `ppa forecast`."""
    from ppa.reporting.calibration import print_learnt

    result = ppa.learn(out=out, db=db, **options)
    show(as_json, result.to_dict(), print_learnt, result)
