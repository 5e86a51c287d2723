"""The `ppa recommend` command."""

import gc
from typing import Annotated, Any

import typer

import ppa
from ppa.cli.advice_options import with_advice_options
from ppa.cli.shared import DbOption, JsonOption, RunArgument, ScratchOption, SpecOption, show_advice

EXAMPLES = [
    "ppa recommend --cpus 16 --disk 200MB/s",
    "ppa recommend --dataset-size 1300000 --target 3000",
]


@with_advice_options
def command(
    run: RunArgument = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Time the pick under these limits.")
    ] = False,
    spec: SpecOption = None,
    scratch: ScratchOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
    **question: Any,
) -> None:
    """Choose a strategy for any CPU and disk, from a saved profile."""
    if not confirm:
        gc.disable()  # collecting, here and at exit, would take a fifth of this command's time
    advice = ppa.recommend(run, confirm=confirm, pipeline=spec, scratch=scratch, db=db, **question)
    show_advice(advice, as_json)
    advice.remember()
    gc.freeze()
