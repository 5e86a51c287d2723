"""The field types that have a row for each object in an image, and how they follow that image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError
from ppa.pipeline.fields import Annotation, ImageMove, ImageWarp, ImageWindow, as_array, coerce

Floats = NDArray[np.float32]
Kept = NDArray[np.bool_]
"""For each object, whether it stays."""


@dataclass(frozen=True)
class ObjectField(Annotation):
    """An annotation with a row for each object. All of an image's lose a row when its box goes."""

    is_sequence = True


@dataclass(frozen=True)
class ObjectValues(ObjectField):
    """A value for each object that geometry does not change, such as its label."""

    description = "a value for each object"

    shape: tuple[int | None, ...] = (None,)

    @classmethod
    def convert(cls, value: Any) -> Any:
        array = as_array(value)
        if array is not None and array.ndim and array.dtype.kind in "biuf":
            return array.astype(np.int64) if isinstance(value, list) and not value else array
        return list(value) if isinstance(value, list | tuple) else None

    @property
    def padding(self) -> int:
        return -1

    def move(self, value: Any, window: ImageWindow) -> Any:
        return value

    def warp(self, value: Any, warp: ImageWarp) -> Any:
        return value


def _moved_points(points: NDArray[Any], move: ImageMove) -> NDArray[np.float64]:
    """Where points go, whose last axis is x and y. An image's corner is at 0, 0."""
    if isinstance(move, ImageWarp):
        forwards = np.linalg.pinv(np.reshape((*move.matrix, 1), (3, 3)))
        projected = points @ forwards[:, :2].T + forwards[:, 2]
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num(projected[..., :2] / projected[..., 2:]))
    (top, left), (height, width), (rows, columns) = move.corner, move.size, move.output_size
    moved: NDArray[np.float64] = (points - (left, top)) * (columns / width, rows / height)
    if move.flipped_axis is not None:
        axis = 1 - move.flipped_axis
        moved[..., axis] = (columns, rows)[axis] - moved[..., axis]
    return moved


@dataclass(frozen=True)
class Boxes(ObjectField):
    """A bounding box for each object: left, top, right and bottom, in pixels.

    Every geometric op clips them to the image.
    """

    description, made_by, dtype, ndim = "boxes", "decode_boxes", "float32", 2

    shape: tuple[int | None, ...] = (None, 4)
    keeps_empty: bool = False
    """Whether an object stays when nothing is left of its box."""

    @classmethod
    def convert(cls, value: Any) -> Any:
        array = as_array(value)
        boxes = super().convert(array if array is None or array.size else np.empty((0, 4)))
        return boxes if boxes is not None and boxes.shape[1] == 4 else None

    def move(self, value: Floats, window: ImageWindow) -> Floats:
        corners = _moved_points(value.reshape(-1, 2, 2), window)
        corners.sort(axis=1)  # a flip swaps two sides
        return _clipped(corners, window.output_size)

    def warp(self, value: Floats, warp: ImageWarp) -> Floats:
        """The smallest upright boxes around the warped ones."""
        corners = _moved_points(value[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2), warp)
        return _clipped(np.stack([corners.min(1), corners.max(1)], axis=1), warp.output_size)


def _clipped(corners: NDArray[np.float64], size: tuple[int, int]) -> Floats:
    inside = np.minimum(np.maximum(corners, 0), size[::-1])
    return np.asarray(inside, np.float32).reshape(-1, 4)


@dataclass(frozen=True)
class Keypoints(ObjectField):
    """Points on each object: objects × points × (x, y, visibility), as COCO has them.

    A point that is not labelled, or that has left the image, is 0, 0, 0.
    """

    description, made_by, dtype, ndim = "keypoints", "decode_keypoints", "float32", 3

    shape: tuple[int | None, ...] = (None, None, 3)
    mirrored: tuple[int, ...] = ()
    """For each point, the one that takes its place in a mirror image, as a right eye a left's."""

    @classmethod
    def convert(cls, value: Any) -> Any:
        points = super().convert(value)
        return points if points is not None and points.shape[2] == 3 else None

    @property
    def ragged_axes(self) -> list[int]:
        return [0]

    def move(self, value: Floats, window: ImageWindow) -> Floats:
        if self.mirrored and value.shape[1] != len(self.mirrored):
            raise BadValueError(
                f"an object has {value.shape[1]} keypoints, but their order in a mirror image is "
                f"given for {len(self.mirrored)}"
            )
        swaps = self.mirrored and window.flipped_axis is not None
        return self._moved(value.take(self.mirrored, axis=1) if swaps else value, window)

    def warp(self, value: Floats, warp: ImageWarp) -> Floats:
        return self._moved(value, warp)

    def _moved(self, value: Floats, move: ImageMove) -> Floats:
        moved = value.copy()
        moved[..., :2] = points = _moved_points(value[..., :2], move)
        outside = ((points < 0) | (points > move.output_size[::-1])).any(axis=2)
        moved[outside | (value[..., 2] <= 0)] = 0
        return moved


def keep_objects(values: Mapping[str, Any], kept: Kept) -> dict[str, Any]:
    """The rows of the objects that stay, in each of these fields."""
    for name, value in values.items():
        if len(value) != len(kept):
            raise BadValueError(f"it has {len(kept)} boxes, but {len(value)} rows in {name}")
    if kept.all():
        return dict(values)
    places = np.flatnonzero(kept)
    return {
        name: [value[place] for place in places] if isinstance(value, list) else value[places]
        for name, value in values.items()
    }


def follow_image(
    values: Mapping[str, Any], types: Mapping[str, Annotation], moves: Sequence[ImageMove]
) -> dict[str, Any]:
    """One image's annotations after these moves, without the objects whose boxes have vanished."""
    made = {name: coerce(values[name], [type(kind)]) for name, kind in types.items()}
    for name, kind in types.items():
        if isinstance(kind, Boxes):
            kept = np.ones(len(made[name]), np.bool_)
            for move in moves:
                made[name] = boxes = kind.follow(made[name], [move])
                if not kind.keeps_empty:
                    kept &= (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
            rows = {it: made[it] for it in types if isinstance(types[it], ObjectField)}
            made |= keep_objects(rows, kept)
    others = (it for it in types.items() if not isinstance(it[1], Boxes))
    return made | {name: kind.follow(made[name], moves) for name, kind in others}
