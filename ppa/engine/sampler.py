"""The sampler: it decides an epoch's order, and divides that into ranks and batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from ppa.engine.draws import UInt64s, derive_seed, hash_ids
from ppa.engine.readers.base import PrefetchRows
from ppa.pipeline.strategy import OPEN_BLOCKS
from ppa.sources.catalog import Positions

_PIECE = 65_536


@dataclass(frozen=True)
class BatchTask:
    """The rows of a `SampleIndex` that make one batch, with what seeds their draws."""

    epoch: int
    rows: Positions
    prefetch: PrefetchRows = None
    offset: int = 0
    """How many of this rank's rows come before them."""
    repeats: UInt64s | None = None
    """For each, how often it has come before in the epoch, which gives it other draws."""
    substitutes: Positions | None = None
    """The rows that may stand in for a bad one, where a sampler has chosen them."""


def repeat_numbers(rows: Positions) -> UInt64s | None:
    """For each place, how many earlier places have the same row. None if no row comes twice."""
    if not len(rows) or (counts := np.bincount(rows)).max() == 1:
        return None
    numbers = np.empty(len(rows), np.uint64)
    firsts = np.repeat(counts.cumsum() - counts, counts)
    numbers[np.argsort(rows, kind="stable")] = np.arange(len(rows)) - firsts
    return numbers


def block_shuffle(
    blocks: NDArray[np.integer], open_blocks: int, random: np.random.Generator
) -> Positions:
    """An order in which the blocks take their turns as numbered, with several open at a time."""
    moments = random.random(len(blocks), np.float32 if blocks.max() < 2**14 else np.float64)
    moments *= open_blocks
    moments += blocks
    return np.argsort(moments, kind="stable")


@dataclass(frozen=True)
class EpochSampler:
    """Gives one rank's rows for an epoch, as a pure function of the seed and the epoch."""

    ids: UInt64s
    seed: int = 0
    shuffle: bool = True
    blocks: Positions | None = None
    """Each row's block, for block shuffling."""
    rank: int = 0
    world_size: int = 1
    even: bool = True
    drop_last: bool = False
    chosen: Positions | None = None
    """The rows to use, in the order that they have unshuffled. None means all, as they lie."""
    weights: NDArray[np.float64] | None = None
    """For each of those, its chance in every draw."""
    blocks_ahead: int = 0
    """How many blocks are fetched before any task needs them."""

    @property
    def samples(self) -> int:
        return len(self.ids if self.chosen is None else self.chosen)

    def drawable(self) -> Positions:
        """The rows that an epoch may have."""
        if self.chosen is None:
            return np.arange(self.samples)
        return self.chosen if self.weights is None else self.chosen[self.weights > 0]

    def _total(self) -> int:
        """How many samples all ranks get together."""
        if not self.even:
            return self.samples
        extra = 0 if self.drop_last else self.world_size - 1
        return (self.samples + extra) // self.world_size * self.world_size

    def _share(self, rank: int) -> int:
        return len(range(rank, self._total(), self.world_size))

    def batches(self, batch_size: int) -> int:
        return (self._share(self.rank) + (0 if self.drop_last else batch_size - 1)) // batch_size

    def _all_rows(self, epoch: int, random: np.random.Generator) -> Positions:
        if self.chosen is None:  # by id, so that it does not depend on where the rows lie
            if self.shuffle and self.blocks is None:
                return np.argsort(hash_ids(self.seed, epoch, "/order", self.ids))
            return np.arange(self.samples)
        if self.weights is not None:
            return random.choice(self.chosen, self.samples, p=self.weights)
        return random.permutation(self.chosen) if self.shuffle else self.chosen

    def _padded_for_ranks(self, rows: Positions) -> Positions:
        total = self._total()
        return rows[:total] if total <= len(rows) else np.resize(rows, total)

    def rows(self, epoch: int) -> Positions:
        """This rank's rows."""
        return self._with_repeats(epoch)[0]

    def _with_repeats(self, epoch: int) -> tuple[Positions, UInt64s | None]:
        """This rank's rows and their repeat numbers, which count through all ranks."""
        random = np.random.default_rng(derive_seed(self.seed, epoch, "/order"))
        rows = self._all_rows(epoch, random)
        own: slice | Positions
        if self.blocks is None:
            rows, own = self._padded_for_ranks(rows), slice(self.rank, None, self.world_size)
        else:  # a rank takes a run of whole blocks, so that no other rank has to read them
            turns = random.permutation(self.blocks.max() + 1).astype(np.int32)[self.blocks]
            rows = self._padded_for_ranks(rows[np.argsort(turns[rows], kind="stable")])
            first = sum(map(self._share, range(self.rank)))
            if len(own := rows[first:][: self._share(self.rank)]):
                own = block_shuffle(turns[own], OPEN_BLOCKS, random)
                own += first
        repeats = self.repeats_of(rows)
        return rows[own], None if repeats is None else repeats[own]

    def repeats_of(self, rows: Positions) -> UInt64s | None:
        """The repeat numbers of an epoch's rows, those of all ranks together."""
        may_repeat = self.chosen is not None or len(rows) > self.samples
        return repeat_numbers(rows) if may_repeat else None

    def digest(self) -> str:
        """A digest of the data that the order depends on: which samples there are, and where."""
        ids = self.ids if self.chosen is None else self.ids[self.chosen]
        by_id = self.chosen is None and self.shuffle and self.blocks is None
        digest = xxhash.xxh3_64((np.sort(ids) if by_id else np.ascontiguousarray(ids)).data)
        for part in (self.blocks, self.weights):
            digest.update(b"" if part is None else np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def tasks(
        self, epoch: int, size: int, skip: int = 0, whole: bool = False
    ) -> Iterator[BatchTask]:
        """The epoch's rows after the first `skip`, `size` at a time. `whole` drops a short end."""
        rows, repeats = self._with_repeats(epoch)
        prefetch = self.prefetcher(rows, skip)
        for first in range(skip, len(rows) - (size - 1 if whole else 0), size):
            some = slice(first, first + size)
            numbers = None if repeats is None else repeats[some].copy()
            yield BatchTask(epoch, rows[some].copy(), prefetch(first + size), first, numbers)

    def prefetcher(self, rows: Positions, skip: int) -> Callable[[int], PrefetchRows]:
        """A function that is given where each next task ends in `rows`, and says what to fetch."""
        needed_at, asked = self._first_needs(rows, skip), 0

        def prefetch(end: int) -> PrefetchRows:
            nonlocal asked
            if needed_at is None:
                return None
            first, asked = asked, int(np.searchsorted(needed_at, end)) + self.blocks_ahead
            return rows[needed_at[first:asked]]

        return prefetch

    def _first_needs(self, rows: Positions, skip: int) -> Positions | None:
        """The places in the epoch at which a block is needed for the first time."""
        if self.blocks is None:
            return None
        firsts = np.full(self.blocks.max() + 1, len(rows))
        for first in range(skip, len(rows), _PIECE):  # in pieces, to need little memory
            blocks = self.blocks[rows[first : first + _PIECE]]
            np.minimum.at(firsts, blocks, np.arange(first, first + len(blocks)))
        return np.sort(firsts[firsts < len(rows)])
