"""Gives a `Loader` Lightning's ranks, and keeps Lightning's count of batches true on a resume."""

import importlib
from types import ModuleType
from typing import Any

from ppa.pytorch.distributed import RankInfo
from ppa.pytorch.frameworks.wrapping import Call, wrap
from ppa.pytorch.loader import Loader
from ppa.pytorch.options import Sharding


def patch(trainer: ModuleType) -> None:
    package = trainer.__name__.removesuffix(".trainer.trainer")
    connectors = importlib.import_module(f"{package}.trainer.connectors.data_connector")
    fit_loop = importlib.import_module(f"{package}.loops.fit_loop")._FitLoop
    wrap(connectors._DataConnector, "_prepare_dataloader", _give_ranks)
    wrap(fit_loop, "on_save_checkpoint", _save)
    wrap(fit_loop, "_load_combined_loader_states", _restore)


def _give_ranks(call: Call, self: Any, dataloader: Any) -> Any:
    """The strategy's, which for one device or a tensor-parallel model are not the processes'."""
    if isinstance(dataloader, Loader):
        if not (given := self.trainer.distributed_sampler_kwargs):
            dataloader._shard(Sharding(RankInfo()))
        elif self.trainer._accelerator_connector.use_distributed_sampler:
            dataloader._shard(Sharding(RankInfo(given["rank"], given["num_replicas"])))
    return call()


def _iterables(fit_loop: Any) -> list[Any]:
    return list(getattr(fit_loop._combined_loader, "flattened", ()))


def _save(call: Call, self: Any) -> Any:
    """Lightning fetches a batch ahead from a loader that has no length."""
    for loader in _iterables(self):
        if isinstance(loader, Loader):
            loader._progress.looks_ahead = bool(getattr(self._data_fetcher, "batches", None))
    return call()


def _drop_states_without_a_loader(fit_loop: Any) -> None:
    """`tune` may now keep a DataLoader that it had replaced. Lightning would refuse to resume."""
    states = fit_loop._combined_loader_states_to_load
    iterables = _iterables(fit_loop)
    if states and iterables and not any(isinstance(it, Loader) for it in iterables):
        fit_loop._combined_loader_states_to_load = [it for it in states if "in_batches" not in it]


def _restore(call: Call, self: Any) -> None:
    """Lightning ends an epoch by its own count, which may be of batches of another size."""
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
