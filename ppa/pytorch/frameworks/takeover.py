"""Resuming within an epoch when `tune` has changed between its loader and the DataLoader.

The two give an epoch in different orders, so neither can go on from the other's count of batches.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils import data

from ppa.engine.random_generators import RandomGenerators
from ppa.errors import InputError
from ppa.pytorch.distributed import RankInfo
from ppa.pytorch.frameworks.prepared import PREPARED
from ppa.pytorch.loader import Loader
from ppa.pytorch.options import Sharding
from ppa.pytorch.samplers import DataLoaderSampling


def is_loaders_state(state: Any) -> bool:
    return isinstance(state, Mapping) and "in_batches" in state


def is_within_epoch(state: Mapping[str, Any]) -> bool:
    """Whether a `Loader`'s state has given a part of its epoch, and not all of it."""
    has_begun, length = state["batches"] or "earlier" in state, state.get("length")
    return bool(has_begun) and (length is None or state["batches"] < length)


def cannot_take_over(reason: str, remedy: str) -> InputError:
    return InputError(
        "the checkpoint was saved within an epoch by ppa's loader. This run has a DataLoader, "
        f"which would lose and repeat samples of that epoch, and {reason}. Run with ppa's loader "
        f"as before, or {remedy}."
    )


def _with_plain_shuffle(dataloader: Any) -> Any:
    """A DataLoader as it was before accelerate put a seeded sampler in place of torch's."""
    sampling = DataLoaderSampling.of(dataloader)
    if type(sampling.sampler).__name__ != "SeedableRandomSampler" or sampling.gives_batches:
        return dataloader
    kept = {it: getattr(dataloader, it) for it in ("num_workers", "collate_fn", "worker_init_fn")}
    size, drop_last = sampling.batch_size, sampling.drop_last
    return data.DataLoader(dataloader.dataset, size, True, drop_last=drop_last, **kept)


def loader_in_place_of(dataloader: Any, state: Mapping[str, Any], remedy: str) -> Loader:
    """A loader that can go on from `state`. It needs no store."""
    from ppa.pytorch.from_torch.convert import from_torch
    from ppa.pytorch.from_torch.streams.convert import is_stream

    if is_stream(dataloader):
        raise cannot_take_over("a stream can go on only from its store", remedy)
    shuffle = (state.get("earlier") or state)["shuffle"]
    dataloader = _with_plain_shuffle(dataloader) if shuffle else dataloader
    for swap in (False, True):  # the order follows the samples' keys, which swapping may change
        try:
            with RandomGenerators(None).borrowed():
                loader = Loader(from_torch(dataloader, swap, True, None), seed=state["seed"])
        except InputError as error:
            reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
            raise cannot_take_over(f"ppa can't take it: {reason}", remedy) from error
        if loader._opened.epochs.digest(shuffle) == state["order"]:
            break
    if loader not in PREPARED:  # a DataLoader is sharded only by its sampler or a framework
        loader._shard(Sharding(RankInfo()))
    return loader


def has_own_order(loader: Loader) -> bool:
    """Whether its order is ppa's, and not the one that the DataLoader it was made from has."""
    stores = loader._opened.sample_index.stores
    is_stream = any(it.manifest.stream is not None for it in stores)
    return loader._dataloader is not None and (is_stream or bool(loader.shuffle))


def cannot_skip(remedy: str) -> InputError:
    return InputError(
        "the checkpoint was saved within an epoch without the state of ppa's loader, whose order "
        "is not the DataLoader's, so samples would be lost and repeated. Finish that epoch with "
        f"the DataLoader, or {remedy}."
    )
