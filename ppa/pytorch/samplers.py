"""Uses a DataLoader's sampler or batch sampler for the order of ppa's epochs."""

import array
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils import data

from ppa.engine.draws import UInt64s, derive_seed
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sampler import BatchTask, EpochPart
from ppa.errors import InputError, UncountedError
from ppa.pipeline.pipeline import TorchOrigin
from ppa.pytorch.distributed import RankInfo
from ppa.sources.catalog import Positions

T = TypeVar("T")
SampledIndex = tuple[int, int]
"""An index that a sampler gave, and how often it had given it before in the epoch."""
RowBatch = tuple[Positions, UInt64s]
"""A batch's rows and their repeat numbers."""

START_AN_EPOCH = "Make the loader as it was, or start an epoch with set_epoch."
SUBSTITUTE_POOL_SIZE = 256
"""A bad sample's substitute is one of so many that the sampler gave around it."""
_INNER_SAMPLERS = ("sampler", "batch_sampler", "base_sampler", "_sampler", "_batch_sampler")
_RANKS = ("rank", "_rank", "process_index", "global_rank", "dp_rank", "data_parallel_rank")
_WORLD_SIZES = (
    "num_replicas",
    "_num_replicas",
    "world_size",
    "_world_size",
    "num_processes",
    "data_parallel_size",
)


def chain_checksum(before: int, ids: UInt64s) -> int:
    """The hash of the samples given so far, one batch further on."""
    return xxhash.xxh32_intdigest(ids.tobytes(), before)


def require_same_order(checksum: int, saved: int | None) -> None:
    if saved not in (None, checksum):
        raise InputError(
            "the DataLoader's sampler does not give the order that it gave when the state was "
            f"saved, so samples would be lost and repeated. {START_AN_EPOCH}"
        )


def is_accelerates_shard(sampler: Any) -> bool:
    """Whether it is what `accelerator.prepare` wraps a batch sampler in, to take a rank's share."""
    kind = type(sampler)
    return (kind.__module__, kind.__name__) == ("accelerate.data_loader", "BatchSamplerShard")


class DistributedOrder(NamedTuple):
    """An epoch of a `DistributedSampler` before the ranks share it, the same for any world size."""

    seed: int
    """The sampler's seed plus its epoch."""
    shuffle: bool

    def sampling(self, samples: int) -> "DataLoaderSampling":
        sampler: Any = data.DistributedSampler(range(samples), 1, 0, self.shuffle, self.seed)  # type: ignore[arg-type]
        return DataLoaderSampling(sampler, False, None, False, None)


