"""`Loader`: batches of torch tensors from a pipeline and its store."""

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import cloudpickle
import torch
from torch.utils import data

from ppa import flags
from ppa.engine.draws import derive_seed
from ppa.errors import SampleError, UnsplittableItemError, require_int
from ppa.flags import StrPath
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch import changes, device_transfer, loader_state, opening
from ppa.pytorch.dataset import Dataset
from ppa.pytorch.distributed import UnknownRankError
from ppa.pytorch.epoch_progress import EpochPosition, EpochProgress
from ppa.pytorch.frameworks import prepared, wrapping
from ppa.pytorch.image_format import ImageConverter
from ppa.pytorch.loader_views import BatchSamplerView, LazyDataset, SamplerView
from ppa.pytorch.opened_pipeline import OpenedPipeline
from ppa.pytorch.options import OrderOptions, ReadOptions, Sharding, Stores
from ppa.pytorch.stream_ranks import refuse_other_streams
from ppa.pytorch.without_source.pipelines import StoreArguments, pipeline_to_load


class Loader:
    """A DataLoader for ppa's pipelines: it gives batches of tensors, an epoch in each pass.

    A batch belongs to whoever holds it: its memory is reused only once no tensor or view
    refers to it. For a pipeline that was made from a DataLoader, that one's batch size, order,
    `drop_last` and samplers are the defaults. Lightning, accelerate and Hugging Face's Trainer
    take it where they take a DataLoader.

    Args:
        pipeline: From `ppa.load` or `ppa.from_torch`, or a `ppa.Pipeline`. With a store it may
            be None, or the store's torch dataset or DataLoader, even if its files are absent.
        store: A folder or URL from `ppa.build`. With None, every stage runs online. A dict of
            stores and their weights mixes them, and a list joins them.
        transform: Without a pipeline, that dataset's whole transform. Its online part may differ.
        target_transform: Likewise, that of an `ImageFolder`.
        collate_fn: Likewise, the DataLoader's.
        batch_size: Samples in a batch; by default 64. With `batch_by_length` it is the most, and
            by default its `max_total` is the only limit.
        shuffle: True or "full" for a permutation, "block" for large reads through a buffer, False
            for the source's order. By default it shuffles, in the store's mode.
        seed: With the epoch, it decides the order and every random draw.
        workers: By default the store's strategy's, within this rank's share of the CPUs. With 0,
            all runs in this process.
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
            overlaps the step before. By default the CPU, or that of timm's `PrefetchLoader`.
        dtype: Of normalised images: float32, float16 or bfloat16. With uint8 they are not
            normalised.
        channels_last: Lay images out as `torch.channels_last` does. Their shape stays the same.
        image_fields: The tensors that `dtype` and `channels_last` apply to, by key, position or
            dotted path. By default they are told from their types, classes and names.
        normalize_on: "cpu", or "device", to which only bytes are then copied. The bits are the
            same. By default it is the device if that is a CUDA GPU and the pipeline allows it.
        rank: This process's number; by default `torch.distributed`'s, or the launcher's.
        world_size: How many processes share the samples, found in the same way.
        even: Give all ranks the same number of steps, by repeating samples, or with
            `drop_last` by dropping them. False gives each sample exactly once.
    """

    def __init__(
        self,
        pipeline: Pipeline | data.Dataset[Any] | data.DataLoader[Any] | None = None,
        store: StrPath | Stores | None = None,
        *,
        transform: Any = None,
        target_transform: Any = None,
        collate_fn: Any = None,
        batch_size: int | None = None,
        shuffle: bool | Literal["full", "block"] | None = None,
        seed: int = 0,
        workers: int | None = None,
        executor: str | None = None,
        start_method: str | None = None,
        drop_last: bool | None = None,
        with_index: bool = False,
        indices: Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
        cache: str | None = None,
        cache_dir: StrPath | None = None,
        cache_size: flags.Quantity | None = None,
        on_error: str = "fail",
        max_rejects: flags.Quantity | None = None,
        verify: bool = True,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype = torch.float32,
        channels_last: bool = False,
        image_fields: str | int | Sequence[str | int] | None = None,
        normalize_on: Literal["cpu", "device"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
    ) -> None:
        has_order = any(it is not None for it in (shuffle, indices, weights))
        arguments = StoreArguments(transform, target_transform, collate_fn, True, has_order)
        pipeline = pipeline_to_load(pipeline, store, arguments)
        self.seed = require_int("seed", seed, least=0)
        prefetcher = pipeline.origin and pipeline.origin.prefetcher
        default = prefetcher.device if prefetcher else "cpu"
        self.device = device_transfer.resolve_device(default if device is None else device)
        self.skipped = 0
        """How often a bad sample has been skipped."""
        self.rejects: dict[str, str] = {}
        """Why, for each such sample."""
        batch_size = None if batch_size is None else require_int("batch_size", batch_size)
        order = OrderOptions(
            batch_size, shuffle, self.seed, drop_last, indices, weights, rank, world_size, even
        )
        skips = opening.skips_bad_samples(on_error)
        reading = ReadOptions(
            store, verify, cache, cache_dir, cache_size, workers, executor, start_method, skips
        )
        images = functools.partial(
            ImageConverter, dtype, channels_last, normalize_on, self.device, image_fields
        )
        self._open = functools.partial(
            _open_pipeline, order=order, reading=reading, images=images, device=self.device
        )
        self._start(changes.current_pipeline(pipeline))
        self._with_index, self._max_rejects = with_index, max_rejects
        flags.parse_reject_limit("max_rejects", max_rejects, self._opened.epochs.samples)
        with contextlib.suppress(UnknownRankError):  # a process group may yet be joined
            self._opened.epochs.order()
        self._progress = EpochProgress()

    def _start(self, pipeline: Pipeline) -> None:
        self._pipeline, self._opened = pipeline, self._open(pipeline)
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._has_compared_ranks = False
        wrapping.IN_USE.set()
        if prepared.is_accelerates(self._dataloader):
            prepared.follow(self, self._dataloader)

    def __repr__(self) -> str:
        store = self._open.keywords["reading"].store
        return (
            f"Loader({self.pipeline.name!r}, store={store!r}, batch_size={self.batch_size}, "
            f"workers={self.workers}, executor={self.executor!r}, device={str(self.device)!r})"
        )

    def __getstate__(self) -> bytes:
        """Its settings and position. A process that is spawned with it opens the store anew."""
        kept = {name: it for name, it in vars(self).items() if name not in ("_opened", "_passes")}
        return bytes(cloudpickle.dumps(kept))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
        self._start(self._pipeline)

    @property
    def pipeline(self) -> Pipeline:
        """The one that runs: with its store's rewrites, and any change to its dataset."""
        return self._opened.pipeline

    @property
    def batch_size(self) -> int | None:
        """None, as in torch, for single items and for batches that a sampler or a cap sizes."""
        return self._opened.epochs.batch_size

    @property
    def drop_last(self) -> bool:
        return self._opened.epochs.drop_last

    @property
    def shuffle(self) -> bool | str | None:
        """True, False or "block"; None where a DataLoader's sampler gives the order."""
        return self._opened.epochs.shuffle

    @property
    def rank(self) -> int:
        return self._opened.epochs.ranks.rank

    @property
    def world_size(self) -> int:
        return self._opened.epochs.ranks.world_size

    @property
    def workers(self) -> int:
        return self._opened.workers

    @property
    def executor(self) -> str:
        return self._opened.executor

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return self._opened.classes

    @property
    def num_workers(self) -> int:
        """`workers`, by a DataLoader's name for it."""
        return self.workers

    @property
    def _dataloader(self) -> Any:
        """The DataLoader that the pipeline was made from, if any."""
        origin = self._opened.pipeline.origin
        return origin and origin.loader

    @property
    def dataset(self) -> Any:
        """The torch dataset that the pipeline was made from, or else a `ppa.Dataset`'s samples."""
        if origin := self._opened.pipeline.origin:
            return origin.dataset if origin.loader is None else origin.loader.dataset
        reading = self._open.keywords["reading"]
        dataset = functools.partial(
            Dataset, self._pipeline, reading.store, seed=self.seed, verify=reading.verify
        )
        return LazyDataset(self._opened, dataset)

    @property
    def sampler(self) -> SamplerView:
        """This rank's indices into `dataset`. Frameworks call `set_epoch` on it."""
        return SamplerView(self, getattr(self._dataloader, "sampler", None))

    @property
    def batch_sampler(self) -> BatchSamplerView | None:
        """This rank's batches of indices. None, as in torch, if samples come one by one."""
        original = getattr(self._dataloader, "batch_sampler", None)
        return None if self._opened.epochs.gives_items else BatchSamplerView(self, original)

    @property
    def collate_fn(self) -> Any:
        """The DataLoader's, if the pipeline was made from one, or else torch's default."""
        return getattr(self._dataloader, "collate_fn", torch.utils.data.default_collate)

    @property
    def mixup_enabled(self) -> bool:
        """The switch of timm's `FastCollateMixup`, as on its `PrefetchLoader`."""
        return bool(getattr(self.collate_fn, "mixup_enabled", False))

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if hasattr(self.collate_fn, "mixup_enabled"):
            self.collate_fn.mixup_enabled = enabled

    def _shard(self, sharding: Sharding) -> None:
        self._open = functools.partial(self._open, order=self._opened.epochs.shard(sharding))

    def _refresh(self) -> None:
        """Open the pipeline anew if its dataset or code has changed."""
        if updated := self._opened.changes.updated():
            opened = self._open(updated)  # a store that is now stale is refused here
            self._opened.close()
            self._pipeline, self._opened = updated, opened

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        if self._opened.changes.in_length():
            self._refresh()
        opening.require_known_count(self._opened.pipeline, self._opened.sample_index, "len()")
        return self._opened.epochs.count_batches(self._opened.epochs.order())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A place restored within that epoch is kept."""
        self._progress.set_epoch(require_int("epoch", epoch, least=0), self._opened.epochs)

    def __iter__(self) -> Iterator[Any]:
        wrapping.warn_of_unknown_frameworks()
        self._progress.start_from(self._progress.next)
        self._passes.add(batches := self._pass_or_rest_whole())
        if self in prepared.PREPARED:
            self._passes.add(batches := prepared.prepared_pass(self, batches))
        return batches

    def _pass_or_rest_whole(self) -> Generator[Any, None, None]:
        """An epoch. From an item on which splitting a torch dataset fails, that runs whole."""
        try:
            yield from self._pass()
        except (UnsplittableItemError, SampleError) as error:
            split, progress, after = self._opened, self._progress, self._progress.next
            unstored = split.sample_index.store is None
            if not (whole := unstored and changes.unsplit_pipeline(split.pipeline, error)):
                raise
            self._opened, progress.next = self._open(whole), progress.reached
            with contextlib.closing(self._pass()) as rest:
                try:
                    first = list(itertools.islice(rest, 1))
                except SampleError:  # it is a bad sample after all, and `error` names its stage
                    self._opened.close()
                    self._opened, progress.next = split, after
                    raise error from None
                split.close()
                changes.warn_unsplit(error)
                while first:
                    yield first.pop()
                yield from rest

    def _pass(self) -> Generator[Any, None, None]:
        """An epoch, which is chosen at the first batch: Lightning sets it after calling `iter`."""
        self._refresh()
        opened, progress, rank = self._opened, self._progress, self.rank
        if not self._has_compared_ranks:
            refuse_other_streams(opened)
            self._has_compared_ranks = True
        tasks, start = progress.begin_pass(opened)
        epoch, reached = start.epoch, start
        opened.seed_workers(derive_seed(self.seed, epoch, f"/workers/{rank}"))
        most = flags.parse_reject_limit("max_rejects", self._max_rejects, opened.epochs.samples)
        positions, ids = deque[EpochPosition](), opened.sample_index.catalog.ids

        def on_host(made: Iterator[Any]) -> Iterator[Any]:
            position, allowed = start, self.skipped + most
            self._count(opened.epochs.oversized, allowed, most)
            for batch, finished in made:
                self._count(batch.skipped, allowed, most)
                while finished:  # taken out, so that only the caller holds their buffers
                    seed = derive_seed(self.seed, epoch, f"/collate/{rank}/{position.steps}")
                    position = position.after(finished[0].reached, ids[batch.task.rows])
                    positions.append(position)
                    yield opened.on_host(finished.pop(0), seed, self._with_index)

        made = opened.stream.run(tasks, start.cursor.outputs, self.drop_last)
        batches = device_transfer.move_batches(on_host(made), self.device)
        with contextlib.closing(made), contextlib.closing(batches):
            for contents, index in _profiled(batches):
                progress.previous, progress.reached = reached, (reached := positions.popleft())
                yield opened.finished(contents, index)
        progress.previous, progress.reached = reached, EpochPosition(epoch + 1)

    def _count(self, skipped: list[SampleError], allowed: int, most: int) -> None:
        for error in skipped:
            self.skipped += 1
            self.rejects[error.sample] = f"{error.stage} failed: {error.reason}"
            if self.skipped > allowed:
                remedy = (
                    f"More than {most:,} samples have failed in this epoch, and "
                    "loader.rejects lists them. Fix them, or raise max_rejects."
                )
                raise SampleError(error.sample, error.stage, error.reason, remedy, error.traceback)

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is let go. A new pass restarts them."""
        for batches in list(self._passes):
            batches.close()
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over, as plain data."""
        opened, position = self._opened, self._progress.position
        return loader_state.to_state_dict(position, opened.epochs, opened.engine.is_one_to_one)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without replaying what came before.

        With another world size or batch size, what is left of the epoch is shared out anew.
        """
        self._refresh()
        epochs, is_one_to_one = self._opened.epochs, self._opened.engine.is_one_to_one
        self._progress.restore(loader_state.from_state_dict(state, epochs, is_one_to_one), epochs)


def _open_pipeline(
    pipeline: Pipeline, images: Callable[[], ImageConverter], **options: Any
) -> OpenedPipeline:
    """Each opening gets a converter of its own, which keeps notes on its batches."""
    return OpenedPipeline(pipeline, images=images(), **options)


def _profiled(batches: Iterator[Any]) -> Iterator[Any]:
    """The same batches, with each wait marked in a profiler's trace, as a DataLoader's is."""
    while True:
        with torch.profiler.record_function("ppa.Loader"):
            taken = list(itertools.islice(batches, 1))
        if not taken:
            return
        yield taken.pop()
