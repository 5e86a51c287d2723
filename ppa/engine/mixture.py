"""Several stores as one dataset: their joint index, and the sampler that mixes them by weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ppa.engine.draws import UInt64s, derive_seed
from ppa.engine.readers.base import Clips, PrefetchRows, Reader, ReadRequest
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import EpochRows, EpochSampler, repeat_numbers
from ppa.errors import InputError, SampleError
from ppa.sources.catalog import Positions, SampleCatalog
from ppa.storage.block_cache import BlockCache


@dataclass(frozen=True)
class _OffsetReader:
    """The reader of one store of a mixture, in which its rows start at `first`."""

    reader: Reader
    first: int

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        ahead = None if prefetch is None else prefetch - self.first
        return self.reader.request(rows - self.first, ahead, clips)

    def sizes(self, rows: Positions) -> Positions:
        return self.reader.sizes(rows - self.first)


def _offsets(counts: Sequence[int]) -> Positions:
    """Where each of several runs starts when they are laid end to end."""
    return np.cumsum([0, *counts[:-1]])


@dataclass(frozen=True, kw_only=True)
class MixedIndex(SampleIndex):
    """The samples of several stores, whose rows and source positions follow each other."""

    indexes: tuple[SampleIndex, ...]
    weights: tuple[float, ...] | None
    """Each store's. None weighs each by its number of samples."""
    firsts: Positions
    """Each store's first row."""

    @classmethod
    def of(cls, indexes: Sequence[SampleIndex], weights: Sequence[float] | None) -> "MixedIndex":
        catalogs, firsts = [it.catalog for it in indexes], _offsets(list(map(len, indexes)))
        labels = [it.labels for it in catalogs if it.labels is not None]
        catalog = SampleCatalog(
            pa.chunked_array(
                [key for it in catalogs for key in it.keys.cast("large_binary").chunks]
            ),
            np.concatenate([it.ids for it in catalogs]),
            np.concatenate(labels) if labels else None,
            catalogs[0].classes,
        )
        parts = tuple(
            replace(part, reader=_OffsetReader(part.reader, int(first)))
            for index, first in zip(indexes, firsts, strict=True)
            for part in index.parts
        )
        first_parts = _offsets([len(it.parts) for it in indexes]).astype(np.int16)
        part_of = np.concatenate(
            [it.part_of + n for it, n in zip(indexes, first_parts, strict=True)]
        )
        shares = None if weights is None else tuple(weights)
        return cls(
            catalog, "", parts, part_of, indexes=tuple(indexes), weights=shares, firsts=firsts
        )

    @property
    def members(self) -> tuple[SampleIndex, ...]:
        return self.indexes

    def _member_of(self, rows: Positions) -> Positions:
        return np.searchsorted(self.firsts, rows, "right") - 1

    def source_order(self) -> Positions:
        pairs = zip(self.indexes, self.firsts, strict=True)
        return np.concatenate([index.source_order() + first for index, first in pairs])

    @property
    def source_size(self) -> int:
        return sum(it.source_size for it in self.indexes)

    def source_positions(self, rows: Positions) -> Positions:
        owners = self._member_of(rows)
        positions = _offsets([it.source_size for it in self.indexes])[owners]
        for number in np.unique(owners).tolist():
            own = rows[owners == number] - self.firsts[number]
            positions[owners == number] += self.indexes[number].source_positions(own)
        return positions

    def with_sample_path(self, error: SampleError, row: int, remedy: str) -> SampleError:
        number = int(self._member_of(np.array(row)))
        return self.indexes[number].with_sample_path(error, row - self.firsts[number], remedy)

    def blocks(self) -> Positions:
        own = [store.blocks[0] for store in self.stores]
        firsts = _offsets([it.max() + 1 for it in own]).tolist()
        return np.concatenate([it + first for it, first in zip(own, firsts, strict=True)])

    def _with_shares(self, whole: float) -> Iterator[tuple[SampleIndex, float]]:
        """Each store's index, with its part of a cache, which goes by its bytes."""
        sizes = np.array([store.bytes_total for store in self.stores])
        return zip(self.indexes, (whole * sizes / sizes.sum()).tolist(), strict=True)

    def with_block_cache(
        self, cache: BlockCache | None, shares_blocks: bool, share: float = 1.0
    ) -> SampleIndex:
        pairs = self._with_shares(share)
        cached = [index.with_block_cache(cache, shares_blocks, own) for index, own in pairs]
        return self.of(cached, self.weights)

    def with_cache(
        self, cache: str | None, in_blocks: bool, workers: int, ram_share: float = 1.0
    ) -> SampleIndex:
        pairs = self._with_shares(ram_share)
        cached = [index.with_cache(cache, in_blocks, workers, share) for index, share in pairs]
        return self.of(cached, self.weights)

    def mixing(self, chosen: Positions | None) -> "MixtureSampler":
        """A sampler with the default settings that mixes these rows, by default all."""
        chosen = self.source_order() if chosen is None else chosen
        owners = self._member_of(chosen)
        members = tuple(chosen[owners == number] for number in range(len(self.indexes)))
        counts = np.array(list(map(len, members)))
        if self.weights is not None:
            weights = np.array(self.weights)
            for number in np.flatnonzero((weights > 0) & (counts == 0)):
                path = self.stores[number].path
                raise InputError(f"no sample of {path} is left to draw. Give it the weight 0.")
            shares = weights / weights.sum() * counts[weights > 0].sum()
            counts = np.maximum(np.rint(shares), weights > 0).astype(np.int64)
        return MixtureSampler(self.catalog.ids, members=members, counts=counts, firsts=self.firsts)


