"""The commands that verify and clean up stores."""

from dataclasses import asdict
from typing import Annotated

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import JsonOption, option, show, switch
from ppa.errors import Error, InputError
from ppa.reporting.stores import print_leftovers, print_verification

commands = shared.CommandGroup("Look after stores")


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
