"""`Dataset`: the way back into torch's DataLoader, samplers and collate functions."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from ppa.engine.assembly import Assembler
from ppa.engine.generators import Generators
from ppa.engine.order import Job
from ppa.engine.supply import Supply
from ppa.errors import whole_number
from ppa.flags import Place, Quantity
from ppa.loading.opening import fetching, need_count, opened, skips
from ppa.loading.placement import place
from ppa.loading.structure import item_of
from ppa.sources.catalog import Positions
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Python


class Items:
    """Makes a supply's rows into items, on the calling thread."""

    def __init__(self, pipeline: Pipeline, supply: Supply, seed: int, skip_bad: bool) -> None:
        self._given = pipeline, supply, seed, skip_bad

    def __reduce__(self) -> tuple[Any, ...]:
        """With cloudpickle, so that a DataLoader can spawn workers for lambdas too."""
        return _unpickled, (cloudpickle.dumps(self._given),)

    @functools.cached_property
    def _assembler(self) -> Assembler:
        pipeline, supply, seed, skip_bad = self._given
        return Assembler(pipeline, supply, seed, collates=False, skip_bad=skip_bad, seeds=True)

    @functools.cached_property
    def _generators(self) -> Generators | None:
        pipeline, supply = self._given[:2]
        calls = [stage for stage in pipeline.between(supply.start) if isinstance(stage, Python)]
        return Generators([(call.function, call.arguments) for call in calls]) if calls else None

    def make(self, epoch: int, rows: Positions) -> list[Any]:
        with self._generators.borrowed() if self._generators else contextlib.nullcontext():
            batch = self._assembler.make(Job(epoch, rows))
        return [item_of(sample, self._given[0].origin) for (sample,) in batch.outputs]


def _unpickled(data: bytes) -> Items:
    return Items(*cloudpickle.loads(data))


class Dataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset, in the source's order, with the samples that `Loader` gives.

    A sample gets the next epoch's augmentation each time that it is read, in whichever worker.
    After `set_epoch`, it gets that epoch's.

    Args:
        pipeline: From `ppa.load` or `ppa.from_torch`.
        store: A folder or URL from `ppa.build`. With None, every stage runs online.
        seed: With the epoch, it decides every random draw.
        on_error: "skip" gives another sample in place of one that a stage fails on.
        verify: Check each value's checksum as it is read.
        cache_dir: A local folder that keeps what is fetched of a store at a URL.
        cache_size: The most that it holds.
    """

    def __init__(
        self, pipeline: Pipeline, store: Place | None = None, *, seed: int = 0,
        on_error: str = "fail", verify: bool = True, cache_dir: Place | None = None,
        cache_size: Quantity | None = None,
    ) -> None:  # fmt: skip
        pipeline, supply = opened(pipeline, store, verify)
        need_count(pipeline, supply, "ppa.Dataset")
        supply = fetching(supply, cache_dir, cache_size)
        self.classes = list(supply.catalog.classes)
        self._items = Items(pipeline, supply, whole_number("seed", seed, least=0), skips(on_error))
        self._rows, self._rank = supply.source_order(), place()
        # In shared memory, since a DataLoader's workers have copies of all else.
        self._visits = torch.zeros(len(supply), dtype=torch.int32).share_memory_()  # type: ignore[no-untyped-call]
        self._epoch = torch.tensor(-1).share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(whole_number("epoch", epoch, least=0))

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        places = [range(len(self))[index] for index in indices]
        rows, epochs = self._rows[places], np.array([self._epoch_of(place) for place in places])
        items: list[Any] = [None] * len(places)
        for epoch in np.unique(epochs).tolist():
            slots = np.flatnonzero(epochs == epoch)
            for slot, item in zip(slots, self._items.make(epoch, rows[slots]), strict=True):
                items[slot] = item
        return items

    def _epoch_of(self, place: int) -> int:
        if (epoch := int(self._epoch)) >= 0:
            return epoch
        visits, (rank, world_size) = self._visits.numpy(), self._rank
        visits[place] += 1
        return int(visits[place] - 1) * world_size + rank  # ranks count apart, and must not repeat
