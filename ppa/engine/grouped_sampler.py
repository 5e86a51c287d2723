"""The sampler for a pipeline with a grouping stage: each batch has samples of similar size."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from ppa.engine.draws import derive_seed
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask, EpochSampler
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

    def _by_size(self, epoch: int) -> tuple[Positions, Positions]:
        """All ranks' rows in the epoch's order, and their places in it from the largest down."""
        rows = replace(self.order, rank=0, world_size=1).rows(epoch)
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
    def _steps(self) -> int:
        """How many batches all ranks get together."""
        order, (rows, places) = self.order, self._by_size(0)
        keys, layouts = self._keys[rows[places]], range(BUCKET_LAYOUTS if order.shuffle else 1)
        most = max(sum(map(len, self._buckets(keys, layout))) for layout in layouts)
        if not order.even:
            return most
        return (
            most - most % order.world_size if order.drop_last else most + -most % order.world_size
        )

    def _own_steps(self) -> range:
        """Which of them this rank gets. In blocks it is a run, which no other rank has to read."""
        rank, ranks = self.order.rank, self.order.world_size
        if self.order.blocks is None:
            return range(rank, self._steps, ranks)
        return range(rank * self._steps // ranks, (rank + 1) * self._steps // ranks)

    def batches(self) -> int:
        return len(self._own_steps())

    def _all_batches(self, epoch: int) -> tuple[Positions, list[Positions]]:
        """The epoch's rows, and for each batch of any rank, its places among them."""
        order, (rows, places) = self.order, self._by_size(epoch)
        layout = (order.seed + epoch) % BUCKET_LAYOUTS if order.shuffle else 0
        buckets = self._buckets(self._keys[rows[places]], layout)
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
        if not (own := self._own_steps())[skip:]:
            return
        order, (rows, batches) = self.order, self._all_batches(epoch)
        starts = np.cumsum([0, *map(len, batches)])
        repeats = order.repeats_of(rows[np.concatenate(batches)])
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
