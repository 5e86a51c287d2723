"""The `ppa demo` command."""

from pathlib import Path
from typing import Annotated

import typer

import ppa
from ppa.api.pipelines import DEMO_REPORT
from ppa.cli.shared import DataOption, DbOption, JsonOption, option, show_advice
from ppa.reporting.console import make_console, print_line

EXAMPLES = ["ppa demo", "ppa demo speech-flac --data LibriSpeech/test-other"]
_NAMES = "images, imagenet, large-jpeg, large-png, text, speech-mp3, speech-flac or signals."


def command(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help=_NAMES)] = "images",
    data: DataOption = None,
    folder: Annotated[
        str, option("DIR", "Where the spec, the data and the report go.")
    ] = "ppa-demo",
    budget: Annotated[str, option("TIME", "How long the profile takes.")] = "60s",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile a bundled pipeline. Without --data it generates its own, and needs no network."""
    advice = ppa.recommend(ppa.demo(name, data=data, folder=folder, budget=budget, db=db))
    show_advice(advice, as_json, measurements=True)
    terminal = make_console(stderr=as_json)
    print_line(terminal, f"\nThe report, with charts: {Path(folder, DEMO_REPORT)}")
    if not (as_json or data):
        print_line(terminal, "This data was generated. For your own, start with: ppa init FOLDER")
