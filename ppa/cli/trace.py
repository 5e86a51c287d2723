"""`ppa trace`: explain and replay profiler traces."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared

EXAMPLES = [
    "ppa trace trace.json",
    "ppa trace logs --loader-rate 2000 --fuse aten::add_,aten::relu_",
]


@shared.with_flags_of(ppa.trace)
def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="A trace for each rank, or their folder.")
    ],
    *,
    settings: shared.ThresholdsOption = None,
    rules: shared.RulesOption = None,
    db: shared.DbOption = None,
    as_json: shared.JsonOption = False,
    **options: Any,
) -> None:
    """Explain the steps in PyTorch profiler traces, and replay them with changes."""
    diagnosis = ppa.trace(*files, settings=settings or (), rules=rules or (), db=db, **options)
    shared.show_job(diagnosis, as_json)
