"""Finding whether a DataLoader's workers write several batches into the same memory.

Such a job gets the right values only while it takes each batch at once, so it must not be paused.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from .jsonl_writer import append_text
from .loaders import batch_buffers

_REUSED, _CHECKED_BATCHES = "reused", 32


def _notes(folder: str, rank_pid: int) -> str:
    return os.path.join(folder, f"workers.{rank_pid}")


class BufferReuseCheck:
    """Runs in a worker, and tells the training process of memory that is in two of its batches."""

    def __init__(self, torch: Any, folder: str, rank_pid: int) -> None:
        self._torch, self._path, self._left = torch, _notes(folder, rank_pid), _CHECKED_BATCHES
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        append_text(self._path, f"{os.getpid()}\n")

    def add(self, batch: Any) -> None:
        if self._left:
            self._left -= 1
            buffers = batch_buffers(self._torch, batch)
            found = {id(it): it for it in buffers if type(it).__weakrefoffset__}
            if any(key in self._seen for key in found):
                self._left = 0
                append_text(self._path, f"{_REUSED}\n")
            self._seen.update(found)


def are_batches_fresh(folder: str, workers: list[Any]) -> bool:
    """Whether these workers are checked, and none of this process's has reused memory."""
    try:
        with open(_notes(folder, os.getpid())) as file:
            notes = set(file.read().split())
    except FileNotFoundError:
        return False
    return _REUSED not in notes and all(str(it.pid) in notes for it in workers)
