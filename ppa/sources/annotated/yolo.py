"""The `yolo` source: images, each with a text file of its objects in Ultralytics' format."""

import array
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError, InputError
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline.sources import Yolo
from ppa.sources.annotated.image_headers import (
    Size,
    coded_size,
    orientation_of,
    require_same_turn,
    turned_size,
)
from ppa.sources.annotated.layout import read_annotation_text
from ppa.sources.annotated.objects import (
    BACKGROUND,
    MAX_CLASSES,
    ObjectReader,
    OutlineList,
    object_listing,
    object_rows,
    require_mirrored,
)
from ppa.sources.annotated.yolo_layout import YoloFiles, find_yolo_files
from ppa.sources.catalog import SampleCatalog
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.locations import storage_path
from ppa.units import format_count

_MARGIN = 0.05
"""How far a coordinate may lie outside the image, as a share of its side. Tools round outwards."""
_VISIBLE = 2  # COCO's number for it


@dataclass(frozen=True)
class YoloReader(ObjectReader):
    """Gives each image's objects in pixels, by the size in the header of the image's file."""

    source: Yolo

    def image_size(self, position: int, image: EncodedBytes) -> Size:
        decoder, frame = self.decoder, self.source.exif
        limit = decoder.max_pixels if decoder else None
        size, orientation = coded_size(image, limit), orientation_of(image, limit)
        if decoder and orientation != 1:
            require_same_turn(image, decoder, frame)
        return turned_size(size, orientation) if frame == "apply" else size

    def segmentation(self, outline: bytes, size: Size) -> Any:
        return [(np.frombuffer(outline).reshape(-1, 2) * size[::-1]).ravel()] if outline else None

    def completed(self, values: dict[str, Any], position: int, size: Size) -> dict[str, Any]:
        height, width = size
        values["boxes"] *= np.array([width, height] * 2, np.float32)
        values["keypoints"] *= np.array([width, height, 1], np.float32)
        return values


