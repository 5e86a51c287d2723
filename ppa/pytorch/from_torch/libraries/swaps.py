"""What the files of the libraries share, to say which op of ppa's replaces a transform."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from ppa.ops.composite import Maybe
from ppa.pipeline.definitions import Stage

OpsFor = Callable[[Any, Any], list[Stage]]
"""Gives the ops for the transforms inside another, and that one's input. Raises `NoMatchError`."""


class TransformSwap(NamedTuple):
    """An op, and how many transforms it replaces. One that only changes the type needs no op."""

    op: Stage | None
    length: int


class NoMatchError(Exception):
    """No op of ppa's is within a level of this transform, with these options, on this input."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def class_name_in(package: str, transform: Any) -> str:
    """A transform's class name, if that package defines it. Empty for others and subclasses."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith(f"{package}.") else ""


def as_floats(numbers: Any) -> Any:
    """A range or a list of a library's as a tuple of floats. None stays None."""
    return None if numbers is None else tuple(map(float, numbers))


def channel_count(image: Any) -> int:
    """Of a PIL image or a tensor."""
    return len(image.getbands()) if isinstance(image, Image.Image) else len(image)


def holds_pixels(value: Any) -> bool:
    """Whether it is an 8-bit image, RGB or grey, of Pillow's or as a tensor."""
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L")
    is_bytes = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return is_bytes and value.ndim == 3 and len(value) in (1, 3)


def is_moderate(factors: Sequence[float]) -> bool:
    """Whether a grey rounded otherwise than by Pillow changes a blend by at most a level."""
    return 0.1 <= min(factors) <= max(factors) <= 1.9


def as_one_stage(ops: Sequence[Stage]) -> Stage:
    return ops[0] if len(ops) == 1 else Maybe(p=1.0, stages=ops)


def with_chance(p: float, ops: Sequence[Stage]) -> Stage:
    """One stage that runs the ops with probability `p`, and is named after the first."""
    return as_one_stage(ops) if p == 1 else Maybe(name=ops[0].name, p=float(p), stages=ops)
