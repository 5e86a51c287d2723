"""The arguments that several commands take, and how those that give advice end."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ppa.jobs.models import BUILT_IN_MODELS
from ppa.reporting.console import make_console, print_line
from ppa.units import format_count

if TYPE_CHECKING:
    from ppa.advice.advice import Advice
    from ppa.jobs.watch.diagnosis import Diagnosis
    from ppa.results.exchange import RunTransfer


def option(metavar: str, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel=panel)


def format_examples(*commands: str) -> str:
    return "\n\n".join(f"Example: {command}" for command in commands)


SpecArgument = Annotated[
    Path,
    typer.Argument(
        metavar="SPEC",
        help="A YAML file, or FILE.py:FUNCTION that returns a torch dataset.",
        readable=False,
    ),
]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"{', '.join(BUILT_IN_MODELS)}, or FILE.py:FUNCTION.")
]
RunArgument = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest profile.")
]
DataOption = Annotated[
    str | None, option("PATH", "A folder or glob that replaces the source's path.")
]
DbOption = Annotated[str | None, option("FILE", "The results file; else $PPA_DB, else ppa.duckdb.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
ScratchOption = Annotated[
    str | None, option("DIR", "A folder on the disk that the store would use; else this one.")
]
NoSwapOption = Annotated[
    bool, typer.Option("--no-swap", help="Run a torch dataset's transforms as they are.")
]
SpecOption = Annotated[
    str | None, option("SPEC", "The pipeline: a YAML file, or FILE.py:FUNCTION.")
]
AllowFrozenOption = Annotated[
    bool, typer.Option("--allow-frozen", help="Also take splits after a random stage.")
]
ThresholdsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="RULE.NAME=VALUE", help="A rule's threshold. It may be repeated."
    ),
]
RulesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--rule", metavar="FILE.py:FUNCTION", help="A rule of your own. It may be repeated."
    ),
]


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def show_transfer(verb: str, transfer: RunTransfer, as_json: bool) -> None:
    if as_json:
        print_json(asdict(transfer))
        return
    ids = f": {', '.join(transfer.runs)}" if transfer.runs else ""
    print_line(
        make_console(), f"{verb} {format_count(len(transfer.runs), 'run')} to {transfer.path}{ids}."
    )
    if transfer.skipped:
        print_line(make_console(), f"There already: {', '.join(transfer.skipped)}.")


def show_advice(advice: Advice, as_json: bool, *, measurements: bool = False) -> None:
    from ppa.reporting.advice import print_advice

    if as_json:
        print_json(advice.to_dict())
    else:
        print_advice(make_console(), advice, measurements=measurements)


def show_job(diagnosis: Diagnosis, as_json: bool) -> None:
    from ppa.reporting.job import print_job

    if as_json:
        print_json(diagnosis.to_dict())
    else:
        print_job(make_console(), diagnosis)
