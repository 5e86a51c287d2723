"""`ppa forecast`, which predicts a model's step time and resource use."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, ModelArgument, option, print_json
from ppa.reporting.console import make_console

EXAMPLES = [
    "ppa forecast resnet50 --batch 64",
    "ppa forecast model.py:make --device-profile v100.json --ranks 16",
]
_RANKS, _RESOURCES = "More ranks", "Resources"


def command(
    model: ModelArgument,
    batch_size: Annotated[
        str, typer.Option("--batch-size", "--batch", metavar="N", help="Of each rank.")
    ] = "32",
    optimizer: Annotated[str, option("NAME", "sgd or adam.")] = "sgd",
    device_profile: Annotated[str | None, option("FILE", "Else ppa-device.json.")] = None,
    ranks: Annotated[str, option("N", "Each on a device of its own.", _RANKS)] = "1",
    method: Annotated[str, option("NAME", "allreduce or p2p.", _RANKS)] = "allreduce",
    link: Annotated[str, option("RATE", "The slowest between them.", _RANKS)] = "100Gbit/s",
    latency: Annotated[str | None, option("TIME", "Of that link; else 20us.", _RANKS)] = None,
    ranks_per_node: Annotated[str, option("N", "How many a --target feeds.", _RANKS)] = "8",
    predictor: Annotated[
        str | None, option("FILE", "Else ppa-resources.json, else the bundled one.", _RESOURCES)
    ] = None,
    loader_cores: Annotated[
        str | None, option("N", "What the loader needs; else by the latest profile.", _RESOURCES)
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict a model's step time, and the input rate that it needs, without training it."""
    from ppa.reporting.forecast import print_forecast

    result = ppa.forecast(
        model,
        batch_size=batch_size,
        optimizer=optimizer,
        device_profile=device_profile,
        ranks=ranks,
        method=method,
        link=link,
        latency=latency,
        ranks_per_node=ranks_per_node,
        predictor=predictor,
        loader_cores=loader_cores,
        db=db,
    )
    print_json(result.to_dict()) if as_json else print_forecast(make_console(), result)
