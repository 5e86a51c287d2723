"""The ops on objects' boxes and keypoints, and the stage that batches them for detection."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ppa.errors import BadValueError
from ppa.ops.image_options import Flag
from ppa.pipeline.definitions import NonEmptyStr, number_between
from ppa.pipeline.fields import FieldType, as_array, coerce, describe
from ppa.pipeline.kinds import BatchMap, Draws, Map, ObjectFilter, SampleList
from ppa.pipeline.objects import Boxes, Floats, Kept, Keypoints, ObjectValues

_AtLeastZero = Annotated[float, number_between(0), Field(description="a number, 0 or more")]


class DecodeBoxes(Map):
    """Makes `Boxes` of lists or arrays of four numbers each, as from a table's column."""

    key = "decode_boxes"
    work = "decode"

    field: NonEmptyStr = Field("boxes", description="a field's name")
    image: NonEmptyStr | None = Field(None, description="a field's name")
    """The field that they follow. By default, the source's."""
    format: Literal["xyxy", "xywh", "cxcywh"]
    per_box: tuple[NonEmptyStr, ...] = Field(description="a list of fields, such as [labels]")
    """The fields with a value for each box, which goes when the box does."""
    keep_empty: Flag = False
    """Keeps an object that an op has cut off, as torchvision does until it is sanitised."""

    def output(self, value: FieldType) -> FieldType:
        return Boxes(image=self.image, keeps_empty=self.keep_empty)

    def declares(self, default: str) -> Mapping[str, FieldType]:
        return dict.fromkeys(self.per_box, ObjectValues(image=self.image or default))

    def apply(self, value: Any, draws: Draws) -> Floats:
        boxes: Floats = coerce(value, [Boxes]).copy()
        if self.format == "cxcywh":
            boxes[:, :2] -= boxes[:, 2:] / 2
        if self.format != "xyxy":
            boxes[:, 2:] += boxes[:, :2]
        for row in np.flatnonzero(
            ~np.isfinite(boxes).all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)
        ):
            raise BadValueError(f"{np.asarray(value)[row].tolist()} is no box as {self.format}")
        return boxes


class DecodeKeypoints(Map):
    """Makes `Keypoints` of each object's numbers: x and y, or those and a visibility."""

    key = "decode_keypoints"
    work = "decode"

    field: NonEmptyStr = Field("keypoints", description="a field's name")
    image: NonEmptyStr | None = Field(None, description="a field's name")
    """The field that they follow. By default, the source's."""
    mirrored: tuple[Annotated[int, number_between(0)], ...] = Field(
        min_length=1, description="for each point, the number of the one that it is in a mirror"
    )

    @model_validator(mode="after")
    def _swaps_pairs(self) -> Self:
        order = dict(enumerate(self.mirrored))
        if any(order.get(other) != point for point, other in order.items()):
            raise ValueError(
                "mirrored must swap pairs of points, counted from 0, as [0, 2, 1] does"
            )
        return self

    def output(self, value: FieldType) -> FieldType:
        return Keypoints((None, len(self.mirrored), 3), image=self.image, mirrored=self.mirrored)

    def apply(self, value: Any, draws: Draws) -> Floats:
        given, count = as_array(value), len(self.mirrored)
        if given is not None and given.ndim and not len(given):
            return np.empty((0, count, 3), np.float32)
        shapes = ((count, 2), (count, 3), (2 * count,), (3 * count,))
        if given is None or given.dtype.kind not in "iuf" or given.shape[1:] not in shapes:
            raise BadValueError(
                f"it needs {count} points for each object, but got "
                f"{describe(value if given is None else given)}"
            )
        given = given.reshape(len(given), count, -1)
        points = np.full((len(given), count, 3), 2, np.float32)  # COCO's number for "visible"
        points[..., : given.shape[2]] = given
        return points


class DropSmallBoxes(ObjectFilter):
    """Drops each object whose box is too small, with its label, mask and keypoints."""

    key = "drop_small_boxes"

    min_size: _AtLeastZero = 1.0
    """Of the width and of the height, in pixels."""
    min_area: _AtLeastZero = 1.0

    def keep(self, boxes: Floats, draws: Draws) -> Kept:
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        large: Kept = (np.minimum(widths, heights) >= self.min_size) & (
            widths * heights >= self.min_area
        )
        return large


class DetectionTargets(BatchMap):
    """Batches samples as torchvision's detection models take them, with no padding.

    The images come as a list, and all other fields as `targets`, a list of a dict for each image.
    """

    key = "detection_targets"
    takes_lists = True

    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        if "targets" in batch:
            raise BadValueError('the samples have a field "targets" already')
        images = SampleList(batch[str(self.field)])
        others = {name: batch.pop(name) for name in list(batch) if name != self.field}
        targets = ({name: it[row] for name, it in others.items()} for row in range(len(images)))
        return {str(self.field): images, "targets": SampleList(targets)}
