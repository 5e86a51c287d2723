"""The commands for a first try: a demo, a starter spec, and a check of a spec."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ppa
from ppa.api.pipelines import DEMO_REPORT
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, option, show
from ppa.errors import InputError
from ppa.reporting.console import make_console, print_line

_NAMES = (
    "images, imagenet, mae, jitter, resnet-v2, deit, simclr, dino, large-jpeg, large-png, text, "
    "language-model, speech, speech-mp3, speech-flac, signals, video, segmentation or detection."
)
_TASKS = (
    "Where the data fits several: classification, detection, instance-segmentation, segmentation, "
    "keypoints, speech or language-model."
)
_SHEET = "contact-sheet.png"
commands = shared.CommandGroup("Try ppa, or start from a folder of files")


@commands.add("ppa demo", "ppa demo speech-flac --data LibriSpeech/test-other")
def demo(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help=_NAMES)] = "images",
    data: shared.DataOption = None,
    folder: Annotated[
        str, option("DIR", "Where the spec, the data and the report go.")
    ] = "ppa-demo",
    budget: Annotated[str, option("TIME", "How long the profile takes.")] = "60s",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile a bundled pipeline. Without --data it generates its own, and needs no network."""
    advice = ppa.recommend(ppa.demo(name, data=data, folder=folder, budget=budget, db=db))
    shared.show_advice(advice, as_json, verbose=False, lines_after=3)
    terminal = make_console(stderr=as_json)
    print_line(terminal, f"\nThe report, with charts: {Path(folder, DEMO_REPORT)}")
    if not (as_json or data):
        print_line(terminal, "This data was generated. For your own, start with: ppa init FOLDER")


@commands.add("ppa init photos --out photos.yaml")
def init(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="The folder or file with the data.")
    ],
    out: Annotated[str, shared.out_option("FILE", "The spec to write.")] = "pipeline.yaml",
    task: Annotated[str | None, option("NAME", _TASKS)] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a spec, which is a pipeline in YAML, for what is in a folder."""
    from ppa.reporting.check import describe_source

    listing = ppa.init(folder, out, task=task)
    samples = listing and len(listing)
    classes, notes = (listing.catalog.classes, listing.notes) if listing else ((), ())
    if as_json:
        shared.print_json(
            {"path": out, "source_samples": samples, "classes": classes, "notes": notes}
        )
        return
    terminal = make_console()
    found = describe_source(samples, len(classes)) if isinstance(samples, int) else folder
    print_line(terminal, f"Wrote {out} for {found}.", "bold green")
    for note in notes:
        print_line(terminal, f"! {note}", "yellow")
    next_step = f"ppa profile {shlex.quote(out)}"
    print_line(terminal, f"Make its stages match your training, then: {next_step}")


@commands.add("ppa check pipelines/images.yaml --data photos")
def check(
    spec: shared.SpecArgument,
    data: shared.DataOption = None,
    no_swap: shared.NoSwapOption = False,
    samples: Annotated[str, option("N", "How many to try, spread over the source.")] = "8",
    draws: Annotated[
        bool, typer.Option("--show", help="Draw them after each stage, with masks and boxes.")
    ] = False,
    out: Annotated[str | None, shared.out_option("FILE", f"That picture; else {_SHEET}.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a spec, run a few samples, and show each stage's output."""
    from ppa.reporting.check import print_check

    sheet = out or (_SHEET if draws else None)
    check = ppa.check(ppa.load(spec, data, swap=not no_swap), samples=samples, show=sheet)
    show(as_json, asdict(check), print_check, check)
    if sheet:
        print_line(make_console(stderr=as_json), f"The samples after each stage: {sheet}")
    if check.failures:
        raise typer.Exit(InputError.exit_status)
