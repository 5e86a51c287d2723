"""The ops that blur and sharpen images."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ppa.ops.color import BlendAdjustment, ColorOp, Rounding, rounding_offset
from ppa.ops.image_options import Range, twice, uniform_in
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import borders, filters
from ppa.pipeline.definitions import number_between

_REACH_IN_SIGMAS = 4
"""The weights beyond this add up to under a fiftieth of a level, and are left out."""


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("must be odd")
    return size


_Taps = Annotated[int, number_between(1, 999), AfterValidator(_odd)]


def _add_convolution(
    program: ImageProgram, mode: int, down: Sequence[float], across: Sequence[float]
) -> None:
    """Each list of weights runs from the centre outwards."""
    program.reserve(16 * (program.width + 2 * len(across) + len(down)) + 512)
    program.call(filters.convolve, mode, len(down) - 1, len(across) - 1, *down, *across)


def _gaussian(taps: int, sigma: float) -> list[float]:
    radius = min(taps // 2, math.ceil(_REACH_IN_SIGMAS * sigma))
    weights = [math.exp(-0.5 * min(tap / sigma, 100) ** 2) for tap in range(radius + 1)]
    total = 2 * sum(weights) - 1
    return [weight / total for weight in weights]


def add_pillow_blur(program: ImageProgram, sigma: float) -> None:
    """Pillow's `GaussianBlur`, which is three box blurs each way (Gwosdek et al., 2011)."""
    variance = sigma**2 / 3
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    edge = (
        (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
    )
    box = [weight / (2 * (whole + edge) + 1) for weight in (*[1] * (whole + 1), edge)]
    for down, across in 3 * [([1.0], box)] + 3 * [(box, [1.0])]:
        _add_convolution(program, borders.EDGE, down, across)


def add_sharpness(program: ImageProgram, factor: float, rounding: Rounding = "pillow") -> None:
    if min(program.size) >= 3:
        program.call(filters.sharpen, factor, rounding_offset(rounding))


class GaussianBlur(ColorOp):
    """Blurs as torchvision does: with a Gaussian of a given size, mirrored at the edges."""

    key = "gaussian_blur"
    work = "augment"

    kernel_size: Annotated[tuple[_Taps, _Taps], BeforeValidator(twice)] = Field(
        description="an odd number up to 999, or [width, height]"
    )
    sigma: Annotated[Range, BeforeValidator(twice)] = Field(
        (0.1, 2.0), description="a number above zero, or [lowest, highest]"
    )

    @property
    def draws(self) -> int:  # type: ignore[override]
        return int(self.sigma[0] < self.sigma[1])

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        sigma = uniform_in(self.sigma, draws[0] if len(draws) else 0)
        width, height = self.kernel_size
        across = _gaussian(width, sigma)
        down = across if height == width else _gaussian(height, sigma)
        _add_convolution(program, borders.REFLECT, down, across)


class Sharpness(BlendAdjustment):
    """Multiplies each level's distance from that of a smoothed image by `factor`."""

    key = "sharpness"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_sharpness(program, self.pick(draws), self.rounding)