@dataclass(frozen=True)
class DataLoaderSampling:
    """A DataLoader's sampling settings: its sampler, batch size, `drop_last` and generator."""

    sampler: Any
    """It gives indices, or with `gives_batches`, lists of them."""
    gives_batches: bool
    batch_size: int | None
    """None with `gives_batches`, and for a DataLoader that gives single items."""
    drop_last: bool
    generator: torch.Generator | None
    shared_generator: torch.Generator | None = None
    """One that must have the same state on all ranks, which accelerate would have seen to."""

    @classmethod
    def of(cls, loader: Any) -> "DataLoaderSampling":
        batches, shared = loader.batch_sampler, None
        if is_accelerates_shard(batches) and hasattr(loader, "synchronized_generator"):
            # accelerate has prepared it, and ppa shards in its place.
            batches, shared = batches.batch_sampler, loader.synchronized_generator
        if batches is None:
            return cls(loader.sampler, False, None, False, loader.generator)
        if type(batches) is not data.BatchSampler:
            return cls(batches, True, None, False, loader.generator, shared)
        size, drop_last = batches.batch_size, batches.drop_last
        return cls(batches.sampler, False, size, drop_last, loader.generator, shared)

    def layers(self) -> Iterator[Any]:
        """The sampler, and all the samplers that it wraps."""
        found = [self.sampler]
        for sampler in found:
            inner = (getattr(sampler, name, None) for name in _INNER_SAMPLERS)
            found += [it for it in inner if it is not None and all(it is not x for x in found)]
            yield sampler

    def own_ranks(self) -> RankInfo | None:
        """The sampler's rank and world size, if it gives each rank its share by itself."""
        for sampler in self.layers():
            rank, world_size = (_int_attribute(sampler, names) for names in (_RANKS, _WORLD_SIZES))
            if rank is not None and world_size is not None:
                return RankInfo(rank, world_size)
        return None

    def own_epoch(self) -> int | None:
        """What the sampler's `set_epoch` was last given, if it shows that."""
        told = (_int_attribute(it, ["epoch"]) for it in self.layers() if hasattr(it, "set_epoch"))
        return next((epoch for epoch in told if epoch is not None), None)

    def set_epoch(self, epoch: int) -> None:
        if sampler := next((it for it in self.layers() if hasattr(it, "set_epoch")), None):
            sampler.set_epoch(epoch)

    def distributed_order(self, samples: int) -> DistributedOrder | None:
        """Its present epoch, if it is torch's `DistributedSampler` of `samples` indices."""
        sampler = self.sampler
        is_plain = getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__
        if not is_plain or len(sampler.dataset) != samples:
            return None
        return DistributedOrder(int(sampler.seed + sampler.epoch), bool(sampler.shuffle))

    def plain_shuffle(self, samples: int, own_generator: bool) -> bool | None:
        """True for a plain shuffle of `samples` indices, False for them in order, else None.

        With `own_generator`, a sampler that has a generator gives None, and so keeps its order.
        """
        sampler, kind = self.sampler, type(self.sampler)
        plain = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler)
        if self.gives_batches or kind not in plain or len(sampler) != samples:
            return None
        if kind is data.SequentialSampler:
            return False
        is_random = kind is data.RandomSampler
        if is_random and (sampler.replacement or len(sampler.data_source) != samples):
            return None
        return None if own_generator and sampler.generator is not None else True

    def __iter__(self) -> Iterator[Any]:
        if self.generator is not None:  # a DataLoader first draws its workers' seed from it
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        sampler: Iterable[Any] = self.sampler
        if type(sampler) is data.SubsetRandomSampler:  # see `sampled_dataset`
            sampler = data.SubsetRandomSampler(range(len(sampler)), sampler.generator)
        return iter(sampler)


def _int_attribute(sampler: Any, names: Iterable[str]) -> int | None:
    values = (getattr(sampler, name, None) for name in names)
    return next((int(it) for it in values if isinstance(it, int | np.integer)), None)


def sampled_dataset(loader: Any) -> Any:
    """A DataLoader's dataset, or with a `SubsetRandomSampler` the part of it that is used."""
    sampler = DataLoaderSampling.of(loader).sampler
    is_subset = type(sampler) is data.SubsetRandomSampler
    return data.Subset(loader.dataset, sampler.indices) if is_subset else loader.dataset


def current_dataset(origin: TorchOrigin) -> Any:
    """The dataset that `from_torch` would read now. A sampler's subset may have changed."""
    return origin.dataset if origin.loader is None else sampled_dataset(origin.loader)


def _batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(values)
    while group := list(islice(remaining, size)):
        yield group


def _with_private_generators(values: Iterator[T], seed: int) -> Iterator[T]:
    """Run an iterator with global generators of its own, which the training loop does not see."""
    generators = RandomGenerators(None)
    with generators.borrowed():
        generators.seed(seed)
        states = generators.states()
    while True:
        with generators.borrowed():
            generators.restore(states)
            taken, states = list(islice(values, 1)), generators.states()
        if not taken:
            return
        yield taken[0]


