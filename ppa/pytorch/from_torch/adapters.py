"""Callables that adapt a user's transform to the fields of a pipeline.

Stores' fingerprints hold their names and their fields' names, so those must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.pytorch.item_structure import ItemPath, map_leaves, value_at


def unchanged(*values: Any, **named: Any) -> Any:
    """The identity transform, for any number of positional or keyword arguments."""
    return named or (values[0] if len(values) == 1 else values)


@dataclass(frozen=True)
class Nested:
    """Calls a transform on containers rebuilt from flat values, and flattens its result."""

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
class Restoring:
    """Converts a ppa op's array to a PIL image or tensor, then calls the user's transform on it."""

    transform: Callable[[Any], Any]
    kind: type

    def __call__(self, array: np.ndarray) -> Any:
        if self.kind is Image.Image:
            return self.transform(Image.fromarray(array if array.shape[2] == 3 else array[:, :, 0]))
        tensor = torch.from_numpy(array)
        tensor = tensor.permute(2, 0, 1) if array.dtype == np.uint8 else tensor
        return self.transform(tensor.as_subclass(self.kind))
