"""What torchvision's v2 transforms do to masks, boxes and keypoints.

Boxes and keypoints go through torchvision's own functions, so they keep its formats and rounding.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_map  # how v2 itself takes its inputs apart
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from ppa.pipeline.fields import ImageWindow
from ppa.pytorch.from_torch.adapters import Nested, unchanged
from ppa.pytorch.from_torch.libraries import flatten_transforms, is_altered
from ppa.pytorch.from_torch.libraries.swaps import class_name_in, require
from ppa.pytorch.from_torch.targets import (
    MASKS,
    POINTS,
    TargetEffects,
    TargetRules,
    moved_masks,
    real_moves,
    refuse_unusual,
)

_POINTS = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints)
_ON_TARGETS = (
    "SanitizeBoundingBoxes",
    "ClampBoundingBoxes",
    "ConvertBoundingBoxFormat",
    "ClampKeyPoints",
)
_RESIZES = ("Resize", "RandomResize", "RandomShortestSize", "ScaleJitter")
_FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
_CUTS = ("Pad", "CenterCrop", "RandomCrop", "RandomResizedCrop")
_NOT_FOLLOWED = (
    *("RandomRotation", "RandomAffine", "RandomPerspective"),
    *("RandAugment", "TrivialAugmentWide", "AutoAugment"),
)
"""Masks are tensors, and torchvision's warps of those break ties otherwise than ppa's."""


def _inner(transform: Any) -> Any:
    return transform.transform if isinstance(transform, Nested) else transform


def _name(transform: Any) -> str:
    return class_name_in("torchvision.transforms.v2", _inner(transform))


def _with_inner(transform: Any, inner: Any) -> Any:
    is_nested = isinstance(transform, Nested)
    return Nested(inner, transform.arguments, transform.paths) if is_nested else inner


def _by_class(options: Any, kind: type) -> Any:
    """One class's own, of an option that may be a dict by class."""
    if not isinstance(options, dict):
        return options
    return options[kind] if kind in options else options.get("others")


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """As `tree_map`, which takes longer over the usual containers than a flip of their boxes."""
    if type(value) is dict:
        return {key: _map(function, it) for key, it in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(function, it) for it in value)
    is_leaf = isinstance(value, torch.Tensor | int | float | str)
    return function(value) if is_leaf else tree_map(function, value)


def _leaves(target: Any) -> list[Any]:
    _map((found := list[Any]()).append, target)
    return found


def has_targets(values: Any) -> bool:
    """Whether any of these nested values is a mask, boxes or keypoints."""
    return any(isinstance(it, (tv_tensors.Mask, *_POINTS)) for it in _leaves(values))


def _content(value: Any) -> str | None:
    """Empty for a value that transforms pass by, and None for one that ppa can't move."""
    if type(value) is tv_tensors.Mask:
        return MASKS if value.dtype != torch.bfloat16 else None
    if type(value) is tv_tensors.BoundingBoxes:
        # Clipping twice rounds whole centres and rotated boxes anew.
        exact = value.format.name in ("XYXY", "XYWH") or value.is_floating_point()
        return POINTS if exact and value.shape[-1] == 4 else None
    if type(value) in _POINTS:
        return POINTS
    return None if isinstance(value, tv_tensors.TVTensor | Image.Image | np.ndarray) else ""


def _moved(value: Any, windows: Sequence[ImageWindow], fill: float) -> Any:
    is_mask, size = isinstance(value, tv_tensors.Mask), windows[0].image_size
    if not (is_mask or isinstance(value, _POINTS)):
        return value
    if tuple(_pure(value).shape[-2:] if is_mask else value.canvas_size) != size:
        refuse_unusual("a mask or a canvas that is not of its image's size")
    moves = real_moves(windows)
    if is_mask and moves:
        moved = moved_masks(_pure(value).numpy(), moves, fill, "torch")
        return torch.from_numpy(moved).as_subclass(tv_tensors.Mask)
    for move in moves:
        if move.corner != (0, 0) or move.size != move.image_size:
            value = functional.crop(value, *move.corner, *move.size)
        if move.output_size != move.size:
            value = functional.resize(value, list(move.output_size))
        if move.flipped_axis is not None:
            value = (functional.vertical_flip, functional.horizontal_flip)[move.flipped_axis](value)
    return value


def _clipped(value: Any) -> Any:
    is_boxes = isinstance(value, tv_tensors.BoundingBoxes)
    return functional.clamp_bounding_boxes(value) if is_boxes else value


def _pure(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, tv_tensors.TVTensor) else value


def _are_sane(boxes: Any, min_size: float, min_area: float) -> bool:
    """Whether `SanitizeBoundingBoxes` is sure to keep them all."""
    if boxes.format.name != "XYXY":
        return False
    corners = _pure(boxes).numpy().reshape(-1, 2, 2)
    sides = corners[:, 1] - corners[:, 0]
    inside = (corners >= 0).all() and (corners <= boxes.canvas_size[::-1]).all()
    return bool(inside and (sides >= min_size).all() and (sides.prod(1) >= min_area).all())


