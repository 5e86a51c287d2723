"""The ops that resize images. Their options and distributions are torchvision's."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from ppa.ops.geometry import add_window
from ppa.ops.image_kernel import PixelOp, Resampler, table_row
from ppa.ops.image_options import SIZE_IN_WORDS, Flag, Range, Side, Sides, Size, uniform_in
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import bilinear, resample, windows
from ppa.ops.kernels.windows import FloatTable, Integers
from ppa.ops.pillow_version import REORDERS_RESIZE_PASSES
from ppa.pipeline.definitions import ascending
from ppa.pipeline.fields import FieldType, Image, ImageWindow, Raster
from ppa.pipeline.kinds import Draws, GeometricMap


def _filtered(radius: int) -> Resampler:
    return Resampler(resample.resize_filtered, radius, (radius, REORDERS_RESIZE_PASSES))


_RESAMPLERS = {
    "nearest": Resampler(resample.resize_nearest, 0, ()),
    "bilinear": Resampler(bilinear.resize_bilinear, resample.BILINEAR, (True, 0), True),
    "bicubic": _filtered(resample.BICUBIC),
    "lanczos": _filtered(resample.LANCZOS),
}
_NOT_ANTIALIASED = Resampler(bilinear.resize_bilinear, resample.BILINEAR, (False, 0), True)


class _Resizing(GeometricMap, PixelOp):
    """The base of the ops that resize a window of an image."""

    accepts = (Image,)

    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    antialias: Flag = True
    """False blends only the four nearest pixels, as OpenCV does."""

    @model_validator(mode="after")
    def _has_a_kernel(self) -> Self:
        if not self.antialias and self.interpolation in ("bicubic", "lanczos"):
            raise ValueError("antialias can be false only for bilinear")
        return self

    @property
    def resampler(self) -> Resampler:
        plain = self.interpolation == "bilinear" and not self.antialias
        return _NOT_ANTIALIASED if plain else _RESAMPLERS[self.interpolation]

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        window = self.window(program.size, draws)
        assert isinstance(window, ImageWindow)
        add_window(program, window)
        (height, width), (rows, columns), how = window.size, window.output_size, self.resampler
        if (height, width) == (rows, columns):
            return
        shrinks = max(height / rows, width / columns)
        if how is _RESAMPLERS["bilinear"] and shrinks > bilinear.MAX_SHRINK:
            how = _filtered(resample.BILINEAR)
        program.reshape(rows, columns)
        program.reserve(resample.resize_work_bytes(height, width, rows, columns))
        program.call(how.kernel, rows, columns, 0, 0, rows, columns, *how.options)


class Resize(_Resizing):
    """Resizes an image, by default with antialiasing."""

    key = "resize"

    size: Side | Sides | None = Field(None, description=SIZE_IN_WORDS)
    """One number sets the shorter side and keeps the proportions."""
    max_size: Side | None = Field(None, description="a whole number of pixels")
    """The most that the longer side may have. Without `size`, it has just that."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.size is None and self.max_size is None:
            raise ValueError('option "size" is missing. Add it')
        if self.max_size and (isinstance(self.size, tuple) or (self.size or 0) > self.max_size):
            raise ValueError("with max_size, size is the shorter side: one number, and no larger")
        return self

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        return windows.size_by_sides(height, width, self.size or 0, self.max_size or 0)

    def output(self, value: Raster) -> FieldType:
        height, width = value.size
        if isinstance(self.size, tuple):
            return value.with_size(*self.size)
        size = self.size_for(height, width) if height and width else (None, None)
        return value.with_size(*size)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        return ImageWindow(size, (0, 0), size, self.size_for(*size))

    def window_row(self) -> tuple[float, ...]:
        if isinstance(self.size, tuple):
            return windows.RESIZE, *self.size
        return windows.RESIZE_SHORTER, self.size or 0, self.max_size or 0


class _RandomScaling(_Resizing):
    """The base of the ops that resize a whole image to a random size, in its proportions."""

    work = "augment"
    chooses = "size"
    draws = 1

    @abstractmethod
    def size_for(self, height: int, width: int, draw: float) -> tuple[int, int]: ...

    def output(self, value: Raster) -> FieldType:
        return value.with_size(None, None)

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow:
        return ImageWindow(size, (0, 0), size, self.size_for(*size, draws[0]))

    def window_row(self) -> tuple[float, ...]:
        return (windows.RESIZE_GIVEN,)

    def window_draws(self, shapes: Integers, draws: FloatTable) -> FloatTable:
        images = zip(shapes[:, :2].tolist(), draws[:, 0].tolist(), strict=True)
        return np.array([self.size_for(h, w, draw) for (h, w), draw in images], np.float64)


def _scaled(height: int, width: int, factor: float) -> tuple[int, int]:
    return max(int(height * factor), 1), max(int(width * factor), 1)


class RandomResize(_RandomScaling):
    """Resizes an image so that its shorter side has a random length within a range."""

    key = "random_resize"

    size: Annotated[tuple[Side, Side], AfterValidator(ascending)] = Field(
        description="[least, most], in pixels"
    )
    max_size: Side | None = Field(None, description="a whole number of pixels")
    """The most that the longer side may have."""

    def size_for(self, height: int, width: int, draw: float) -> tuple[int, int]:
        shorter = self.size[0] + int(draw * (self.size[1] - self.size[0] + 1))
        return windows.size_by_sides(height, width, shorter, self.max_size or 0)


class RandomShortestSize(_RandomScaling):
    """Resizes an image so that its shorter side has one of some lengths, chosen at random."""

    key = "random_shortest_size"

    sizes: tuple[Side, ...] = Field(min_length=1, description="a list of lengths in pixels")
    max_size: Side | None = Field(None, description="a whole number of pixels")
    """The most that the longer side may have."""

    def size_for(self, height: int, width: int, draw: float) -> tuple[int, int]:
        factor = self.sizes[int(draw * len(self.sizes))] / min(height, width)
        if self.max_size:
            factor = min(factor, self.max_size / max(height, width))
        return _scaled(height, width, factor)


class ScaleJitter(_RandomScaling):
    """Resizes an image to fit within `size` times a random factor (Ghiasi et al., 2021)."""

    key = "scale_jitter"

    size: Size
    scale: Range = (0.1, 2.0)

    def size_for(self, height: int, width: int, draw: float) -> tuple[int, int]:
        fitting = min(self.size[0] / height, self.size[1] / width)
        return _scaled(height, width, fitting * uniform_in(self.scale, draw))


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
        top, left, height, width = windows.random_window(table_row(self), *size, np.array(draws))
        return ImageWindow(size, (top, left), (height, width), self.size)

    def window_row(self) -> tuple[float, ...]:
        return windows.RANDOM_WINDOW, *self.size, *self.scale, *self.ratio
