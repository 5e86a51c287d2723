"""The ops that crop, pad and flip images. Their options and distributions are torchvision's."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ppa.errors import BadValueError, SpecError
from ppa.ops.image_kernel import PixelOp
from ppa.ops.image_options import MAX_SIDE, Fill, Flag, Size, fill_levels
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import borders, rows, windows
from ppa.pipeline.definitions import Probability, number_between
from ppa.pipeline.fields import FieldType, Image, ImageTensor, ImageWindow, Raster, image_size
from ppa.pipeline.kinds import Draws, GeometricMap

_Margin = Annotated[int, number_between(0, MAX_SIDE)]
Padding = Annotated[
    _Margin | tuple[_Margin, _Margin] | tuple[_Margin, _Margin, _Margin, _Margin],
    Field(description="a number of pixels, [sideways, up and down], or [left, top, right, bottom]"),
]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


def cut_window(array: NDArray[Any], window: ImageWindow, fill: Any = 0) -> NDArray[Any]:
    """A copy of the window of an array's first two axes, padded where it lies outside."""
    inside, outside, margins = [], [], [(0, 0)] * array.ndim
    for axis, (first, length) in enumerate(zip(window.corner, window.size, strict=True)):
        start = max(first, 0)
        stop = max(min(first + length, array.shape[axis]), start)
        inside.append(slice(start, stop))
        outside.append(slice(start - first, stop - first))
        margins[axis] = start - first, max(first + length - array.shape[axis], 0)
    if window.padding_mode != "constant":
        padded = np.pad(array, margins, window.padding_mode)  # type: ignore[call-overload]
        (top, left), (height, width) = (it.start for it in inside), window.size
        return np.array(padded[top : top + height, left : left + width], order="C")
    out = np.empty_like(array, shape=(*window.size, *array.shape[2:]))
    if array[*inside].shape != out.shape:
        out[...] = fill
    out[*outside] = array[*inside]
    return out


def add_window(program: ImageProgram, window: ImageWindow, fill: Fill = 0) -> None:
    """Add the call that cuts the window out of the program's image, unless that is all of it."""
    if window.corner != (0, 0) or window.size != window.image_size:
        mode = borders.PADDING_MODES.index(window.padding_mode)
        program.reshape(*window.size)
        levels = fill_levels(fill, program.channels)
        program.call(borders.cut_window, *window.corner, *window.size, mode, *levels)


def _margins(padding: Padding) -> tuple[tuple[int, int], tuple[int, int]]:
    """Top and bottom, then left and right."""
    left, top, right, bottom = ((padding,) * 4 if isinstance(padding, int) else padding * 2)[:4]
    return (top, bottom), (left, right)


class _Cutting(GeometricMap, PixelOp):
    """The base of the ops that cut a window out of pixels or floats, and may pad it."""

    accepts = (Image, ImageTensor)

    @abstractmethod
    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow: ...

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_window(program, self.window(program.size, draws), getattr(self, "fill", 0))

    def apply(self, image: NDArray[Any], draws: Draws) -> NDArray[Any]:
        window, is_pixels = self.window(image_size(image), draws), image.dtype == np.uint8
        if window.size[0] * window.size[1] > windows.MAX_PIXELS:
            raise BadValueError(f"it would have over {windows.MAX_PIXELS:,} pixels")
        image = image if is_pixels else image.transpose(1, 2, 0)
        levels = fill_levels(getattr(self, "fill", 0), image.shape[2])
        made = cut_window(image, window, levels if len(set(levels)) > 1 else levels[0])
        return made if is_pixels else np.ascontiguousarray(made.transpose(2, 0, 1))


