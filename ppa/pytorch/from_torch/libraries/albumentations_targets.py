"""What albumentations' `Compose` and its transforms do to masks, boxes and keypoints.

Between stages, boxes and keypoints stay in the form that `Compose` gives its transforms. It keeps
what undoes that form in its processors. Here the target keeps what they were given instead, so
that any process, and a store, can take a sample on.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.pipeline.fields import ImageWindow
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.libraries.albumentations_transforms import SEQUENCES, class_name
from ppa.pytorch.from_torch.libraries.swaps import require
from ppa.pytorch.from_torch.targets import (
    MASKS,
    POINTS,
    Size,
    TargetEffects,
    TargetRules,
    moved_masks,
    real_moves,
    refuse_unusual,
)
from ppa.pytorch.item_structure import ItemPath, map_leaves, value_at

_OPENCV_NEAREST = _OPENCV_CONSTANT = 0
_OTHER_IMAGES = ("image", "images", "volume", "volumes", "mask3d", "masks3d")
_MASK_DTYPES = ("uint8", "uint16", "int16", "int32", "float32", "float64")
"""Not int64, which some of OpenCV's functions make int32."""
_READ_ENCODED_LABELS = ("ConstrainedCoarseDropout", "Mosaic")


def _blank(size: Size) -> np.ndarray:
    """An image that has a size and takes no memory."""
    return np.broadcast_to(np.uint8(0), (*size, 3))


def _size_of(image: Any) -> Size:
    height, width = image.shape[:2] if isinstance(image, np.ndarray) else image.shape[-2:]
    return height, width


def _all_inside(transforms: Any) -> list[Any]:
    return [it for one in transforms for it in (one, *_all_inside(getattr(one, "transforms", ())))]


def _moves_targets(transform: Any) -> bool:
    return any(hasattr(it, "apply_to_mask") for it in _all_inside([transform]))


def _moved_mask(mask: np.ndarray, axis: int, moves: Sequence[ImageWindow], fill: float) -> Any:
    """`axis` is the mask's height, which its width and any channels follow."""
    own, last = (axis, axis + 1), (-2, -1)
    moved = moved_masks(np.moveaxis(mask, own, last), moves, fill, "opencv")
    return np.ascontiguousarray(np.moveaxis(moved, last, own))


def _moved_points(points: np.ndarray, are_boxes: bool, move: ImageWindow) -> Any:
    from albumentations.augmentations.crops import functional as crops
    from albumentations.augmentations.geometric import functional as geometric
    from albumentations.core import bbox_utils

    (top, left), (height, width), size = move.corner, move.size, move.image_size
    if move.flipped_axis is not None and are_boxes:
        return (geometric.bboxes_vflip, geometric.bboxes_hflip)[move.flipped_axis](points)
    if move.flipped_axis is not None:
        flip = (geometric.keypoints_vflip, geometric.keypoints_hflip)[move.flipped_axis]
        return flip(points, size[move.flipped_axis])
    if height > size[0] or width > size[1]:
        padding = -top, height - size[0] + top, -left, width - size[1] + left, _OPENCV_CONSTANT
        if not are_boxes:
            return geometric.pad_keypoints(points, *padding, size)
        padded = geometric.pad_bboxes(bbox_utils.denormalize_bboxes(points, size), *padding, size)
        return bbox_utils.normalize_bboxes(padded, move.size)
    corners = left, top, left + width, top + height
    if are_boxes:  # which are fractions of the image, so that no resize changes them
        return points if move.size == size else crops.crop_bboxes_by_coords(points, corners, size)
    if move.size != size:
        points = crops.crop_keypoints_by_coords(points, corners)
    rows, columns = move.output_size
    is_resized = move.output_size != move.size
    return (
        geometric.keypoints_scale(points, columns / width, rows / height) if is_resized else points
    )


