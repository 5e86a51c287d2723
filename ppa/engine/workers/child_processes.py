"""What a child process inherits as it starts: the module search path, and a blocked Ctrl-C."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator


def python_environment(*first_on_path: str) -> dict[str, str]:
    """The environment for a new interpreter that finds all the modules that this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([*first_on_path, *map(str, sys.path)])}


@contextlib.contextmanager
def sigint_blocked() -> Iterator[None]:
    """Blocks Ctrl-C. A child inherits the mask, so is safe until it has come to ignore it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # raises one that came before
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
