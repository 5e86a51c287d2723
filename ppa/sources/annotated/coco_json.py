"""Parsing a COCO JSON file into arrays, with no Python object kept for an annotation."""

import array
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ppa.errors import InputError
from ppa.sources.annotated.layout import read_annotation_text
from ppa.sources.annotated.objects import OutlineList

ImageId = int | str

_COLUMNS = ("x", "y", "width", "height", "area", "iscrowd", "category", "keypoint_numbers")
_POLYGONS, _RUNS = b"P", b"R"
_CROWD = {None: 0, 0: 0, 1: 1, "0": 0, "1": 1}


class _Row(int):
    """What stands for an annotation in the parsed document: its row in the arrays."""

    __slots__ = ()


def plain_id(value: object) -> ImageId:
    """An image's id, which is the same whether it was saved as 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    whole = (text := str(value)).removesuffix(".0")
    return (
        int(whole) if whole.isdecimal() and len(whole) < 19 and str(int(whole)) == whole else text
    )


def _packed_outline(segmentation: Any) -> bytes:
    """Polygons as doubles, each after its length, or run lengths as JSON. Empty if it has none."""
    if not segmentation:
        return b""
    if isinstance(segmentation, dict):
        return _RUNS + json.dumps([segmentation["size"], segmentation["counts"]]).encode()
    numbers = array.array("d")
    for polygon in segmentation if isinstance(segmentation[0], list) else [segmentation]:
        numbers.append(len(polygon))
        numbers.fromlist(polygon)
    return _POLYGONS + numbers.tobytes()


def unpacked_outline(outline: bytes) -> Any:
    """The segmentation that `CocoDocument.outlines` holds as these bytes, or None."""
    if outline[:1] == _RUNS:
        return dict(zip(("size", "counts"), json.loads(outline[1:]), strict=True))
    numbers, polygons = np.frombuffer(outline[1:], np.float64), []
    while len(numbers):
        polygons.append(numbers[1 : (end := int(numbers[0]) + 1)])
        numbers = numbers[end:]
    return polygons or None


class _AnnotationCollector:
    """A JSON `object_hook` that moves each annotation into arrays as soon as it is parsed.

    On COCO's training set, that takes under a third of the memory of `json.load` or of DuckDB.
    """

    def __init__(self, path: str, masks: bool, keypoints: bool) -> None:
        self._path, self._masks, self._keypoints = path, masks, keypoints
        self.numbers, self.points = array.array("d"), array.array("f")
        self.ids, self.image_ids, self.outlines = list[Any](), list[ImageId](), OutlineList()

    def __call__(self, entry: dict[str, Any]) -> object:
        if "category_id" not in entry or "image_id" not in entry:
            return entry
        key = "bbox"
        try:
            x, y, width, height = map(float, entry.get(key) or [math.nan] * 4)
            area = width * height if entry.get(key := "area") is None else float(entry[key])
            crowd = _CROWD[entry.get(key := "iscrowd")]
            category = float(entry[key := "category_id"])
            points = (self._keypoints and entry.get(key := "keypoints")) or []
            self.points.fromlist(points)
            key = "segmentation"
            self.outlines.append(_packed_outline(entry.get(key)) if self._masks else b"")
        except (TypeError, ValueError, LookupError, OverflowError):
            raise InputError(
                f'{self._path}: annotation {entry.get("id", "without an id")} has the "{key}" '
                f"{json.dumps(entry[key]):.80}, which COCO's format does not allow. Correct it."
            ) from None
        self.numbers.fromlist([x, y, width, height, area, crowd, category, len(points)])
        self.ids.append(entry.get("id", "without an id"))
        self.image_ids.append(plain_id(entry["image_id"]))
        return _Row(len(self.ids) - 1)


@dataclass(frozen=True)
class CocoDocument:
    """A COCO file's images and categories as they are written, and its annotations as columns."""

    path: str
    images: list[Any]
    categories: list[Any]
    ids: list[Any]
    image_ids: list[ImageId]
    numbers: NDArray[np.void]
    """The `_COLUMNS` of each annotation."""
    points: NDArray[np.float32]
    """The numbers of all keypoints, one annotation's after the other's."""
    outlines: pa.Array

    def refuse(self, wrong: Any, fault: str) -> None:
        """Raise for the first annotation that is `wrong`. `fault` may name columns in braces."""
        for row in np.flatnonzero(wrong)[:1].tolist():
            values = dict(zip(_COLUMNS, self.numbers[row].tolist(), strict=True))
            others = f" So do {count - 1:,} more." if (count := int(wrong.sum())) > 1 else ""
            said = fault.format(image=self.image_ids[row], **values)
            raise InputError(f"{self.path}: annotation {self.ids[row]} {said}{others}")


def read_coco(path: str, masks: bool, keypoints: bool) -> CocoDocument:
    """Parse the file. Its segmentations and keypoints are kept only if they are wanted."""
    found = _AnnotationCollector(path, masks, keypoints)
    try:
        document = json.loads(read_annotation_text(path), object_hook=found)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it.") from None
    parts = {"annotations": [], **document} if isinstance(document, dict) else {}
    for key in ("images", "categories", "annotations"):
        if not isinstance(parts.get(key), list):
            raise InputError(f'{path} has no list of "{key}", so it is no COCO file of objects.')
    for entry in parts["annotations"]:
        if type(entry) is not _Row:
            raise InputError(
                f"{path}: the annotation {json.dumps(entry):.80} has no image_id or no "
                "category_id. Correct it, or name a file of instances or keypoints."
            )
    if len(parts["annotations"]) < len(found.ids):
        raise InputError(f'{path} has annotations outside its list "annotations". Move them there.')
    return CocoDocument(
        path,
        parts["images"],
        parts["categories"],
        found.ids,
        found.image_ids,
        np.frombuffer(found.numbers, [(name, "f8") for name in _COLUMNS]),
        np.frombuffer(found.points, np.float32),
        found.outlines.to_array(),
    )
