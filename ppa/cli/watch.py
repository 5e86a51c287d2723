"""`ppa watch`: run a training job, and record it."""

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
from ppa.cli.shared import DbOption, RulesOption, ThresholdsOption, option, with_flags_of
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


@with_flags_of(ppa.watch)
def command(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job.")],
    *,
    settings: ThresholdsOption = None,
    rules: RulesOption = None,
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
