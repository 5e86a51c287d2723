"""The commands that build, verify and clean up stores."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, option, show, switch
from ppa.errors import Error, InputError
from ppa.reporting.console import make_console, print_line
from ppa.reporting.stores import print_leftovers, print_verification

commands = shared.CommandGroup("Build and look after")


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
    """Run the offline stages over the whole source, and store their output. It resumes."""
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


@commands.add("ppa verify store", "ppa verify store --spec pipelines/images.yaml --repair")
def verify(
    store: Annotated[str, typer.Argument(metavar="DIR|URL", help="The store's folder.")],
    spec: shared.SpecOption = None,
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    samples: Annotated[str, option("N", "How many to recompute, with --spec.")] = "8",
    repair: Annotated[bool, switch("--repair", "Rebuild what is damaged or has changed.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a store's checksums and its source, and name what is damaged."""
    if data and not spec:
        raise InputError("--data replaces a spec's path. Give --spec too.")
    pipeline = ppa.load(spec, data, swap=not no_swap) if spec else None
    found = ppa.verify(store, pipeline, samples=samples, repair=repair)
    show(as_json, {"ok": found.ok, **asdict(found)}, print_verification, found)
    if not found.ok:
        raise typer.Exit(Error.exit_status)


@commands.add("ppa clean", "ppa clean /data --remove")
def clean(
    folder: Annotated[str, typer.Argument(metavar="[DIR|URL]", help="Where ppa worked.")] = ".",
    remove: Annotated[bool, switch("--remove", "Remove what is found.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List what killed commands left behind. What a running one uses is never listed."""
    leftovers = ppa.clean(folder, remove=remove)
    show(as_json, list(map(asdict, leftovers)), print_leftovers, leftovers, remove)
