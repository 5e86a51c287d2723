"""Appending rows to the spool's JSON Lines files, which `ppa.results.job_logs` reads."""

from __future__ import annotations

import json
import os
import time
from typing import Any

SEGMENT_BYTES = 2 * 2**20

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def append_text(path: str, text: str) -> None:
    """Append in one write, so that several processes can share the file."""
    with open(path, "ab", buffering=0) as file:
        file.write(text.encode())


class JsonlWriter:
    """Appends one table's rows to numbered JSON Lines files, unbuffered, so a crash loses none."""

    def __init__(self, folder: str, table: str) -> None:
        self._stem = os.path.join(folder, f"{table}.{os.getpid()}-{time.monotonic_ns()}")
        self._segments, self._room, self._file = 0, 0, -1

    def add(self, row: dict[str, Any]) -> None:
        self.add_line(_encode(row))

    def add_line(self, text: str) -> None:
        if self._room <= 0:
            self.close()
            path = f"{self._stem}.{self._segments:06d}.jsonl"
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._segments, self._room = self._segments + 1, SEGMENT_BYTES
        line = f"{text}\n".encode(errors="replace")
        self._room -= len(line)
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError:
            self.close()  # or the next row would be joined to this torn one
            raise

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._room, self._file = 0, -1
