"""The ops that resize, crop and flip images. Their options and distributions are torchvision's."""

from typing import Annotated, Any, Literal

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from ppa.errors import BadValueError, SpecError
from ppa.ops.image_kernel import FusibleOp, kernel_for, table_row
from ppa.ops.kernels import windows
from ppa.pipeline.definitions import Positive, Probability, ascending, number_between
from ppa.pipeline.fields import FieldType, Image, ImageTensor, ImageWindow, Raster, image_size
from ppa.pipeline.kinds import Draws, GeometricMap

MAX_SIDE = 16_384
MAX_PIXELS = 150_000_000
"""In an image that a crop or a resize makes."""


def _twice(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


def _within_area(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError("too many pixels")
    return size


Side = Annotated[int, number_between(1, MAX_SIDE)]
_SIZE = (
    f"a whole number or [height, width], with sides from 1 to {MAX_SIDE} "
    f"and an area of at most {MAX_PIXELS:,} pixels"
)
Sides = Annotated[tuple[Side, Side], AfterValidator(_within_area)]
Size = Annotated[Sides, BeforeValidator(_twice), Field(description=_SIZE)]
Range = Annotated[
    tuple[Positive, Positive],
    AfterValidator(ascending),
    Field(description="[lowest, highest], both above zero"),
]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]


def cut_window(array: NDArray[Any], window: ImageWindow, fill: float = 0) -> NDArray[Any]:
    """A copy of the window of an array's first two axes, with `fill` where it lies outside."""
    inside, outside = [], []
    for first, length, has in zip(window.corner, window.size, array.shape, strict=False):
        start = max(first, 0)
        stop = max(min(first + length, has), start)
        inside.append(slice(start, stop))
        outside.append(slice(start - first, stop - first))
    out = np.empty_like(array, shape=(*window.size, *array.shape[2:]))
    if array[*inside].shape != out.shape:
        out.fill(fill)
    out[*outside] = array[*inside]
    return out


class _Resizing(GeometricMap, FusibleOp):
    """The base of the ops that resize a window of an image."""

    accepts = (Image,)
    resizes = True

    size: Side | Sides
    interpolation: Interpolation = "bilinear"

    @property
    def fusion_obstacle(self) -> str | None:
        return None if self.interpolation == "bilinear" else f"Pillow resizes {self.interpolation}"

    def apply(self, image: NDArray[np.uint8], draws: Draws) -> NDArray[Any]:
        height, width, channels = image.shape
        window = self.window((height, width), draws)
        size, (top, left) = window.output_size, window.corner
        if size[0] * size[1] > MAX_PIXELS:
            raise BadValueError(f"its {width}×{height} pixels would grow to {size[1]}×{size[0]}")
        kernel = None if self.fusion_obstacle else kernel_for(self, channels)
        if kernel and (made := kernel.apply(image, size, draws)) is not None:
            return made
        # Pillow has the other filters, and the precision to shrink by more than 32 times.
        part = image[top : top + window.size[0], left : left + window.size[1]]
        picture = PIL.Image.fromarray(part if channels == 3 else part[:, :, 0])
        resized = picture.resize(size[::-1], PIL.Image.Resampling[self.interpolation.upper()])
        return np.array(resized).reshape(*size, channels)


class _Crop(GeometricMap, FusibleOp):
    """The base of the ops that cut a window of a fixed size."""

    accepts = (Image, ImageTensor)

    size: Size

    def output(self, value: Raster) -> FieldType:
        return value.with_size(*self.size)

    def apply(self, image: NDArray[Any], draws: Draws) -> NDArray[Any]:
        window = self.window(image_size(image), draws)
        if image.dtype == np.uint8:
            return cut_window(image, window)
        return np.ascontiguousarray(cut_window(image.transpose(1, 2, 0), window).transpose(2, 0, 1))


class Resize(_Resizing):
    """Resizes an image, with antialiasing."""

    key = "resize"

    size: Side | Sides = Field(description=_SIZE)
    """One number sets the shorter side and keeps the proportions."""

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        longer = int(self.size * max(height, width) / min(height, width))
        return (self.size, longer) if height <= width else (longer, self.size)

    def output(self, value: Raster) -> FieldType:
        height, width = value.size
        if isinstance(self.size, tuple):
            return value.with_size(*self.size)
        return value.with_size(*self.size_for(height, width)) if height and width else value

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        return ImageWindow(size, (0, 0), size, self.size_for(*size))

    def kernel_row(self) -> tuple[float, ...]:
        if isinstance(self.size, int):
            return windows.RESIZE_SHORTER, self.size
        return windows.RESIZE, *self.size


class CenterCrop(_Crop):
    """Cuts out the middle of an image, padded with zeros if the image is smaller."""

    key = "center_crop"

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        top, left = (
            windows.crop_offset(windows.CENTER_CROP, spare, 0.0) if spare > 0 else -(-spare // 2)
            for spare in (size[0] - self.size[0], size[1] - self.size[1])
        )
        return ImageWindow(size, (top, left), self.size, self.size)

    def kernel_row(self) -> tuple[float, ...]:
        return windows.CENTER_CROP, *self.size


class RandomCrop(_Crop):
    """Cuts out a window at a uniformly random place."""

    key = "random_crop"
    work = "augment"
    chooses = "window"
    draws = 2

    padding: Annotated[int, number_between(0, MAX_SIDE)] = 0
    """Zeros added on every side first."""

    def output(self, value: Raster) -> FieldType:
        for has, needs in zip(value.size, self.size, strict=True):
            if has and has + 2 * self.padding < needs:
                raise SpecError(
                    f"{self.name} takes {needs} pixels of a side that has only {has}. "
                    "Crop less, or make the image larger before it."
                )
        return value.with_size(*self.size)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        height, width = (side + 2 * self.padding for side in size)
        if height < self.size[0] or width < self.size[1]:
            raise BadValueError(
                f"the image is {width}×{height}, smaller than the crop of "
                f"{self.size[1]}×{self.size[0]}; a resize before this stage would make it fit"
            )
        top, left = (
            windows.crop_offset(windows.RANDOM_CROP, spare, draws[axis]) - self.padding
            for axis, spare in enumerate((height - self.size[0], width - self.size[1]))
        )
        return ImageWindow(size, (top, left), self.size, self.size)

    @property
    def fusion_obstacle(self) -> str | None:
        return "it pads" if self.padding else None

    def kernel_row(self) -> tuple[float, ...]:
        return windows.RANDOM_CROP, *self.size


class RandomResizedCrop(_Resizing):
    """Cuts out a window of random area and proportions, and resizes it to `size`."""

    key = "random_resized_crop"
    work = "augment"
    chooses = "window"
    draws = 2 + 2 * windows.CROP_ATTEMPTS

    size: Size
    scale: Range = (0.08, 1.0)
    """The window's share of the image's area."""
    ratio: Range = (3 / 4, 4 / 3)
    """The window's width ÷ height."""

    def output(self, value: Raster) -> FieldType:
        return value.with_size(*self.size)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        top, left, height, width = windows.random_window(table_row(self), *size, draws)
        return ImageWindow(size, (top, left), (height, width), self.size)

    def kernel_row(self) -> tuple[float, ...]:
        return windows.RANDOM_WINDOW, *self.size, *self.scale, *self.ratio


class RandomFlip(GeometricMap, FusibleOp):
    """Mirrors an image with probability `p`."""

    key = "random_flip"
    work = "augment"
    accepts = (Image, ImageTensor)
    chooses = "flip"
    draws = 1

    p: Probability = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        axis = int(self.direction == "horizontal") if draws[0] < self.p else None
        return ImageWindow(size, (0, 0), size, size, axis)

    def apply(self, image: NDArray[Any], draws: Draws) -> Any:
        axis = self.window(size := image_size(image), draws).flipped_axis
        if axis is None:
            return image
        if axis == 1 and image.dtype == np.uint8:  # NumPy is slow at this
            return kernel_for(self, image.shape[2]).apply(image, size, draws)
        return np.flip(image, axis + (image.dtype != np.uint8)).copy()

    def kernel_row(self) -> tuple[float, ...]:
        return windows.FLIP_ROWS if self.direction == "vertical" else windows.FLIP_COLUMNS, self.p
