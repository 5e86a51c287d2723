"""Pausing Python's garbage collector while `tune` starts, which saves a fifth of that time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def garbage_collection(*, enabled: bool) -> Iterator[None]:
    """Switch the collector for a `with` block. Each import may set it to walk all of torch."""
    was_enabled = gc.isenabled()
    (gc.enable if enabled else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if was_enabled else gc.disable)()
