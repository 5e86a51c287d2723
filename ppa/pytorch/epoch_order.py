"""Chooses a loader's sample order: by its arguments, else by its DataLoader, else by its store."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppa.engine.grouped_sampler import GroupedSampler, oversized_samples
from ppa.engine.mixture import MixedIndex
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import EpochPart, EpochSampler
from ppa.errors import InputError, SampleError
from ppa.pipeline.grouping import Sizes, grouping_among
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import BATCH_SIZE
from ppa.pytorch import opening, subsets
from ppa.pytorch.distributed import RankInfo, UnknownRankError, resolve_ranks
from ppa.pytorch.options import OrderOptions, Sharding
from ppa.pytorch.samplers import DataLoaderSampling, DistributedOrder, TorchSamplerOrder
from ppa.sources.catalog import Positions

Order = EpochSampler | GroupedSampler | TorchSamplerOrder
Shuffle = bool | str | None
"""The mode of ppa's own order, or None where a DataLoader's sampler gives the order."""


@dataclass(frozen=True)
class EpochHistory:
    """How an epoch began, and what it gave before the world size or the batch size changed."""

    shuffle: Shuffle
    distributed: DistributedOrder | None
    """The order, if a `DistributedSampler` gave it."""
    parts: tuple[EpochPart, ...]


class EpochOrder:
    """Decides which samples a `Loader` gives this rank in each epoch, and in what order.

    The rank and the DataLoader are looked at each time.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        sample_index: SampleIndex,
        given: OrderOptions,
        skips: bool,
        sizes: Sizes | None,
    ) -> None:
        """`sizes` are the samples', if the pipeline groups by them."""
        self._pipeline, self._sample_index = pipeline, sample_index
        self._given, self._skips = given, skips
        self._loader = pipeline.origin.loader if pipeline.origin else None
        self._source_size = sample_index.source_size
        packs = pipeline.before_packing(sample_index.start) is not None
        self._packing = pipeline.fingerprint(len(pipeline.stages)) if packs else ""
        """A place within a group's windows holds only while the stages give the same ones."""
        indices = given.indices
        self.chosen = None if indices is None else subsets.rows_for_indices(sample_index, indices)
        """The rows that `indices` or `weights` have chosen."""
        self._chances, self.substitutes = None, self.chosen
        self._mixture = sample_index if isinstance(sample_index, MixedIndex) else None
        if given.weights is not None:
            if self._mixture:
                raise InputError(
                    "weights are for one store. A mixture has a weight for each store."
                )
            self.chosen = sample_index.source_order() if self.chosen is None else self.chosen
            self._chances = subsets.sampling_probabilities(sample_index, self.chosen, given.weights)
            self.substitutes = self.chosen[self._chances > 0]
        self._grouping, self._sizes = grouping_among(pipeline.batch_stages), sizes
        self.oversized = self._leave_out_oversized()
        """An error for each sample that is left out because no batch has room for it."""
        self._mixed = self._mixture and self._mixture.mixing(self.chosen)
        if self._mixed:
            self.substitutes = self._mixed.drawable()
        self._grouped: dict[object, GroupedSampler] = {}
        self._digests: dict[Shuffle, str] = {}
        self._checked: RankInfo | None = None

    def _leave_out_oversized(self) -> list[SampleError]:
        if self._grouping is None or self._sizes is None:
            return []
        index = self._sample_index
        rows = index.source_order() if self.chosen is None else self.chosen
        drawn = rows if self._chances is None else rows[self._chances > 0]
        if self._mixture:
            drawn = self._mixture.mixing(rows).drawable()
        if not (errors := oversized_samples(self._grouping, self._sizes, index, drawn)):
            return []
        if not self._skips or np.isin(drawn, [*errors]).all():
            raise next(iter(errors.values()))
        self.chosen = rows[fits := ~np.isin(rows, [*errors])]
        if self._chances is not None:
            self._chances = self._chances[fits] / self._chances[fits].sum()
        return list(errors.values())

    def shard(self, sharding: Sharding) -> OrderOptions:
        """Share the samples as a framework says from now on. Returns the options that result."""
        self._given = replace(self._given, sharding=sharding)
        return self._given

    @property
    def sampling(self) -> DataLoaderSampling | None:
        return None if self._loader is None else DataLoaderSampling.of(self._loader)

    @property
    def sampler_epoch(self) -> int | None:
        """What the DataLoader's sampler was last given by `set_epoch`, if it shows that."""
        return self.sampling.own_epoch() if self.sampling else None

    @property
    def samples(self) -> int:
        if self._mixed:
            return self._mixed.samples
        return len(self._sample_index if self.chosen is None else self.chosen)

    @property
    def batch_size(self) -> int | None:
        """None for a batch sampler's own batches, for single items, and if only a cap limits it."""
        size = self._whole_batch_size()
        if not self._given.sharding.splits_batches or (ranks := self.ranks.world_size) == 1:
            return size
        if size is None or size % ranks:
            raise InputError(
                f"split_batches needs a batch size that is a multiple of the {ranks} ranks, and "
                f"this loader's is {size}. Pass batch_size, or turn split_batches off."
            )
        return size // ranks

    def _whole_batch_size(self) -> int | None:
        size, sampling = self._given.batch_size, self.sampling
        if self._grouping and self._grouping.has_cap:
            return size
        if sampling is None or (self.chosen is not None and sampling.gives_batches):
            return size or getattr(sampling and sampling.sampler, "batch_size", None) or BATCH_SIZE
        if sampling.gives_batches and size == getattr(sampling.sampler, "batch_size", None):
            return None
        return size or sampling.batch_size

    @property
    def usual_batch_size(self) -> int:
        """What the workers should expect."""
        if self._grouping and isinstance(order := self.order(), GroupedSampler):
            return order.mean_batch_size
        return 1 if self.gives_items else self.batch_size or BATCH_SIZE

    @property
    def gives_items(self) -> bool:
        """Whether samples come one by one, as from a DataLoader with `batch_size=None`."""
        in_batches = self._grouping or (self.sampling and self.sampling.gives_batches)
        return self.batch_size is None and not in_batches

    @property
    def drop_last(self) -> bool:
        default = self.sampling is not None and self.sampling.drop_last
        return bool(default if self._given.drop_last is None else self._given.drop_last)

    @property
    def even(self) -> bool:
        return self._given.even and self._given.sharding.even

    @property
    def in_batches(self) -> bool:
        """Whether several ranks take turns by whole batches, as a framework has asked."""
        return self._given.sharding.in_batches and self.ranks.world_size > 1

    @property
    def ranks(self) -> RankInfo:
        given = self._given
        own = self.sampling.own_ranks() if self.sampling and self.chosen is None else None
        if given.rank is None and given.world_size is None:
            own = own or given.sharding.ranks
        return own or resolve_ranks(given.rank, given.world_size)

    @property
    def distributed(self) -> DistributedOrder | None:
        """The order of the DataLoader's `DistributedSampler`, if ppa follows one."""
        if self.chosen is not None or self._given.shuffle is not None or not self.sampling:
            return None
        return self.sampling.distributed_order(self._source_size)

    @property
    def has_plain_sampler(self) -> bool:
        """Whether a DataLoader's sampler gives each sample once, so any such order may serve."""
        if self.chosen is not None or self._grouping or not (sampling := self.sampling):
            return False
        is_plain = sampling.plain_shuffle(self._source_size, own_generator=False) is not None
        return is_plain or self.distributed is not None

    @property
    def shuffle(self) -> Shuffle:
        default: bool | None = True
        if sampling := self.sampling:
            # Ranks need one permutation between them, and their generators may be seeded apart.
            own_generator = self._given.shuffle is None and self.ranks.world_size == 1
            default = sampling.plain_shuffle(self._source_size, own_generator)
        if default is None and self.chosen is None:
            return None
        mode: bool | str | None = self._given.shuffle
        if mode is None:
            stored = [store.strategy.shuffle for store in self._sample_index.stores]
            if default is False and self._chances is None:
                return False
            mode = "block" if "block" in stored else True
        return True if mode == "full" else mode

    @property
    def in_blocks(self) -> bool:
        """Whether it shuffles by blocks, as far as is known before the rank is."""
        with contextlib.suppress(UnknownRankError):
            return self.shuffle == "block"
        return False

    @functools.cached_property
    def _rows(self) -> Positions:
        rows, every = np.full(self._source_size, -1), np.arange(len(self._sample_index))
        rows[self._sample_index.source_positions(every)] = every
        return rows

    @functools.cached_property
    def sampler_generators(self) -> RandomGenerators:
        assert self.sampling is not None
        return RandomGenerators((self.sampling.sampler, self.sampling.generator))

    def order(self, epoch: int = 0, history: EpochHistory | None = None) -> Order:
        """What makes an epoch's batch tasks. With `history`, those that are left of `epoch`."""
        if history is None:
            return self._whole_order(self.shuffle, self.distributed if self.in_batches else None)
        return self._whole_order(history.shuffle, history.distributed).after(epoch, history.parts)

    def count_batches(self, order: Order) -> int:
        """How many this rank gets from one of its orders."""
        opening.require_known_count(self._pipeline, self._sample_index, "len()")
        if isinstance(order, EpochSampler):
            return order.batches(self.batch_size or 1)
        return order.batches()

    def _whole_order(self, shuffle: Shuffle, distributed: DistributedOrder | None) -> Order:
        ranks = self.ranks
        if self.even and ranks.world_size > 1:
            remedy = ", or pass even=False"
            opening.require_known_count(self._pipeline, self._sample_index, "an even split", remedy)
        if shuffle is None:
            return self._sampler_order(ranks, distributed)
        if self._grouping is None or self._sizes is None:
            return self._own_order(ranks, shuffle)
        if (
            key := (ranks, shuffle, self.batch_size, self.drop_last, self.even)
        ) not in self._grouped:
            self._grouped[key] = GroupedSampler(
                replace(self._own_order(ranks, shuffle), dealt_batch=None),
                self._grouping,
                self._sizes,
                self.batch_size,
                self._skips,
            )
        return self._grouped[key]

    def _own_order(self, ranks: RankInfo, shuffle: bool | str) -> EpochSampler:
        given, samples = self._given, self._sample_index
        unshuffled = self.chosen is None and not (shuffle or self._mixed)
        return replace(
            self._mixed or EpochSampler(samples.catalog.ids),
            seed=given.seed,
            shuffle=bool(shuffle),
            blocks=samples.blocks() if shuffle == "block" else None,
            rank=ranks.rank,
            world_size=ranks.world_size,
            even=self.even,
            drop_last=self.drop_last,
            chosen=samples.source_order() if unshuffled else self.chosen,
            weights=self._chances,
            blocks_ahead=samples.blocks_ahead,
            dealt_batch=(self.batch_size or 1) if self.in_batches else None,
        )

    def _sampler_order(
        self, ranks: RankInfo, distributed: DistributedOrder | None
    ) -> TorchSamplerOrder:
        """With `distributed`, ppa shares that order out, in place of the DataLoader's sampler."""
        given, sampling = self._given, self.sampling
        assert sampling is not None
        if self._grouping:
            raise InputError(
                f"{self._grouping.name} and the DataLoader's sampler both decide which samples "
                "share a batch. Leave one of them out."
            )
        batch_size = 1 if self.gives_items else self.batch_size
        drop_last = self.drop_last and batch_size is not None
        order = TorchSamplerOrder(
            sampling,
            self._rows,
            self._sample_index.catalog.ids,
            batch_size,
            drop_last=drop_last,
            shuffle=None if given.shuffle is None else bool(given.shuffle),
            seed=given.seed,
            ranks=ranks,
            shards=sampling.own_ranks() is None,
            even=self.even,
            skips=self._skips,
            trims=drop_last,
            in_batches=self.in_batches,
        )
        if distributed:
            trims = sampling.sampler.drop_last if self.distributed else drop_last
            whole = distributed.sampling(self._source_size)
            even = self.even or self.distributed is not None
            return replace(order, sampling=whole, shards=True, trims=trims, even=even)
        if given.world_size is None and ranks != self._checked:
            order.refuse_if_ambiguous()
            self._checked = ranks
        return order

    def digest(self, shuffle: Shuffle) -> str | None:
        """A digest of the data that ppa's own order depends on. None for a sampler's order."""
        if shuffle is not None and shuffle not in self._digests:
            order = self._whole_order(shuffle, None)
            assert not isinstance(order, TorchSamplerOrder)
            self._digests[shuffle] = order.digest() + self._packing
        return self._digests.get(shuffle)

    def settings(self, is_one_to_one: bool) -> dict[str, Any]:
        """What the order and its batches depend on."""
        rank, world_size = self.ranks
        return {
            "samples": self.samples,
            "seed": self._given.seed,
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "weighted": self._chances is not None,
            "world_size": world_size,
            "in_batches": self.in_batches,
            "rank": None if is_one_to_one else rank,
            "even": self.even,
            "drop_last": self.drop_last,
        }