@dataclass(frozen=True, kw_only=True)
class MixtureSampler(EpochSampler):
    """Gives one rank's rows of a mixture, in which each store's are spread evenly.

    A store is gone through in one shuffled pass after another, and each epoch takes up where the
    last left off. So no sample comes again until all of its store have come.
    """

    members: tuple[Positions, ...]
    """Each store's rows, in its source's order."""
    counts: Positions
    """How many each store gives in an epoch."""
    firsts: Positions
    """Each store's first row."""

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    def drawable(self) -> Positions:
        return np.concatenate([it for it, n in zip(self.members, self.counts, strict=True) if n])

    def _drawn_from(self, number: int, epoch: int) -> Positions:
        rows, count = self.members[number], int(self.counts[number])
        if not (self.shuffle and count):
            return np.resize(rows, count)
        blocks = None if self.blocks is None else self.blocks[rows] - self.blocks[rows].min()
        seed = derive_seed(self.seed, number, "/store")
        alone, first = EpochSampler(self.ids[rows], seed, blocks=blocks), epoch * count
        passes = range(first // len(rows), (first + count - 1) // len(rows) + 1)
        places = np.concatenate(list(map(alone.rows, passes)))
        return np.asarray(rows[places[first % len(rows) :][:count]])

    def _epoch_rows(self, epoch: int) -> EpochRows:
        random = np.random.default_rng(derive_seed(self.seed, epoch, "/mixture"))
        moments: list[NDArray[np.float64]] = [
            (np.arange(count) + (random.random(count) if self.shuffle else 0.5)) / max(count, 1)
            for count in self.counts
        ]
        rows = np.concatenate([self._drawn_from(it, epoch) for it in range(len(self.members))])
        return EpochRows(rows[np.argsort(np.concatenate(moments), kind="stable")], None, random)

    @property
    def _gives_runs(self) -> bool:
        """A run has the mixture's proportions, where every other row may be of one store."""
        return self.blocks is not None or self.dealt_batch is None

    def repeats_of(self, rows: Positions) -> UInt64s:
        """These also differ by store, so that samples with one key in two stores draw apart."""
        stores = (np.searchsorted(self.firsts, rows, "right") - 1).astype(np.uint64)
        numbers = repeat_numbers(rows)
        return stores if numbers is None else stores + numbers * np.uint64(len(self.members))

    def digest(self) -> str:
        own = [EpochSampler(self.ids, blocks=self.blocks, chosen=it) for it in self.members]
        digests = [it.digest() for it in own]
        return xxhash.xxh3_64_hexdigest(ascii((digests, self.counts.tolist())).encode())
