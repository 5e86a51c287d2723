"""The callables that stand between ppa's fields and a dataset or transform that runs as it is."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.pytorch.item_structure import ItemPath, map_leaves, value_at


def open_rgb(data: bytes) -> Image.Image:
    """As `ImageFolder` decodes."""
    return Image.open(io.BytesIO(data)).convert("RGB")


def unchanged(*values: Any, **named: Any) -> Any:
    """Takes a dataset's transform's place."""
    return named or (values[0] if len(values) == 1 else values)


@dataclass(frozen=True)
class Nested:
    """Calls a transform that takes containers, such as a dict of an image and its landmarks."""

    transform: Callable[..., Any]
    arguments: tuple[Any, ...]
    """With a `Leaf` for each value, in the order of `paths`."""
    paths: tuple[ItemPath, ...]

    def __call__(self, *values: Any) -> Any:
        remaining = iter(values)
        result = self.transform(*map_leaves(lambda _: next(remaining), self.arguments))
        result = (result,) if len(self.arguments) == 1 else result
        return unchanged(*(value_at(result, path) for path in self.paths))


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
