"""An array of booleans that a process shares with its workers."""

import contextlib
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

_TOKEN_BYTES = 16


class SharedFlags:
    """Booleans in shared memory, which start false and are only ever set, so they need no lock.

    A fork inherits the mapping, and a spawned process opens the same unnamed file through /proc.
    Where it can't, it gets flags of its own.
    """

    def __init__(self, count: int, path: str = "", token: bytes = b"") -> None:
        """`path` and `token` are those of the flags to share, when unpickling."""
        self._path, size = "", _TOKEN_BYTES + count
        memory = self._attach(path, token, size) or self._create(size)
        self._token = memory[:_TOKEN_BYTES]
        self.array = np.frombuffer(memory, np.bool_, count, _TOKEN_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFlags, (len(self.array), self._path, self._token)

    def _attach(self, path: str, token: bytes, size: int) -> mmap.mmap | None:
        with contextlib.suppress(OSError):
            # The owner may have ended, and its number have gone to another process.
            if os.path.getsize(path) == size:
                with open(path, "r+b") as file:
                    if file.read(_TOKEN_BYTES) == token:
                        self._path = path
                        return mmap.mmap(file.fileno(), size)
        return None

    def _create(self, size: int) -> mmap.mmap:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close).atexit = False
            file.write(os.urandom(_TOKEN_BYTES).ljust(size, b"\0"))
            file.flush()  # so that a full disk is an error here, and no bus error later
        except OSError:
            return mmap.mmap(-1, size)
        self._path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        return mmap.mmap(file.fileno(), size)
