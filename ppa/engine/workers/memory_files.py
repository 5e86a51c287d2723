"""Anonymous files in memory, which processes share and the system frees however they end."""

import ctypes
import os
import tempfile

_CLOSE_ON_EXEC = 1


def create_memory_file(name: bytes) -> int:
    """The descriptor of a new, empty file in memory, or where there are none, a temporary file."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python lacks it in `os`
    if create and (descriptor := create(name, _CLOSE_ON_EXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
