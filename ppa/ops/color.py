"""The ops that change the colours of an image's pixels, as torchvision does with PIL images."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ppa.ops.image_kernel import PixelOp
from ppa.ops.image_options import either_way, uniform_in
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import color, histogram, hue
from ppa.ops.pillow_version import ROUNDS_BLENDS, STRETCHES_IN_INTEGERS
from ppa.pipeline.definitions import ascending, number_between
from ppa.pipeline.fields import FieldType, Image

_Factor = Annotated[float, number_between(0)]
_Turn = Annotated[float, number_between(-0.5, 0.5)]
FactorRange = Annotated[tuple[_Factor, _Factor], AfterValidator(ascending)]
TurnRange = Annotated[tuple[_Turn, _Turn], AfterValidator(ascending)]
Strength = Annotated[
    _Factor | FactorRange, Field(description="a number of 0 or more, or [lowest, highest]")
]
_Limit = Annotated[float, number_between(-1, 1)]
Limits = Annotated[
    tuple[_Limit, _Limit],
    BeforeValidator(either_way),
    AfterValidator(ascending),
    Field(description="[lowest, highest] from -1 to 1, or a number for that much either way"),
]
HsvPrecision = Literal["float", "8-bit"]
"""How a hue is turned: as torchvision does on tensors, or on PIL images."""
Rounding = Literal["pillow", "down"]
"""How a blend becomes a level: as in the installed Pillow, or as in torchvision on tensors."""


def rounding_offset(rounding: Rounding) -> float:
    """What a kernel adds to a blend before it rounds that down."""
    return 0.5 if rounding == "pillow" and ROUNDS_BLENDS else 0


def add_brightness(program: ImageProgram, factor: float, rounding: Rounding = "pillow") -> None:
    program.call(color.scale_levels, factor, rounding_offset(rounding), False)


def add_contrast(program: ImageProgram, factor: float, rounding: Rounding = "pillow") -> None:
    program.call(color.scale_levels, factor, rounding_offset(rounding), True)


def add_saturation(program: ImageProgram, factor: float, rounding: Rounding = "pillow") -> None:
    if program.channels == 3:
        program.call(color.scale_saturation, factor, rounding_offset(rounding))


def add_hue(program: ImageProgram, turns: float, hsv: HsvPrecision) -> None:
    if program.channels == 3 and hsv == "float":
        program.call(hue.turn_hue, turns)
    elif program.channels == 3:
        program.call(hue.turn_hue_in_bytes, int(turns * 255))


def add_solarize(program: ImageProgram, threshold: float) -> None:
    if threshold <= 255:
        program.call(color.invert_from, max(math.ceil(threshold), 0))


def add_posterize(program: ImageProgram, bits: int) -> None:
    program.call(color.keep_bits, 256 - 2 ** (8 - min(max(bits, 0), 8)) & 255)


def add_equalize(program: ImageProgram) -> None:
    program.call(histogram.spread_levels, histogram.EQUALIZE)


def add_autocontrast(program: ImageProgram) -> None:
    method = histogram.STRETCH_IN_INTEGERS if STRETCHES_IN_INTEGERS else histogram.STRETCH_IN_FLOATS
    program.call(histogram.spread_levels, method)


class ColorOp(PixelOp):
    """The base of the ops that change the values of 8-bit pixels, and move none."""

    accepts = (Image,)


class FactorAdjustment(ColorOp):
    """The base of the ops with a `factor`, which is fixed, or drawn uniformly from a range."""

    factor: Strength

    @property
    def draws(self) -> int:  # type: ignore[override]
        return int(isinstance(self.factor, tuple))

    def pick(self, draws: Any) -> float:
        return uniform_in(self.factor, draws[0]) if isinstance(self.factor, tuple) else self.factor


class BlendAdjustment(FactorAdjustment):
    """The base of the ops that blend an image with a plainer version of it, by `factor`."""

    rounding: Rounding = "pillow"


class Brightness(BlendAdjustment):
    """Multiplies every level by `factor`."""

    key = "brightness"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_brightness(program, self.pick(draws), self.rounding)


class Contrast(BlendAdjustment):
    """Multiplies each level's distance from the image's mean grey by `factor`."""

    key = "contrast"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_contrast(program, self.pick(draws), self.rounding)


class Saturation(BlendAdjustment):
    """Multiplies each level's distance from its pixel's grey by `factor`."""

    key = "saturation"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_saturation(program, self.pick(draws), self.rounding)


class Hue(FactorAdjustment):
    """Turns the hue by `factor` of the circle."""

    key = "hue"

    factor: _Turn | TurnRange = Field(description="a number from -0.5 to 0.5, or [lowest, highest]")
    hsv: HsvPrecision = "float"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_hue(program, self.pick(draws), self.hsv)


class ColorJitter(ColorOp):
    """Changes brightness, contrast, saturation and hue at random, in a random order.

    Each factor is uniform in 1 ± its option, and the hue turns by up to ± `hue` of the circle.
    An option may also be the range itself.
    """

    key = "color_jitter"
    work = "augment"
    draws = 8

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, number_between(0, 0.5)] | TurnRange = Field(
        0.0, description="a number from 0 to 0.5, or [lowest, highest]"
    )
    hsv: HsvPrecision = "float"
    rounding: Rounding = "pillow"

    def pick(self, draws: Any) -> list[tuple[int, float]]:
        """The changes in their order: each one's place among the four options, and its factor."""
        changes, options = [], (self.brightness, self.contrast, self.saturation, self.hue)
        for change in sorted(range(4), key=draws[4:].__getitem__):
            if isinstance(option := options[change], tuple):
                changes.append((change, uniform_in(option, draws[change])))
            elif option:
                factor = uniform_in((max(1 - option, 0), 1 + option), draws[change])
                changes.append((change, factor - 1 if change == 3 else factor))
        return changes

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        for change, factor in self.pick(draws):
            if change == 3:
                add_hue(program, factor, self.hsv)
            else:
                (add_brightness, add_contrast, add_saturation)[change](
                    program, factor, self.rounding
                )


