"""`Loader`: batches of torch tensors from a pipeline and its store."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from ppa import flags
from ppa.engine.assembly import Assembler
from ppa.engine.buffers import BufferPool
from ppa.engine.order import Order
from ppa.engine.stream import Cursor, Delivery, Engine
from ppa.engine.supply import Supply
from ppa.engine.workers import START_METHODS
from ppa.errors import InputError, SampleError, whole_number
from ppa.flags import Place
from ppa.loading import opening, placement, selection, structure, transfer
from ppa.loading.images import Images
from ppa.spec.pipeline import Pipeline
from ppa.spec.strategy import CACHES, NONE, Strategy

Mark = tuple[int, int, Cursor]
"""An epoch, its batches done, and where they end."""


class Loader:
    """Iterates over batches of tensors. Each pass is the next epoch.

    A batch belongs to whoever holds it: its memory is reused only once no tensor or view
    refers to it.

    Args:
        pipeline: From `ppa.load` or `ppa.from_torch`, or a `ppa.Pipeline`.
        store: A folder or URL from `ppa.build`. With None, every stage runs online.
        batch_size: Samples in a batch.
        shuffle: True or "full" for a permutation, "block" for large reads through a buffer, False
            for the source's order. By default it shuffles, in the store's mode.
        seed: With the epoch, it decides the order and every random draw.
        workers: By default the store's strategy's, within this rank's share of the CPUs.
        executor: "threads" or "processes". By default the store's strategy's, or else
            processes if your own code runs online.
        start_method: "fork" (the default on Linux), "spawn" or "forkserver".
        drop_last: Leave out a last batch that is short.
        with_index: Add `index`, each sample's position in the source.
        indices: Use only the samples at these positions in the source.
        weights: One for each sample of the source. An epoch then draws by them, with replacement.
        cache: "memory" reads every sample into RAM first, decompressed. "warm" reads a store
            through the page cache, and "cold" past it. By default, only what fits goes through.
        cache_dir: A local folder that keeps what is fetched of a store at a URL. Ranks share it.
        cache_size: The most that it holds; by default half of the room that it has.
        on_error: "skip" puts another sample in place of one that a stage fails on.
        max_rejects: How many may be skipped in an epoch: a number, or a share such as "2%".
        verify: Check each value's checksum as it is read.
        device: Where batches are put. For a CUDA GPU, buffers are pinned and each copy
            overlaps the step before.
        dtype: Of normalised images: float32, float16 or bfloat16. With uint8 they are not
            normalised.
        channels_last: Lay images out as `torch.channels_last` does. Their shape stays the same.
        normalize_on: "cpu", or "device", to which only bytes are then copied. The bits are the
            same. By default it is the device if that is a CUDA GPU and the pipeline allows it.
        rank: This process's number; by default `torch.distributed`'s.
        world_size: How many processes share the samples; by default `torch.distributed`'s.
        even: Give all ranks the same number of steps, by repeating samples, or with
            `drop_last` by dropping them. False gives each sample exactly once.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        store: Place | None = None,
        *,
        batch_size: int = 64,
        shuffle: bool | Literal["full", "block"] | None = None,
        seed: int = 0,
        workers: int | None = None,
        executor: str | None = None,
        start_method: str | None = None,
        drop_last: bool = False,
        with_index: bool = False,
        indices: Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
        cache: str | None = None,
        cache_dir: Place | None = None,
        cache_size: flags.Quantity | None = None,
        on_error: str = "fail",
        max_rejects: flags.Quantity | None = None,
        verify: bool = True,
        device: str | int | torch.device = "cpu",
        dtype: str | torch.dtype = torch.float32,
        channels_last: bool = False,
        normalize_on: Literal["cpu", "device"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
    ) -> None:
        if shuffle not in (True, False, "full", "block", None):
            raise InputError(f'shuffle must be True, False, "full" or "block", not {shuffle!r}.')
        cache = cache and flags.choice("cache", cache, (*CACHES, "partial"))
        if weights is not None and shuffle is False:
            raise InputError("weights draw at random, so they can't go with shuffle=False.")
        start_method = start_method and flags.choice("start_method", start_method, START_METHODS)
        self.batch_size = whole_number("batch_size", batch_size)
        self.seed = whole_number("seed", seed, least=0)
        self.device = transfer.usable_device(device)
        self._images = Images(dtype, channels_last, normalize_on, self.device)
        self.rank, self.world_size = placement.place(rank, world_size)

        pipeline, supply = opening.opened(pipeline, store, verify, start_method)
        if even and self.world_size > 1:
            opening.need_count(pipeline, supply, "an even split", ", or pass even=False")
        strategy = Strategy.at(NONE) if supply.store is None else supply.store.strategy
        cpus = placement.share_of_cpus()
        default_workers = min(strategy.workers or cpus, cpus)
        self.workers = whole_number("workers", default_workers if workers is None else workers)
        self.executor = _executor(pipeline, supply, executor, strategy.executor)
        mode = strategy.shuffle if shuffle is None else shuffle
        self.shuffle = True if mode == "full" else mode
        self.classes = list(supply.catalog.classes)
        """The name of each label."""
        self.skipped = 0
        """How often a bad sample has been skipped."""
        self.rejects: dict[str, str] = {}
        """Why, for each such sample."""

        chosen = None if indices is None else selection.rows_at(supply, indices)
        if chosen is None and (weights is not None or not self.shuffle):
            chosen = supply.source_order()
        chances = None if weights is None else selection.chances(supply, chosen, weights)
        self._order = Order(
            supply.catalog.ids, self.seed, bool(self.shuffle),
            supply.blocks() if self.shuffle == "block" else None,
            self.rank, self.world_size, even, drop_last, chosen,
            chances, supply.blocks_ahead,
        )  # fmt: skip
        self._max_rejects = flags.cap("max_rejects", max_rejects, self._order.samples)
        self._pipeline, self._supply, self._with_index = pipeline, supply, with_index
        self._collate = pipeline.origin and pipeline.origin.collate
        in_blocks = self.shuffle == "block"
        shares_blocks = in_blocks and self.executor == "processes" and self.workers > 1
        supply = opening.fetching(supply, cache_dir, cache_size, shares_blocks)
        assembler = Assembler(
            pipeline,
            opening.cached_as(supply, cache, in_blocks, self.workers),
            self.seed,
            collates=not self._collate,
            skip_bad=opening.skips(on_error),
            substitutes=chosen if chosen is None or chances is None else chosen[chances > 0],
            lend=BufferPool(transfer.allocator(self.device)).lend,
            image_format=self._images.wish,
        )
        self._images.expect(assembler.formatted)
        self._engine = Engine(
            assembler, self.executor, self.workers, self.batch_size, start_method,
            transfer.pinner(self.device),
        )  # fmt: skip
        self._next: Mark = (0, 0, Cursor())
        self._reached = self._next
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        opening.need_count(self._pipeline, self._supply, "len()")
        return self._order.batches(self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A place restored within that epoch is kept."""
        if whole_number("epoch", epoch, least=0) != self._next[0]:
            self._next = (int(epoch), 0, Cursor())
        self._reached = self._next

    def __iter__(self) -> Iterator[Any]:
        self._reached, self._next = self._next, (self._next[0] + 1, 0, Cursor())
        self._passes.add(batches := self._pass(*self._reached))
        return batches

    def _pass(self, epoch: int, done: int, place: Cursor) -> Generator[Any, None, None]:
        engine, drop_last, places = self._engine, self._order.drop_last, deque[Cursor]()
        whole = drop_last and engine.assembler.counted
        jobs = self._order.jobs(epoch, engine.job_size, place.rows, whole)

        def on_host(made: Iterator[Any]) -> Iterator[Any]:
            allowed = self.skipped + self._max_rejects
            for job, deliveries in made:
                self._count(job.skipped, allowed)
                while deliveries:  # taken out, so that only the caller holds their buffers
                    places.append(deliveries[0].reached)
                    yield self._for_transfer(deliveries.pop(0))

        with (
            contextlib.closing(engine.run(jobs, place.outputs, drop_last)) as made,
            contextlib.closing(transfer.moved(on_host(made), self.device)) as batches,
        ):
            for contents, index in _profiled(batches):
                done += 1
                self._reached = (epoch, done, places.popleft())
                yield self._batch(contents, index)
        self._reached = (epoch + 1, 0, Cursor())

    def _count(self, skipped: list[SampleError], allowed: int) -> None:
        for error in skipped:
            self.skipped += 1
            self.rejects[error.sample] = f"{error.stage} failed: {error.reason}"
            if self.skipped > allowed:
                remedy = (
                    f"More than {self._max_rejects:,} samples have failed in this epoch, and "
                    "loader.rejects lists them. Fix them, or raise max_rejects."
                )
                raise SampleError(error.sample, error.stage, error.reason, remedy, error.traceback)

    def _for_transfer(self, delivery: Delivery) -> tuple[Any, torch.Tensor | None]:
        """Its fields as tensors, or what the user's collate function makes; and its index."""
        origin = self._pipeline.origin
        if self._collate:
            contents = self._collate([structure.item_of(it, origin) for it in delivery.samples])
        else:
            contents = structure.batch_of(delivery.fields, None)
        index = self._supply.source_positions(delivery.rows) if self._with_index else None
        return contents, structure.as_tensor(index)

    def _batch(self, contents: Any, index: torch.Tensor | None) -> Any:
        if not self._collate:
            contents = structure.batch_of(self._images.finished(contents), self._pipeline.origin)
        batch = self._images.converted(contents)
        return batch if index is None else structure.with_index(batch, index)

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is let go. A new pass restarts them."""
        for batches in list(self._passes):
            batches.close()
        self._engine.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settings(self) -> dict[str, Any]:
        """What the order depends on, and so what a resumed loader must share."""
        order = self._order
        return {
            "samples": order.samples,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "weighted": order.weights is not None,
            "world_size": self.world_size,
            "rank": None if self._engine.assembler.counted else self.rank,
            "even": order.even,
            "drop_last": order.drop_last,
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over, as plain data."""
        epoch, batches, place = self._reached
        return {"epoch": epoch, "batches": batches, **place._asdict(), **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without replaying what came before."""
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise InputError(
                    f"the state was saved with {name}={state.get(name)!r}, and this loader has "
                    f"{value!r}. Make the loader as it was, or start an epoch with set_epoch."
                )
        keys = ("epoch", "batches", *Cursor._fields)
        epoch, batches, *place = (whole_number(key, state.get(key), least=0) for key in keys)
        self._next = self._reached = (epoch, batches, Cursor(*place))


def _profiled(batches: Iterator[Any]) -> Iterator[Any]:
    """So that a profiler's trace shows the waits, as it does a DataLoader's."""
    while True:
        with torch.profiler.record_function("ppa.Loader"):
            taken = list(itertools.islice(batches, 1))
        if not taken:
            return
        yield taken.pop()


def _executor(pipeline: Pipeline, supply: Supply, asked: str | None, stored: str | None) -> str:
    barring = pipeline.barring_threads(supply.start)
    if asked == "threads" and barring:
        raise InputError(
            f"{barring} uses a generator or keeps state of its own, which threads would race "
            'for. Pass executor="processes".'
        )
    if asked is not None:
        return flags.choice("executor", asked, ("threads", "processes"))
    plain = stored == "threads" or (stored is None and not pipeline.runs_users_code(supply.start))
    return "threads" if plain and not barring else "processes"
