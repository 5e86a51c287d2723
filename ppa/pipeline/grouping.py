"""The kind of stage that decides which samples share a batch, by their sizes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ppa.errors import SpecError
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import Array, FieldType
from ppa.pipeline.kinds import BatchMap

Shape = tuple[int, ...]
Sizes = NDArray[np.float64]
"""A number for each sample, such as its length. NaN for one that a stage fails on."""
SortKeys = NDArray[np.int64]


class Grouping(BatchMap):
    """A batch stage that puts samples of similar size into the same batch.

    Each epoch's samples are sorted by their keys and divided into buckets. A batch takes its
    samples from one bucket, in the epoch's shuffled order.
    """

    accepts = (Array,)
    ignores_augmentation: ClassVar[bool] = False
    """Whether sizes are taken before the first random stage, and not after the last stage."""

    @property
    def has_cap(self) -> bool:
        """Whether it limits batches by itself, so that they need no `batch_size`."""
        return False

    @abstractmethod
    def size_of(self, shape: Shape, kind: FieldType) -> float:
        """The size of a value of this shape and type. Raises `BadValueError` if it has none."""

    @abstractmethod
    def sort_keys(self, sizes: Sizes) -> SortKeys:
        """For each size, the whole number that samples are sorted by."""

    def capacity(self, keys: SortKeys, batch_size: int) -> SortKeys:
        """For each key, the most samples in a batch of which that is the largest. It may be 0."""
        return np.full_like(keys, batch_size)

    @abstractmethod
    def bucket_edges(
        self, keys: SortKeys, batch_size: int, only_full: bool, random: np.random.Generator
    ) -> list[int]:
        """Where buckets begin and end among keys in descending order, from 0 to their number.

        With `only_full`, the keys fill whole batches, and so must each bucket.
        """


def grouping_among(stages: Sequence[Stage]) -> Grouping | None:
    """The stage that groups samples, if any. Raises `SpecError` if the others rule it out."""
    found = [stage for stage in stages if isinstance(stage, Grouping)]
    if len(found) > 1:
        raise SpecError(
            f"{found[0].name} and {found[1].name} both decide which samples share a batch. "
            "Keep one of them."
        )
    counting = (n for n, it in enumerate(stages) if it.stage_kind in ("filter", "expand"))
    last = max(counting, default=-1) if found else -1
    for drawing in (it for it in stages[: last + 1] if it.declared_random):
        raise SpecError(
            f"{found[0].name} needs the number of samples, so {stages[last].name} has to run "
            f"offline, which would freeze {drawing.name}. Put it before any random stage."
        )
    return found[0] if found else None
