"""The `ppa profile` command."""

from typing import Any

import ppa
from ppa.cli import shared

EXAMPLES = ["ppa profile pipelines/images.yaml --data photos", "ppa profile train.py:make_dataset"]


@shared.with_flags_of(ppa.profile)
def command(
    spec: shared.SpecArgument,
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    *,
    db: shared.DbOption = None,
    as_json: shared.JsonOption = False,
    **options: Any,
) -> None:
    """Time every split of a pipeline, and recommend one."""
    run = ppa.profile(ppa.load(spec, data, swap=not no_swap), db=db, **options)
    shared.show_advice(ppa.recommend(run), as_json, measurements=True)
