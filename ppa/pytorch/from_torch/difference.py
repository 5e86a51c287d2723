"""Describes in words where one item or batch differs from another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.pipeline.dependency_scan import DependencyScan
from ppa.store.monai_values import portable_attributes


def comparable_type(value: Any) -> type:
    """A value's type, without what a copy loses, such as Pillow's subclass for each file format."""
    if isinstance(value, Image.Image):
        return Image.Image
    return {np.str_: str, np.bytes_: bytes, np.memmap: np.ndarray}.get(type(value), type(value))


def _contents(value: Any) -> Any:
    """A form of the value that compares equal for equal values, NaNs included."""
    if isinstance(value, Image.Image):
        return value.size, value.tobytes(), value.getpalette()
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, torch.Tensor):
        parts = list(value.unbind()) if value.is_nested else value.as_subclass(torch.Tensor)
        return DependencyScan((parts, portable_attributes(value))).digests
    return DependencyScan(np.array(value) if isinstance(value, np.ndarray) else value).digests


def _leaf_difference(ours: Any, theirs: Any, exact: bool) -> str | None:
    is_array = isinstance(theirs, np.ndarray | torch.Tensor | Image.Image)
    if is_array and not getattr(theirs, "is_nested", False):
        for name in ("dtype", "mode", "shape" if exact else "ndim"):
            mine, wanted = getattr(ours, name, None), getattr(theirs, name, None)
            if not callable(wanted) and mine != wanted:
                return f"had the {name} {mine}, not {wanted}"
    return "had other values" if exact and _contents(ours) != _contents(theirs) else None


def _one_has_no_rows(*values: Any) -> bool:
    """Whether a crop may have left no object, whose labels albumentations then gives as `[]`."""
    are_rows = all(isinstance(it, list | np.ndarray) and getattr(it, "ndim", 1) for it in values)
    return are_rows and not all(map(len, values))


def first_difference(ours: Any, theirs: Any, exact: bool = True, place: str = "item") -> str | None:
    """The first difference in words, such as "item[1] had other values". None if there is none.

    Without `exact`, only what random draws can't change is compared: types, dtypes and axes.
    """
    if not exact and _one_has_no_rows(ours, theirs):
        return None
    if comparable_type(ours) is not comparable_type(theirs):
        return f"{place} had the class {type(ours).__name__}, not {type(theirs).__name__}"
    if isinstance(theirs, Mapping):
        if exact and list(ours) != list(theirs):
            return f"{place} had the keys {list(ours)}, not {list(theirs)}"
        keys = [key for key in theirs if key in ours]
    elif isinstance(theirs, tuple | list):
        if exact and len(ours) != len(theirs):
            return f"{place} had {len(ours)} values, not {len(theirs)}"
        keys = list(range(min(len(ours), len(theirs))))
    else:
        found = _leaf_difference(ours, theirs, exact)
        return found and f"{place} {found}"
    inner = (first_difference(ours[key], theirs[key], exact, f"{place}[{key!r}]") for key in keys)
    return next(filter(None, inner), None)
