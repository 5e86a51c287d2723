"""The memory of a job's processes.

The kernel walks every page to work out PSS. So that is read as often as stays cheap, and between
those times it is moved by the change in each process's anonymous memory, which costs nothing.
"""

import contextlib
import mmap
import os
import time
from dataclasses import dataclass

import psutil

from ppa.tabular import Row

_CORE_BUDGET = 0.002  # the share of a core that reading PSS may take


def _proc_fields(pid: int, name: str) -> list[bytes]:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(4096).split()


def _anonymous_bytes(pid: int) -> int:
    if not psutil.LINUX:
        return psutil.Process(pid).memory_info().rss
    _, resident, shared, *_ = _proc_fields(pid, "statm")
    return (int(resident) - int(shared)) * mmap.PAGESIZE


@dataclass
class _ProcessMemory:
    """One process's memory in bytes: anonymous, mapped files, and the rest of its PSS."""

    anonymous: int
    files: int = 0
    rest: int = 0  # negative where anonymous pages are shared

    @classmethod
    def of(cls, pid: int) -> "_ProcessMemory":
        if not psutil.LINUX:
            return cls(_anonymous_bytes(pid))
        words, anonymous = _proc_fields(pid, "smaps_rollup"), _anonymous_bytes(pid)
        pss, files = (
            1024 * int(words[words.index(name) + 1]) if name in words else 0
            for name in (b"Pss:", b"Pss_File:")
        )
        return cls(anonymous, files, pss - files - anonymous)


class ProcessTreeMemory:
    """Tracks the total memory of a process and its descendants."""

    def __init__(self, job: psutil.Process) -> None:
        self._job, self._sizes = job, dict[int, _ProcessMemory]()
        self._began = self._due = time.monotonic()

    def _read_pss(self) -> None:
        started, self._sizes = time.process_time(), {}
        with contextlib.suppress(psutil.Error):
            tree = {process.pid for process in (self._job, *self._job.children(recursive=True))}
            for pid in tree - {os.getpid()}:
                with contextlib.suppress(psutil.Error, OSError):
                    self._sizes[pid] = _ProcessMemory.of(pid)
        now, cheap_s = time.monotonic(), (time.process_time() - started) / _CORE_BUDGET
        self._due = now + min(cheap_s, 2 * (now - self._began))  # a young job is still forking

    def read(self) -> Row:
        if time.monotonic() >= self._due:
            self._read_pss()
        for pid, size in self._sizes.items():
            # One that has ended keeps its size until PSS is next read, as for a new worker.
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                size.anonymous = _anonymous_bytes(pid) or size.anonymous
        files = sum(size.files for size in self._sizes.values())
        total = files + sum(max(size.anonymous + size.rest, 0) for size in self._sizes.values())
        return {"memory": total, "mapped_files": files} if total else {}
