"""An image's object masks in compact form, and the ops that paint them.

The compact form is JSON: the image's `size`, and for each object its `labels`, its `counts` as
COCO's compressed run lengths, and whether it is `kept`. One that is not, such as a crowd, has no
box in the sample, and is painted only into a class mask.
"""

import functools
import json
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError, SpecError, import_extra
from ppa.ops.kernels.run_lengths import paint_runs
from ppa.ops.mask import InstanceMasks, Mask
from ppa.pipeline.definitions import NonEmptyStr, number_between
from ppa.pipeline.fields import Annotation, Bytes, FieldType, as_array, describe
from ppa.pipeline.kinds import Draws, Map

_WRONG_TOTAL = "a mask's run lengths do not add up to the image's size"
_FARTHEST_SIDES = 10
"""How far outside its image a polygon may reach. pycocotools allocates by a polygon's length."""


@functools.cache
def _pycocotools() -> Any:
    return import_extra("pycocotools.mask", "coco")


def _run_lengths(segmentation: Any, size: tuple[int, int]) -> str:
    """Polygons or run lengths of either kind, as pycocotools' `annToRLE` compresses them."""
    if segmentation is None:
        raise BadValueError("an object has no segmentation")
    tools = _pycocotools()
    if isinstance(segmentation, dict):
        if segmentation["size"] != list(size):
            raise BadValueError(
                f"a mask's height and width are {segmentation['size']!r:.40}, but the image's are "
                f"{list(size)}"
            )
        if isinstance(counts := segmentation["counts"], str):
            return counts
        if not isinstance(counts, list) or not all(type(it) is int and it >= 0 for it in counts):
            raise BadValueError("a mask's counts are neither text nor a list of whole numbers")
        if sum(counts) != size[0] * size[1]:
            raise BadValueError(_WRONG_TOTAL)
        return str(tools.frPyObjects(segmentation, *size)["counts"], "ascii")
    for polygon in segmentation:
        if len(polygon) % 2 or not np.abs(polygon).max(initial=0) <= _FARTHEST_SIDES * max(size):
            raise BadValueError("a polygon is not pairs of coordinates in or near the image")
    # One of under three corners covers nothing, and pycocotools would take it for a box.
    polygons = [it for it in segmentation if len(it) > 4] or [[0.0] * 6]
    return str(tools.merge(tools.frPyObjects(polygons, *size))["counts"], "ascii")


def encode_masks(
    segmentations: Sequence[Any], size: tuple[int, int], labels: NDArray[Any], kept: NDArray[Any]
) -> bytes:
    """The compact form of one image's masks, from their segmentations as COCO spells them."""
    counts = [_run_lengths(segmentation, size) for segmentation in segmentations]
    masks = {"size": size, "labels": labels.tolist(), "kept": kept.tolist(), "counts": counts}
    return json.dumps(masks).encode()


def _parse(data: bytes | memoryview) -> tuple[tuple[int, int], list[tuple[int, bool, str]]]:
    """The size, and each object's label, whether it is kept, and its run lengths."""
    try:
        masks = json.loads(bytes(data))
        height, width = masks["size"]
        objects = zip(masks["labels"], masks["kept"], masks["counts"], strict=True)
        return (height, width), list(objects)
    except (ValueError, LookupError, TypeError):
        raise BadValueError("it is not the masks of a coco or yolo source") from None


def _paint(counts: str, out: NDArray[Any], value: int, overlap: int) -> None:
    if not paint_runs(np.frombuffer(counts.encode(), np.uint8), out, value, overlap):
        raise BadValueError(_WRONG_TOTAL)


class _MaskDecoder(Map):
    """The base of the ops that paint compact masks."""

    work = "decode"

    field: NonEmptyStr = Field("masks", description="a field's name")
    image: NonEmptyStr | None = Field(None, description="a field's name")
    """The field that the result follows. By default, the source's."""


class DecodeInstanceMasks(_MaskDecoder):
    """Paints a `coco` or `yolo` source's masks as `InstanceMasks`, with pycocotools' pixels.

    An array of objects × height × width is taken as it is, with 1 wherever it is not 0.
    """

    key = "decode_instance_masks"

    def output(self, value: FieldType) -> FieldType:
        if isinstance(value, Annotation):
            raise SpecError(f"{self.name} gets masks that are decoded already. Decode once.")
        return InstanceMasks(image=self.image)

    def apply(self, value: Any, draws: Draws) -> NDArray[np.uint8]:
        if Bytes.convert(value) is None:
            given = as_array(value)
            if given is None or given.ndim != 3 or given.dtype.kind not in "biu":
                raise BadValueError(
                    f"it needs whole numbers as objects × height × width, but got {describe(value)}"
                )
            return np.array(given != 0, np.uint8, order="C")
        size, objects = _parse(value)
        runs = [counts for _, kept, counts in objects if kept]
        masks = np.zeros((len(runs), *size), np.uint8)
        for counts, mask in zip(runs, masks, strict=True):
            _paint(counts, mask, 1, 1)
        return masks


class DecodeClassMask(_MaskDecoder):
    """Paints a `coco` or `yolo` source's masks into one `Mask` of their labels, crowds included.

    The background is 0. Where objects overlap it is `fill`, as in torchvision's reference.
    """

    key = "decode_class_mask"
    accepts = (Bytes,)

    fill: Annotated[int, number_between(-(2**31), 2**31 - 1)] = 255
    """Also the class of the pixels that padding adds. With 0, the later of two objects wins."""

    def output(self, value: FieldType) -> FieldType:
        return Mask((None, None), image=self.image, fill=self.fill)

    def apply(self, value: bytes | memoryview, draws: Draws) -> NDArray[Any]:
        size, objects = _parse(value)
        labels = [label for label, _, _ in objects]
        if self.fill and self.fill in labels:
            raise BadValueError(
                f"an object has the label {self.fill}, which is also the fill; give {self.name} "
                "another, such as fill: -100"
            )
        is_narrow = all(0 <= number <= 255 for number in (self.fill, *labels))
        mask = np.zeros(size, np.uint8 if is_narrow else np.int32)
        for label, _, counts in objects:
            _paint(counts, mask, label, self.fill or label)
        return mask
