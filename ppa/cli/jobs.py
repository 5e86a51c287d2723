"""The commands that watch a training job, and explain its recording or its trace."""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, option
from ppa.errors import InputError, os_error_text
from ppa.reporting.console import make_console, print_line

commands = shared.CommandGroup("Find out whether a job waits for data")


def _exit_like_job(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


@commands.add(
    "ppa watch -- python train.py",
    "ppa watch --operators 5 -- torchrun train.py",
    allow_interspersed_args=False,
)
@shared.with_flags_of(ppa.watch)
def watch(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job.")],
    *,
    settings: shared.ThresholdsOption = None,
    rules: shared.RulesOption = None,
    json_out: Annotated[Path | None, option("FILE", "Write the summary there as JSON.")] = None,
    db: DbOption = None,
    **options: Any,
) -> None:
    """Run a training job, and say whether it waits for data and what else is wrong."""
    if json_out:
        target = json_out if json_out.exists() else json_out.parent
        if json_out.is_dir() or not os.access(target, os.W_OK):
            raise InputError(f"{json_out} can't be written. Name another --json-out.")
    watched = ppa.watch(job, settings=settings or (), rules=rules or (), db=db, **options)
    try:
        if json_out and watched.diagnosis:
            json_out.write_text(json.dumps(watched.diagnosis.to_dict(), indent=2) + "\n")
    except OSError as error:
        problem = f"{json_out} can't be written: {os_error_text(error)}."
        print_line(make_console(stderr=True), problem, "red")
    _exit_like_job(watched.exit_status or 0)


@commands.add("ppa diagnose", "ppa diagnose 3f2a --set input_bound.percent=5 --rule rules.py:slow")
def diagnose(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest watch.")
    ] = None,
    settings: shared.ThresholdsOption = None,
    rules: shared.RulesOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sum up a watched job and run its rules again, even while it runs."""
    shared.show_job(ppa.diagnose(run, settings=settings or (), rules=rules or (), db=db), as_json)


@commands.add("ppa merge node0.duckdb node1.duckdb", "ppa merge 3f2a 90bc")
def merge(
    sources: Annotated[
        list[str], typer.Argument(metavar="RUN|FILE...", help="Each node's run or results file.")
    ],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make one run of a job that was watched on several nodes, on one clock."""
    shared.show_job(ppa.merge(*sources, db=db), as_json)


@commands.add(
    "ppa trace trace.json", "ppa trace logs --loader-rate 2000 --fuse aten::add_,aten::relu_"
)
@shared.with_flags_of(ppa.trace)
def trace(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="A trace for each rank, or their folder.")
    ],
    *,
    settings: shared.ThresholdsOption = None,
    rules: shared.RulesOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Explain the steps in PyTorch profiler traces, and replay them with changes."""
    diagnosis = ppa.trace(*files, settings=settings or (), rules=rules or (), db=db, **options)
    shared.show_job(diagnosis, as_json)
