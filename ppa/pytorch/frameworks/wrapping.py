"""Wraps a framework's function, taking its arguments by name."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
"""Makes the call that was wrapped. Its keyword arguments replace those that were given."""


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a class's or a module's function by `wrapper(call, ...)`.

    The wrapper's other parameters name those of the function's that it is given.
    """
    original, needed = getattr(owner, name, None), list(inspect.signature(wrapper).parameters)[1:]
    if original is None or not set(needed) <= set(inspect.signature(original).parameters):
        package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        warnings.warn(
            f"ppa does not know this version of {package}, whose {name} is missing or has changed. "
            "With it, resume a ppa.Loader only at an epoch's end.",
            stacklevel=2,
        )
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        def call(**changes: Any) -> Any:
            bound.arguments.update(changes)
            return original(*bound.args, **bound.kwargs)

        return wrapper(call, *(bound.arguments[it] for it in needed))

    setattr(owner, name, wrapped)
