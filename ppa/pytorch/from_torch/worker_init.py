"""A DataLoader's `worker_init_fn`, in ppa's workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker

from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers import worker_main


@dataclass
class WorkerInit:
    """Calls the function once in each worker process, with `get_worker_info()` as torch sets it."""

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
