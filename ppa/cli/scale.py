"""`ppa scale`: measure and predict data-parallel scaling."""

from typing import Annotated

import ppa
from ppa.cli.shared import DbOption, JsonOption, ModelArgument, option, print_json
from ppa.reporting.console import make_console

EXAMPLES = ["ppa scale lenet", "ppa scale model.py:make --batch-sizes 16,32 --link 100Gbit/s"]


def command(
    model: ModelArgument,
    ranks: Annotated[str | None, option("N,N", "To time or predict; else 1,2,4,8,64.")] = None,
    batch_sizes: Annotated[str, option("N,N", "On one rank.")] = "16",
    methods: Annotated[str, option("A,B", "Ways to update the weights.")] = "allreduce,p2p",
    scaling: Annotated[str, option("A,B", "The batch for each rank, or shared.")] = "weak,strong",
    rounds: Annotated[str, option("N", "How often each setting is timed.")] = "3",
    duration: Annotated[str, option("TIME", "For a setting in a round.")] = "1s",
    link: Annotated[str | None, option("RATE", "Predict for this link; else as probed.")] = None,
    latency: Annotated[str | None, option("TIME", "Of that link; else 20us.")] = None,
    ranks_per_node: Annotated[str, option("N", "How many a --target feeds.")] = "8",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how a model's training scales over ranks, and the input rate that it needs."""
    from ppa.reporting.scaling import print_scaling

    result = ppa.scale(
        model,
        ranks=ranks,
        batch_sizes=batch_sizes,
        methods=methods,
        scaling=scaling,
        rounds=rounds,
        duration=duration,
        link=link,
        latency=latency,
        ranks_per_node=ranks_per_node,
        db=db,
    )
    if result and as_json:
        print_json(result.to_dict())
    elif result:
        print_scaling(make_console(), result)
