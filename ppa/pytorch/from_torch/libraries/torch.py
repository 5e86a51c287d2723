"""torch itself: `DataLoader`, `worker_init_fn`, `Subset`, `ConcatDataset` and `nn.Sequential`."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import worker as torch_worker

from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers import worker_main
from ppa.errors import InputError
from ppa.pytorch.frameworks.prepared import is_accelerates

DatasetPart = tuple[Any, np.ndarray]
"""A dataset, and the indices that are taken from it."""


def check_loader(loader: Any) -> None:
    owner = type(loader).__iter__.__module__.partition(".")[0]
    if owner not in ("torch", "torchdata", "ppa") and not is_accelerates(loader):
        raise InputError(
            f"{type(loader).__name__} has an __iter__ of its own, and ppa can't know what that "
            "does to the batches. Give from_torch a plain DataLoader, or the dataset."
        )


def check_dataset(dataset: Any) -> None:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, data.IterableDataset) or not is_indexed:
        raise InputError(
            "from_torch takes a map-style dataset, with __len__ and __getitem__, or an "
            f"IterableDataset, and not a {type(dataset).__name__}."
        )
    held = dataset.values() if isinstance(dataset, dict) else dataset
    if isinstance(dataset, tuple | list | dict) and any(
        isinstance(it, data.DataLoader | data.Dataset) for it in itertools.islice(held, 1)
    ):
        raise InputError(
            f"this is a {type(dataset).__name__} of datasets or DataLoaders, and ppa takes one at "
            "a time. Give it only the one for training, say."
        )
    if not len(dataset):
        raise InputError("the dataset is empty. Check its path.")


def dataset_parts(dataset: Any, indices: np.ndarray | None = None) -> list[DatasetPart]:
    """The datasets inside any `Subset`s and `ConcatDataset`s, in the order of the items."""
    indices = np.arange(len(dataset)) if indices is None else indices
    if type(dataset) is data.Subset:
        inner: Any = dataset.dataset
        chosen = np.asarray(dataset.indices, np.int64)[indices]
        return dataset_parts(inner, np.where(chosen < 0, chosen + len(inner), chosen))
    if type(dataset) is not data.ConcatDataset:
        return [(dataset, indices)]
    ends = np.array([0, *dataset.cumulative_sizes])
    owners = np.searchsorted(ends, indices, "right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1
    return [
        part
        for run, owner in zip(np.split(indices, cuts), owners[[0, *cuts]], strict=True)
        for part in dataset_parts(dataset.datasets[owner], run - ends[owner])
    ]


def merge_parts(parts: Sequence[DatasetPart]) -> list[DatasetPart]:
    """Each dataset once, with all the indices that are taken from it."""
    taken = defaultdict(list)
    for dataset, indices in parts:
        taken[id(dataset)].append(indices)
    datasets = {id(dataset): dataset for dataset, _ in parts}
    return [(dataset, np.concatenate(taken[key])) for key, dataset in datasets.items()]


def innermost(dataset: Any) -> list[Any]:
    """The datasets inside any `Subset`s and `ConcatDataset`s."""
    return [it for it, _ in merge_parts(dataset_parts(dataset))]


def sequence_members(transform: Any) -> Any:
    """The modules of an `nn.Sequential`. None for anything else."""
    return list(transform) if type(transform) is torch.nn.Sequential else None


@dataclass
class WorkerInit:
    """Calls a `worker_init_fn` once in each worker, with `get_worker_info()` as torch sets it."""

    function: Callable[[int], None]
    dataset: Any
    base_seed: int = 0
    """A loader sets it before each pass, for the workers that the pass may start."""
    _called_in: int | None = None

    def __call__(self) -> None:
        if worker_main.worker_id is None or self._called_in == os.getpid():
            return
        self._called_in, (number, workers) = os.getpid(), worker_main.worker_id
        seed = self.base_seed + number
        RandomGenerators(None).seed(seed)
        torch.default_generator.manual_seed(seed)  # for `torch.initial_seed()`
        # torch has no public way to set it.
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=workers, seed=seed, dataset=self.dataset
        )
        self.function(number)
