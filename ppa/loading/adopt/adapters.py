"""The callables that stand between ppa's fields and a dataset or transform that runs as it is."""

import bisect
import io
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.errors import InputError
from ppa.loading.structure import OTHER_SIZES, Path, WholeItem, at, mapped, steps_into


def open_rgb(data: bytes) -> Image.Image:
    """As `ImageFolder` decodes."""
    return Image.open(io.BytesIO(data)).convert("RGB")


def unchanged(*values: Any, **named: Any) -> Any:
    """Takes a dataset's transform's place."""
    return named or (values[0] if len(values) == 1 else values)


class Placeholder:
    """The same, and it counts its calls."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, *values: Any, **named: Any) -> Any:
        self.calls += 1
        return unchanged(*values, **named)


@dataclass(frozen=True)
class Nested:
    """Calls a transform that takes containers, such as a dict of an image and its landmarks."""

    transform: Callable[..., Any]
    arguments: tuple[Any, ...]
    """With a `Leaf` for each value, in the order of `paths`."""
    paths: tuple[Path, ...]

    def __call__(self, *values: Any) -> Any:
        remaining = iter(values)
        result = self.transform(*mapped(lambda _: next(remaining), self.arguments))
        result = (result,) if len(self.arguments) == 1 else result
        return unchanged(*(at(result, path) for path in self.paths))


@dataclass(frozen=True)
class Keyworded:
    """Calls a transform as albumentations wants it: with names, for a dict."""

    transform: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, *values: Any) -> Any:
        result = self.transform(**dict(zip(self.names, values, strict=True)))
        return unchanged(*(result[name] for name in self.names))


@dataclass(frozen=True)
class Restoring:
    """Gives a transform the type that it would have got, where an op of ppa's ran before it."""

    transform: Callable[[Any], Any]
    kind: type

    def __call__(self, array: np.ndarray) -> Any:
        if self.kind is Image.Image:
            return self.transform(Image.fromarray(array if array.shape[2] == 3 else array[:, :, 0]))
        tensor = torch.from_numpy(array)
        tensor = tensor.permute(2, 0, 1) if array.dtype == np.uint8 else tensor
        return self.transform(tensor.as_subclass(self.kind))


@dataclass(frozen=True)
class Untransformed:
    """The items of some datasets, one after another, as fields."""

    pieces: list[tuple[Any, np.ndarray]]
    """Each dataset, with the indices that are taken from it."""
    starts: list[int]
    fields: Mapping[Path, str]
    classes: list[str]
    placeholder: Placeholder | None

    def _fits(self, item: Any) -> bool:
        """Whether it has the containers that the fields were taken out of, and no more in them."""
        inner = {path[:end] for path in self.fields for end in range(1, len(path) + 1)}
        steps = defaultdict[Path, set[Any]](set)
        for path in inner:
            steps[path[:-1]].add(path[-1])
        outer_first = sorted(steps, key=len)
        return all(set(steps_into(at(item, path)) or ()) == steps[path] for path in outer_first)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        piece = bisect.bisect_right(self.starts, index) - 1
        dataset, indices = self.pieces[piece]
        try:
            item = dataset[int(indices[index - self.starts[piece]])]
            calls = self.placeholder.calls if self.placeholder else 1
        finally:
            if self.placeholder:
                self.placeholder.calls = 0
        if calls != 1:
            raise InputError(
                f"item {index} calls the dataset's transform {calls} times, where those that were "
                "tried called it once. Pass whole=True to from_torch."
            )
        if self._fits(item):
            return {field: at(item, path) for path, field in self.fields.items()}
        if self.placeholder:
            raise InputError(f"item {index} {OTHER_SIZES}. Pass whole=True to from_torch.")
        return dict.fromkeys(self.fields.values(), WholeItem(item))

    def itself(self) -> "Untransformed":
        return self
