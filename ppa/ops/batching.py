"""The ops that batch samples of similar length, and images of similar aspect ratio."""

import bisect
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ppa.errors import BadValueError, SpecError
from ppa.pipeline.definitions import Count, Probability, number_between
from ppa.pipeline.fields import FieldType, Raster, describe
from ppa.pipeline.grouping import Grouping, Shape, Sizes, SortKeys
from ppa.pipeline.kinds import SampleList

_BUCKETS = 32
"""A large dataset has at least so many. More would save little padding, and shuffle less."""
_SHORTEST_CUT = 0.6
"""A bucket that padding limits is cut at random, to between this share of it and all."""
_PAIRED_SHARE = 0.25
"""Where batches must be full, this share of the buckets hold two anyway, so that they vary."""
_MAX_CHANNELS = 4


class BatchByLength(Grouping):
    """Batches sequences of similar length, so that little of a batch is padding."""

    key = "batch_by_length"

    max_total: Count | None = Field(None, description="a whole number above zero")
    """The most that a batch's samples times its longest length may be."""
    max_padding: Probability = Field(0.1, description="a share from 0 to 1")
    """The largest share of an epoch that may be padding. Batches are made smaller to keep to it."""
    axis: Annotated[int, number_between(0, 31)] = 0
    """The axis of a sample that has the length."""
    stretch: Annotated[float, number_between(1, 100)] = 1.0
    """How many times longer random stages can make a sample in one epoch than in another."""

    @property
    def has_cap(self) -> bool:
        return self.max_total is not None

    def output(self, value: FieldType) -> FieldType:
        if (ragged := value.ragged_axes) and self.axis not in ragged:
            raise SpecError(
                f"{self.name} takes lengths along axis {self.axis}, but its samples, {value}, "
                f"differ along axis {ragged[0]}. Give it axis: {ragged[0]}."
            )
        return value

    def size_of(self, shape: Shape, kind: FieldType) -> float:
        if self.axis >= len(shape):
            raise BadValueError(f"an array of the shape {shape} has no axis {self.axis}")
        return shape[self.axis]

    def sort_keys(self, sizes: Sizes) -> SortKeys:
        return np.ceil(sizes * self.stretch).astype(np.int64)

    def capacity(self, keys: SortKeys, batch_size: int) -> SortKeys:
        if self.max_total is None:
            return super().capacity(keys, batch_size)
        return np.asarray(np.minimum(self.max_total // np.maximum(keys, 1), batch_size))

    def bucket_edges(
        self, keys: SortKeys, batch_size: int, only_full: bool, random: np.random.Generator
    ) -> list[int]:
        totals, edges = np.r_[0, keys.cumsum()], [0]

        def padding(count: int) -> float:
            """The share of padding if the next `count` samples were padded to their longest."""
            padded = count * int(keys[start])
            return (padded - int(totals[start + count] - totals[start])) / max(padded, 1)

        while (start := edges[-1]) < len(keys):
            per_batch = int(self.capacity(keys[[start]], batch_size)[0])
            count = min(max(2 * per_batch, len(keys) // _BUCKETS), len(keys) - start)
            if padding(count) > self.max_padding:
                counts = range(1, count)
                count = bisect.bisect_right(counts, self.max_padding, key=padding)
                equal = bisect.bisect_right(counts, 0.0, key=padding)
                count = max(round(count * random.uniform(_SHORTEST_CUT, 1)), equal)
                if only_full:
                    fewest = per_batch * (2 if random.random() < _PAIRED_SHARE else 1)
                    count = max(count, min(fewest, len(keys) - start))
            is_last = start + count == len(keys)
            edges.append(start + (count if is_last else count - count % per_batch or count))
        return edges

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        """Check that the batch is what the lengths promised, and see that it has them."""
        values, lengths = batch.get(str(self.field)), batch.get(f"{self.field}_length")
        if isinstance(values, SampleList):  # which is not padded
            return {}
        if not isinstance(values, np.ndarray) or values.ndim < self.axis + 2:
            raise BadValueError(f"it needs arrays with an axis {self.axis}, not {describe(values)}")
        longest = values.shape[self.axis + 1]
        if isinstance(lengths, np.ndarray) and lengths.ndim == 1 and lengths.max() != longest:
            axis = values.shape[1:].index(lengths.max())
            raise BadValueError(f"its samples differ along axis {axis}, so give it axis: {axis}")
        if self.max_total and len(values) * longest > self.max_total:
            raise BadValueError(
                f"{len(values)} samples of up to {longest:,} are more than max_total, as one is "
                "longer than when it was measured. If a random stage changes lengths, set stretch "
                "to its largest factor divided by its smallest"
            )
        # Where the type does not say that lengths differ, collating gives none for equal ones.
        missing = {f"{self.field}_length": np.full(len(values), longest, np.int64)}
        return missing if lengths is None else {}


class BatchByAspectRatio(Grouping):
    """Batches images of similar width ÷ height, in the groups of torchvision's detection recipe."""

    key = "batch_by_aspect_ratio"
    ignores_augmentation = True

    group_factor: Annotated[int, number_between(0, 100)] = 3
    """The groups are parted at 2 × this + 1 ratios from ½ to 2, or with 0, only at 1."""

    def size_of(self, shape: Shape, kind: FieldType) -> float:
        if len(shape) < 2:
            raise BadValueError(f"an array of the shape {shape} is no image")
        channels_last = len(shape) > 2 and shape[-1] <= _MAX_CHANNELS
        if isinstance(kind, Raster):
            channels_last = kind.channel_axis > 1
        height, width = shape[-3:-1] if channels_last else shape[-2:]
        return width / max(height, 1)

    def sort_keys(self, sizes: Sizes) -> SortKeys:
        powers = np.linspace(-1, 1, 2 * self.group_factor + 1) if self.group_factor else np.zeros(1)
        return np.searchsorted(2**powers, sizes, "right")

    def bucket_edges(
        self, keys: SortKeys, batch_size: int, only_full: bool, random: np.random.Generator
    ) -> list[int]:
        edges = np.r_[0, np.flatnonzero(np.diff(keys)) + 1, len(keys)]
        if only_full:  # what a group has left over joins the next
            edges -= edges % batch_size
        return sorted(set(edges.tolist()))

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        return {}
