"""The source that gives a dataset's items without their transform.

Stores' fingerprints hold the names of `Untransformed`, `Placeholder` and their fields.
"""

import bisect
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from ppa.errors import UnsplittableItemError
from ppa.pipeline.dependency_scan import DERIVED
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.item_structure import OTHER_SIZES, ItemPath, WholeItem, container_keys, value_at

_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
OPERATOR_METHODS = (
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "neg", "abs", "invert", "int", "float")),
    *(f"__{name}__" for name in ("len", "iter", "contains", "getitem", "setitem")),
)
"""Python looks these up in a token's class, and never asks its `__getattr__`."""


class _UseCount(threading.local):
    count = 0


RESULT_USES = _UseCount()
"""How often this thread has tried to use a `PendingResult`, also one that it has then dropped."""


class PendingResult:
    """A token that a dataset gets in place of its transform's result, which a later stage makes.

    All that can be done with it is to put it in the item. So an item that does more fails, where it
    would otherwise do that to the transform's input. The token also notes any such try, since the
    dataset may catch the error, or only ask `isinstance` and go on.
    """

    __slots__ = ("_argument", "_keyword", "_number", "_was_used")

    def __init__(self, argument: Any, number: int = 0, keyword: str | None = None) -> None:
        self._argument, self._number, self._keyword = argument, number, keyword
        self._was_used = False

    def _note_use(self) -> None:
        self._was_used = True
        RESULT_USES.count += 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._note_use()
        return PendingResult

    def __getattr__(self, name: str) -> NoReturn:
        self._note_use()
        raise AttributeError(f"the transform's result is not made yet, so it has no {name}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._note_use()
        raise TypeError("the transform's result is not made yet")

    __eq__ = __bool__ = __array__ = __reduce_ex__ = __hash__ = _refuse


for _name in OPERATOR_METHODS:
    setattr(PendingResult, _name, PendingResult._refuse)


def _unwrapped(value: Any) -> Any:
    return value._argument if isinstance(value, PendingResult) else value


def _argument_at(item: Any, path: ItemPath) -> Any:
    """The value at a path, with the transform's arguments in place of its results."""
    return functools.reduce(lambda value, key: _unwrapped(value[key]), path, _unwrapped(item))


@functools.cache  # here, since an attribute of `Untransformed` would enter its fingerprint
def _containers_of(fields: tuple[ItemPath, ...]) -> list[tuple[ItemPath, set[Any]]]:
    """The path and the keys of each container that leads to a field, outer ones first."""
    keys = defaultdict[ItemPath, set[Any]](set)
    for path in fields:
        for depth, key in enumerate(path):
            keys[path[:depth]].add(key)
    return sorted(keys.items(), key=lambda container: len(container[0]))


def has_shape(item: Any, fields: tuple[ItemPath, ...]) -> bool:
    """Whether it has the containers that the fields were taken out of, and no more in them."""
    found = ((_argument_at(item, at), keys) for at, keys in _containers_of(fields))
    return all(set(container_keys(container) or ()) == keys for container, keys in found)


class Placeholder:
    """A stand-in for a dataset's transform, which counts its calls and returns `PendingResult`s."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, *values: Any, **named: Any) -> Any:
        results = [
            PendingResult(it, n) for n, it in enumerate((*values, *named.values()), self.calls)
        ]
        self.calls += 1
        return dict(zip(named, results, strict=True)) if named else unchanged(*results)


def unsplittable(index: int, how: str) -> UnsplittableItemError:
    return UnsplittableItemError(f"item {index} {how}. Pass whole=True to from_torch.")


@dataclass(frozen=True)
class Untransformed:
    """A sequence of some datasets' items as dicts of fields, before their transform is applied."""

    pieces: list[tuple[Any, np.ndarray]]
    """Each dataset, with the indices that are taken from it."""
    starts: list[int]
    fields: Mapping[ItemPath, str]
    classes: list[str]
    placeholder: Placeholder | None
    """None for a dataset that runs whole."""
    places: tuple[ItemPath, ...] = field(metadata=DERIVED)
    """Where each of the transform's results goes in an item."""
    calls: int = field(default=1, metadata=DERIVED)
    """How often the dataset calls its transform. More than once, it makes views of one image."""
    allows_looks: bool = field(default=False, metadata=DERIVED)
    """Whether the dataset may ask about a result, as it could when stores had format 1."""

    def _has_results_in_place(self, item: Any) -> bool:
        """Whether each of the transform's results is where it belongs, and nowhere else."""
        for number, place in enumerate(self.places):
            value = value_at(item, place)
            if not isinstance(value, PendingResult) or value._number != number:
                return False
            if value._was_used and not self.allows_looks:
                return False
        if self.calls > 1 and len({id(_argument_at(item, place)) for place in self.places}) > 1:
            return False
        others = (it for it in self.fields if all(it[: len(at)] != at for at in self.places))
        return not any(isinstance(value_at(item, path), PendingResult) for path in others)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        piece = bisect.bisect_right(self.starts, index) - 1
        dataset, indices = self.pieces[piece]
        own = int(indices[index - self.starts[piece]])
        if self.placeholder:
            item = self._read_split(dataset, own, index, self.placeholder)
        elif not has_shape(item := dataset[own], tuple(self.fields)):
            return dict.fromkeys(self.fields.values(), WholeItem(item))
        return {name: _argument_at(item, path) for path, name in self.fields.items()}

    def _read_split(self, dataset: Any, own: int, index: int, placeholder: Placeholder) -> Any:
        """Reads an item of a split dataset. Raises unless it uses its transform like the others."""
        does_more = "does more with its transform's result than those that were tried"
        try:
            item = dataset[own]
        except (TypeError, AttributeError) as error:
            if placeholder.calls:
                raise unsplittable(index, f"{does_more} ({error})") from error
            raise
        finally:
            calls, placeholder.calls = placeholder.calls, 0
        if calls != self.calls:
            usual = "once" if self.calls == 1 else f"{self.calls} times"
            how = f"calls the dataset's transform {calls} times, and those that were tried {usual}"
            raise unsplittable(index, how)
        if not has_shape(item, tuple(self.fields)):
            raise unsplittable(index, OTHER_SIZES)
        with contextlib.suppress(TypeError):  # a result stands where a container should
            if self._has_results_in_place(item):
                return item
        raise unsplittable(index, does_more)

    def itself(self) -> "Untransformed":
        """The function that a `PythonSource` calls to get this sequence."""
        return self