@dataclass(frozen=True, eq=False)
class AlbumentationsRules(TargetRules):
    """albumentations': the target has the `values` by keyword, the image's `size`, and `given`."""

    keywords: tuple[str, ...]
    """Those that the dataset passes after `image`."""
    roles: dict[str, str]
    """By keyword, which of albumentations' targets it is, such as "mask"."""
    processors: tuple[tuple[type, Any], ...]
    """The class and the parameters of each, for boxes and for keypoints."""
    checks_shapes: bool
    nested: tuple[Any, tuple[ItemPath, ...]] | None
    """As `TransformSite.nested`."""

    def _new_processors(self) -> list[Any]:
        return [kind(params, self.roles) for kind, params in self.processors]

    def _preprocessed(self, values: dict[str, Any], size: Size) -> tuple[dict[str, Any], list[Any]]:
        data, processors = copy.deepcopy(values) | {"image": _blank(size)}, self._new_processors()
        for processor in processors:
            processor.ensure_data_valid(data)
        for processor in processors:
            processor.preprocess(data)
        del data["image"]
        return data, processors

    def _mask_axes(self) -> dict[str, int]:
        axes = {"mask": 0, "masks": 1}
        return {name: axes[role] for name, role in self.roles.items() if role in axes}

    def pack(self, image: Any, *values: Any) -> Any:
        if self.nested:
            remaining = iter((image, *values))
            _, *others = map_leaves(lambda _: next(remaining), self.nested[0])
            values = tuple(others)
        given, size = dict(zip(self.keywords, values, strict=True)), _size_of(image)
        masks = {name: given.pop(name) for name in self._mask_axes()}
        for name, axis in self._mask_axes().items() if self.checks_shapes else ():
            first = masks[name][:1] if axis and masks[name] is not None else [masks[name]]
            if any(it is not None and it.shape[:2] != size for it in first):
                raise ValueError(f"{name} does not have the image's height and width")
        was_list = isinstance(masks.get("masks"), list | tuple)
        if was_list and masks["masks"]:
            masks["masks"] = np.stack(masks["masks"])
        made = self._preprocessed(given, size)[0] | masks
        return {"values": made, "size": size, "given": (given, size, was_list)}

    def unpack(self, target: Any) -> Any:
        given, size, was_list = target["given"]
        data = target["values"] | {"image": _blank(target["size"])}
        for processor in self._preprocessed(given, size)[1]:
            processor.postprocess(data)
        if was_list:
            data["masks"] = list(data["masks"])
        values = [data[name] for name in self.keywords]
        if self.nested:
            values = [value_at((None, *values), path) for path in self.nested[1][1:]]
        return unchanged(*values)

    def _filtered(self, target: Any) -> Any:
        """Without the boxes and keypoints that `Compose` drops after each transform."""
        values, shape = (
            dict(target["values"]),
            dict(zip(("height", "width"), target["size"], strict=True)),
        )
        for processor in self._new_processors():
            for name in processor.data_fields if processor.params.check_each_transform else ():
                if name in values:
                    values[name] = processor.filter(values[name], shape)
        return target | {"values": values}

    def call(self, transform: Any, image: Any, target: Any) -> tuple[Any, Any]:
        values = dict(transform(image=image, **target["values"]))
        image = values.pop("image")
        return image, self._filtered(target | {"values": values, "size": _size_of(image)})

    def _with_tensors(self, transform: Any, target: Any) -> Any:
        values = transform(image=np.zeros((1, 1, 3), np.uint8), **target["values"])
        del values["image"]
        return self._filtered(target | {"values": values})

    def contents(self, target: Any) -> frozenset[str] | None:
        masks = [target["values"][name] for name in self._mask_axes()]
        arrays = (it for it in masks if it is not None and len(it))
        if any(str(getattr(it, "dtype", "")) not in _MASK_DTYPES for it in arrays):
            return None
        return frozenset([MASKS] * bool(masks) + [POINTS] * bool(self.processors))

    def follow(self, target: Any, windows: Sequence[ImageWindow], fill: float) -> Any:
        values, moves = dict(target["values"]), real_moves(windows)
        for name, axis in self._mask_axes().items():
            if not isinstance(mask := values[name], np.ndarray):
                continue
            if mask.shape[axis : axis + 2] != windows[0].image_size:
                refuse_unusual("a mask that is not of its image's size")
            values[name] = _moved_mask(mask, axis, moves, fill) if moves else mask
        for name, role in self.roles.items():
            for move in moves if role in ("bboxes", "keypoints") else ():
                values[name] = _moved_points(values[name], role == "bboxes", move)
        return target | {"values": values, "size": windows[-1].output_size}

    def on_image(self, transform: Any, image: Any) -> Any:
        return Keyworded(transform, ("image",))

    def members(self, transform: Any) -> list[Any]:
        inner = transform.transforms if class_name(transform) in SEQUENCES else ()
        return [leaf for it in inner for leaf in self.members(it) or [it]]

    def effects(self, transform: Any, contents: frozenset[str]) -> TargetEffects:
        name, fill = class_name(transform), None
        if name == "ToTensorV2":
            return TargetEffects(after=functools.partial(self._with_tensors, transform))
        if name == "OneOf":  # a single op's window is all that is checked
            require(not _moves_targets(transform))
        for member in self.members(transform):
            # Between the ops of one stage, no box is dropped and the masks' fill can't change.
            require(self.effects(member, contents).fill is None)
            is_flip = class_name(member).endswith("Flip")
            require(POINTS not in contents or is_flip or not _moves_targets(member))
        if MASKS in contents and name not in SEQUENCES:
            require(getattr(transform, "mask_interpolation", _OPENCV_NEAREST) == _OPENCV_NEAREST)
        if name == "Pad":  # a mirrored border gets mirrored boxes too
            require(POINTS not in contents or transform.border_mode == _OPENCV_CONSTANT)
            require(isinstance(fill := transform.fill_mask, int | float))
        filters = any(params.check_each_transform for _, params in self.processors)
        return TargetEffects(after=self._filtered if filters else None, fill=fill)

    def with_window(self, transform: Any, window: ImageWindow) -> Any:
        forced, (top, left), (height, width) = copy.copy(transform), window.corner, window.size
        name = class_name(transform)
        forced.p = float(window.flipped_axis is not None or not name.endswith("Flip"))
        if name.endswith("Crop"):
            drawn = {"crop_coords": (left, top, left + width, top + height), "pad_params": None}
            forced.get_params_dependent_on_data = lambda params, data: drawn
        return forced


def split(
    compose: Any, keywords: Sequence[str], nested: tuple[Any, tuple[ItemPath, ...]] | None
) -> tuple[AlbumentationsRules, list[Any]] | None:
    """The rules and the single transforms of a `Compose` that is called with these keywords."""
    if class_name(compose) != "Compose" or compose.save_applied_params:
        return None
    if compose.p < 1 and compose.processors:  # skipped, it gives boxes back in the caller's form
        return None
    roles = {name: compose.additional_targets.get(name, name) for name in keywords[1:]}
    if keywords[0] != "image" or set(roles.values()) & set(_OTHER_IMAGES):
        return None
    if any(type(it).__name__ in _READ_ENCODED_LABELS for it in _all_inside(compose.transforms)):
        return None
    if {"bboxes", "keypoints"} & set(roles.values()) - set(compose.processors):
        return None
    processors = tuple((type(it), it.params) for it in compose.processors.values())
    rules = AlbumentationsRules(
        tuple(keywords[1:]), roles, processors, compose.is_check_shapes, nested
    )
    return rules, [compose] if compose.p < 1 else flatten_transforms(list(compose.transforms))
