"""Where an item or a batch of ppa's differs from the original's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.item_structure import ItemPath


def _kind(value: Any) -> type:
    """The type that must match. Pillow has a class for each file format, which a copy loses."""
    if isinstance(value, Image.Image):
        return Image.Image
    return {np.str_: str, np.bytes_: bytes, np.memmap: np.ndarray}.get(type(value), type(value))


def _contents(value: Any) -> Any:
    """What equal values have in common, NaNs included."""
    if isinstance(value, Image.Image):
        return value.size, value.tobytes(), value.getpalette()
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, torch.Tensor):
        parts = list(value.unbind()) if value.is_nested else value.as_subclass(torch.Tensor)
        return DependencyScan((parts, vars(value))).digests
    return DependencyScan(np.array(value) if isinstance(value, np.ndarray) else value).digests


def _in_value(ours: Any, theirs: Any, exact: bool) -> str | None:
    for name in ("dtype", "mode", "shape" if exact else "ndim"):
        is_array = isinstance(theirs, np.ndarray | torch.Tensor | Image.Image)
        if not is_array or getattr(theirs, "is_nested", False):
            break
        mine, wanted = getattr(ours, name, None), getattr(theirs, name, None)
        if not callable(wanted) and mine != wanted:
            return f"had the {name} {mine}, not {wanted}"
    return "had other values" if exact and _contents(ours) != _contents(theirs) else None


def first_difference(ours: Any, theirs: Any, exact: bool = True, path: ItemPath = ()) -> str | None:
    """The first difference in words, such as "item[1] had other values". None if there is none.

    Without `exact`, only what random draws can't change is compared: types, dtypes and axes.
    """
    place = "item" + "".join(f"[{step!r}]" for step in path)
    if _kind(ours) is not _kind(theirs):
        return f"{place} had the class {type(ours).__name__}, not {type(theirs).__name__}"
    if isinstance(theirs, Mapping):
        if exact and list(ours) != list(theirs):
            return f"{place} had the keys {list(ours)}, not {list(theirs)}"
        steps = [key for key in theirs if key in ours]
    elif isinstance(theirs, tuple | list):
        if exact and len(ours) != len(theirs):
            return f"{place} had {len(ours)} values, not {len(theirs)}"
        steps = list(range(min(len(ours), len(theirs))))
    else:
        found = _in_value(ours, theirs, exact)
        return found and f"{place} {found}"
    inner = (first_difference(ours[step], theirs[step], exact, (*path, step)) for step in steps)
    return next(filter(None, inner), None)
