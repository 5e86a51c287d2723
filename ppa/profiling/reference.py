"""Clocks for a shared machine: a reference workload, a thread's own time, and others' load."""

import contextlib
import ctypes
import os
import random
import resource
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import psutil

from ppa import machine

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_VERSION = 2
"""Raise it with any change to the workload, so that its times are not held against older ones."""


class ReferenceWorkload:
    """Under a millisecond of fixed work, whose CPU time says how fast the core is at this moment.

    Like a pipeline, it interprets Python, decodes, maps bytes and copies memory. It uses only the
    standard library, so that an upgrade of NumPy, Pillow, torch or ppa can't slow it too.
    """

    def __init__(self) -> None:
        noise = random.Random(0).randbytes(2**17)
        self._table = bytes(value**2 // 1024 for value in range(256))
        self._text = noise.translate(self._table)
        self._deflated = zlib.compress(self._text[: 2**15])
        self._memory = memoryview(bytearray(noise) * 32)

    @staticmethod
    def name() -> str:
        """All that its speed depends on. Two of its times compare only under one name."""
        python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
        return f"{_VERSION}, {python}, zlib {zlib.ZLIB_RUNTIME_VERSION}, {machine.cpu_model()}"

    def cpu_ns(self) -> int:
        """Run it once."""
        started, counts, half = time.thread_time_ns(), dict[int, int](), len(self._memory) // 2
        for value in self._text[:5_000]:
            counts[value] = counts.get(value, 0) + 1
        zlib.decompress(self._deflated)
        for _ in range(4):
            self._text.translate(self._table)
        self._memory[:half] = self._memory[half:]
        return time.thread_time_ns() - started


def stop_returning_memory() -> None:
    """Stop glibc from giving memory back to the system, for the rest of this process.

    Whether it does depends on where the heap's blocks happen to lie, and so do the page faults
    that follow.
    """
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)


def _sleeps() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _unqueued_ns() -> int:
    """A wall clock that stands still while this thread waits for a core, where Linux says so."""

    def queued_ns() -> int:
        with contextlib.suppress(OSError):
            return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
        return 0

    while True:
        before, now = queued_ns(), time.perf_counter_ns()
        if queued_ns() == before:
            return now - before


class ThreadTime(NamedTuple):
    """The time that a thread spent working, and blocked: on a sleep, a lock or a read."""

    cpu_ns: float
    wait_ns: float


class ThreadStopwatch:
    """Times this thread from now on. The time for which other programs had its core is left out."""

    def __init__(self) -> None:
        self._wall_ns, self._sleeps = _unqueued_ns(), _sleeps()
        self._cpu_ns = time.thread_time_ns()

    def read(self) -> ThreadTime:
        cpu_ns = time.thread_time_ns() - self._cpu_ns
        if _sleeps() == self._sleeps:  # so any other delay was a hypervisor's or a quota's
            return ThreadTime(cpu_ns, 0)
        return ThreadTime(cpu_ns, max(_unqueued_ns() - self._wall_ns - cpu_ns, 0))


class CrowdingMeter:
    """Measures the share of this process's cores that other programs and a hypervisor take."""

    def __init__(self) -> None:
        self._started_s, self._unused_s = time.monotonic(), self._ours_or_idle_s()

    @staticmethod
    def _ours_or_idle_s() -> float:
        cpus, own = psutil.cpu_times(percpu=True), psutil.Process()
        allowed = os.sched_getaffinity(0) if machine.can_pin() else range(len(cpus))
        ours = [it for number, it in enumerate(cpus) if number in allowed]
        total_s = sum(it.idle + getattr(it, "iowait", 0) for it in ours)
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error):  # it has just ended
                total_s += sum(process.cpu_times()[:4])
        return float(total_s)

    def share(self) -> float:
        """The mean since the meter was made."""
        cores = (self._ours_or_idle_s() - self._unused_s) / (time.monotonic() - self._started_s)
        return min(max(1 - cores / machine.usable_cpus(), 0), 0.99)
