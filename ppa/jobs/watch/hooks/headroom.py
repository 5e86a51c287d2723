"""Whether a process has the memory and file descriptors for all its prefetched batches at once.

A job that always waits has never held them all, so it may be living near a limit unawares.
"""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .loaders import batch_buffers

_CGROUPS = (
    ("/sys/fs/cgroup", "", "memory.max", ("anon", "shmem")),
    ("/sys/fs/cgroup/memory", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)
"""For each version: its root, its controller, its limit's file, and what it can't reclaim."""


def _numbers(path: Path) -> dict[str, int]:
    return {it[0]: int(it[1]) for it in map(str.split, path.read_text().splitlines())}


def _free_bytes() -> Iterator[int]:
    """What is left of shared memory, of the machine's, and of each enclosing cgroup's."""
    yield shutil.disk_usage("/dev/shm").free
    yield 1024 * _numbers(Path("/proc/meminfo"))["MemAvailable:"]
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for root, controller, limit, used in _CGROUPS:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (Path(root, it) for it in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit
                most = int((folder / limit).read_text())
                yield most - sum(map(_numbers(folder / "memory.stat").__getitem__, used))


def has_room(torch: Any, batch: Any, count: int, ranks: int) -> bool:
    """Whether `count` such batches, on each of a node's ranks, take under half of what is free."""
    buffers = list(batch_buffers(torch, batch))
    storages = [it for it in buffers if isinstance(it, torch.UntypedStorage)]
    size = sum(it.nbytes() for it in storages)
    size += sum(it.nbytes for it in buffers if isinstance(getattr(it, "nbytes", None), int))
    try:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))
        return 2 * count * len(storages) < files and 2 * count * ranks * size < min(_free_bytes())
    except (OSError, KeyError):
        return False
