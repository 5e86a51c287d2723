"""`ppa forecast`, which predicts a model's step time and resource use."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, ModelArgument, show, with_flags_of

EXAMPLES = [
    "ppa forecast resnet50 --batch 64",
    "ppa forecast model.py:make --device-profile v100.json --ranks 16",
]


@with_flags_of(ppa.forecast)
def command(
    model: ModelArgument,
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
