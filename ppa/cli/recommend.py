"""The `ppa recommend` command."""

import gc
from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared
from ppa.flags import SCRATCH

EXAMPLES = [
    "ppa recommend --cpus 16 --disk 200MB/s",
    "ppa recommend --dataset-size 1300000 --target 3000",
]


@shared.with_flags_of(ppa.recommend)
def command(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest profile.")
    ] = None,
    confirm: Annotated[
        bool, shared.switch("--confirm", "Time the pick under these limits.")
    ] = False,
    spec: shared.SpecOption = None,
    scratch: Annotated[str | None, shared.option(*SCRATCH)] = None,
    db: shared.DbOption = None,
    as_json: shared.JsonOption = False,
    **query: Any,
) -> None:
    """Choose a strategy for any CPU and disk, from a saved profile."""
    if not confirm:
        gc.disable()  # collecting, here and at exit, would take a fifth of this command's time
    advice = ppa.recommend(run, confirm=confirm, pipeline=spec, scratch=scratch, db=db, **query)
    shared.show_advice(advice, as_json)
    advice.remember()
    gc.freeze()
