"""Making a stream give all its samples, whichever rank and worker it was meant for."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils import worker as torch_worker

from ppa.pipeline.stream_source import StreamPass
from ppa.pytorch.from_torch.held_callables import shallow_copy

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID")
_SIZE_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS")


def in_first_epoch(stream: Any, inner: Callable[[Any], Any]) -> Any:
    """A copy of a stream as it is in epoch 0. `inner` maps the streams that it holds.

    A rank that it keeps in an attribute stays, since nothing tells that from any other number.
    """
    other = shallow_copy(stream)
    held = getattr(other, "__dict__", {})
    for name, value in held.items():
        if name.lstrip("_") == "epoch" and type(value) is int and hasattr(other, "set_epoch"):
            held[name] = 0
        elif isinstance(value, data.IterableDataset):
            held[name] = inner(value)
        elif type(value) in (list, tuple) and value and isinstance(value[0], data.IterableDataset):
            held[name] = type(value)(map(inner, value))
    return other


def become_only_rank() -> None:
    """Make this process look like a job's only rank, for good. It is for a worker of ppa's."""
    os.environ.update({name: "0" for name in _RANK_VARIABLES if name in os.environ})
    os.environ.update({name: "1" for name in _SIZE_VARIABLES if name in os.environ})
    for name in ("WORKER", "NUM_WORKERS"):  # which WebDataset reads
        os.environ.pop(name, None)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # This reaches the functions under any name. A fork must not use the real group anyway.
        alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
        vars(torch.distributed.distributed_c10d)["_get_default_group"] = lambda: alone
        vars(torch.distributed).update(
            get_rank=lambda group=None: 0, get_world_size=lambda group=None: 1
        )


def become_worker(stream: Any, which: StreamPass) -> None:
    """Have `get_worker_info()` answer as in a DataLoader's worker. torch has no public way."""
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=which.worker, num_workers=which.workers, seed=which.seed, dataset=stream
    )
