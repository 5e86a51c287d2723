"""Segmentation masks: their field type, how they follow an image, and the op that decodes them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError, SpecError
from ppa.ops.decoders import image_files
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.geometry import cut_window
from ppa.pipeline.definitions import NonEmptyStr, number_between
from ppa.pipeline.fields import Annotation, Bytes, FieldType, ImageWarp, ImageWindow, as_array
from ppa.pipeline.kinds import Draws, Map


@dataclass(frozen=True)
class Mask(Annotation):
    """A class number for each pixel of an image: height × width. Its values are never blended."""

    description, made_by, ndim, convertible = "a mask", "decode_mask", 2, "biu"

    fill: int = 0
    """The class of the pixels that padding adds."""

    def for_image_size(self, height: int | None, width: int | None) -> Self:
        return replace(self, shape=(height, width))

    def move(self, value: NDArray[Any], window: ImageWindow) -> NDArray[Any]:
        _require_size(value, window.image_size)
        mask = cut_window(value, window, self.fill)
        for axis, (has, wanted) in enumerate(zip(window.size, window.output_size, strict=True)):
            if has != wanted:  # each pixel takes the class that lies under its centre
                mask = mask.take((2 * np.arange(wanted) + 1) * has // (2 * wanted), axis)
        return mask if window.flipped_axis is None else np.flip(mask, window.flipped_axis).copy()

    def warp(self, value: NDArray[Any], warp: ImageWarp) -> NDArray[Any]:
        _require_size(value, warp.image_size)
        (a, b, c, d, e, f, g, h), (height, width) = warp.matrix, warp.image_size
        y, x = (axis + 0.5 for axis in np.indices(warp.output_size, sparse=True))
        with np.errstate(all="ignore"):  # a point on the horizon is outside
            depth = g * x + h * y + 1
            columns, rows = (a * x + b * y + c) / depth, (d * x + e * y + f) / depth
        inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        mask = np.full(warp.output_size, self.fill, value.dtype)
        mask[inside] = value[rows[inside].astype(int), columns[inside].astype(int)]
        return mask


def _require_size(mask: NDArray[Any], image_size: tuple[int, int]) -> None:
    if mask.shape != image_size:
        sizes = ("×".join(map(str, size[::-1])) for size in (mask.shape, image_size))
        raise BadValueError("the mask is {}, but its image is {}".format(*sizes))


class DecodeMask(Map):
    """Decodes an image file of class numbers, such as a palette PNG, to a `Mask`.

    A mask that is an array or a PIL image already is taken as it is.
    """

    key = "decode_mask"
    work = "decode"

    field: NonEmptyStr = Field("mask", description="a field's name")
    image: NonEmptyStr | None = Field(None, description="a field's name")
    """The field that it follows. By default, the source's."""
    fill: Annotated[int, number_between(0, 2**31 - 1)] = 0
    dtype: Literal["uint8", "int32", "int64"] = "uint8"

    def output(self, value: FieldType) -> FieldType:
        if self.fill > np.iinfo(self.dtype).max:
            raise SpecError(
                f"{self.name}: fill is past what {self.dtype} holds. Give dtype: int32."
            )
        if isinstance(value, Mask):
            raise SpecError(f"{self.name} gets a mask that is decoded already. Decode once.")
        return Mask((None, None), image=self.image, fill=self.fill)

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
        limits = np.iinfo(self.dtype)
        for extreme in (int(classes.min()), int(classes.max())):
            if not limits.min <= extreme <= limits.max:
                raise BadValueError(
                    f"it has the class {extreme}, which {self.dtype} can't hold; "
                    f"give {self.name} dtype: int64"
                )
        return np.array(classes, self.dtype, order="C")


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
