"""The sampler: it decides an epoch's order, and divides that into ranks and batches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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


@dataclass(frozen=True)
class EpochPart:
    """The batches of an epoch that were given before the world size or the batch size changed."""

    batches: int
    """How many each rank took."""
    world_size: int
    batch_size: int | None
    in_batches: bool = False
    """Whether the ranks took turns by whole batches, and not by samples."""
    rank: int = 0
    checksum: int | None = None
    """A hash of the samples that a DataLoader's sampler gave that rank, if it is known."""


class EpochRows(NamedTuple):
    """An epoch's rows, those of all ranks together."""

    rows: Positions
    turns: NDArray[np.int32] | None
    """For block shuffling: by row, when its block comes."""
    random: np.random.Generator
    """What then shuffles within the open blocks."""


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


def _shuffled_run(first: int, count: int, rows: Positions, whole: EpochRows) -> Positions:
    """The places of a run of `rows`, shuffled within the open blocks if there are blocks."""
    if whole.turns is None or not count:
        return np.arange(first, first + count)
    turns = whole.turns[rows[first : first + count]]
    places = block_shuffle(turns, OPEN_BLOCKS, copy.deepcopy(whole.random))
    places += first
    return places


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
    dealt_batch: int | None = None
    """Ranks take turns by batches of this size, so that gathered batches are in the epoch's order,
    with any repeats that even them out at the end. With None they take turns by samples."""
    rest: Positions | None = None
    """The places in one epoch that are still to be given. None means all."""

    @property
    def samples(self) -> int:
        return len(self.ids if self.chosen is None else self.chosen)

    def drawable(self) -> Positions:
        """The rows that an epoch may have."""
        if self.chosen is None:
            return np.arange(self.samples)
        return self.chosen if self.weights is None else self.chosen[self.weights > 0]

    @property
    def _left(self) -> int:
        return self.samples if self.rest is None else len(self.rest)

    def _total(self) -> int:
        """How many samples all ranks get together."""
        if not self.even:
            return self._left
        extra = 0 if self.drop_last else self.world_size - 1
        return (self._left + extra) // self.world_size * self.world_size

    def _share(self, rank: int) -> int:
        return len(range(rank, self._total(), self.world_size))

    def own_samples(self) -> int:
        return self._share(self.rank)

    def batches(self, batch_size: int) -> int:
        return (self.own_samples() + (0 if self.drop_last else batch_size - 1)) // batch_size

    def padding(self) -> int:
        """How many samples are repeated to even out the ranks."""
        return max(self._total() - self._left, 0)

    def _all_rows(self, epoch: int, random: np.random.Generator) -> Positions:
        if self.chosen is None:  # by id, so that it does not depend on where the rows lie
            if self.shuffle and self.blocks is None:
                return np.argsort(hash_ids(self.seed, epoch, "/order", self.ids))
            return np.arange(self.samples)
        if self.weights is not None:
            return random.choice(self.chosen, self.samples, p=self.weights)
        return random.permutation(self.chosen) if self.shuffle else self.chosen

    def _epoch_rows(self, epoch: int) -> EpochRows:
        random = np.random.default_rng(derive_seed(self.seed, epoch, "/order"))
        rows = self._all_rows(epoch, random)
        if self.blocks is None:
            return EpochRows(rows, None, random)
        turns = random.permutation(self.blocks.max() + 1).astype(np.int32)[self.blocks]
        return EpochRows(rows[np.argsort(turns[rows], kind="stable")], turns, random)

    def _padded_for_ranks(self, values: Positions) -> Positions:
        """Of a value for each place in the epoch, those that the ranks share."""
        values, total = values if self.rest is None else values[self.rest], self._total()
        return values[:total] if total <= len(values) else np.resize(values, total)

    @property
    def _gives_runs(self) -> bool:
        """Whether a rank takes one run of the epoch, whose blocks no other rank has to read."""
        return self.blocks is not None

    def _own_places(self, rank: int, rows: Positions, whole: EpochRows) -> slice | Positions:
        """Where a rank's rows are among the padded `rows`, in the order that it gets them."""
        ranks, size = self.world_size, self.dealt_batch
        first, share = sum(map(self._share, range(rank))), self._share(rank)
        if size is None:
            if self._gives_runs:
                return _shuffled_run(first, share, rows, whole)
            return slice(rank, None, ranks)
        full = min(self._left, len(rows)) // (ranks * size) * size
        if self._gives_runs:
            own = _shuffled_run(rank * full, full, rows, whole)
        else:
            own = (
                np.arange(rank * size, full * ranks, ranks * size)[:, None] + range(size)
            ).ravel()
        last = (ranks - rank) * full + first
        return np.concatenate([own, np.arange(last, last + share - full)])

    def rows(self, epoch: int) -> Positions:
        """This rank's rows."""
        return self._with_repeats(epoch)[0]

    def _with_repeats(self, epoch: int) -> tuple[Positions, UInt64s | None]:
        """This rank's rows and their repeat numbers, which count through all ranks."""
        whole = self._epoch_rows(epoch)
        rows = self._padded_for_ranks(whole.rows)
        own = self._own_places(self.rank, rows, whole)
        if self.rest is None:
            repeats = self.repeats_of(rows)
        elif (repeats := self.repeats_of(np.r_[whole.rows, rows[self._left :]])) is not None:
            repeats = np.r_[repeats[self.rest], repeats[self.samples :]]
        return rows[own], None if repeats is None else repeats[own]

    def after(self, epoch: int, parts: Sequence[EpochPart]) -> Self:
        """A sampler for this epoch alone, which shares out what `parts` have left of it."""
        whole, is_left, rest = self._epoch_rows(epoch), np.ones(self.samples, bool), None
        for part in parts:
            size = part.batch_size or 1
            dealt = size if part.in_batches else None
            before = replace(self, world_size=part.world_size, dealt_batch=dealt, rest=rest)
            places = before._padded_for_ranks(np.arange(self.samples))
            rows = whole.rows[places]
            for rank in range(part.world_size):
                is_left[places[before._own_places(rank, rows, whole)][: part.batches * size]] = (
                    False
                )
            rest = np.flatnonzero(is_left)
        return replace(self, rest=rest)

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
