"""Anonymous files in memory, which processes share and the system frees however they end."""

import ctypes
import functools
import os
import tempfile
from collections.abc import Callable

_CLOSE_ON_EXEC = 1


@functools.cache
def _memfd_create() -> Callable[[bytes, int], int] | None:
    """From libc, since conda's builds of Python lack `os.memfd_create`."""
    return getattr(ctypes.CDLL(None), "memfd_create", None)


def create_memory_file(name: bytes) -> int:
    """The descriptor of a new, empty one. Where there are none, a temporary file stands in."""
    if (create := _memfd_create()) and (descriptor := create(name, _CLOSE_ON_EXEC)) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
