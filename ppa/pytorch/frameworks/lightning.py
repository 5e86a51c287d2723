"""Gives a `Loader` Lightning's ranks, and keeps Lightning's count of batches true on a resume."""

import importlib
import weakref
from types import ModuleType
from typing import Any

from torch.utils import data

from ppa.pytorch.distributed import RankInfo
from ppa.pytorch.frameworks import takeover
from ppa.pytorch.frameworks.wrapping import Call, wrap
from ppa.pytorch.loader import Loader
from ppa.pytorch.options import Sharding

_REMEDY = "resume from a checkpoint at an epoch's end"
_ORIGINALS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""For each DataLoader that Lightning has made with a sampler of its own, the script's."""


def patch(trainer: ModuleType) -> None:
    package = trainer.__name__.removesuffix(".trainer.trainer")
    connectors = importlib.import_module(f"{package}.trainer.connectors.data_connector")
    fit_loop = importlib.import_module(f"{package}.loops.fit_loop")._FitLoop
    wrap(connectors._DataConnector, "_prepare_dataloader", _give_ranks)
    wrap(fit_loop, "on_save_checkpoint", _save)
    wrap(fit_loop, "on_load_checkpoint", _load)
    wrap(fit_loop, "_load_combined_loader_states", _restore)


def _give_ranks(call: Call, self: Any, dataloader: Any) -> Any:
    """The strategy's, which for one device or a tensor-parallel model are not the processes'."""
    if isinstance(dataloader, Loader):
        if not (given := self.trainer.distributed_sampler_kwargs):
            dataloader._shard(Sharding(RankInfo()))
        elif self.trainer._accelerator_connector.use_distributed_sampler:
            dataloader._shard(Sharding(RankInfo(given["rank"], given["num_replicas"])))
    if (made := call()) is not dataloader and isinstance(made, data.DataLoader):
        _ORIGINALS[made] = dataloader
    return made


def _is_unfinished(state: Any) -> bool:
    return takeover.is_loaders_state(state) and takeover.is_within_epoch(state)


def _iterables(fit_loop: Any) -> list[Any]:
    return list(getattr(fit_loop._combined_loader, "flattened", ()))


def _save(call: Call, self: Any) -> Any:
    """Lightning fetches a batch ahead from a loader that has no length."""
    for loader in _iterables(self):
        if isinstance(loader, Loader):
            loader._progress.looks_ahead = bool(getattr(self._data_fetcher, "batches", None))
    return call()


def _load(call: Call, self: Any) -> None:
    """After `estimated_stepping_batches` the loaders are set up, and would not get their states."""
    call()
    if any(map(takeover.is_loaders_state, self._combined_loader_states_to_load)):
        self._combined_loader = None


def _take_over(fit_loop: Any) -> None:
    """Put a loader in place of each DataLoader whose epoch a loader had begun."""
    states, iterables = fit_loop._combined_loader_states_to_load, _iterables(fit_loop)
    if not (
        fit_loop.restarting and len(states) == len(iterables) and any(map(_is_unfinished, states))
    ):
        return
    for number, (given, state) in enumerate(zip(iterables, states, strict=True)):
        if isinstance(given, data.DataLoader) and takeover.is_loaders_state(state):
            loader = takeover.loader_in_place_of(_ORIGINALS.get(given, given), state, _REMEDY)
            iterables[number] = fit_loop.trainer._data_connector._prepare_dataloader(
                loader, True, "train"
            )
            if loader.world_size == 1 < fit_loop.trainer.world_size:
                raise takeover.cannot_take_over("each rank had its own order", _REMEDY)
    fit_loop._combined_loader.flattened = iterables


def _drop_states_without_a_loader(fit_loop: Any) -> None:
    """`tune` may now keep a DataLoader that it had replaced. Lightning would refuse to resume."""
    states = fit_loop._combined_loader_states_to_load
    iterables = _iterables(fit_loop)
    if states and iterables and not any(isinstance(it, Loader) for it in iterables):
        if fit_loop.restarting and any(map(_is_unfinished, states)):
            raise takeover.cannot_take_over(
                "ppa can't tell which of the DataLoaders it was", _REMEDY
            )
        others = [it for it in states if not takeover.is_loaders_state(it)]
        fit_loop._combined_loader_states_to_load = others


def _restore(call: Call, self: Any) -> None:
    """Lightning ends an epoch by its own count, which may be of batches of another size."""
    _take_over(self)
    _drop_states_without_a_loader(self)
    is_restoring = self.restarting and self._combined_loader_states_to_load
    call()
    if not is_restoring or float("inf") in (limits := self._combined_loader.limits):
        return
    limit = max(limits)
    if isinstance(loader := _iterables(self)[limits.index(limit)], Loader):
        progress = self.epoch_loop.batch_progress
        given = min(loader._progress.counted_batches(loader._opened.epochs), limit - 1)
        shift = (limit if progress.is_last_batch else given) - progress.current.ready
        if progress.is_last_batch or loader._progress.next.history:
            for count in ("ready", "started", "processed", "completed"):
                setattr(progress.current, count, getattr(progress.current, count) + shift)
