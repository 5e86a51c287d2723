"""`ppa learn`, which makes a resource predictor."""

from typing import Annotated, Any

import ppa
from ppa.cli.shared import DbOption, JsonOption, out_option, show, with_flags_of

EXAMPLES = ["ppa learn --adapt bundled --ranks 4", "ppa learn --method p2p -o p2p.json"]


@with_flags_of(ppa.learn)
def command(
    *,
    out: Annotated[str, out_option("FILE", "The predictor.")] = "ppa-resources.json",
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Learn how models use this machine's cores, memory and network, for `ppa forecast`."""
    from ppa.reporting.calibration import print_learnt

    result = ppa.learn(out=out, db=db, **options)
    show(as_json, result.to_dict(), print_learnt, result)
