"""The arguments and options that several commands take, and the output that they share."""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ppa import flags
from ppa.jobs.models import BUILT_IN_MODELS
from ppa.reporting.console import make_console
from ppa.reporting.saved_runs import print_transfer

if TYPE_CHECKING:
    from ppa.advice.advice import Advice
    from ppa.jobs.watch.diagnosis import Diagnosis
    from ppa.results.exchange import RunTransfer


def option(metavar: str | None, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel=panel)


def switch(name: str, help_text: str, panel: str | None = None) -> Any:
    """An option without a value. Unless it is named, Typer gives it a `--no-` twin."""
    return typer.Option(name, help=help_text, rich_help_panel=panel)


def out_option(metavar: str, help_text: str) -> Any:
    return typer.Option("--out", "-o", metavar=metavar, help=help_text)


def with_flags_of(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Give a command the flags that `function` declares, which it receives as `**options`."""

    def as_option(name: str, flag: flags.Flag) -> inspect.Parameter:
        declared = inspect.signature(function).parameters[name]
        kind = declared.annotation if declared.annotation in (bool, int) else str | None
        shown = option(*flag) if flag.metavar else switch(flags.flag_name(name), *flag[1:])
        return declared.replace(annotation=Annotated[kind, shown])

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        added = itertools.starmap(as_option, vars(function)["flags"].items())
        command.__signature__ = inspect.Signature(sorted([*added, *own], key=lambda it: it.kind))
        return command

    return decorate


def format_examples(*commands: str) -> str:
    return "\n\n".join(f"Example: {command}" for command in commands)


class CommandGroup(typer.Typer):
    """A Typer app whose `add` registers commands under one title of `ppa --help`."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def add(self, *examples: str, **parser_settings: Any) -> Callable[[Any], Any]:
        """A decorator that makes a function the command of its name, with examples in its help."""
        return lambda function: self.command(
            function.__name__.rstrip("_"),
            epilog=format_examples(*examples),
            rich_help_panel=self._title,
            context_settings=parser_settings,
        )(function)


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
DataOption = Annotated[
    str | None, option("PATH", "A folder or glob that replaces the source's path.")
]
DbOption = Annotated[str | None, option("FILE", "The results file; else $PPA_DB, else ppa.duckdb.")]
JsonOption = Annotated[bool, switch("--json", "Print only JSON on standard output.")]
VerboseOption = Annotated[bool, switch("--verbose", "Print every measurement and assumption.")]
NoSwapOption = Annotated[bool, switch("--no-swap", "Run a torch dataset's transforms as they are.")]
SpecOption = Annotated[
    str | None, option("SPEC", "The pipeline: a YAML file, or FILE.py:FUNCTION.")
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


def show(as_json: bool, data: object, printer: Callable[..., None], *result: Any) -> None:
    """Print `data` as JSON, or else have `printer` write the result to the terminal."""
    if as_json:
        print_json(data)
    else:
        printer(make_console(), *result)


def show_transfer(verb: str, transfer: RunTransfer, as_json: bool) -> None:
    """Print which runs were exported or imported."""
    show(as_json, asdict(transfer), print_transfer, transfer, verb)


def show_advice(advice: Advice, as_json: bool, verbose: bool, lines_after: int = 0) -> None:
    from ppa.reporting.advice import print_advice

    show(as_json, advice.to_dict(), print_advice, advice, verbose, lines_after)


def show_job(diagnosis: Diagnosis, as_json: bool) -> None:
    from ppa.reporting.job import print_job

    show(as_json, diagnosis.to_dict(), print_job, diagnosis)