@dataclass(frozen=True)
class TorchvisionRules(TargetRules):
    """torchvision's: the target is the transform's one other value, or a tuple of several."""

    has_several: bool

    def pack(self, image: Any, *values: Any) -> Any:
        return unchanged(*values)

    def call(self, transform: Any, image: Any, target: Any) -> tuple[Any, Any]:
        image, *values = transform(image, *(target if self.has_several else [target]))
        return image, unchanged(*values)

    def _without_image(self, transform: Any, target: Any) -> Any:
        """The target after a transform that needs no more of the image than that there is one."""
        stand_in = torch.zeros((1, 1, 1), dtype=torch.uint8).as_subclass(tv_tensors.Image)
        return self.call(transform, stand_in, target)[1]

    def _sanitized(self, transform: Any, target: Any) -> Any:
        """The original copies every mask, so it runs only if it has something to drop."""
        found = [it for it in _leaves(target) if isinstance(it, tv_tensors.BoundingBoxes)]
        inner = _inner(transform)
        if len(found) == 1 and _are_sane(found[0], inner.min_size, inner.min_area):
            return target
        return self._without_image(transform, target)

    def contents(self, target: Any) -> frozenset[str] | None:
        found = set(map(_content, _leaves(target)))
        return None if None in found else frozenset(filter(None, found))

    def follow(self, target: Any, windows: Sequence[ImageWindow], fill: float) -> Any:
        return _map(lambda value: _moved(value, windows, fill), target)

    def on_image(self, transform: Any, image: Any) -> Any:
        name, transform = _name(transform), _inner(transform)
        if name in _ON_TARGETS:
            return None
        option = {"Pad": "fill", "RandomCrop": "fill", "ToDtype": "dtype"}.get(name)
        if not option or not isinstance(by_class := getattr(transform, option), dict):
            return transform
        classes = (it for it in by_class if isinstance(it, type))
        if isinstance(image, Image.Image) and any(issubclass(it, Image.Image) for it in classes):
            return transform  # which no op matches: the image's class varies with its file
        setattr(alone := copy.copy(transform), option, _by_class(by_class, type(image)))
        return None if name == "ToDtype" and alone.dtype is None else alone

    def effects(self, transform: Any, contents: frozenset[str]) -> TargetEffects:
        name, inner = _name(transform), _inner(transform)
        require(name and name not in _NOT_FOLLOWED and not is_altered(inner))
        if name in ("RandomApply", "RandomChoice"):
            for member in flatten_transforms(list(inner.transforms)):
                require(_name(member) not in (*_RESIZES, *_FLIPS, *_CUTS))
                self.effects(member, contents)
        if name == "SanitizeBoundingBoxes":
            require(not callable(inner.labels_getter))  # which is the user's code
            return TargetEffects(after=functools.partial(self._sanitized, transform))
        if name == "ToPureTensor":
            return TargetEffects(after=functools.partial(_map, _pure))
        if name in _ON_TARGETS or (name == "ToDtype" and isinstance(inner.dtype, dict)):
            return TargetEffects(after=functools.partial(self._without_image, transform))
        if name in _RESIZES and MASKS in contents:
            require("exact" not in str(inner.interpolation).lower())
        # These clip boxes even where their window is the whole image.
        clip = functools.partial(_map, _clipped) if POINTS in contents else None
        if name == "RandomResizedCrop":
            return TargetEffects(before=clip)
        if name == "CenterCrop":
            require(POINTS not in contents)  # where it pads, it rounds their corner otherwise
            return TargetEffects(fill=0)
        if name == "Pad" or (name == "RandomCrop" and (inner.padding or inner.pad_if_needed)):
            fill = _by_class(inner.fill, tv_tensors.Mask) if MASKS in contents else None
            require(isinstance(fill, int | float | None))
            padded = name == "Pad" or any(inner.padding or ())
            return TargetEffects(after=clip if padded else None, fill=fill or 0)
        return TargetEffects()

    def with_window(self, transform: Any, window: ImageWindow) -> Any:
        name, inner = _name(transform), _inner(transform)
        forced, (top, left), (height, width) = copy.copy(inner), window.corner, window.size

        def make_params(inputs: list[Any]) -> dict[str, Any]:
            drawn = inner.make_params(inputs)
            if "size" in drawn:
                return {"size": list(window.output_size)}
            if "top" not in drawn:
                return dict(drawn)
            added_left, added_top, *_ = drawn.get("padding", (0, 0))
            corner = {"top": top + added_top, "left": left + added_left}
            return dict(drawn) | corner | {"height": height, "width": width}

        forced.make_params = make_params
        if name in _FLIPS:
            forced.p = float(window.flipped_axis is not None)
        return _with_inner(transform, forced)

    def only_converts(self, transform: Any) -> bool:
        return _name(transform) in ("ToDtype", "ToPureTensor", "Normalize", "RandomErasing")