class CenterCrop(_Cutting):
    """Cuts out the middle of an image, padded with zeros if the image is smaller."""

    key = "center_crop"

    size: Size

    @property
    def pads(self) -> bool:
        return True

    def output(self, value: Raster) -> FieldType:
        return value.with_size(*self.size)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        top, left = (
            windows.crop_offset(windows.CENTER_CROP, spare, 0.0) if spare > 0 else -(-spare // 2)
            for spare in (size[0] - self.size[0], size[1] - self.size[1])
        )
        return ImageWindow(size, (top, left), self.size, self.size)

    def window_row(self) -> tuple[float, ...]:
        return windows.CENTER_CROP, *self.size


class Pad(_Cutting):
    """Adds pixels around an image."""

    key = "pad"

    padding: Padding
    padding_mode: PaddingMode = "constant"
    fill: Fill = 0

    def output(self, value: Raster) -> FieldType:
        sides = zip(value.size, _margins(self.padding), strict=True)
        return value.with_size(*(side and side + sum(margins) for side, margins in sides))

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        (top, bottom), (left, right) = _margins(self.padding)
        padded = size[0] + top + bottom, size[1] + left + right
        return ImageWindow(size, (-top, -left), padded, padded, None, self.padding_mode)


class PadTo(_Cutting):
    """Pads an image at its right and its bottom, as far as it is smaller than `size`."""

    key = "pad_to"

    size: Size
    fill: Fill = 0

    @property
    def pads(self) -> bool:
        return True

    def output(self, value: Raster) -> FieldType:
        sides = zip(value.size, self.size, strict=True)
        return value.with_size(*(side and max(side, least) for side, least in sides))

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        padded = max(size[0], self.size[0]), max(size[1], self.size[1])
        return ImageWindow(size, (0, 0), padded, padded)

    def window_row(self) -> tuple[float, ...]:
        return windows.PAD_TO, *self.size


class RandomCrop(_Cutting):
    """Cuts out a window at a uniformly random place."""

    key = "random_crop"
    work = "augment"
    chooses = "window"
    draws = 2

    size: Size
    padding: Padding = 0
    """Added first."""
    pad_if_needed: Flag = False
    """Pads both ends of a side that is still too short, each by all that it lacks."""
    padding_mode: PaddingMode = "constant"
    fill: Fill = 0

    @property
    def pads(self) -> bool:
        return self.pad_if_needed or any(map(any, _margins(self.padding)))

    def output(self, value: Raster) -> FieldType:
        for has, margins, needs in zip(value.size, _margins(self.padding), self.size, strict=True):
            if has and has + sum(margins) < needs and not self.pad_if_needed:
                raise SpecError(
                    f"{self.name} takes {needs} pixels of a side that has only {has}. "
                    "Crop less, or make the image larger before it."
                )
        return value.with_size(*self.size)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        (top, bottom), (left, right) = _margins(self.padding)
        height, width = size[0] + top + bottom, size[1] + left + right
        spare_rows, spare_columns = height - self.size[0], width - self.size[1]
        if min(spare_rows, spare_columns) < 0 and not self.pad_if_needed:
            raise BadValueError(
                f"the image is {width}×{height}, smaller than the crop of "
                f"{self.size[1]}×{self.size[0]}; a resize before this stage would make it fit"
            )
        top, left = (
            windows.crop_offset(windows.RANDOM_CROP, abs(spare), draws[axis]) + min(spare, 0) - pad
            for axis, (spare, pad) in enumerate(((spare_rows, top), (spare_columns, left)))
        )
        return ImageWindow(size, (top, left), self.size, self.size, None, self.padding_mode)

    def window_row(self) -> tuple[float, ...]:
        return () if any(map(any, _margins(self.padding))) else (windows.RANDOM_CROP, *self.size)


class RandomFlip(GeometricMap, PixelOp):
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

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        if (axis := self.window(program.size, draws).flipped_axis) is not None:
            program.call(rows.copy_pixels, axis == 1, axis == 0, 0, program.height)

    def apply(self, image: NDArray[Any], draws: Draws) -> Any:
        axis = self.window(image_size(image), draws).flipped_axis
        if axis is None:
            return image
        if axis == 1 and image.dtype == np.uint8:  # NumPy is slow at this
            return super().apply(image, draws)
        return np.flip(image, axis + (image.dtype != np.uint8)).copy()

    def window_row(self) -> tuple[float, ...]:
        return windows.FLIP_ROWS if self.direction == "vertical" else windows.FLIP_COLUMNS, self.p
