"""Generating photo-like images with shapes on them, and the shapes' masks and COCO annotations.

Each function draws the shapes first, so those that are given equal generators agree.
"""

import io
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ppa.sources.demo import images

IMAGE_NAME = "images/{number:04d}"

_SIZES = ((640, 480), (640, 480), (640, 427), (480, 640), (500, 375))
_CLASSES = {"triangle": 3, "square": 4, "pentagon": 5, "disc": 32}
"""Each with its corners."""
COLOURS = ((0, 0, 0), (220, 60, 50), (50, 170, 70), (50, 90, 220), (230, 200, 40))
_MOST_SHAPES = 14


class _PaintedShape(NamedTuple):
    """One object of a generated image."""

    label: int
    corners: NDArray[np.float64]


def _layout(random: np.random.Generator) -> tuple[tuple[int, int], list[_PaintedShape]]:
    """An image's width and height, and its shapes from the back to the front."""
    size, shapes = _SIZES[random.integers(len(_SIZES))], []
    for _ in range(random.integers(_MOST_SHAPES + 1)):
        kind, radius = int(random.integers(len(_CLASSES))), random.uniform(12, 110)
        turns = np.linspace(0, 1, list(_CLASSES.values())[kind], endpoint=False) + random.random()
        around = radius * np.column_stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)])
        centre = random.uniform(radius, np.subtract(size, radius))
        shapes.append(_PaintedShape(kind + 1, (centre + around).round(2)))
    return size, shapes


def photo(random: np.random.Generator) -> bytes:
    size, shapes = _layout(random)
    picture = Image.fromarray(images.scene(random, size, noise=1).astype(np.uint8))
    draw = ImageDraw.Draw(picture, "RGBA")
    for label, corners in shapes:
        draw.polygon(corners.ravel().tolist(), fill=(*COLOURS[label], 200))
    return images.jpeg(np.asarray(picture, np.float32))


def class_mask(random: np.random.Generator) -> bytes:
    """A palette PNG, as Pascal VOC has them."""
    size, shapes = _layout(random)
    mask = Image.new("P", size)
    mask.putpalette([level for colour in COLOURS for level in colour])
    for label, corners in shapes:
        ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), fill=label)
    mask.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def coco_json(count: int) -> bytes:
    """The annotations of the photographs whose seeds are 0 up to `count`."""
    listed, annotations = [], list[dict[str, Any]]()
    for number in range(count):
        (width, height), shapes = _layout(np.random.default_rng(number))
        name = IMAGE_NAME.format(number=number) + ".jpg"
        listed.append({"id": number, "file_name": name, "width": width, "height": height})
        for label, corners in shapes:
            (x, y), low, high = corners.T, corners.min(axis=0), corners.max(axis=0)
            annotation = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": label,
                "bbox": [*low, *(high - low).round(2)],
                "area": round(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, 2),
                "iscrowd": 0,
                "segmentation": [corners.ravel().tolist()],
            }
            annotations.append(annotation)
    categories = [{"id": label, "name": name} for label, name in enumerate(_CLASSES, 1)]
    document = {"images": listed, "annotations": annotations, "categories": categories}
    return json.dumps(document).encode()