class BrightnessContrast(ColorOp):
    """albumentations' `RandomBrightnessContrast`: level × (1 + contrast) + 255 × brightness."""

    key = "brightness_contrast"
    work = "augment"
    draws = 2

    brightness: Limits = (-0.2, 0.2)
    contrast: Limits = (-0.2, 0.2)

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        added = 255 * uniform_in(self.brightness, draws[0])
        program.call(color.multiply_add, 1 + uniform_in(self.contrast, draws[1]), added)


class Grayscale(ColorOp):
    """Turns an image grey: luma by ITU-R 601, in one channel or repeated in three."""

    key = "grayscale"

    channels: Literal[1, 3] = 1

    def output(self, value: Image) -> FieldType:
        return Image((*value.size, self.channels))

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        had = program.channels
        program.reshape(*program.size, self.channels)
        if had == 3:
            program.call(color.to_grey, self.channels)
        elif self.channels == 3:
            program.call(color.repeat_channel)


class Solarize(ColorOp):
    """Inverts the levels from `threshold` up."""

    key = "solarize"

    threshold: Annotated[float, number_between(0, 256)] = Field(
        128, description="a level from 0 to 256"
    )

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_solarize(program, self.threshold)


class Posterize(ColorOp):
    """Keeps the highest `bits` of each level."""

    key = "posterize"

    bits: Annotated[int, number_between(0, 8)] = Field(description="a whole number from 0 to 8")

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_posterize(program, self.bits)


class Invert(ColorOp):
    """Makes an image's negative."""

    key = "invert"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_solarize(program, 0)


class Equalize(ColorOp):
    """Flattens each channel's histogram."""

    key = "equalize"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_equalize(program)


class Autocontrast(ColorOp):
    """Stretches each channel, so that its darkest level is 0 and its lightest 255."""

    key = "autocontrast"

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_autocontrast(program)
