"""Segmentation masks: their field types, how they follow an image, and the op that decodes one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError, SpecError
from ppa.ops.decoders import image_files
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.kernels.borders import PADDING_MODES
from ppa.ops.kernels.masks import NEAREST_RULES, move_masks
from ppa.ops.kernels.windows import MAX_PIXELS
from ppa.pipeline.definitions import NonEmptyStr, number_between
from ppa.pipeline.fields import (
    Annotation,
    Bytes,
    FieldType,
    ImageMove,
    ImageWarp,
    ImageWindow,
    as_array,
)
from ppa.pipeline.kinds import Draws, Map
from ppa.pipeline.objects import ObjectField


@dataclass(frozen=True)
class _PixelAnnotation(Annotation):
    """The base of the annotations whose last two axes are the image's height and width."""

    convertible = "biu"

    nearest: str = "centre"
    """One of `NEAREST_RULES`."""

    def for_image_size(self, height: int | None, width: int | None) -> Self:
        return replace(self, shape=(*self.shape[:-2], height, width))

    def move(self, value: NDArray[Any], window: ImageWindow) -> NDArray[Any]:
        return self.follow(value, [window])

    def warp(self, value: NDArray[Any], warp: ImageWarp) -> NDArray[Any]:
        return self.follow(value, [warp])

    def follow(self, value: NDArray[Any], moves: Sequence[ImageMove]) -> NDArray[Any]:
        if value.shape[-2:] != (size := moves[0].image_size):
            sizes = (f"{width}×{height}" for *_, height, width in (value.shape, size))
            raise BadValueError("the mask is {}, but its image is {}".format(*sizes))
        for height, width in (move.output_size for move in moves):
            if height * width > max(MAX_PIXELS, size[0] * size[1]):
                raise BadValueError(f"its mask would have over {MAX_PIXELS:,} pixels")
        if value.dtype.kind == "b" or not _holds(value.dtype, self.padding):
            value = value.astype(np.result_type(value.dtype, np.min_scalar_type(self.padding)))
        masks = value.reshape(-1, *size)
        for kind, run in itertools.groupby(moves, type):
            same: list[Any] = list(run)
            if kind is ImageWarp:
                masks = _warped(masks, same, self.padding)
            else:
                masks = _windowed(masks, same, self.padding, NEAREST_RULES.index(self.nearest))
        masks.resize((*value.shape[:-2], *masks.shape[1:]), refcheck=False)  # and not a view
        return masks


@dataclass(frozen=True)
class Mask(_PixelAnnotation):
    """A class number for each pixel of an image: height × width. Its values are never blended."""

    description, made_by, ndim = "a mask", "decode_mask", 2

    fill: int = 0
    """The class of the pixels that padding adds."""
    loaded_dtype: str = "int64"

    @property
    def batch_dtype(self) -> str:
        return self.loaded_dtype

    @property
    def padding(self) -> int:
        return self.fill


@dataclass(frozen=True)
class InstanceMasks(_PixelAnnotation, ObjectField):
    """A mask for each object, which is 1 on it and 0 elsewhere: objects × height × width."""

    description, made_by, dtype, ndim = "instance masks", "decode_instance_masks", "uint8", 3

    shape: tuple[int | None, ...] = (None, None, None)


def _holds(dtype: Any, *numbers: int) -> bool:
    limits = np.iinfo(dtype)
    return all(limits.min <= number <= limits.max for number in numbers)


def _windowed(
    masks: NDArray[Any], windows: Sequence[ImageWindow], fill: int, rule: int
) -> NDArray[Any]:
    table = [
        [
            (
                *(it.image_size[axis], it.corner[axis], it.size[axis], it.output_size[axis]),
                *(it.flipped_axis == axis, PADDING_MODES.index(it.padding_mode), rule),
            )
            for it in windows
        ]
        for axis in (0, 1)
    ]
    out = np.empty((len(masks), *windows[-1].output_size), masks.dtype)
    scratch = np.empty(sum(out.shape[1:]), np.int32)
    move_masks(masks, np.array(table, np.int64), np.array([fill], masks.dtype), scratch, out)
    return out


