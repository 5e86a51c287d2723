"""A pipeline opened for a `Loader`: its samples, its engine, and what finishes its batches."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from ppa import machine
from ppa.engine.assembly import Assembler
from ppa.engine.buffers import BufferPool
from ppa.engine.generators import Generators
from ppa.engine.inline import INLINE
from ppa.engine.stream import Delivery, Engine
from ppa.errors import InputError
from ppa.loading import opening, placement, structure, transfer
from ppa.loading.changes import Changes
from ppa.loading.epochs import BATCH_SIZE, Epochs
from ppa.loading.images import Images
from ppa.loading.options import OrderOptions, ReadOptions
from ppa.spec.pipeline import Origin, Pipeline
from ppa.spec.strategy import NONE, Strategy

Collate = Callable[[list[Any]], Any]
_SEEDS = 2**53
"""Seeds are kept below this, which leaves room for what is added to them."""


def _collate_of(origin: Origin | None, gives_items: bool) -> Collate | None:
    """What makes a batch of items. None if the engine does."""
    if origin is None or origin.loader is None or origin.loader.batch_sampler is not None:
        return origin.collate if origin else None
    convert = origin.loader.collate_fn  # with batch_size=None, it is called on each item
    if gives_items:
        return lambda items: convert(items[0])
    if convert is data.default_convert:
        return origin.collate  # type: ignore[no-any-return]
    return lambda items: data.default_collate([convert(item) for item in items])


class Batching:
    """A loader's opened pipeline: its samples, order and engine. A new dataset replaces it."""

    def __init__(
        self,
        pipeline: Pipeline,
        order: OrderOptions,
        reading: ReadOptions,
        images: Images,
        device: torch.device,
    ) -> None:
        stateful = pipeline.origin is not None and pipeline.origin.stateful
        if stateful and reading.workers is None:
            reading = replace(reading, workers=0)
        self._reading, self._images, self._device = reading, images, device
        self._start_method = INLINE if reading.workers == 0 else reading.start_method
        # Opening reads some items, which must not use up the state of the user's own dataset.
        method = reading.start_method if stateful else self._start_method
        opened = opening.opened(pipeline, reading.store, reading.verify, method)
        self.pipeline, self.supply = opened
        self.changes = Changes(pipeline, self.supply.start)
        self.epochs = Epochs(self.pipeline, self.supply, order, reading.skips)
        self.classes = list(self.supply.catalog.classes)
        store = self.supply.store
        self._strategy = Strategy.at(NONE) if store is None else store.strategy
        self.executor = self._choose_executor()
        self._cpus: dict[int, int] = {}
        """This rank's share, by how many ranks are on the machine."""
        self._collate = _collate_of(self.pipeline.origin, self.epochs.gives_items)
        self._assembler = self._make_assembler(order.seed)
        images.expect(self._assembler.formatted, self.pipeline.fields())
        self._engine: tuple[tuple[int, int], Engine] | None = None

    def _choose_executor(self) -> str:
        asked, start, origin = self._reading.executor, self.supply.start, self.pipeline.origin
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

    def _make_assembler(self, seed: int) -> Assembler:
        reading, workers = self._reading, max(self.workers, 1)
        in_blocks = self.epochs.in_blocks
        shares_blocks = in_blocks and self.executor == "processes" and workers > 1
        supply = opening.fetching(self.supply, reading.cache_dir, reading.cache_size, shares_blocks)
        return Assembler(
            self.pipeline,
            opening.cached_as(supply, reading.cache, in_blocks, workers),
            seed,
            collates=self._collate is None,
            skip_bad=reading.skips,
            substitutes=self.epochs.substitutes,
            lend=BufferPool(transfer.allocator(self._device)).lend,
            image_format=self._images.wish,
        )

    @property
    def counted(self) -> bool:
        """Whether each row gives exactly one sample."""
        return self._assembler.counted

    @property
    def workers(self) -> int:
        if self._reading.workers is not None:
            return int(self._reading.workers)
        if (ranks := placement.local_ranks()) not in self._cpus:
            self._cpus[ranks] = machine.cpus_for_rank(ranks)
        cpus = self._cpus[ranks]
        return min(self._strategy.workers or cpus, cpus)

    @property
    def engine(self) -> Engine:
        """Made at its first use, when it is known how many ranks share the CPUs."""
        workers = self.workers
        batch_size = 1 if self.epochs.gives_items else self.epochs.batch_size or BATCH_SIZE
        if self._engine is None or self._engine[0] != (workers, batch_size):
            self.close()
            engine = Engine(
                self._assembler,
                self.executor,
                max(workers, 1),
                batch_size,
                self._start_method,
                transfer.pinner(self._device),
            )
            self._engine = (workers, batch_size), engine
        return self._engine[1]

    def seed_workers(self, seed: int) -> None:
        """Set the seed that a `worker_init_fn` finds, in any worker that is started next."""
        if (origin := self.pipeline.origin) and origin.worker_init:
            origin.worker_init.base_seed = seed % _SEEDS

    @functools.cached_property
    def _collate_generators(self) -> Generators:
        return Generators(self.pipeline.origin and self.pipeline.origin.collate)

    def on_host(self, made: Delivery, seed: int, with_index: bool) -> tuple[Any, Any]:
        """A batch's fields as tensors, or what the collate function makes; and its index."""
        if self._collate is None:
            contents = structure.batch_of(made.fields, None)
        else:
            items = [structure.item_of(sample, self.pipeline.origin) for sample in made.samples]
            with self._collate_generators.borrowed():
                self._collate_generators.seed(seed % _SEEDS)
                contents = self._collate(items)
        index = self.supply.source_positions(made.rows) if with_index else None
        return contents, structure.as_tensor(index)

    def finished(self, contents: Any, index: torch.Tensor | None) -> Any:
        """The batch for the caller, from what `on_host` gave, once that is on the device."""
        if self._collate is None:
            contents = structure.batch_of(self._images.finished(contents), self.pipeline.origin)
        batch = self._images.converted(contents)
        return batch if index is None else structure.with_index(batch, index)

    def close(self) -> None:
        if self._engine:
            self._engine[1].executor.close()
