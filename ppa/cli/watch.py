"""`ppa watch`: run a training job, and record it."""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import ppa
from ppa.cli.shared import DbOption, RulesOption, ThresholdsOption, option
from ppa.errors import InputError, os_error_text
from ppa.reporting.console import make_console, print_line

EXAMPLES = ["ppa watch -- python train.py", "ppa watch --operators 5 -- torchrun train.py"]
CONTEXT = {"allow_interspersed_args": False}


def _exit_like_job(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job.")],
    interval: Annotated[str, option("TIME", "Between readings of the system.")] = "500ms",
    patience: Annotated[str, option("TIME", "How long a rule fires before it is told.")] = "10s",
    operators: Annotated[str | None, option("N", "Run torch.profiler for N steps.")] = None,
    settings: ThresholdsOption = None,
    rules: RulesOption = None,
    node: Annotated[str | None, option("NAME", "This node's name; else the host's.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no findings or summary.")] = False,
    json_out: Annotated[Path | None, option("FILE", "Write the summary there as JSON.")] = None,
    db: DbOption = None,
) -> None:
    """Run a training job, and say whether it waits for data and what else is wrong."""
    if json_out:
        target = json_out if json_out.exists() else json_out.parent
        if json_out.is_dir() or not os.access(target, os.W_OK):
            raise InputError(f"{json_out} can't be written. Name another --json-out.")
    watched = ppa.watch(
        job,
        interval=interval,
        patience=patience,
        operators=operators,
        settings=settings or (),
        rules=rules or (),
        node=node,
        quiet=quiet,
        db=db,
    )
    try:
        if json_out and watched.diagnosis:
            json_out.write_text(json.dumps(watched.diagnosis.to_dict(), indent=2) + "\n")
    except OSError as error:
        print_line(
            make_console(stderr=True),
            f"{json_out} can't be written: {os_error_text(error)}.",
            "red",
        )
    _exit_like_job(watched.exit_status or 0)
