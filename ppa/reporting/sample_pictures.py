"""Pictures of one sample's fields: images with their annotations drawn on, and sounds."""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from ppa.engine.steps import Sample
from ppa.ops.mask import InstanceMasks, Mask
from ppa.ops.normalize import Normalize
from ppa.pipeline import fields
from ppa.pipeline.fields import Annotation, Fields, as_array
from ppa.pipeline.objects import Boxes, Keypoints
from ppa.pipeline.type_check import annotations_of
from ppa.pipeline.video import VIDEO_TYPES, preview_frames

SIDE = 256
"""A picture's longer side, in pixels."""
_MASK_OPACITY = 0.5
_TORCHVISION = {"Mask": Mask(), "BoundingBoxes": Boxes(), "KeyPoints": Keypoints()}


def colour_of(number: int) -> tuple[int, int, int]:
    """A bright colour for a class or an object, far from those of the numbers beside it."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.85, 1)
    return int(255 * red), int(255 * green), int(255 * blue)


def _stretched(values: NDArray[Any]) -> NDArray[np.uint8]:
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    levels = 255 * (values - values.min()) / (np.ptp(values) or 1)
    return np.asarray(levels, np.uint8)


def _as_image(value: Any, normalize: Normalize | None) -> Image.Image | None:
    """The value as RGB pixels, if it is an image with its channels first or last."""
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    array = as_array(value) if hasattr(value, "shape") else None
    if array is None or array.ndim != 3 or not array.size or array.dtype.kind not in "uf":
        return None
    if len(array) in (1, 3) and (array.dtype != np.uint8 or array.shape[2] not in (1, 3)):
        array = array.transpose(1, 2, 0)
    if array.shape[2] not in (1, 3):
        return None
    if normalize and array.dtype.kind == "f":
        scale, bias = normalize.scale_and_bias(array.shape[2])[:, : array.shape[2]]
        array = np.rint((array - bias) / scale).clip(0, 255).astype(np.uint8)
    pixels = array if array.dtype == np.uint8 else _stretched(array)
    return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy())


def _tint(picture: Image.Image, where: NDArray[np.bool_], colour: tuple[int, ...]) -> None:
    opacity = Image.fromarray(where * np.uint8(255 * _MASK_OPACITY))
    picture.paste(colour, mask=opacity.resize(picture.size, Image.Resampling.NEAREST))


def _draw_masks(picture: Image.Image, kind: Annotation, masks: NDArray[Any]) -> None:
    """Each object or class gets a colour. Class 0 is left clear, and the fill is white."""
    if isinstance(kind, InstanceMasks) or (masks.ndim == 3 and len(masks) != 1):
        for number, mask in enumerate(masks):
            _tint(picture, mask != 0, colour_of(number))
        return
    classes = masks.reshape(masks.shape[-2:])
    for number in np.unique(classes[classes != 0]).tolist():
        colour = (255, 255, 255) if number == kind.padding else colour_of(number)
        _tint(picture, classes == number, colour)


def _annotated(
    image: Image.Image, annotations: Sequence[tuple[Annotation, Any]], names: Sequence[str]
) -> Image.Image:
    picture = ImageOps.contain(image, (SIDE, SIDE))
    pen, scale = ImageDraw.Draw(picture), max(picture.size) / max(image.size)
    for kind, value in annotations:
        if isinstance(kind, Mask | InstanceMasks):
            _draw_masks(picture, kind, np.asarray(value))
    for kind, value in annotations:
        for number, row in enumerate(value if isinstance(kind, Boxes | Keypoints) else ()):
            colour, row = colour_of(number), np.asarray(row, np.float64)
            if isinstance(kind, Boxes):
                left, top, right, bottom = row * scale
                pen.rectangle((left, top, max(left, right), max(top, bottom)), None, colour, 2)
                for name in names[number : number + 1]:
                    pen.rectangle(pen.textbbox((left + 2, top), name), colour)
                    pen.text((left + 2, top), name, "black")
                continue
            assert isinstance(kind, Keypoints)
            for point, (x, y, *visibility) in enumerate(row.reshape(-1, row.shape[-1]) * scale):
                # Of each left and right pair, one is white, so that a flip's swap shows.
                is_second = point < len(kind.mirrored) and kind.mirrored[point] < point
                if all(visibility):
                    pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white" if is_second else colour)
    return picture


def _torchvision_annotations(values: Any) -> Iterator[tuple[Annotation, Any]]:
    """The masks, boxes and keypoints among nested values, which their classes mark as such."""
    if isinstance(values, Mapping | list | tuple):
        for inner in values.values() if isinstance(values, Mapping) else values:
            yield from _torchvision_annotations(inner)
    elif _is_torchvision_annotation(values):
        if isinstance(kind := _TORCHVISION[type(values).__name__], Boxes):
            from torchvision.transforms.v2.functional import convert_bounding_box_format

            is_upright = values.shape[-1] == 4
            values = convert_bounding_box_format(values, new_format="XYXY") if is_upright else ()
        yield kind, values


def _is_torchvision_annotation(value: Any) -> bool:
    kind = type(value)
    return kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISION


def _waveform(samples: NDArray[Any]) -> Image.Image:
    picture, middle = Image.new("RGB", (SIDE, SIDE // 2), "white"), SIDE / 4
    pen, peak = ImageDraw.Draw(picture), np.abs(samples).max() or 1
    for x, piece in enumerate(np.array_split(samples / peak, min(SIDE, len(samples)))):
        pen.line((x, middle * (1 - piece.max()), x, middle * (1 - piece.min())), "steelblue")
    return picture


def pictures_of(
    sample: Sample, types: Fields, normalize: Mapping[str, Normalize], classes: Sequence[str]
) -> Iterator[Image.Image]:
    """A picture of each field that has one. `normalize` has the op to undo for each field."""
    labels = np.ravel(sample.get("labels", ())).tolist()
    names = [classes[it] if it in range(len(classes)) else str(it) for it in labels]
    for name, value in sample.items():
        kind = types.get(name)
        if isinstance(kind, Annotation) or _is_torchvision_annotation(value):
            continue
        if isinstance(kind, fields.Audio) and len(value):
            yield _waveform(value)
        elif isinstance(kind, fields.Spectrogram) and len(value):
            yield Image.fromarray(_stretched(value.T[::-1])).resize((SIDE, SIDE // 2))
        for frame in preview_frames(value) if isinstance(kind, VIDEO_TYPES) else [value]:
            if image := _as_image(frame, normalize.get(name)):
                typed = [(it, sample[field]) for field, it in annotations_of([name], types).items()]
                yield _annotated(image, [*typed, *_torchvision_annotations(sample)], names)