@dataclass(frozen=True)
class TorchSamplerOrder:
    """Makes an epoch's batch tasks from a torch sampler, read lazily since it may be endless."""

    sampling: DataLoaderSampling
    rows: Positions
    """The row of each index, or −1 for a sample that the store's build left out."""
    ids: UInt64s
    """Each row's."""
    batch_size: int | None
    """None keeps a batch sampler's batches."""
    drop_last: bool
    shuffle: bool | None
    """True shuffles what the sampler gives, and False sorts it."""
    seed: int
    ranks: RankInfo
    shards: bool
    """Whether ppa gives each rank its share. Otherwise the sampler does."""
    even: bool
    skips: bool
    """Whether bad samples need substitutes."""
    trims: bool
    """Whether the ranks are evened out by dropping samples, and not by repeating them."""
    in_batches: bool = False
    """Whether the ranks take turns by whole batches, and not by samples."""
    earlier: tuple[EpochPart, ...] = ()
    """What has been given of the epoch with another world size or batch size."""

    @property
    def _shard_count(self) -> int:
        return self.ranks.world_size if self.shards else 1

    def _length(self) -> int:
        """How many indices or batches the sampler gives."""
        try:
            return len(self.sampling.sampler)
        except (TypeError, NotImplementedError):
            name = type(self.sampling.sampler).__name__
            raise UncountedError(f"the DataLoader's {name} has no length. Give it one.") from None

    def _count_samples(self) -> int:
        """Samples in an epoch. A batch sampler is run for this, and its generators put back."""
        length = self._length()  # first, since an endless one could not be run
        if not self.sampling.gives_batches:
            return length
        with RandomGenerators(self.sampling.sampler).borrowed():
            return sum(len(list(batch)) for batch in self.sampling.sampler)

    def refuse_if_ambiguous(self) -> None:
        """Raises if the sampler may have taken one rank's share already, without showing a rank."""
        sampler, world_size = self.sampling.sampler, self._shard_count
        modules = (type(it).__module__ for it in self.sampling.layers())
        if world_size == 1 or all(module.startswith("torch.") for module in modules):
            return
        one_share = math.ceil(len(self.rows) / world_size)
        if not hasattr(sampler, "__len__") or self._count_samples() <= one_share:
            raise InputError(
                f"ppa can't tell whether the DataLoader's {type(sampler).__name__} gives the "
                f"samples of all {world_size} ranks, or of this one. If of this one, pass "
                "world_size=1 to ppa.Loader. If of all, pass rank and world_size."
            )

    def after(self, epoch: int, parts: Iterable[EpochPart]) -> Self:
        """The order of what `parts` have left of the epoch."""
        return replace(self, earlier=tuple(parts))

    def _units_left(self) -> int:
        units = self._length() if self.batch_size is None else self._count_samples()
        for part in self.earlier:
            units -= part.batches * (part.batch_size or 1) * (part.world_size if self.shards else 1)
        return max(units, 0)

    def own_samples(self) -> int:
        """How many this rank gets in an epoch. A batch sampler's own batches count as one each."""
        units = self._units_left()
        if self.even:
            return (units + (0 if self.trims else self._shard_count - 1)) // self._shard_count
        return len(range(self.ranks.rank if self.shards else 0, units, self._shard_count))

    def batches(self) -> int:
        """How many batches this rank gets in an epoch."""
        size = self.batch_size or 1
        return (self.own_samples() + (0 if self.drop_last else size - 1)) // size

    def padding(self) -> int:
        """How many samples ppa repeats to even out the ranks, if batches have one size."""
        return -self._units_left() % self._shard_count if self.even and not self.trims else 0

    def _index(self, key: Any) -> int:
        count = len(self.rows)
        try:
            return range(count)[operator.index(key)]
        except (TypeError, IndexError):
            raise InputError(
                f"the DataLoader's sampler gave {key!r:.60}, and ppa takes only whole numbers "
                f"below the dataset's length, {count:,}. Sample indices, and let a batch_sampler "
                "group them."
            ) from None

    def _units(self, epoch: int) -> Iterator[list[int]]:
        """What is dealt to the ranks in turn: single indices, or a batch sampler's batches."""
        units: Iterator[Any] = iter(self.sampling)
        if self.sampling.gives_batches and self.batch_size is not None:
            units = chain.from_iterable(units)
        if self.batch_size is None:
            units = (list(map(self._index, batch)) for batch in units)
        else:
            units = ([self._index(key)] for key in units)
        if self.shuffle is None:
            return units
        self._length()  # an endless one could not be sorted
        ordered = sorted(units)
        if self.shuffle:
            np.random.default_rng(derive_seed(self.seed, epoch, "/order")).shuffle(ordered)
        return iter(ordered)

    def _units_for_rank(
        self, units: Iterator[list[int]], counts: "array.array[int]"
    ) -> Iterator[list[SampledIndex]]:
        """This rank's units. Repeats count through all ranks, so no two get the same draws."""
        (rank, world_size), shard_count = self.ranks, self._shard_count
        is_torchs = type(self.sampling.sampler) is data.DistributedSampler
        strided = is_torchs and self.shuffle is None and not self.shards
        in_a_turn = (self.batch_size or 1) if self.in_batches and self.shards else 1
        first = None
        for turn, group in enumerate(_batched(units, shard_count * in_a_turn)):
            first = first or group
            if self.even and (extra := len(group) % shard_count):
                count = len(group) - extra + (0 if self.trims else shard_count)
                group = list(islice(chain(group, cycle(first)), count))
            takers = sorted(place % shard_count for place in range(len(group)))
            for taker, unit in zip(takers, group, strict=True):
                draws = []
                for index in unit:
                    repeat, counts[index] = counts[index], counts[index] + 1
                    if strided:  # it repeats samples only to even out the ranks
                        repeat = (turn * world_size + rank) // len(self.sampling.sampler.dataset)
                    elif not self.shards:  # other ranks may have this sample too
                        repeat = repeat * world_size + rank
                    draws.append((index, repeat))
                if taker == rank or not self.shards:
                    yield draws

    def _dealt(self, units: Iterator[list[int]], counts: "array.array[int]") -> Iterator[RowBatch]:
        """This rank's batches. It takes no more of `units` than all ranks' batches have so far."""
        size, previous = self.batch_size or 1, None
        for batch in _batched(self._units_for_rank(units, counts), size):
            if len(batch) < size and self.drop_last:
                return
            indices, repeats = np.array([*chain.from_iterable(batch)], np.int64).reshape(-1, 2).T
            if (kept := self.rows[indices] >= 0).any():
                previous = self.rows[indices[kept]], repeats[kept].astype(np.uint64)
            elif previous is None or self.ranks.world_size == 1:
                continue  # with several ranks it is repeated, since all must take each step
            yield previous

    def _batches(self, epoch: int) -> Iterator[RowBatch]:
        units, counts = self._units(epoch), array.array("I", bytes(4 * len(self.rows)))
        for part in self.earlier:
            rank = part.rank if self.shards else self.ranks.rank
            before = replace(
                self,
                ranks=RankInfo(rank, part.world_size),
                batch_size=self.batch_size and (part.batch_size or 1),
                in_batches=part.in_batches,
            )
            checksum = 0
            for rows, _ in islice(before._dealt(units, counts), part.batches):
                checksum = chain_checksum(checksum, self.ids[rows])
            require_same_order(checksum, part.checksum if rank == part.rank else None)
        yield from self._dealt(units, counts)

    def tasks(self, epoch: int) -> Iterator[BatchTask]:
        # Ranks that are given their shares by ppa must draw alike.
        seed = derive_seed(self.seed, epoch, "/sampler")
        if self.sampling.shared_generator is not None:
            self.sampling.shared_generator.manual_seed(seed)
        batches = _with_private_generators(self._batches(epoch), seed)
        offset = 0
        while made := self._next_batches(batches):
            pool = np.concatenate([rows for rows, _ in made]) if self.skips else None
            for rows, numbers in made:
                yield BatchTask(epoch, rows, offset=offset, repeats=numbers, substitutes=pool)
                offset += len(rows)

    def _next_batches(self, batches: Iterator[RowBatch]) -> list[RowBatch]:
        """The next batch, or if bad samples are skipped, enough to choose substitutes among."""
        window, samples = [], 0
        for batch in batches:
            window.append(batch)
            if (samples := samples + len(batch[0])) >= SUBSTITUTE_POOL_SIZE or not self.skips:
                break
        return window
