"""Reading a dataset's items in a worker, and finding which kind of worker it can be read in.

Reading an item can open files and start threads, which a worker that is forked later would share
or wait for in vain. So the user's process reads none, unless a forked worker has failed to.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch.layout import DatasetLayout, dataset_parts, merge_parts
from ppa.pytorch.from_torch.probe import DatasetProbe
from ppa.pytorch.from_torch.search import FromTorchOptions, LayoutSearch

ITEM_TIMEOUT_S = 10
"""For an item in a forked worker, until it is known how long one takes."""


def _connections() -> dict[int, int]:
    """The inode of each socket and pipe that this process has open, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if descriptor > 2 and (stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                found[descriptor] = status.st_ino
    return found


def _disconnect(parents: dict[int, int]) -> None:
    """Make any use of the parent's connections fail. Workers sharing one would swap answers."""
    unusable = os.open("/", os.O_RDONLY)
    for descriptor, _ in _connections().items() & parents.items():
        os.dup2(unusable, descriptor)


def _search(
    dataset: Any,
    choices: FromTorchOptions,
    worker_init: Callable[[], None] | None,
    parents: dict[int, int],
) -> DatasetLayout:
    _disconnect(parents)
    if worker_init:
        before = DependencyScan(dataset).digests
        worker_init()
        if (
            DependencyScan(dataset).digests != before
        ):  # a split reads a copy, which would not be changed
            choices = replace(choices, split=False)
    return LayoutSearch(dataset, choices, ITEM_TIMEOUT_S).best()


def _read(
    dataset: Any, worker_init: Callable[[], None] | None, parents: dict[int, int], patience_s: int
) -> None:
    _disconnect(parents)
    if worker_init:
        worker_init()
    for piece in merge_parts(dataset_parts(dataset)):
        DatasetProbe(*piece, count=2, patience_s=patience_s)


def find_layout(
    dataset: Any, choices: FromTorchOptions, worker_init: Callable[[], None] | None
) -> DatasetLayout:
    """The dataset's layout, with the start method that its workers need."""
    if multiprocessing.current_process().daemon:  # a DataLoader's worker, which can't fork
        return LayoutSearch(dataset, choices).best()
    with contextlib.suppress(Exception):  # a fault of the dataset's own is raised again below
        return run_in_subprocess(
            functools.partial(_search, dataset, choices, worker_init, _connections())
        )
    search = LayoutSearch(dataset, choices)
    layout, patience_s = search.best(), 2 + math.ceil(10 * search.slowest_s)
    for method, patience in ((None, patience_s), ("spawn", patience_s + ITEM_TIMEOUT_S)):
        read = functools.partial(_read, dataset, worker_init, _connections(), patience)
        with contextlib.suppress(Exception):
            run_in_subprocess(read, method)
            return replace(layout, start_method=layout.start_method or method)
    return replace(layout, start_method=INLINE)
