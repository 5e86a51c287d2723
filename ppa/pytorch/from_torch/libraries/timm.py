"""timm's transforms, and the ops of ppa's that match them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.ops.augment_policies import PolicyChange
from ppa.ops.composite import OneOf
from ppa.ops.erasing import RandomErasing
from ppa.ops.mixup import CutMix, MixUp
from ppa.ops.resizing import RandomResizedCrop
from ppa.ops.timm_augment import TimmAugment
from ppa.ops.timm_config import POLICIES, parse_config
from ppa.pipeline.definitions import Stage
from ppa.pytorch.from_torch.libraries.swaps import (
    NoMatchError,
    OpsFor,
    TransformSwap,
    as_floats,
    class_name_in,
    holds_pixels,
    require,
)
from ppa.pytorch.from_torch.libraries.torchvision_transforms import (
    fill_of,
    interpolation_name,
    to_floats,
)

_MAGNITUDE_FREE = ("AutoContrast", "Equalize", "Invert")


def class_name(transform: Any) -> str:
    """The class name of one of timm's transforms. Empty for others, and for subclasses."""
    return class_name_in("timm.data", transform)


def _filters(interpolation: Any) -> list[str]:
    several = isinstance(interpolation, list | tuple)
    return [interpolation_name(it) for it in (interpolation if several else [interpolation])]


def _resized_crop(transform: Any) -> Stage:
    ranges = {name: as_floats(getattr(transform, name)) for name in ("scale", "ratio")}
    crops = [
        RandomResizedCrop(size=transform.size, interpolation=it, **ranges)
        for it in _filters(transform.interpolation)
    ]
    return crops[0] if len(crops) == 1 else OneOf(name=crops[0].name, stages=crops)


def _comparable(choices: Sequence[Sequence[PolicyChange]]) -> list[list[PolicyChange]]:
    return [
        [it._replace(magnitude=0) if it.name in _MAGNITUDE_FREE else it for it in row]
        for row in choices
    ]


def _possible_configs(transform: Any, op: Any) -> Iterator[str]:
    """The strings that the transform may have been made from, since it does not keep its own."""
    spread = f"-mstd{min(op.magnitude_std, 101):g}" if op.magnitude_std else ""
    if class_name(transform) == "AutoAugment":
        yield from (policy + spread for policy in POLICIES)
        return
    start = f"rand-m{op.magnitude:g}" + (
        f"-n{transform.num_layers}" if transform.num_layers != 2 else ""
    )
    start += (f"-p{op.prob:g}" if op.prob != 0.5 else "") + spread
    start += f"-mmax{op.magnitude_max}" if op.magnitude_max else ""
    yield from (start + end for end in ("", "-inc1", "-tweights", "-t3a", "-t3aw"))


def _augment(transform: Any) -> Stage:
    is_policy = class_name(transform) == "AutoAugment"
    rows = transform.policy if is_policy else [[op] for op in transform.ops]
    first, *others = ops = [op for row in rows for op in row]
    require(
        all(
            class_name(op) == "AugmentOp" and op.aug_fn.__module__.startswith("timm.") for op in ops
        )
    )
    settings = [(op.kwargs, op.magnitude_std, op.magnitude_max) for op in (first, *others)]
    require(settings.count(settings[0]) == len(settings))
    require(all(op.hparams.get("translate_pct", 0.45) == 0.45 for op in ops))
    filters = _filters(first.kwargs["resample"])
    require(len(filters) == 1 or sorted(filters) == ["bicubic", "bilinear"])
    listed = _comparable(
        [[PolicyChange(op.name, op.prob, op.magnitude) for op in row] for row in rows]
    )
    weights: Any = None if is_policy else transform.choice_weights
    for text in _possible_configs(transform, first):
        try:
            config = parse_config(text)
        except ValueError:
            continue
        if (config.magnitude_std, config.magnitude_max) != (
            first.magnitude_std,
            first.magnitude_max or 10,
        ):
            continue
        if _comparable(config.choices) == listed and (config.weights is None) == (weights is None):
            require(
                not config.weights
                or np.allclose(np.divide(config.weights, sum(config.weights)), weights)
            )
            interpolation = filters[0] if len(filters) == 1 else "random"
            return TimmAugment(
                config=text, interpolation=interpolation, fill=fill_of(first.kwargs["fillcolor"])
            )
    raise NoMatchError


def _erasing(transform: Any) -> Stage:
    return RandomErasing(
        p=float(transform.probability),
        scale=(float(transform.min_area), float(transform.max_area)),
        ratio=tuple(map(math.exp, transform.log_aspect_ratio)),
        value="noise" if transform.per_pixel else "random_color" if transform.rand_color else 0.0,
        count=(transform.min_count, transform.max_count),
    )


def swap_for(transforms: Sequence[Any], given: Any, ops_for: OpsFor) -> TransformSwap:
    """What replaces the first of `transforms`, whose input is `given`. Raises `NoMatchError`."""
    name = class_name(first := transforms[0])
    if name == "RandomErasing" and isinstance(given, torch.Tensor) and given.dtype == torch.float32:
        return TransformSwap(_erasing(first), 1)
    require(isinstance(given, Image.Image) and holds_pixels(given))
    if name == "MaybeToTensor":
        return to_floats(transforms[1:])
    if name == "MaybePILToTensor":
        return TransformSwap(None, 1)
    if name == "RandomResizedCropAndInterpolation":
        return TransformSwap(_resized_crop(first), 1)
    require(name in ("RandAugment", "AutoAugment"))
    return TransformSwap(_augment(first), 1)


def mixing_op(mixer: Any) -> Stage:
    """The op for a `Mixup` that draws once for a batch. Raises `NoMatchError`."""
    require(class_name(mixer) in ("Mixup", "FastCollateMixup"))
    require(mixer.mode == "batch" and mixer.correct_lam)
    require(mixer.cutmix_minmax is None and not getattr(mixer, "multi_label", False))
    options = {"classes": mixer.num_classes, "smoothing": float(mixer.label_smoothing)}
    options["p"] = float(mixer.mix_prob) if mixer.mixup_enabled else 0.0
    if not mixer.mixup_alpha:
        return CutMix(alpha=float(mixer.cutmix_alpha), **options)
    options |= {
        "cutmix_alpha": float(mixer.cutmix_alpha) or None,
        "switch_p": float(mixer.switch_prob),
    }
    return MixUp(alpha=float(mixer.mixup_alpha), **options)
