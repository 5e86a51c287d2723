"""What a `Loader` does once accelerate has prepared it, in place of accelerate's own DataLoader."""

import contextlib
import importlib
import itertools
import weakref
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils import data

from ppa.engine.batcher import EpochCursor
from ppa.engine.grouped_sampler import GroupedSampler
from ppa.pytorch.distributed import RankInfo
from ppa.pytorch.epoch_progress import EpochPosition
from ppa.pytorch.options import Sharding
from ppa.pytorch.samplers import is_accelerates_shard

if TYPE_CHECKING:
    from ppa.pytorch.loader import Loader

PREPARED: "weakref.WeakKeyDictionary[Loader, Any]" = weakref.WeakKeyDictionary()
"""For each prepared loader, the DataLoader of accelerate's whose settings it follows."""


def is_accelerates(dataloader: Any) -> bool:
    """Whether `accelerator.prepare` has made it, and it gives whole epochs of indexed samples."""
    kind = type(dataloader)
    if kind.__module__ != "accelerate.data_loader" or not isinstance(dataloader, data.DataLoader):
        return False
    skips = type(dataloader.batch_sampler).__name__ == "SkipBatchSampler"
    return not skips and not isinstance(dataloader.dataset, data.IterableDataset)


def follow(loader: "Loader", dataloader: Any) -> None:
    """Give the loader the ranks, device and options of a DataLoader that accelerate prepared."""
    PREPARED[loader], shard = dataloader, dataloader.batch_sampler
    if is_accelerates_shard(shard):
        ranks = RankInfo(shard.process_index, shard.num_processes)
        sharding = Sharding(ranks, shard.even_batches, True, shard.split_batches)
    elif hasattr(dataloader, "split_batches"):  # which would read on one rank, and send to all
        ranks = RankInfo(dataloader.state.process_index, dataloader.state.num_processes)
        sharding = Sharding(ranks, True, True, dataloader.split_batches)
    else:
        sharding = Sharding(RankInfo(), in_batches=True)
    loader._shard(sharding)


class _PassState:
    """What accelerate's `GradientState` asks of the loader that is being read."""

    def __init__(self, remainder: int) -> None:
        self.end_of_dataloader = False
        """True at the last batch, where `accumulate` then syncs the gradients."""
        self.remainder = remainder
        """How many of all ranks' last samples `gather_for_metrics` keeps. With 0 it keeps all."""


def _remainder(loader: "Loader") -> int:
    epochs, start = loader._opened.epochs, loader._progress.next
    order, size = epochs.order(start.epoch, start.history), epochs.batch_size
    if size is None or isinstance(order, GroupedSampler) or not epochs.in_batches:
        return 0
    if not (padding := order.padding()):
        return 0
    last = order.own_samples() % size
    return 0 if last and epochs.drop_last else (last or size) * epochs.ranks.world_size - padding


def _set_next_epoch(loader: "Loader") -> None:
    """As accelerate does, tell the sampler and the dataset each epoch, and start no empty one."""
    progress = loader._progress
    progress.follow_sampler(loader._opened.epochs)
    epoch = progress.next.epoch + (progress.next.is_at_end and not progress.is_epoch_set)
    loader.set_epoch(epoch)
    if not isinstance(dataset := loader.dataset, data.IterableDataset):
        getattr(dataset, "set_epoch", lambda _: None)(epoch)


def prepared_pass(loader: "Loader", batches: Iterator[Any]) -> Generator[Any, None, None]:
    """The batches on accelerate's device. It reads one ahead, to know which is the last."""
    accelerate, progress = importlib.import_module("accelerate"), loader._progress
    follow(loader, dataloader := PREPARED[loader])  # `join_uneven_inputs` may have changed it
    device = getattr(dataloader, "state", dataloader).device
    _set_next_epoch(loader)
    state, gradients = _PassState(_remainder(loader)), dataloader.gradient_state
    gradients._add_dataloader(state)
    try:
        held = list(itertools.islice(batches, 1))
        while held:
            held += itertools.islice(batches, 1)
            progress.looks_ahead, state.end_of_dataloader = True, len(held) == 1
            if state.end_of_dataloader and progress.previous.length is None:
                progress.previous = replace(progress.previous, length=progress.previous.batches)
            if device is not None:
                held[0] = accelerate.utils.send_to_device(held[0], device, dataloader._non_blocking)
            yield held.pop(0)
        progress.looks_ahead = False
    finally:
        with contextlib.suppress(AttributeError):  # accelerate's state may have been reset
            gradients._remove_dataloader(state)


class SkippingLoader:
    """What `skip_first_batches` returns for a `Loader`: an epoch from one of its batches on.

    A place that `load_state` has restored is kept, so that nothing is skipped twice.
    """

    def __init__(self, loader: "Loader", batches: int) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return max(len(self._loader) - self._batches, 0)

    def __iter__(self) -> Iterator[Any]:
        loader, count = self._loader, self._batches
        progress = loader._progress
        progress.follow_sampler(loader._opened.epochs)
        progress.is_epoch_set |= count > 0
        if progress.next.steps:
            return iter(loader)
        if not loader._opened.engine.is_one_to_one:  # only running it says where a batch ends
            return itertools.islice(loader, count, None)
        cursor = EpochCursor(count * (loader.batch_size or 1))
        progress.start_from(EpochPosition(progress.next.epoch, count, cursor, checksum=None))
        return iter(loader)
