"""torchvision's transforms, v1 and v2, and the ops of ppa's that match them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from ppa.ops import auto_augment, color, filters, geometry, mixup, resizing, warping
from ppa.ops.augment_policies import sub_policies
from ppa.ops.composite import Maybe, OneOf
from ppa.ops.erasing import RandomErasing
from ppa.ops.normalize import Normalize
from ppa.pipeline.definitions import Stage
from ppa.pytorch.from_torch.libraries.swaps import (
    OpsFor,
    TransformSwap,
    as_floats,
    as_one_stage,
    channel_count,
    holds_pixels,
    is_moderate,
    require,
    with_chance,
)
from ppa.pytorch.from_torch.libraries.torchvision import class_name

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def _size(size: Any) -> Any:
    return size if isinstance(size, int | None) else (size[0] if len(size) == 1 else tuple(size))


def interpolation_name(given: Any) -> str:
    """ppa's name for an `InterpolationMode`, its text, or one of Pillow's constants."""
    name = (
        _PILLOW_FILTERS.get(given, "") if isinstance(given, int) else getattr(given, "value", given)
    )
    return str(name).removesuffix("-exact")


def fill_of(fill: Any) -> Any:
    require(not isinstance(fill, dict))
    levels = [int(it) for it in (fill if isinstance(fill, Sequence) else [fill or 0])]
    return levels[0] if len(set(levels)) == 1 else tuple(levels)


def _filter(transform: Any, given: Any) -> dict[str, Any]:
    name = interpolation_name(transform.interpolation)
    if isinstance(given, Image.Image):
        return {"interpolation": name}
    require(name == "bilinear")  # torch's other filters are further than a level from Pillow's
    return {"antialias": bool(transform.antialias)}


def _padding(transform: Any) -> dict[str, Any]:
    padding = transform.padding or 0
    sides = [padding] if isinstance(padding, int) else list(padding)
    if _is_v2(transform) and class_name(transform) == "RandomCrop" and len(sides) == 4:
        sides[1:3] = sides[2], sides[1]  # it keeps left, right, top and bottom
    options = {"padding": sides[0] if len(set(sides)) == 1 else tuple(sides)}
    return options | {"padding_mode": transform.padding_mode, "fill": fill_of(transform.fill)}


def _random_crop(transform: Any, given: Any) -> Stage:
    options, if_needed = _padding(transform), bool(transform.pad_if_needed)
    # v1 would mirror the padding that it has just added, and floats have no levels to fill with.
    require(
        _is_v2(transform)
        or not (if_needed and options["padding"] and options["padding_mode"] != "constant")
    )
    require(holds_pixels(given) or not transform.fill)
    return geometry.RandomCrop(size=_size(transform.size), pad_if_needed=if_needed, **options)


def _random_resized_crop(transform: Any, given: Any) -> Stage:
    ranges = {"scale": as_floats(transform.scale), "ratio": as_floats(transform.ratio)}
    return resizing.RandomResizedCrop(
        size=_size(transform.size), **ranges, **_filter(transform, given)
    )


def _rounding(given: Any) -> color.Rounding:
    return "pillow" if isinstance(given, Image.Image) else "down"


def _color_jitter(transform: Any, given: Any) -> Stage:
    names = ("brightness", "contrast", "saturation", "hue")
    ranges = {name: as_floats(it) for name in names if (it := getattr(transform, name))}
    is_pil = isinstance(given, Image.Image)
    require(is_pil or all(is_moderate(ranges.get(name, (1, 1))) for name in names[1:3]))
    hsv: color.HsvPrecision = "8-bit" if is_pil and "hue" in ranges else "float"
    return color.ColorJitter(**ranges, hsv=hsv, rounding=_rounding(given))


def _sharpness(transform: Any, given: Any) -> Stage:
    factor = float(transform.sharpness_factor)
    require(isinstance(given, Image.Image) or factor <= 2)
    return with_chance(transform.p, [filters.Sharpness(factor=factor, rounding=_rounding(given))])


def _random_grayscale(transform: Any, given: Any) -> Stage:
    return with_chance(transform.p, [color.Grayscale(channels=channel_count(given))])


def _erasing(transform: Any, given: Any) -> Stage:
    require(isinstance(given, torch.Tensor) and given.dtype == torch.float32)
    is_noise = isinstance(transform.value, str | None)
    value = "noise" if is_noise else torch.as_tensor(transform.value).flatten().double().tolist()
    ranges = {"scale": as_floats(transform.scale), "ratio": as_floats(transform.ratio)}
    return RandomErasing(p=float(transform.p), value=value, **ranges)


def _warp_options(transform: Any) -> dict[str, Any]:
    return {
        "interpolation": interpolation_name(transform.interpolation),
        "fill": fill_of(transform.fill),
    }


def _rotation(transform: Any, given: Any) -> Stage:
    places = {"center": as_floats(transform.center), "expand": bool(transform.expand)}
    return warping.RandomRotation(
        degrees=as_floats(transform.degrees), **places, **_warp_options(transform)
    )


def _affine(transform: Any, given: Any) -> Stage:
    names = ("degrees", "translate", "scale", "shear", "center")
    ranges = {name: as_floats(it) for name in names if (it := getattr(transform, name)) is not None}
    return warping.RandomAffine(**ranges, **_warp_options(transform))


def _auto_augment(transform: Any, given: Any) -> Stage:
    policy, pairs = (
        transform.policy.value,
        transform._policies if _is_v2(transform) else transform.policies,
    )
    listed = [[(name, p, magnitude or 0) for name, p, magnitude in pair] for pair in pairs]
    require(listed == sub_policies(policy))
    return auto_augment.AutoAugment(policy=policy, **_warp_options(transform))


def _attributes(transform: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(transform, name) for name in names}


_Converters = dict[str, Callable[[Any, Any], Stage]]
_ON_ANY_IMAGE: _Converters = {
    "CenterCrop": lambda it, _: geometry.CenterCrop(size=_size(it.size)),
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": lambda it, _: geometry.RandomFlip(p=float(it.p)),
    "RandomVerticalFlip": lambda it, _: geometry.RandomFlip(p=float(it.p), direction="vertical"),
    "RandomErasing": _erasing,
}
_ON_PIXELS: _Converters = _ON_ANY_IMAGE | {
    "Resize": lambda it, given: resizing.Resize(
        size=_size(it.size), max_size=it.max_size, **_filter(it, given)
    ),
    "RandomResizedCrop": _random_resized_crop,
    "RandomResize": lambda it, given: resizing.RandomResize(
        size=(it.min_size, it.max_size - 1), **_filter(it, given)
    ),
    "RandomShortestSize": lambda it, given: resizing.RandomShortestSize(
        sizes=tuple(it.min_size), max_size=it.max_size, **_filter(it, given)
    ),
    "ScaleJitter": lambda it, given: resizing.ScaleJitter(  # its size is a width and a height
        size=tuple(it.target_size)[::-1], scale=as_floats(it.scale_range), **_filter(it, given)
    ),
    "Pad": lambda it, _: geometry.Pad(**_padding(it)),
    "Grayscale": lambda it, _: color.Grayscale(channels=it.num_output_channels),
    "RandomGrayscale": _random_grayscale,
    "ColorJitter": _color_jitter,
    "RandomSolarize": lambda it, _: with_chance(
        it.p, [color.Solarize(threshold=float(it.threshold))]
    ),
    "RandomPosterize": lambda it, _: with_chance(it.p, [color.Posterize(bits=it.bits)]),
    "RandomInvert": lambda it, _: with_chance(it.p, [color.Invert()]),
    "RandomEqualize": lambda it, _: with_chance(it.p, [color.Equalize()]),
    "RandomAutocontrast": lambda it, _: with_chance(it.p, [color.Autocontrast()]),
    "RandomAdjustSharpness": _sharpness,
    "GaussianBlur": lambda it, _: filters.GaussianBlur(
        kernel_size=tuple(it.kernel_size), sigma=as_floats(it.sigma)
    ),
}
# On tensors, torchvision's warps blend the edge with the fill, and break ties otherwise.
_ON_PIL_IMAGES: _Converters = _ON_PIXELS | {
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "RandomPerspective": lambda it, _: warping.RandomPerspective(
        distortion_scale=float(it.distortion_scale), p=float(it.p), **_warp_options(it)
    ),
    "RandAugment": lambda it, _: auto_augment.RandAugment(
        **_attributes(it, "num_ops", "magnitude", "num_magnitude_bins"), **_warp_options(it)
    ),
    "TrivialAugmentWide": lambda it, _: auto_augment.TrivialAugment(
        num_magnitude_bins=it.num_magnitude_bins, **_warp_options(it)
    ),
    "AutoAugment": _auto_augment,
}


def _op(transform: Any, given: Any, ops_for: OpsFor) -> Stage:
    name, pixels = class_name(transform), holds_pixels(given)
    if name == "RandomApply" and pixels:
        return Maybe(
            name="random_apply", p=float(transform.p), stages=ops_for(transform.transforms, given)
        )
    if name == "RandomChoice" and pixels:
        branches = [as_one_stage(ops_for([it], given)) for it in transform.transforms]
        return OneOf(name="random_choice", stages=branches, weights=as_floats(transform.p))
    if name in ("RandAugment", "TrivialAugmentWide") and _is_v2(transform):
        require(set(transform._AUGMENTATION_SPACE) == set(auto_augment.CHANGES))
    known = _ON_PIL_IMAGES if isinstance(given, Image.Image) else _ON_PIXELS
    known = known if pixels else _ON_ANY_IMAGE
    require(name in known)
    return known[name](transform, given)


def _scales_to_floats(transform: Any) -> bool:
    """Whether it divides 8-bit pixels by 255."""
    name = class_name(transform)
    scales = name == "ConvertImageDtype" or (name == "ToDtype" and transform.scale)
    return name == "ToTensor" or (scales and transform.dtype == torch.float32)


def to_floats(following: Sequence[Any]) -> TransformSwap:
    """The swap for a transform that divides pixels by 255, and for a `Normalize` after it."""
    if not following or class_name(following[0]) != "Normalize":
        return TransformSwap(Normalize(), 1)
    mean, std = (
        torch.as_tensor(it, dtype=torch.float64) for it in (following[0].mean, following[0].std)
    )
    return TransformSwap(Normalize(mean=mean.flatten().tolist(), std=std.flatten().tolist()), 2)


def swap_for(transforms: Sequence[Any], given: Any, ops_for: OpsFor) -> TransformSwap:
    """What replaces the first of `transforms`, whose input is `given`. Raises `NoMatchError`."""
    first, pixels = transforms[0], holds_pixels(given)
    require(isinstance(given, Image.Image | torch.Tensor))
    if (name := class_name(first)) in (("ToImage", "PILToTensor") if pixels else ("ToPureTensor",)):
        return TransformSwap(None, 1)
    if pixels and name == "ToDtype" and first.dtype == torch.uint8:
        return TransformSwap(None, 1)
    if pixels and _scales_to_floats(first):
        require(name == "ToTensor" or isinstance(given, torch.Tensor))  # v2 passes a PIL image by
        return to_floats(transforms[1:])
    return TransformSwap(_op(first, given, ops_for), 1)


def mixing_op(transform: Any) -> Stage:
    """The op for v2's `MixUp` or `CutMix`, or a `RandomChoice` of both. Raises `NoMatchError`."""
    is_choice = class_name(transform) == "RandomChoice"
    members = list(transform.transforms) if is_choice else [transform]
    by_name = {class_name(it): it for it in members}
    require(len(by_name) == len(members) and by_name.keys() <= {"MixUp", "CutMix"})
    require(len({it.num_classes for it in members}) == 1)
    options = {"classes": members[0].num_classes}
    if "MixUp" not in by_name:
        return mixup.CutMix(alpha=members[0].alpha, **options)
    if cutmix := by_name.get("CutMix"):
        chances = transform.p or [1, 1]
        options |= {
            "cutmix_alpha": cutmix.alpha,
            "switch_p": chances[members.index(cutmix)] / sum(chances),
        }
    return mixup.MixUp(alpha=by_name["MixUp"].alpha, **options)
