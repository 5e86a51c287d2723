"""`ppa trace`: explain and replay profiler traces."""

from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DbOption, JsonOption, RulesOption, ThresholdsOption, option, show_job

EXAMPLES = [
    "ppa trace trace.json",
    "ppa trace logs --loader-rate 2000 --fuse aten::add_,aten::relu_",
]
_IF = "What if"


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="A trace for each rank, or their folder.")
    ],
    batch_size: Annotated[str | None, option("N", "Of a rank; else from recorded shapes.")] = None,
    loader_rate: Annotated[str | None, option("N", "A rank's samples a second.", _IF)] = None,
    kernel_speedup: Annotated[str | None, option("N", "Kernels N times as fast.", _IF)] = None,
    comm_speedup: Annotated[str | None, option("N", "The same for communication.", _IF)] = None,
    fuse: Annotated[str | None, option("A,B", "Runs of these operators are one.", _IF)] = None,
    settings: ThresholdsOption = None,
    rules: RulesOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain the steps in PyTorch profiler traces, and replay them with changes."""
    diagnosis = ppa.trace(
        *files,
        batch_size=batch_size,
        loader_rate=loader_rate,
        kernel_speedup=kernel_speedup,
        comm_speedup=comm_speedup,
        fuse=fuse,
        settings=settings or (),
        rules=rules or (),
        db=db,
    )
    show_job(diagnosis, as_json)
