"""A dataset's items without their transform, as the source of a pipeline."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from ppa.errors import UnsplittableItemError
from ppa.pipeline.dependency_scan import DERIVED
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.item_structure import OTHER_SIZES, ItemPath, WholeItem, container_keys, value_at


class PendingResult:
    """What a dataset gets in place of its transform's result, which a later stage will make.

    All that can be done with it is to put it in the item. So an item that does more fails, where
    it would otherwise do that to the transform's input.
    """

    __slots__ = ("_argument", "_number")

    def __init__(self, argument: Any, number: int) -> None:
        self._argument, self._number = argument, number

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("the transform's result is not made yet")

    __eq__ = __bool__ = __array__ = __reduce_ex__ = __hash__ = _refuse


def _opened(value: Any) -> Any:
    return value._argument if isinstance(value, PendingResult) else value


def _at(item: Any, path: ItemPath) -> Any:
    """The value at a path, with the transform's arguments in place of its results."""
    return functools.reduce(lambda value, step: _opened(value[step]), path, _opened(item))


@functools.cache  # here, since an attribute of `Untransformed` would enter its fingerprint
def _containers_around(fields: tuple[ItemPath, ...]) -> list[tuple[ItemPath, set[Any]]]:
    """The path and the keys of each container that leads to a field, outer ones first."""
    steps = defaultdict[ItemPath, set[Any]](set)
    for path in fields:
        for depth, step in enumerate(path):
            steps[path[:depth]].add(step)
    return sorted(steps.items(), key=lambda container: len(container[0]))


class Placeholder:
    """Takes a dataset's transform's place, and counts its calls."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, *values: Any, **named: Any) -> Any:
        self.calls += 1
        results = [PendingResult(it, n) for n, it in enumerate((*values, *named.values()))]
        return dict(zip(named, results, strict=True)) if named else unchanged(*results)


def _unlike_those_tried(index: int, how: str) -> UnsplittableItemError:
    return UnsplittableItemError(f"item {index} {how}. Pass whole=True to from_torch.")


@dataclass(frozen=True)
class Untransformed:
    """The items of some datasets, one after another, as fields."""

    pieces: list[tuple[Any, np.ndarray]]
    """Each dataset, with the indices that are taken from it."""
    starts: list[int]
    fields: Mapping[ItemPath, str]
    classes: list[str]
    placeholder: Placeholder | None
    """None for a dataset that runs whole."""
    places: tuple[ItemPath, ...] = field(metadata=DERIVED)
    """Where each of the transform's results goes in an item."""

    def _fits(self, item: Any) -> bool:
        """Whether it has the containers that the fields were taken out of, and no more in them."""
        containers = _containers_around(tuple(self.fields))
        return all(
            set(container_keys(_at(item, path)) or ()) == steps for path, steps in containers
        )

    def _has_results_in_place(self, item: Any) -> bool:
        """Whether each of the transform's results is where it belongs, and nowhere else."""
        for number, place in enumerate(self.places):
            if (
                not isinstance(value := value_at(item, place), PendingResult)
                or value._number != number
            ):
                return False
        others = (it for it in self.fields if all(it[: len(own)] != own for own in self.places))
        return not any(isinstance(value_at(item, path), PendingResult) for path in others)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        piece = bisect.bisect_right(self.starts, index) - 1
        dataset, indices = self.pieces[piece]
        own_index = int(indices[index - self.starts[piece]])
        if self.placeholder:
            item = self._untransformed(dataset, own_index, index, self.placeholder)
        elif not self._fits(item := dataset[own_index]):
            return dict.fromkeys(self.fields.values(), WholeItem(item))
        return {name: _at(item, path) for path, name in self.fields.items()}

    def _untransformed(
        self, dataset: Any, own_index: int, index: int, placeholder: Placeholder
    ) -> Any:
        """An item of a dataset that is split. It must use its transform as the others do."""
        does_more = "does more with its transform's result than those that were tried"
        try:
            item = dataset[own_index]
        except (TypeError, AttributeError) as error:
            if placeholder.calls:
                raise _unlike_those_tried(index, f"{does_more} ({error})") from error
            raise
        finally:
            calls, placeholder.calls = placeholder.calls, 0
        if calls != 1:
            how = f"calls the dataset's transform {calls} times, and those that were tried once"
            raise _unlike_those_tried(index, how)
        if not self._fits(item):
            raise _unlike_those_tried(index, OTHER_SIZES)
        try:
            in_place = self._has_results_in_place(item)
        except TypeError:  # a result stands where a container should
            in_place = False
        if not in_place:
            raise _unlike_those_tried(index, does_more)
        return item

    def itself(self) -> "Untransformed":
        return self
