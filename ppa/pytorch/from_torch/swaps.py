"""Which torchvision transforms do just what an op of ppa's does."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from ppa.errors import SpecError
from ppa.ops import color, geometry
from ppa.pipeline.definitions import Stage


def torchvision_name(transform: Any) -> str:
    """Its class's name if that is torchvision's own, v1 or v2. A subclass may do anything."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else ""


def holds_pixels(value: Any) -> bool:
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L")
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3


def _size(size: Any) -> Any:
    return size if isinstance(size, int) else (size[0] if len(size) == 1 else tuple(size))


def _filter(transform: Any, given: Any) -> str:
    name = str(getattr(transform.interpolation, "value", transform.interpolation))
    # On tensors, only this one is within a level of Pillow's.
    if isinstance(given, Image.Image) or (name == "bilinear" and transform.antialias):
        return name
    return "unlike ours"


def _zero_padding(crop: Any) -> int | None:
    padding = crop.padding or 0
    widths = {padding} if isinstance(padding, int) else set(padding)
    plain = not crop.pad_if_needed and crop.padding_mode == "constant" and crop.fill == 0
    return widths.pop() if plain and len(widths) == 1 else None


def _op(transform: Any, given: Any) -> Stage | None:
    name, pixels = torchvision_name(transform), holds_pixels(given)
    if name == "CenterCrop":
        return geometry.CenterCrop(size=_size(transform.size))
    if name == "RandomCrop":
        return geometry.RandomCrop(size=_size(transform.size), padding=_zero_padding(transform))
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return geometry.RandomFlip(p=float(transform.p), direction=name[6:-4].lower())
    if name == "Resize" and pixels and transform.max_size is None:
        return geometry.Resize(size=_size(transform.size), interpolation=_filter(transform, given))
    if name == "RandomResizedCrop" and pixels:
        ranges = {key: tuple(map(float, getattr(transform, key))) for key in ("scale", "ratio")}
        filter_ = _filter(transform, given)
        return geometry.RandomResizedCrop(
            size=_size(transform.size), interpolation=filter_, **ranges
        )
    if name == "Grayscale" and isinstance(given, Image.Image):
        return color.Grayscale(channels=transform.num_output_channels)
    return None


def _to_floats(transform: Any) -> bool:
    """Whether it divides 8-bit pixels by 255."""
    name = torchvision_name(transform)
    scales = name == "ConvertImageDtype" or (name == "ToDtype" and transform.scale)
    return name == "ToTensor" or (scales and transform.dtype == torch.float32)


def swap_for(transforms: Sequence[Any], given: Any) -> tuple[Stage | None, int]:
    """An op for the first of `transforms`, and how many of them it stands for.

    `given` is what the first would get. One that only changes the pixels' container needs no op.
    """
    first, pixels = transforms[0], holds_pixels(given)
    if pixels and torchvision_name(first) in ("ToImage", "PILToTensor"):
        return None, 1
    if not pixels and torchvision_name(first) == "ToPureTensor":
        return None, 1
    try:
        if pixels and _to_floats(first):
            if len(transforms) == 1 or torchvision_name(transforms[1]) != "Normalize":
                return color.Normalize(), 1
            mean, std = (
                torch.as_tensor(getattr(transforms[1], key), dtype=torch.float64)
                for key in ("mean", "std")
            )
            return color.Normalize(mean=mean.flatten().tolist(), std=std.flatten().tolist()), 2
        op = _op(first, given)
    except SpecError:  # an option that ours does not have
        return None, 0
    return op, int(op is not None)
