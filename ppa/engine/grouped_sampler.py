"""The sampler for a pipeline with a grouping stage: each batch has samples of similar size."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import xxhash

from ppa.engine.draws import derive_seed
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask, EpochPart, EpochSampler
from ppa.errors import SampleError
from ppa.pipeline.grouping import Grouping, Sizes, SortKeys
from ppa.pipeline.strategy import OPEN_BLOCKS
from ppa.sources.catalog import Positions

BUCKET_LAYOUTS = 16
"""The epochs take turns with so many ways to draw the buckets' edges. With the same ones in every
epoch, a bucket that fills only one batch would always give the same batch."""
_FEWEST_SUBSTITUTES, _MOST_SUBSTITUTES = 8, 32


def _sort_keys(stage: Grouping, sizes: Sizes) -> SortKeys:
    """A sample that could not be measured counts as the smallest."""
    known = ~np.isnan(sizes)
    return stage.sort_keys(np.where(known, sizes, sizes[known].min() if known.any() else 1))


def oversized_samples(
    stage: Grouping, sizes: Sizes, index: SampleIndex, rows: Positions
) -> dict[int, SampleError]:
    """Those of `rows` that no batch has room for, each with its error."""
    keys, errors = _sort_keys(stage, sizes), {}
    remedy = 'Raise max_total, cut or filter long samples, or pass on_error="skip".'
    for row in rows[stage.capacity(keys[rows], 1) == 0].tolist():
        error = SampleError("", stage.name, f"its length, {keys[row]:,}, is more than max_total")
        errors[row] = index.with_sample_path(error, row, remedy)
    return errors


class _Rest(NamedTuple):
    """What is left of an epoch, and the rows that it has given."""

    left: Positions
    given: Positions


@dataclass(frozen=True)
class GroupedSampler:
    """Cuts the epochs of another sampler into batches of similar size, and gives one rank's.

    Every epoch has the same number of batches. Where its buckets give fewer, the largest batches
    are halved, and that also gives all ranks the same number without repeating a sample.
    """

    order: EpochSampler
    """It must not give samples that are oversized."""
    stage: Grouping
    sizes: Sizes
    batch_size: int | None
    """None leaves the limit to the stage."""
    skips: bool = False
    """Whether tasks need substitutes for bad samples."""
    rest: _Rest | None = None
    """With this, it is a sampler for that one epoch."""

    @functools.cached_property
    def _keys(self) -> SortKeys:
        return _sort_keys(self.stage, self.sizes)

    @property
    def _most(self) -> int:
        return self.batch_size or self.order.samples

    @property
    def _only_full(self) -> bool:
        return self.order.drop_last and not self.stage.has_cap

    @functools.cached_property
    def mean_batch_size(self) -> int:
        """How many samples a batch has on average if all are full, however many there are."""
        capacities = self.stage.capacity(self._keys, self._most)
        return round(1 / np.mean(1 / np.maximum(capacities, 1)).item())

    def _rows(self, epoch: int) -> Positions:
        """All ranks' rows in the epoch's order."""
        if self.rest:
            return self.rest.left
        return replace(self.order, rank=0, world_size=1).rows(epoch)

    def _by_size(self, epoch: int) -> tuple[Positions, Positions]:
        """The rows that are put in batches, and their places from the largest down."""
        rows = self._rows(epoch)
        if self._only_full:
            rows = rows[: len(rows) - len(rows) % self._most]
        return rows, np.argsort(-self._keys[rows], kind="stable")

    def _buckets(self, keys: SortKeys, layout: int) -> list[range]:
        """For each bucket, where its batches start among keys in descending order."""
        random = np.random.default_rng(layout)
        edges = self.stage.bucket_edges(keys, self._most, self._only_full, random)
        capacities = self.stage.capacity(keys[edges[:-1]], self._most).tolist()
        return list(map(range, edges, edges[1:], capacities))

    @functools.cached_property
    def _counts(self) -> list[int]:
        """How many batches the buckets give, with each layout."""
        rows, places = self._by_size(0)
        keys, layouts = self._keys[rows[places]], range(BUCKET_LAYOUTS if self.order.shuffle else 1)
        return [sum(map(len, self._buckets(keys, it))) if len(keys) else 0 for it in layouts]

    def _layout(self, epoch: int) -> int:
        if self.rest:
            return int(np.argmin(self._counts))
        return (self.order.seed + epoch) % len(self._counts)

    @property
    def _steps(self) -> int:
        """How many batches all ranks get together."""
        order, most = self.order, (min if self.rest else max)(self._counts)
        if not order.even:
            return most
        return (
            most - most % order.world_size if order.drop_last else most + -most % order.world_size
        )

    def _steps_of(self, rank: int) -> range:
        """Which of them a rank gets. In blocks it is a run, which no other rank has to read."""
        ranks = self.order.world_size
        if self.order.blocks is None:
            return range(rank, self._steps, ranks)
        return range(rank * self._steps // ranks, (rank + 1) * self._steps // ranks)

    def batches(self) -> int:
        return len(self._steps_of(self.order.rank))

    def after(self, epoch: int, parts: Sequence[EpochPart]) -> Self:
        """A sampler for this epoch alone, which groups anew what `parts` have left of it."""
        rest = None
        for part in parts:
            order = replace(self.order, world_size=part.world_size)
            before = replace(self, order=order, batch_size=part.batch_size, rest=rest)
            rows, batches = before._rows(epoch), before._all_batches(epoch)[1]
            is_given = np.zeros(len(rows), bool)
            for rank in range(part.world_size):
                for step in before._steps_of(rank)[: part.batches]:
                    is_given[batches[step]] = True
            given = np.r_[rest.given, rows[is_given]] if rest else rows[is_given]
            rest = _Rest(rows[~is_given], given)
        return replace(self, rest=rest)

    def _all_batches(self, epoch: int) -> tuple[Positions, list[Positions]]:
        """The epoch's rows, and for each batch of any rank, its places among them."""
        order, (rows, places) = self.order, self._by_size(epoch)
        buckets = self._buckets(self._keys[rows[places]], self._layout(epoch))
        for bucket in buckets:
            places[bucket.start : bucket.stop].sort()
        edges = np.array([*itertools.chain(*buckets), len(rows)])
        while len(edges) <= min(self._steps, len(rows)):
            counts = np.diff(edges)
            largest = np.argsort(-counts, kind="stable")[: self._steps - len(counts)]
            edges = np.union1d(edges, edges[largest] + counts[largest] // 2)
        if order.shuffle and order.blocks is None:
            random = np.random.default_rng(derive_seed(order.seed, epoch, "/batches"))
            turns = random.permutation(len(edges) - 1)
        else:  # each batch comes when its last sample has
            turns = np.argsort(places[edges[1:] - 1])
        turns = np.resize(turns, self._steps)
        return rows, [places[edges[turn] : edges[turn + 1]] for turn in turns.tolist()]

    def tasks(self, epoch: int, skip: int = 0) -> Iterator[BatchTask]:
        """This rank's batches of the epoch, after the first `skip`."""
        if not (own := self._steps_of(self.order.rank))[skip:]:
            return
        order, (rows, batches) = self.order, self._all_batches(epoch)
        given = self.rest.given if self.rest else rows[:0]
        starts = np.cumsum([len(given), *map(len, batches)])
        repeats = order.repeats_of(np.r_[given, rows[np.concatenate(batches)]])
        offset = sum(len(batches[step]) for step in own[:skip])
        prefetch = order.prefetcher(rows[np.concatenate([batches[step] for step in own])], offset)
        # A batch that spans more than the open blocks is read by single values.
        blocks = 1 if order.blocks is None else order.blocks.max() + 1
        reach = OPEN_BLOCKS * len(self.sizes) / blocks
        for step in own[skip:]:
            places = batches[step]
            yield BatchTask(
                epoch,
                rows[places],
                prefetch(offset + len(places)) if places[-1] - places[0] <= reach else None,
                offset,
                None if repeats is None else repeats[starts[step] : starts[step + 1]].copy(),
                self._substitutes(rows[places], epoch, step) if self.skips else None,
            )
            offset += len(places)

    @functools.cached_property
    def _candidates(self) -> tuple[Positions, SortKeys]:
        """The rows that may stand in for others, from the smallest up, and their keys."""
        rows = self.order.drawable()
        rows = rows[~np.isnan(self.sizes[rows])]
        rows = rows[np.lexsort((self.order.ids[rows], self._keys[rows]))]
        return rows, self._keys[rows]

    def _substitutes(self, rows: Positions, epoch: int, step: int) -> Positions:
        """Some samples of this batch's sizes, any of which it has room for."""
        (candidates, keys), own = self._candidates, self._keys[rows]
        low, high = np.searchsorted(keys, (own.min(), own.max() + 1)).tolist()
        if high - low < _FEWEST_SUBSTITUTES:
            low, high = (
                max(low - _FEWEST_SUBSTITUTES, 0),
                min(high + _FEWEST_SUBSTITUTES, len(keys)),
            )
        random = np.random.default_rng(derive_seed(self.order.seed, epoch, f"/skip/{step}"))
        some = low + random.choice(high - low, min(high - low, _MOST_SUBSTITUTES), replace=False)
        some = some[self.stage.capacity(keys[some], self._most) >= len(rows)]
        return candidates[some] if len(some) else rows

    def digest(self) -> str:
        """A digest of all that the batches depend on, apart from the loader's arguments."""
        digest = xxhash.xxh3_64(ascii((self.order.digest(), self.stage.identity())).encode())
        digest.update(self._keys[np.lexsort((self._keys, self.order.ids))].data)
        return digest.hexdigest()
