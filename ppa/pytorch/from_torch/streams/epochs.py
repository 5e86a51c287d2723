"""Putting a stream into another epoch, to see what its draws decide."""

from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from torch.utils import data

from ppa.pytorch.from_torch.streams import huggingface

_COUNTERS = ("epoch", "current_epoch", "cur_epoch", "epoch_count", "epoch_counter")


def _streams_in(stream: Any) -> Iterator[Any]:
    """The stream and all that it holds, the innermost first."""
    for held in getattr(stream, "__dict__", {}).values():
        is_list = type(held) in (list, tuple) and held and isinstance(held[0], data.IterableDataset)
        for inner in held if is_list else [held]:
            if isinstance(inner, data.IterableDataset):
                yield from _streams_in(inner)
    yield stream


def _unshare_counters(holder: Any) -> None:
    """Copy the numbers that it has in shared memory, so that the user's process keeps its own."""
    held = getattr(holder, "__dict__", {})
    for name, value in held.items() if type(held) is dict else ():
        if isinstance(value, Synchronized):
            vars(value)["_obj"] = type(value.get_obj())(value.value)
        elif type(value) is torch.Tensor and value.numel() == 1 and value.is_shared():  # type: ignore[no-untyped-call]
            held[name] = value.clone()


def enter_epoch(stream: Any, epoch: int) -> None:
    """Set the epoch of a stream, and of those that it holds. It is for a worker of ppa's."""
    for each in _streams_in(stream):
        held = getattr(each, "__dict__", {})
        for holder in (each, *held.values()):
            _unshare_counters(holder)
        if hasattr(each, "set_epoch") and not huggingface.is_dataset(each):
            each.set_epoch(epoch)
        else:
            for name, value in held.items():
                if name.lstrip("_") in _COUNTERS and type(value) is int:
                    held[name] += epoch
