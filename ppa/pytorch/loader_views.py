"""A `Loader`'s `dataset`, `sampler` and `batch_sampler`, as scripts and frameworks use them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils import data

from ppa.engine.grouped_sampler import GroupedSampler
from ppa.engine.sampler import EpochSampler
from ppa.pytorch import opening
from ppa.pytorch.epoch_order import Order
from ppa.pytorch.opened_pipeline import OpenedPipeline

if TYPE_CHECKING:
    from ppa.pytorch.loader import Loader


class LazyDataset(data.Dataset[Any]):
    """A loader's samples in the source's order: a `ppa.Dataset`, opened at the first read."""

    def __init__(self, opened: OpenedPipeline, open_dataset: Callable[[], Any]) -> None:
        self._pipeline, self._sample_index = opened.pipeline, opened.sample_index
        self._open, self.classes = open_dataset, opened.classes

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._open()

    def __len__(self) -> int:
        opening.require_known_count(self._pipeline, self._sample_index, "len()")
        return len(self._sample_index)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]


class _SamplerView:
    """A stand-in for one of a DataLoader's samplers, which gives the order that the loader gives.

    Its class and its other attributes are the original's, if there is one. So a script that asks
    whether it is a `DistributedSampler` before calling `set_epoch` goes on calling it.
    """

    _loader: "Loader"
    _original: Any

    def __init__(self, loader: "Loader", original: Any) -> None:
        original = data.Sampler() if original is None else original
        vars(self).update(_loader=loader, _original=original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return type(self), (self._loader, self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def _batches(self, order: Order) -> Iterator[list[int]]:
        """This rank's batches of the present epoch, as indices into the loader's `dataset`."""
        opened, epoch = self._loader._opened, self._loader._progress.position.epoch
        if isinstance(order, EpochSampler):
            tasks = order.tasks(epoch, self._loader.batch_size or 1, whole=order.drop_last)
        else:
            tasks = order.tasks(epoch)
        rows = np.arange(len(opened.sample_index))
        if opened.pipeline.origin is None:
            indices = np.argsort(opened.sample_index.source_order())
        else:
            indices = opened.sample_index.source_positions(rows)
        sampler = opened.epochs.sampling and opened.epochs.sampling.sampler
        if type(sampler) is data.SubsetRandomSampler:  # see `sampled_dataset`
            indices = np.asarray(sampler.indices)[indices]
        return (indices[task.rows].tolist() for task in tasks)


class SamplerView(_SamplerView):
    """`Loader.sampler`: this rank's indices, with those that `drop_last` leaves out."""

    def _order(self) -> Order | None:
        """None if a batch sampler makes the batches. Then this is the original, as in torch."""
        order = self._loader._opened.epochs.order()
        if isinstance(order, GroupedSampler):
            return order
        is_sized = isinstance(order, EpochSampler) or order.batch_size
        return replace(order, drop_last=False) if is_sized else None

    def __iter__(self) -> Iterator[int]:
        if (order := self._order()) is None:
            return (index for index in self._original)
        return (index for batch in self._batches(order) for index in batch)

    def __len__(self) -> int:
        if isinstance(order := self._order(), GroupedSampler):
            return sum(map(len, self._batches(order)))
        return len(self._original) if order is None else order.own_samples()


class BatchSamplerView(_SamplerView):
    """`Loader.batch_sampler`: this rank's batches of indices."""

    @property
    def sampler(self) -> SamplerView:
        return SamplerView(self._loader, getattr(self._original, "sampler", None))

    @property
    def batch_size(self) -> int | None:
        return self._loader.batch_size or getattr(self._original, "batch_size", None)

    @property
    def drop_last(self) -> bool:
        return self._loader.drop_last or bool(getattr(self._original, "drop_last", False))

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(self._loader._opened.epochs.order())

    def __len__(self) -> int:
        return len(self._loader)
