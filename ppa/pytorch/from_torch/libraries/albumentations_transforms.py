"""albumentations' transforms, and the ops of ppa's that match them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppa.ops import color, filters, geometry, resizing
from ppa.ops.composite import OneOf
from ppa.ops.normalize import Normalize
from ppa.pipeline.definitions import Stage
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.libraries.swaps import (
    OpsFor,
    TransformSwap,
    as_floats,
    class_name_in,
    is_moderate,
    require,
    with_chance,
)
from ppa.pytorch.from_torch.libraries.torchvision_transforms import fill_of

SEQUENCES = ("Compose", "Sequential")
_OPENCV_LINEAR = 1
_OPENCV_BORDERS = {0: "constant", 1: "edge", 2: "symmetric", 4: "reflect"}


def class_name(transform: Any) -> str:
    """The class name of one of albumentations' transforms. Empty for others and for subclasses."""
    return class_name_in("albumentations", transform)


def _filter(transform: Any) -> dict[str, Any]:
    require(transform.interpolation == _OPENCV_LINEAR and not transform.area_for_downscale)
    return {"antialias": False}


def _random_crop(transform: Any) -> Stage:
    require(not transform.pad_if_needed)
    return geometry.RandomCrop(size=(transform.height, transform.width))


def _pad(transform: Any) -> Stage:
    mode = _OPENCV_BORDERS.get(transform.border_mode)
    return geometry.Pad(padding=transform.padding, padding_mode=mode, fill=fill_of(transform.fill))


def _color_jitter(transform: Any) -> Stage:
    require(not any(transform.hue))  # OpenCV's hue has 180 steps
    ranges = {
        name: as_floats(getattr(transform, name))
        for name in ("brightness", "contrast", "saturation")
    }
    # OpenCV rounds a saturation's blend to the nearest level, and the other two down.
    require(
        is_moderate(ranges["contrast"]) and all(0.5 <= it <= 1.5 for it in ranges["saturation"])
    )
    return color.ColorJitter(**ranges, rounding="down")


def _brightness_contrast(transform: Any) -> Stage:
    require(transform.brightness_by_max and not transform.ensure_safe_range)
    limits = {"brightness": transform.brightness_limit, "contrast": transform.contrast_limit}
    return color.BrightnessContrast(**{name: as_floats(it) for name, it in limits.items()})


def _to_grey(transform: Any) -> Stage:
    require(transform.method == "weighted_average" and transform.num_output_channels == 3)
    return color.Grayscale(channels=3)


def _only(ends: Any) -> Any:
    """The one value of a range that has no other."""
    require(isinstance(ends, tuple) and ends[0] == ends[1])
    return ends[0]


def _blur(transform: Any) -> Stage:
    sigma = as_floats(transform.sigma_limit)
    size = _only(transform.blur_limit) or 2 * math.floor(3.5 * sigma[1]) + 1
    return filters.GaussianBlur(kernel_size=size, sigma=sigma)


_CONVERTERS: dict[str, Callable[[Any], Stage]] = {
    "Resize": lambda it: resizing.Resize(size=(it.height, it.width), **_filter(it)),
    "RandomResizedCrop": lambda it: resizing.RandomResizedCrop(
        size=tuple(it.size), scale=as_floats(it.scale), ratio=as_floats(it.ratio), **_filter(it)
    ),
    "RandomCrop": _random_crop,
    "Pad": _pad,
    "ColorJitter": _color_jitter,
    "RandomBrightnessContrast": _brightness_contrast,
    "ToGray": _to_grey,
    "InvertImg": lambda _: color.Invert(),
    "Solarize": lambda it: color.Solarize(threshold=255 * float(_only(it.threshold_range))),
    "Posterize": lambda it: color.Posterize(bits=_only(it.num_bits)),
    "GaussianBlur": _blur,
}


def _op(transform: Any, p: float) -> Stage:
    """The op for a transform that runs with probability `p`, which in a `OneOf` is not its own."""
    if (name := class_name(transform)) in ("HorizontalFlip", "VerticalFlip"):
        return geometry.RandomFlip(p=float(p), direction=name.removesuffix("Flip").lower())
    if name == "OneOf":
        branches = [_op(it, 1) for it in transform.transforms]
        return with_chance(p, [OneOf(stages=branches, weights=as_floats(transform.transforms_ps))])
    if name in SEQUENCES:
        require(transform.transforms and not transform.save_applied_params)
        return with_chance(p, [_op(it, it.p) for it in transform.transforms])
    require(name in _CONVERTERS)
    return with_chance(p, [_CONVERTERS[name](transform)])


def swap_for(transforms: Sequence[Any], given: Any, ops_for: OpsFor) -> TransformSwap:
    """What replaces the first of `transforms`, whose input is `given`. Raises `NoMatchError`."""
    require(isinstance(transforms[0], Keyworded) and transforms[0].names == ("image",))
    require(isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] == (3,))
    first, *following = (it.transform for it in transforms[:2])
    require(class_name(first))
    if class_name(first) != "Normalize":
        return TransformSwap(_op(first, first.p), 1)
    # Only with its channels first is the result what ppa's op gives.
    require(
        [class_name(it) for it in following] == ["ToTensorV2"] and first.p == following[0].p == 1
    )
    require(first.normalization == "standard")
    mean, std = (np.ravel(it) * (first.max_pixel_value / 255) for it in (first.mean, first.std))
    return TransformSwap(Normalize(mean=mean.tolist(), std=std.tolist()), 2)