class _LabelParser:
    """Collects the objects of label files in arrays, with coordinates from 0 to 1."""

    def __init__(self, source: Yolo, classes: int | None, skeleton: Sequence[int] | None) -> None:
        self._source, self._classes, self._skeleton = source, classes, skeleton
        self.numbers, self.points = array.array("d"), array.array("d")
        """For each object: its class and corners; its keypoints as they are written."""
        self.outlines, self.starts, self.polygons = OutlineList(), [0], 0

    def add_file(self, path: str | None, text: str) -> None:
        for number, line in enumerate(text.splitlines(), 1):
            try:
                if words := line.split():
                    self._add_object(words)
            except BadValueError as error:
                raise InputError(f"{path}:{number}: {error}.") from None
        self.starts.append(len(self.numbers) // 5)

    def _add_object(self, words: list[str]) -> None:
        try:
            label, *numbers = map(float, words)
        except ValueError:
            raise BadValueError(
                f"{' '.join(words)!r:.60} is not numbers with spaces between. Write a class's "
                "number and then the coordinates, with decimal points"
            ) from None
        if not (label.is_integer() and 0 <= label < (self._classes or MAX_CLASSES)):
            known = f"the dataset names 0 to {self._classes - 1}" if self._classes else "no class"
            raise BadValueError(f"the class is {words[0]}, but {known}. Correct one of them")
        self._check_count(len(numbers))
        is_polygon = not self._skeleton and len(numbers) > 4
        coordinates = numbers if is_polygon else numbers[:4]
        extremes = min(coordinates), max(coordinates), sum(numbers) * 0  # the last finds a NaN
        if not all(-_MARGIN <= it <= 1 + _MARGIN for it in extremes):
            raise BadValueError(
                "a coordinate is not from 0 to 1. Divide them by the image's width and height"
            )
        if is_polygon:
            xs, ys = numbers[::2], numbers[1::2]
            self.numbers.fromlist([label, min(xs), min(ys), max(xs), max(ys)])
        else:
            x, y, w, h = coordinates
            self.numbers.fromlist([label, x - w / 2, y - h / 2, x + w / 2, y + h / 2])
        self.polygons += is_polygon
        self.points.fromlist(numbers[4:] if self._source.keypoints else [])
        is_mask = is_polygon and self._source.masks
        self.outlines.append(array.array("d", numbers).tobytes() if is_mask else b"")

    def _check_count(self, count: int) -> None:
        if self._skeleton:
            if count != (wanted := 4 + self._skeleton[0] * self._skeleton[1]):
                raise BadValueError(
                    f"it has {count} numbers after the class, where a box and the keypoints of "
                    f"kpt_shape are {wanted}. Correct one of them"
                )
        elif count < 4 or count % 2:
            raise BadValueError(
                f"it has {count} numbers after the class, where a box has 4, and a polygon 2 for "
                "each corner. Correct it, or for keypoints, give kpt_shape in data.yaml"
            )

    def keypoints(self) -> NDArray[np.float64]:
        """Objects × points × 3. Without visibilities, a point at 0, 0 or below is not labelled."""
        if not (self._source.keypoints and self._skeleton):
            return np.zeros((1, 0, 3))
        points = np.frombuffer(self.points).reshape(-1, *self._skeleton).copy()
        if points.shape[2] == 2:
            labelled = (points >= 0).all(axis=2) & points.any(axis=2)
            points = np.dstack([points, labelled * _VISIBLE])
        points[points[..., 2] <= 0] = 0
        return points


def _skeleton(source: Yolo, files: YoloFiles) -> list[int] | None:
    """The dataset's `kpt_shape`: how many keypoints an object has, and how many numbers each."""
    settings = files.settings
    if not settings or not (shape := settings.numbers("kpt_shape")):
        if source.keypoints:
            raise InputError(f"{source.path} has no data.yaml with a kpt_shape, as in [17, 3].")
        return None
    if shape[1:] not in ([2], [3]):
        raise InputError(f"{settings.path}: kpt_shape must be as in [17, 3] or [17, 2].")
    if source.keypoints:
        require_mirrored(source, settings.path, shape[0], settings.numbers("flip_idx"))
    return shape


def list_yolo(source: Yolo, decoder: DecodeImage | None, endings: Sequence[str]) -> SourceListing:
    """List a `yolo` source, whose images have these endings, and which `decoder` is to decode."""
    files = find_yolo_files(source.path, source.split, endings)
    paths, labels = map(list, zip(*sorted(files.labels.items()), strict=True))
    parser = _LabelParser(source, len(files.names or ()), _skeleton(source, files))
    texts = storage_path(source.path).map_reads(
        lambda path: read_annotation_text(path) if path else "", labels, large=False
    )
    for path, text in zip(labels, texts, strict=True):
        parser.add_file(path, text)
    numbers, points = np.frombuffer(parser.numbers).reshape(-1, 5), parser.keypoints()
    if source.masks and len(numbers) and not parser.polygons:
        raise InputError(f"{source.path} has no polygons. Leave masks out of the source.")
    objects = object_rows(len(numbers), points.shape[1])
    objects["labels"], objects["boxes"] = numbers[:, 0] + 1, numbers[:, 1:].clip(0, 1)
    objects["keypoints"] = points
    objects["kept"] = kept = (objects["boxes"][:, 2:] > objects["boxes"][:, :2]).all(axis=1)
    starts, notes = np.array(parser.starts), []
    if not kept.all():
        example = labels[np.searchsorted(starts, kept.argmin(), "right") - 1]
        flat = format_count((~kept).sum(), "object")
        notes.append(f"Left out {flat} whose box has no area inside its image, as in {example}.")
    names = files.names or map(str, range(objects["labels"].max(initial=0)))
    root = os.path.commonprefix([paths[0], paths[-1]]).rpartition("/")[0]  # noqa: RUF071 (for URLs)
    keys = (path[len(root) + 1 :] for path in paths)
    catalog = SampleCatalog.of(keys, None, [BACKGROUND, *names])
    images = FileField(source.field, root, catalog.keys).listed()
    reader = YoloReader(decoder, source, starts, objects, parser.outlines.to_array())
    watched = [*filter(None, labels), *files.others]
    return object_listing(catalog, images, reader, watched, tuple(notes))
