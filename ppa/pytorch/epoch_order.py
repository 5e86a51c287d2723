"""Chooses a loader's sample order: by its arguments, else by its DataLoader, else by its store."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ppa.engine.grouped_sampler import GroupedSampler, oversized_samples
from ppa.engine.mixture import MixedIndex
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import EpochSampler
from ppa.errors import InputError, SampleError
from ppa.pipeline.grouping import Sizes, grouping_among
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch import opening, subsets
from ppa.pytorch.distributed import RankInfo, UnknownRankError, resolve_ranks
from ppa.pytorch.options import OrderOptions
from ppa.pytorch.samplers import DataLoaderSampling, TorchSamplerOrder
from ppa.sources.catalog import Positions

BATCH_SIZE = 64
"""Where neither the loader nor a DataLoader gives one."""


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
        self._digests: dict[object, str] = {}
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
    def ranks(self) -> RankInfo:
        own = self.sampling.own_ranks() if self.sampling and self.chosen is None else None
        return own or resolve_ranks(self._given.rank, self._given.world_size)

    @property
    def shuffle(self) -> bool | str | None:
        """The mode of ppa's own order. None where the DataLoader's sampler gives the order."""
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

    def order(self) -> EpochSampler | GroupedSampler | TorchSamplerOrder:
        """What makes the next epoch's batch tasks: ppa's own sampler, or the DataLoader's."""
        given, samples, ranks, shuffle = self._given, self._sample_index, self.ranks, self.shuffle
        if given.even and ranks.world_size > 1:
            remedy = ", or pass even=False"
            opening.require_known_count(self._pipeline, samples, "an even split", remedy)
        if shuffle is None:
            return self._sampler_order(ranks)
        if self._grouping is None or self._sizes is None:
            return self._own_order(ranks, shuffle)
        if (key := (ranks, shuffle, self.batch_size, self.drop_last)) not in self._grouped:
            self._grouped[key] = GroupedSampler(
                self._own_order(ranks, shuffle),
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
            even=given.even,
            drop_last=self.drop_last,
            chosen=samples.source_order() if unshuffled else self.chosen,
            weights=self._chances,
            blocks_ahead=samples.blocks_ahead,
        )

    def _sampler_order(self, ranks: RankInfo) -> TorchSamplerOrder:
        given, sampling = self._given, self.sampling
        assert sampling is not None
        if self._grouping:
            raise InputError(
                f"{self._grouping.name} and the DataLoader's sampler both decide which samples "
                "share a batch. Leave one of them out."
            )
        batch_size = 1 if self.gives_items else self.batch_size
        order = TorchSamplerOrder(
            sampling,
            self._rows,
            batch_size,
            drop_last=self.drop_last and batch_size is not None,
            shuffle=None if given.shuffle is None else bool(given.shuffle),
            seed=given.seed,
            ranks=ranks,
            shards=sampling.own_ranks() is None,
            even=given.even,
            skips=self._skips,
        )
        if given.world_size is None and ranks != self._checked:
            order.refuse_if_ambiguous()
            self._checked = ranks
        return order

    def digest(self) -> str | None:
        """A digest of the data that ppa's own order depends on. None for a sampler's order."""
        if (shuffle := self.shuffle) is not None and shuffle not in self._digests:
            order = self.order()
            assert not isinstance(order, TorchSamplerOrder)
            self._digests[shuffle] = order.digest() + self._packing
        return self._digests.get(shuffle)

    def settings(self, is_one_to_one: bool) -> dict[str, Any]:
        """What the order depends on, and so what a resumed loader must share."""
        rank, world_size = self.ranks
        return {
            "samples": self.samples,
            "seed": self._given.seed,
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "weighted": self._chances is not None,
            "world_size": world_size,
            "rank": None if is_one_to_one else rank,
            "even": self._given.even,
            "drop_last": self.drop_last,
        }
