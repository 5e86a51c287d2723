"""The `ppa` command. Only here does an error become text and an exit status."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from typing import Annotated

import typer

import ppa
from ppa.cli import getting_started, jobs, predictions, profiles, saved_runs, stores
from ppa.cli.shared import format_examples
from ppa.errors import Error, os_error_text
from ppa.reporting.console import make_console, print_line
from ppa.wording import audience

INTERRUPTED = 130
TRACEBACK_VARIABLE = "PPA_TRACEBACK"
_EXIT_PATIENCE_S = 3.0

app = typer.Typer(
    help="Find what is slow in a PyTorch input pipeline, and do that part only once.",
    epilog=format_examples("ppa profile train.py:make_dataset", "ppa demo"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (profiles, jobs, getting_started, saved_runs, stores, predictions):
    app.add_typer(_group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ppa {ppa.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options that come before a command from this signature."""


def _error_message(error: BaseException) -> str:
    """The cause and a remedy, also for an error that ppa did not raise on purpose."""
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        cause = f"memory ran out: {error}".rstrip(".: ")
        return f"{cause}. Use fewer workers, or smaller batches or samples."
    if isinstance(error, OSError) and error.errno:
        return f"{error.filename or 'reading or writing failed'}: {os_error_text(error)}."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
    return f"{cause.rstrip('.: ')}. {TRACEBACK_VARIABLE}=1 shows how it came about."


def _print_error(text: str) -> None:
    with contextlib.suppress(OSError):  # standard error may be what failed
        print_line(make_console(stderr=True), text, "red")


def _run_app(arguments: list[str]) -> int:
    try:
        app(arguments, prog_name="ppa")
    except SystemExit as ending:
        cause: BaseException | None = ending
        while cause := cause.__context__ if cause else None:
            if isinstance(cause, KeyboardInterrupt):  # which Typer turns into an exit
                raise cause from None
        if not isinstance(ending.code, int | None):  # the user's code called sys.exit("why")
            raise Error(str(ending.code)) from None
        return ending.code or 0
    return 0


def _exit_despite_stuck_threads(status: int) -> None:
    """End the process by force, since Python's exit waits even for a read that will never end."""
    time.sleep(_EXIT_PATIENCE_S)
    if any(not it.daemon for it in threading.enumerate() if it is not threading.main_thread()):
        atexit._run_exitfuncs()
        os._exit(status)


def run_command(arguments: list[str]) -> int:
    """Run a command in this process, print any error in one line, and return the exit status."""
    was, audience.on_command_line = audience.on_command_line, True
    try:
        status = _run_app(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interrupt:
        for stuck_stage in getattr(interrupt, "__notes__", ()):
            _print_error(stuck_stage)
        return INTERRUPTED
    except BrokenPipeError:
        return 1
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            traceback.print_exc()
        _print_error(_error_message(error))
        return error.exit_status if isinstance(error, Error) else 1
    finally:
        audience.on_command_line = was


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # clean up as for Ctrl-C, unless under nohup
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    arguments, sys.argv[1:] = sys.argv[1:], []  # so that a user's own parser gives its defaults
    status = run_command(arguments)
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or closing it fails again
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # from here on, Ctrl-C would give a traceback
    threading.Thread(target=_exit_despite_stuck_threads, args=[status], daemon=True).start()
    sys.exit(status)
