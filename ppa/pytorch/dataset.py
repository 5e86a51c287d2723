"""`Dataset`: the way back into torch's DataLoader, samplers and collate functions."""

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch
import xxhash

from ppa.engine.draws import UInt64s
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.python_step import Seeding
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.workers import watchdog
from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import InputError, SampleError, UnsplittableItemError, require_int
from ppa.flags import Quantity, StrPath
from ppa.ops.decoders.pillow_settings import PillowSettings
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pytorch import opening
from ppa.pytorch.changes import ChangeDetector, current_pipeline, unsplit_pipeline, warn_unsplit
from ppa.pytorch.distributed import RankInfo, resolve_ranks
from ppa.pytorch.item_structure import to_item
from ppa.pytorch.without_source.pipelines import StoreArguments, pipeline_to_load
from ppa.sources.catalog import Positions

_QUICK_CHECK_S, _CHECKING_SHARE = 0.02, 0.05
"""Looking for changes in a large dataset is spaced out, to take at most that share of the time."""


class ItemLoader:
    """Loads rows of a `SampleIndex` as a dataset's items, on the calling thread."""

    def __init__(
        self, pipeline: Pipeline, sample_index: SampleIndex, seed: int, skip_bad: bool
    ) -> None:
        self._given = pipeline, sample_index, seed, skip_bad

    def __reduce__(self) -> tuple[Any, ...]:
        """With cloudpickle, so that a DataLoader can spawn workers for lambdas too."""
        return _unpickled, (cloudpickle.dumps((PillowSettings(), self._given)),)

    @property
    def pipeline(self) -> Pipeline:
        return self._given[0]

    @functools.cached_property
    def _engine(self) -> Engine:
        pipeline, sample_index, seed, skip_bad = self._given
        options = EngineOptions(seed, collates=False, skip_bad=skip_bad, seeding=Seeding(True))
        return Engine(pipeline, sample_index, options)

    @functools.cached_property
    def _generators(self) -> RandomGenerators | None:
        pipeline, sample_index = self._given[:2]
        online = pipeline.between(sample_index.start)
        calls = [(it.function, it.arguments) for it in online if isinstance(it, Python)]
        return RandomGenerators(calls) if calls else None

    def make(self, epoch: int, rows: Positions, repeats: UInt64s | None = None) -> list[Any]:
        with self._generators.borrowed() if self._generators else contextlib.nullcontext():
            batch = self._engine.load(BatchTask(epoch, rows, repeats=repeats))
        return [to_item(sample, self.pipeline.origin) for ((_, sample),) in batch.outputs]


def _unpickled(data: bytes) -> ItemLoader:
    settings, given = cloudpickle.loads(data)
    settings.apply()
    return ItemLoader(*given)


class Dataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset, in the source's order, with the samples that `Loader` gives.

    A sample gets the next epoch's augmentation each time that it is read, in whichever worker.
    After `set_epoch`, its first read gets that epoch's, and each further one draws anew.

    Args:
        pipeline: From `ppa.load` or `ppa.from_torch`. With a store it may be None, or the torch
            dataset that the store was built from, even if its files are not on this machine.
        store: A folder or URL from `ppa.build`. With None, every stage runs online.
        transform: Without a pipeline, that dataset's whole transform. Its online part may differ.
        target_transform: Likewise, that of an `ImageFolder`.
        seed: With the epoch, it decides every random draw.
        on_error: "skip" gives another sample in place of one that a stage fails on.
        verify: Check each value's checksum as it is read.
        cache_dir: A local folder that keeps what is fetched of a store at a URL.
        cache_size: The most that it holds.
    """

    def __init__(
        self,
        pipeline: Pipeline | torch.utils.data.Dataset[Any] | None = None,
        store: StrPath | None = None,
        *,
        transform: Any = None,
        target_transform: Any = None,
        seed: int = 0,
        on_error: str = "fail",
        verify: bool = True,
        cache_dir: StrPath | None = None,
        cache_size: Quantity | None = None,
    ) -> None:
        self._seed = require_int("seed", seed, least=0)
        self._skips = opening.skips_bad_samples(on_error)
        if isinstance(store, Mapping | list | tuple):
            raise InputError(
                "ppa.Dataset reads one store. Mix several with ppa.Loader, or join a ppa.Dataset "
                "of each in torch's ConcatDataset."
            )
        self._store, self._verify, self._cache = store, verify, (cache_dir, cache_size)
        self._epoch, self._reads = _shared([-1]), _shared([])
        """In shared memory, since a DataLoader's workers have copies of all else."""
        self._ranks: RankInfo | None = None
        """Those of the process that sent it to a worker, which has joined no process group."""
        given = pipeline_to_load(pipeline, store, StoreArguments(transform, target_transform))
        # One that stands in for a collate function is left to that of the user's DataLoader.
        if (pipeline := current_pipeline(given)).batch_stages and not pipeline.origin:
            raise InputError(
                f"{pipeline.batch_stages[0].name} works on batches, and ppa.Dataset gives single "
                "samples. Use ppa.Loader, or move that work into your collate function."
            )
        self._open(pipeline)

    def _open(self, given: Pipeline) -> None:
        method = INLINE if torch.utils.data.get_worker_info() else None
        pipeline, sample_index = opening.open_samples(given, self._store, self._verify, method)
        pipeline = replace(pipeline, batch_stages=())
        opening.require_known_count(pipeline, sample_index, "ppa.Dataset")
        sample_index = opening.with_local_cache(sample_index, *self._cache)
        self.classes = list(sample_index.catalog.classes)
        self._items = ItemLoader(pipeline, sample_index, self._seed, self._skips)
        self._rows = sample_index.source_order()
        self._changes = ChangeDetector(given, sample_index.start)
        self._checked_in, self._check_due = os.getpid(), 0.0
        self._may_have_changed = False
        if len(self._reads) != len(sample_index):  # past every count, so that no draw repeats
            self._reads = _shared(np.full(len(sample_index), self._reads.numpy().max(initial=0)))

    def __repr__(self) -> str:
        return f"Dataset(store={self._store!r}, samples={len(self._rows)})"

    def _refresh(self) -> None:
        """Open the pipeline anew if its dataset or code has changed."""
        started = time.monotonic()
        updated = self._changes and self._changes.updated()
        took = time.monotonic() - started
        self._checked_in, self._may_have_changed = os.getpid(), False
        self._check_due = started + took / _CHECKING_SHARE if took > _QUICK_CHECK_S else 0.0
        if updated:
            self._open(updated)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return vars(self) | {"_changes": None, "_ranks": self._ranks or resolve_ranks()}

    def __len__(self) -> int:
        self._may_have_changed = True  # a sampler asks at the start of each epoch
        if self._changes and self._changes.in_length():
            self._refresh()
        return len(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._refresh()
        self._epoch.fill_(require_int("epoch", epoch, least=0))
        self._reads.zero_()

    def state_dict(self) -> dict[str, int]:
        """How far the draws have got, so that a resumed run does not repeat them."""
        return {"epoch": int(self._epoch), "reads": int(self._reads.max())}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        epoch = require_int("epoch", state.get("epoch"), least=-1)
        self._epoch.fill_(epoch)
        self._reads.fill_(require_int("reads", state.get("reads"), least=0) if epoch < 0 else 0)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if torch.utils.data.get_worker_info():
            _watch_for_stuck_stages(os.getpid())
        due = self._may_have_changed and time.monotonic() >= self._check_due
        if due or self._checked_in != os.getpid():
            self._refresh()
        places = np.array([range(len(self._rows))[index] for index in indices], np.int64)
        rows, (epochs, repeats) = self._rows[places], self._draws_for(places)
        items: list[Any] = [None] * len(places)
        for epoch in np.unique(epochs).tolist():
            slots = np.flatnonzero(epochs == epoch)
            made = self._make(epoch, rows[slots], repeats[slots])
            for slot, item in zip(slots, made, strict=True):
                items[slot] = item
        return items

    def _make(self, epoch: int, rows: Positions, repeats: UInt64s) -> list[Any]:
        """The items. From one on which splitting a torch dataset fails, that runs whole."""
        try:
            return self._items.make(epoch, rows, repeats)
        except (UnsplittableItemError, SampleError) as error:
            if not (whole := self._store is None and unsplit_pipeline(self._items.pipeline, error)):
                raise
            self._open(whole)
            try:
                made = self._items.make(epoch, rows, repeats)
            except SampleError:  # it is a bad sample after all, and `error` names its stage
                raise error from None
            warn_unsplit(error)
            return made

    def _draws_for(self, places: Positions) -> tuple[Positions, UInt64s]:
        """The epoch and the repeat number that seed each of these reads."""
        counts, earlier = self._reads.numpy(), np.empty_like(places)
        for slot, position in enumerate(places.tolist()):
            earlier[slot] = counts[position]
            counts[position] += 1
        rank, world_size = self._ranks or resolve_ranks()
        turns = earlier * world_size + rank  # ranks count apart, and must not repeat each other
        if (epoch := int(self._epoch)) >= 0:
            return np.full_like(places, epoch), np.where(earlier, turns, 0).astype(np.uint64)
        # After a resume the counts start again, but a DistributedSampler's batches are new.
        salt = xxhash.xxh3_64_intdigest(places.tobytes()) if world_size > 1 else 0
        return turns, np.full(len(places), salt, np.uint64)


@functools.cache
def _watch_for_stuck_stages(_process: int) -> None:
    """Once in each of a DataLoader's workers, for the rest of its life."""
    watchdog.start_watching()


def _shared(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cpu").share_memory_()  # type: ignore[no-untyped-call, no-any-return]
