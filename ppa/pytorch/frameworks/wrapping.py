"""Wraps a framework's function, taking its arguments by name. Its version may be unknown."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
"""Makes the call that was wrapped. Its keyword arguments replace those that were given."""

IN_USE = threading.Event()
"""Set once the program has made a `Loader` or called `tune`. Until then, no wrapper runs."""
UNKNOWN: dict[str, str] = {}
"""For each imported framework that could not be wrapped in full, a sentence that says so."""


def note_unknown(module: str, reason: str) -> None:
    package = module.partition(".")[0]
    UNKNOWN.setdefault(package, f"ppa does not know this version of {package}: {reason}.")


def warn_of_unknown_frameworks() -> None:
    for sentence in UNKNOWN.values():
        advice = "With it, resume a ppa.Loader only at an epoch's end."
        warnings.warn(f"{sentence} {advice}", stacklevel=3)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a class's or a module's function by `wrapper(call, ...)`.

    The wrapper's other parameters name those of the function's that it is given.
    """
    original, needed = getattr(owner, name, None), list(inspect.signature(wrapper).parameters)[1:]
    if original is None or not set(needed) <= set(inspect.signature(original).parameters):
        note_unknown(getattr(owner, "__module__", owner.__name__), f"{name} is gone or has changed")
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not IN_USE.is_set():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        def call(**changes: Any) -> Any:
            bound.arguments.update(changes)
            return original(*bound.args, **bound.kwargs)

        return wrapper(call, *(bound.arguments[it] for it in needed))

    setattr(owner, name, wrapped)
