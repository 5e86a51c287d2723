"""The commands for ppa's main job: profile a pipeline, advise on it, and build its store."""

import gc
from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, VerboseOption, option, show, switch
from ppa.flags import SCRATCH
from ppa.reporting.console import make_console, print_line

commands = shared.CommandGroup("Speed up a dataset")


@commands.add(
    "ppa profile pipelines/images.yaml --data photos", "ppa profile train.py:make_dataset"
)
@shared.with_flags_of(ppa.profile)
def profile(
    spec: shared.SpecArgument,
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    *,
    verbose: VerboseOption = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Find what is slow in a dataset, and which of its steps to run only once."""
    run = ppa.profile(ppa.load(spec, data, swap=not no_swap), db=db, **options)
    shared.show_advice(ppa.recommend(run), as_json, verbose)


@commands.add(
    "ppa recommend --cpus 16 --disk 200MB/s", "ppa recommend --dataset-size 1300000 --target 3000"
)
@shared.with_flags_of(ppa.recommend)
def recommend(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest profile.")
    ] = None,
    confirm: Annotated[bool, switch("--confirm", "Time the pick under these limits.")] = False,
    spec: shared.SpecOption = None,
    scratch: Annotated[str | None, option(*SCRATCH)] = None,
    verbose: VerboseOption = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    **query: Any,
) -> None:
    """Give the advice for another CPU, disk or size of dataset, from a saved profile."""
    if not confirm:
        gc.disable()  # collecting, here and at exit, would take a fifth of this command's time
    advice = ppa.recommend(run, confirm=confirm, pipeline=spec, scratch=scratch, db=db, **query)
    shared.show_advice(advice, as_json, verbose)
    advice.remember()
    gc.freeze()


@commands.add(
    "ppa build pipelines/images.yaml --data photos --out store --split resize",
    "ppa build spec.yaml --out s3://bucket/store --ray auto",
    "ppa build spec.yaml --out shards --format webdataset",
)
@shared.with_flags_of(ppa.build)
def build(
    spec: shared.SpecArgument,
    out: Annotated[str, option("DIR|URL", "The store's folder.")],
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    *,
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Run those steps on the whole dataset, and save the result as a store. It resumes."""
    from ppa.reporting.export import print_export
    from ppa.reporting.next_steps import format_load_call
    from ppa.reporting.stores import build_json, print_build

    store = ppa.build(ppa.load(spec, data, swap=not no_swap), out, db=db, **options)
    if options["format"] is not None:
        show(as_json, vars(store), print_export, store)
        return
    if as_json:
        shared.print_json(build_json(store))
        return
    print_build(terminal := make_console(), store, out)
    load_call = format_load_call(str(spec), data, not no_swap)
    print_line(terminal, f"Next: ppa.Loader({load_call}, store={out!r})")
