"""`ppa scale`: measure and predict data-parallel scaling."""

from typing import Any

import ppa
from ppa.cli.shared import DbOption, JsonOption, ModelArgument, show, with_flags_of

EXAMPLES = ["ppa scale lenet", "ppa scale model.py:make --batch-sizes 16,32 --link 100Gbit/s"]


@with_flags_of(ppa.scale)
def command(
    model: ModelArgument, *, db: DbOption = None, as_json: JsonOption = False, **options: Any
) -> None:
    """Measure how a model's training scales over ranks, and the input rate that it needs."""
    from ppa.reporting.scaling import print_scaling

    if result := ppa.scale(model, db=db, **options):
        show(as_json, result.to_dict(), print_scaling, result)
