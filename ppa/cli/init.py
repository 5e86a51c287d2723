"""The `ppa init` command."""

import shlex
from typing import Annotated

import typer

import ppa
from ppa.cli.shared import JsonOption, out_option, print_json
from ppa.reporting.console import make_console, print_line

EXAMPLES = ["ppa init photos --out photos.yaml"]


def command(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="The folder or file with the data.")
    ],
    out: Annotated[str, out_option("FILE", "The spec to write.")] = "pipeline.yaml",
    as_json: JsonOption = False,
) -> None:
    """Write a starter spec for what is in a folder."""
    from ppa.reporting.check import describe_source

    listing = ppa.init(folder, out)
    samples = listing and len(listing)
    classes, notes = (listing.catalog.classes, listing.notes) if listing else ((), ())
    if as_json:
        print_json({"path": out, "source_samples": samples, "classes": classes, "notes": notes})
        return
    terminal = make_console()
    found = describe_source(samples, len(classes)) if isinstance(samples, int) else folder
    print_line(terminal, f"Wrote {out} for {found}.", "bold green")
    for note in notes:
        print_line(terminal, f"! {note}", "yellow")
    next_step = f"ppa profile {shlex.quote(out)}"
    print_line(terminal, f"Make its stages match your training, then: {next_step}")
