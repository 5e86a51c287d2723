"""Uses a DataLoader's sampler or batch sampler for the order of ppa's epochs."""

import array
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from ppa.engine.draws import derive_seed
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sampler import BatchTask
from ppa.errors import InputError, UncountedError
from ppa.pipeline.pipeline import TorchOrigin
from ppa.pytorch.distributed import RankInfo
from ppa.sources.catalog import Positions

T = TypeVar("T")
SampledIndex = tuple[int, int]
"""An index that a sampler gave, and how often it had given it before in the epoch."""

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

    @classmethod
    def of(cls, loader: Any) -> "DataLoaderSampling":
        batches = loader.batch_sampler
        if batches is None:
            return cls(loader.sampler, False, None, False, loader.generator)
        if type(batches) is not data.BatchSampler:
            return cls(batches, True, None, False, loader.generator)
        return cls(batches.sampler, False, batches.batch_size, batches.drop_last, loader.generator)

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

    def batches(self) -> int:
        """How many batches this rank gets in an epoch."""
        units = self._length() if self.batch_size is None else self._count_samples()
        if self.even:
            units = (units + (0 if self.drop_last else self._shard_count - 1)) // self._shard_count
        else:
            units = len(range(self.ranks.rank if self.shards else 0, units, self._shard_count))
        size = self.batch_size or 1
        return (units + (0 if self.drop_last else size - 1)) // size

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

    def _units_for_rank(self, epoch: int) -> Iterator[list[SampledIndex]]:
        """This rank's units. Repeats count through all ranks, so no two get the same draws."""
        (rank, world_size), shard_count = self.ranks, self._shard_count
        counts, first = array.array("I", bytes(4 * len(self.rows))), None
        strided = type(self.sampling.sampler) is data.DistributedSampler and self.shuffle is None
        for turn, group in enumerate(_batched(self._units(epoch), shard_count)):
            first = first or group
            if self.even and len(group) < shard_count:
                if self.drop_last:
                    return
                group = list(islice(chain(group, cycle(first)), shard_count))
            for taker, unit in enumerate(group):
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

    def _batches(self, epoch: int) -> Iterator[list[SampledIndex]]:
        for units in _batched(self._units_for_rank(epoch), self.batch_size or 1):
            if len(units) == (self.batch_size or 1) or not self.drop_last:
                yield list(chain.from_iterable(units))

    def tasks(self, epoch: int) -> Iterator[BatchTask]:
        # Ranks that are given their shares by ppa must draw alike.
        seed = derive_seed(self.seed, epoch, "/sampler")
        batches = _with_private_generators(self._batches(epoch), seed)
        offset, previous = 0, None
        while window := self._next_batches(batches):
            made = []
            for batch in window:
                indices, repeats = np.array(batch, np.int64).reshape(-1, 2).T
                if (kept := self.rows[indices] >= 0).any():
                    previous = self.rows[indices[kept]], repeats[kept].astype(np.uint64)
                elif previous is None or self.ranks.world_size == 1:
                    continue  # with several ranks it is repeated, since all must take each step
                made.append(previous)
            pool = np.concatenate([rows for rows, _ in made]) if made and self.skips else None
            for rows, numbers in made:
                yield BatchTask(epoch, rows, offset=offset, repeats=numbers, substitutes=pool)
                offset += len(rows)

    def _next_batches(self, batches: Iterator[list[SampledIndex]]) -> list[list[SampledIndex]]:
        """The next batch, or if bad samples are skipped, enough to choose substitutes among."""
        window, samples = [], 0
        for batch in batches:
            window.append(batch)
            if (samples := samples + len(batch)) >= SUBSTITUTE_POOL_SIZE or not self.skips:
                break
        return window
