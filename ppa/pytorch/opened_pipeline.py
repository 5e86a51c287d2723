"""A pipeline opened for a `Loader`: its samples, its engine, and what finishes its batches."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ppa import machine
from ppa.engine.batcher import LoadedBatch
from ppa.engine.buffers import BufferPool
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.grouping_check import require_bounded_sizes
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sample_sizes import SampleSizes
from ppa.engine.stream import BatchStream, StreamOptions
from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import InputError
from ppa.pipeline.grouping import Sizes, grouping_among
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.strategy import NONE, Strategy
from ppa.pytorch import device_transfer, distributed, item_structure, opening
from ppa.pytorch.changes import ChangeDetector
from ppa.pytorch.epoch_order import EpochOrder
from ppa.pytorch.image_format import ImageConverter
from ppa.pytorch.mixed_stores import open_mixture
from ppa.pytorch.options import OrderOptions, ReadOptions

Collate = Callable[[list[Any]], Any]
_SEEDS = 2**53
"""Seeds are kept below this, which leaves room for what is added to them."""


def _collate_of(origin: TorchOrigin | None, gives_items: bool) -> Collate | None:
    """What makes a batch of items. None if the engine does."""
    if origin is None or origin.loader is None or origin.loader.batch_sampler is not None:
        return origin.collate if origin else None
    convert = origin.loader.collate_fn  # with batch_size=None, it is called on each item
    if gives_items:
        return lambda items: convert(items[0])
    if convert is data.default_convert:
        return origin.collate  # type: ignore[no-any-return]
    return lambda items: data.default_collate([convert(item) for item in items])


class OpenedPipeline:
    """The samples, epoch order and engine behind a `Loader`. A changed dataset gets new ones."""

    def __init__(
        self,
        pipeline: Pipeline,
        order: OrderOptions,
        reading: ReadOptions,
        images: ImageConverter,
        device: torch.device,
    ) -> None:
        stateful = pipeline.origin is not None and pipeline.origin.stateful
        if stateful and reading.workers is None:
            reading = replace(reading, workers=0)
        self._reading, self._images, self._device = reading, images, device
        self._start_method = INLINE if reading.workers == 0 else reading.start_method
        # Opening reads some items, which must not use up the state of the user's own dataset.
        method = reading.start_method if stateful else self._start_method
        opened: tuple[Pipeline, SampleIndex]
        if isinstance(reading.store, Mapping | list | tuple):
            opened = open_mixture(pipeline, reading.store, reading.verify, method)
        else:
            opened = opening.open_samples(pipeline, reading.store, reading.verify, method)
        self.pipeline, self.sample_index = opened
        self.changes = ChangeDetector(pipeline, self.sample_index.start)
        self.classes = list(self.sample_index.catalog.classes)
        strategies = [store.strategy for store in self.sample_index.stores] or [Strategy.at(NONE)]
        self._strategy = max(strategies, key=lambda it: it.workers or math.inf)
        self.executor = self._choose_executor()
        self._cpus: dict[int, int] = {}
        """This rank's share, by how many ranks are on the machine."""
        sizes = self._sample_sizes()
        self.epochs = EpochOrder(self.pipeline, self.sample_index, order, reading.skips, sizes)
        self._collate = _collate_of(self.pipeline.origin, self.epochs.gives_items)
        self.engine = self._make_engine(order.seed)
        images.expect(self.engine.formatted, self.pipeline.fields())
        self._stream: BatchStream | None = None

    def _choose_executor(self) -> str:
        asked, start, origin = self._reading.executor, self.sample_index.start, self.pipeline.origin
        barring = self.pipeline.barring_threads(start)
        if asked == "threads" and barring:
            raise InputError(
                f"{barring} uses a generator or keeps state of its own, which threads would race "
                'for. Pass executor="processes".'
            )
        if asked is not None:
            return asked
        stored = self._strategy.executor
        plain = stored == "threads" or (stored is None and not self.pipeline.runs_users_code(start))
        needs_process = barring or self._start_method == INLINE or (origin and origin.worker_init)
        return "threads" if plain and not needs_process else "processes"

    def _sample_sizes(self) -> Sizes | None:
        """What batches are grouped by, if they are."""
        if not (stage := grouping_among(self.pipeline.batch_stages)):
            return None
        opening.require_known_count(self.pipeline, self.sample_index, stage.name)
        sizes, workers = SampleSizes(self.pipeline, stage), max(self.workers, 1)
        index, method = self.sample_index, self._start_method
        found = [sizes.of(member, workers, method) for member in index.members]
        require_bounded_sizes(self.pipeline, stage, index.members[0], found[0], method)
        return np.concatenate(found)

    def _make_engine(self, seed: int) -> Engine:
        reading, workers = self._reading, max(self.workers, 1)
        in_blocks = self.epochs.in_blocks
        shares_blocks = in_blocks and self.executor == "processes" and workers > 1
        samples = opening.with_local_cache(
            self.sample_index, reading.cache_dir, reading.cache_size, shares_blocks
        )
        options = EngineOptions(
            seed,
            collates=self._collate is None,
            image_format=self._images.engine_format,
            skip_bad=reading.skips,
            substitutes=self.epochs.substitutes,
            lend=BufferPool(device_transfer.host_allocator(self._device)).lend,
        )
        return Engine(self.pipeline, samples.with_cache(reading.cache, in_blocks, workers), options)

    @property
    def workers(self) -> int:
        if self._reading.workers is not None:
            return int(self._reading.workers)
        if (ranks := distributed.local_world_size()) not in self._cpus:
            self._cpus[ranks] = machine.cpus_for_rank(ranks)
        cpus = self._cpus[ranks]
        return min(self._strategy.workers or cpus, cpus)

    @property
    def stream(self) -> BatchStream:
        """The engine with its workers, made once it is known how many ranks share the CPUs."""
        batch_size = self.epochs.usual_batch_size
        options = StreamOptions(self.executor, max(self.workers, 1), batch_size, self._start_method)
        if not self._stream or self._stream.options != options:
            self.close()
            pinner = device_transfer.shared_memory_pinner(self._device)
            self._stream = BatchStream(self.engine, options, pinner)
        return self._stream

    def seed_workers(self, seed: int) -> None:
        """Set the seed that a `worker_init_fn` finds, in any worker that is started next."""
        if (origin := self.pipeline.origin) and origin.worker_init:
            origin.worker_init.base_seed = seed % _SEEDS

    @functools.cached_property
    def _collate_generators(self) -> RandomGenerators:
        return RandomGenerators(self.pipeline.origin and self.pipeline.origin.collate)

    def on_host(self, made: LoadedBatch, seed: int, with_index: bool) -> tuple[Any, Any]:
        """A batch's fields as tensors, or what the collate function makes; and its index."""
        if self._collate is None:
            contents = item_structure.to_torch_batch(made.fields, None)
        else:
            items = [item_structure.to_item(it, self.pipeline.origin) for it in made.samples]
            with self._collate_generators.borrowed():
                self._collate_generators.seed(seed % _SEEDS)
                contents = self._collate(items)
        index = self.sample_index.source_positions(made.rows) if with_index else None
        return contents, item_structure.as_tensor(index)

    def finished(self, contents: Any, index: torch.Tensor | None) -> Any:
        """The batch for the caller, from what `on_host` gave, once that is on the device."""
        if self._collate is None:
            fields = self._images.finished(contents)
            contents = item_structure.to_torch_batch(fields, self.pipeline.origin)
            if self.pipeline.origin and (prefetcher := self.pipeline.origin.prefetcher):
                contents = contents[0].to(prefetcher.dtype), contents[1]
        batch = self._images.converted(contents)
        return batch if index is None else item_structure.with_index(batch, index)

    def close(self) -> None:
        if self._stream:
            self._stream.executor.close()
