"""Probes a dataset in a worker process, so that its open files and threads stay out of ours.

Reading an item can open files and start threads, which a worker that is forked later would share or
wait for in vain. So the user's process reads none, unless a forked worker has failed to.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch.layout import DatasetLayout
from ppa.pytorch.from_torch.libraries.torch import dataset_parts, merge_parts
from ppa.pytorch.from_torch.probe import DatasetProbe
from ppa.pytorch.from_torch.search import FromTorchOptions, LayoutSearch

R = TypeVar("R")

ITEM_TIMEOUT_S = 10
"""How long an item may take in a forked worker, until it is known how long one takes."""


def _connections() -> dict[int, int]:
    """The inode of each socket and pipe that this process has open, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if descriptor > 2 and (stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                found[descriptor] = status.st_ino
    return found


def _run_disconnected(function: Callable[[], R], start_method: str | None = None) -> R:
    """Runs it in a worker where our connections fail. Workers sharing one would swap answers."""
    parents = _connections()

    def run() -> R:
        unusable = os.open("/", os.O_RDONLY)
        for descriptor, _ in _connections().items() & parents.items():
            os.dup2(unusable, descriptor)
        return function()

    return run_in_subprocess(run, start_method)


def is_changed_by(worker_init: Callable[[], None], dataset: Any) -> bool:
    """Calls a `worker_init_fn` in this worker, and tells whether that has changed the dataset."""
    before = DependencyScan(dataset).digests
    worker_init()
    return DependencyScan(dataset).digests != before


def _search(dataset: Any, options: FromTorchOptions) -> DatasetLayout:
    if options.worker_init and is_changed_by(options.worker_init, dataset):
        options = replace(options, split=False)  # a split would read an unchanged copy
    return LayoutSearch(dataset, options, ITEM_TIMEOUT_S).best()


def _read_items(dataset: Any, worker_init: Callable[[], None] | None, timeout_s: int) -> None:
    if worker_init:
        worker_init()
    for part in merge_parts(dataset_parts(dataset)):
        DatasetProbe(*part, count=2, timeout_s=timeout_s)


def find_layout(dataset: Any, options: FromTorchOptions) -> DatasetLayout:
    """The dataset's best layout, with the start method that its workers need."""
    if multiprocessing.current_process().daemon:  # a DataLoader's worker, which can't fork
        return LayoutSearch(dataset, options).best()
    with contextlib.suppress(Exception):  # a fault of the dataset's own is raised again below
        return _run_disconnected(functools.partial(_search, dataset, options))
    search = LayoutSearch(dataset, options)
    layout, enough_s = search.best(), 2 + math.ceil(10 * search.slowest_s)
    for method, timeout_s in ((None, enough_s), ("spawn", enough_s + ITEM_TIMEOUT_S)):
        read = functools.partial(_read_items, dataset, options.worker_init, timeout_s)
        with contextlib.suppress(Exception):
            _run_disconnected(read, method)
            return replace(layout, start_method=layout.start_method or method)
    return replace(layout, start_method=INLINE)
