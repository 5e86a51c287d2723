"""Replaces a library's dataset with a plainer one that gives the same items and can be split."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils import data

from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.held_callables import with_variables
from ppa.pytorch.from_torch.isolation import is_changed_by
from ppa.pytorch.from_torch.libraries import huggingface, monai, timm_loader
from ppa.pytorch.from_torch.probe import temporary_seed

_COMPARED_ITEMS = 3
_TIMEOUT_S = 120


def _stand_in(dataset: Any) -> Any:
    found = (library.plain_dataset(dataset) for library in (huggingface, monai, timm_loader))
    return next((it for it in found if it is not None), dataset)


def with_stand_ins(dataset: Any, replace: Callable[[Any], Any] = _stand_in) -> Any:
    """The dataset itself, or a copy with stand-ins, also inside `Subset`s and `ConcatDataset`s."""
    replaced = dict[int, Any]()

    def visit(given: Any) -> Any:
        if type(given) not in (data.Subset, data.ConcatDataset):
            if id(given) not in replaced:
                replaced[id(given)] = replace(given)
            return replaced[id(given)]
        is_subset = type(given) is data.Subset
        inner = [given.dataset] if is_subset else given.datasets
        made = list(map(visit, inner))
        if all(new is old for new, old in zip(made, inner, strict=True)):
            return given
        return with_variables(given, {"dataset": made[0]} if is_subset else {"datasets": made})

    return visit(dataset)


def agree(
    dataset: Any,
    ours: Callable[[int], Any],
    theirs: Callable[[int], Any],
    are_alike: Callable[[Any, Any], bool],
) -> bool:
    """Whether two ways to read a few of a dataset's items agree under equal seeds, in a worker."""

    def compare() -> bool:
        generators = RandomGenerators(dataset)

        def seeded(read: Callable[[int], Any], index: int) -> Any:
            with temporary_seed(generators, index):
                return read(index)

        indices = np.unique(np.linspace(0, len(dataset) - 1, _COMPARED_ITEMS).astype(int)).tolist()
        return all(are_alike(seeded(ours, it), seeded(theirs, it)) for it in indices)

    with contextlib.suppress(Exception):  # a fault of the dataset's own shows again later
        method = INLINE if multiprocessing.current_process().daemon else None
        return run_in_subprocess(compare, method, _TIMEOUT_S)
    return False


def _verified_stand_in(dataset: Any) -> Any:
    if (plain := _stand_in(dataset)) is dataset:
        return dataset
    real = monai.without_disk_cache(dataset)
    same = agree(plain, plain.__getitem__, real.__getitem__, lambda *it: not first_difference(*it))
    return plain if same else dataset


def with_verified_stand_ins(dataset: Any, worker_init: Callable[[], None] | None) -> Any:
    """As `with_stand_ins`, with only those that are seen to give their dataset's items.

    There are none if a `worker_init_fn` changes the dataset, since it would not reach them.
    """
    if worker_init and with_stand_ins(dataset) is not dataset:
        if multiprocessing.current_process().daemon:
            return dataset
        if run_in_subprocess(functools.partial(is_changed_by, worker_init, dataset)):
            return dataset
    return with_stand_ins(dataset, _verified_stand_in)