def _warped(masks: NDArray[Any], warps: Sequence[ImageWarp], fill: int) -> NDArray[Any]:
    for warp in warps:
        (a, b, c, d, e, f, g, h), (height, width) = warp.matrix, warp.image_size
        y, x = (axis + 0.5 for axis in np.indices(warp.output_size, sparse=True))
        with np.errstate(all="ignore"):  # a point on the horizon is outside
            depth = g * x + h * y + 1
            columns, rows = (a * x + b * y + c) / depth, (d * x + e * y + f) / depth
        inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        out = np.full((len(masks), *warp.output_size), fill, masks.dtype)
        out[:, inside] = masks[:, rows[inside].astype(int), columns[inside].astype(int)]
        masks = out
    return masks


class DecodeMask(Map):
    """Decodes an image file of class numbers, such as a palette PNG, to a `Mask`.

    A mask that is an array or a PIL image already is taken as it is.
    """

    key = "decode_mask"
    work = "decode"

    field: NonEmptyStr = Field("mask", description="a field's name")
    image: NonEmptyStr | None = Field(None, description="a field's name")
    """The field that it follows. By default, the source's."""
    fill: Annotated[int, number_between(-(2**31), 2**31 - 1)] = 0
    dtype: Literal["uint8", "int32", "int64"] = "int64"
    """What it is loaded as. Until then, it has the narrowest that holds its classes."""

    def output(self, value: FieldType) -> FieldType:
        if not _holds(self.dtype, self.fill):
            raise SpecError(
                f"{self.name}: fill is past what {self.dtype} holds. Give dtype: int32."
            )
        if isinstance(value, Mask):
            raise SpecError(f"{self.name} gets a mask that is decoded already. Decode once.")
        return Mask((None, None), image=self.image, fill=self.fill, loaded_dtype=self.dtype)

    def apply(self, value: Any, draws: Draws) -> NDArray[Any]:
        if Bytes.convert(value) is not None:
            value = _decode(value)
        if isinstance(value, str):
            raise BadValueError(
                "it is text; to read that file, list its column in the source's paths"
            )
        classes = as_array(value)
        if classes is None or classes.dtype.kind not in "biu" or not classes.size:
            raise BadValueError("it is neither an image file nor an array of whole numbers")
        if classes.ndim == 3:
            classes = _one_channel(classes)
        if classes.ndim != 2:
            raise BadValueError(f"a mask has a height and a width, but this has {classes.shape}")
        extremes = (0, 255) if classes.dtype == np.uint8 else (classes.min(), classes.max())
        for extreme in map(int, extremes):
            if not _holds(self.dtype, extreme):
                raise BadValueError(
                    f"it has the class {extreme}, which {self.dtype} can't hold; "
                    f"give {self.name} dtype: int64"
                )
        narrow = (it for it in ("uint8", "int32", "int64") if _holds(it, *extremes, self.fill))
        return np.array(classes, next(narrow), order="C")


def _decode(data: EncodedBytes) -> NDArray[Any]:
    """A file's own numbers: a palette's indices, and not its colours."""
    if bytes(data[:2]) == b"\xff\xd8":
        raise BadValueError("it is a JPEG, whose compression has changed its classes; use PNG")

    def numbers(image: PIL.Image.Image) -> NDArray[Any]:
        return np.array(image) != 0 if image.mode == "1" else np.array(image)

    return image_files.decode_image(data, None, numbers)


def _one_channel(array: NDArray[Any]) -> NDArray[Any]:
    """The classes of a mask that has a single channel, or was saved as grey in colour."""
    if len(array) == 1 and array.shape[2] > 4:  # as torchvision reads one
        return array.reshape(array.shape[1:])
    colours = array[:, :, :3] if array.shape[2] in (3, 4) else array[:, :, :1]
    if array.shape[2] > 4 or (colours != colours[:, :, :1]).any():
        raise BadValueError(
            "it has several channels, and not one class number for each pixel; "
            "map its colours to numbers in a python stage"
        )
    return array[:, :, 0]
