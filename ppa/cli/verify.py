"""The `ppa verify` command."""

from dataclasses import asdict
from typing import Annotated

import typer

import ppa
from ppa.cli.shared import DataOption, JsonOption, NoSwapOption, SpecOption, option, show, switch
from ppa.errors import Error, InputError
from ppa.reporting.stores import print_verification

EXAMPLES = ["ppa verify store", "ppa verify store --spec pipelines/images.yaml --repair"]


def command(
    store: Annotated[str, typer.Argument(metavar="DIR|URL", help="The store's folder.")],
    spec: SpecOption = None,
    data: DataOption = None,
    no_swap: NoSwapOption = False,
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
