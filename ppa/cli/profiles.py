"""The commands that profile a pipeline, advise on it, and query the results."""

import gc
import sys
from typing import Annotated, Any

import typer

import ppa
from ppa import flags
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, VerboseOption, option, switch
from ppa.errors import InputError
from ppa.flags import SCRATCH

commands = shared.CommandGroup("The main three")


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
    """Find what is slow in a pipeline, time every split of it, and recommend one."""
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
    """Choose a strategy for any CPU and disk, from a saved profile."""
    if not confirm:
        gc.disable()  # collecting, here and at exit, would take a fifth of this command's time
    advice = ppa.recommend(run, confirm=confirm, pipeline=spec, scratch=scratch, db=db, **query)
    shared.show_advice(advice, as_json, verbose)
    advice.remember()
    gc.freeze()


@commands.add('ppa sql "SELECT split, cache, workers, samples_per_s FROM strategies"')
def sql(
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="DuckDB SQL over the views in docs/sql.md.")
    ],
    format: Annotated[str, option("NAME", "table, csv, json or parquet.")] = "table",
    write: Annotated[bool, switch("--write", "Allow statements other than queries.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Query the results."""
    from ppa.reporting.tables import FORMATS, print_result

    chosen = "json" if as_json else flags.parse_choice("--format", format, FORMATS)
    if chosen == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary. Send it to a file: ppa sql ... > result.parquet")
    print_result(ppa.sql(query, write=write, db=db), chosen)
