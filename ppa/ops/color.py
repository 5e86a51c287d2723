"""The ops that change the values of an image's pixels. Their options are torchvision's."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from ppa.errors import BadValueError, SpecError
from ppa.ops.decoders.image_files import Pixels
from ppa.ops.image_kernel import TENSORS, FusibleOp, kernel_for
from ppa.ops.kernels import color
from ppa.pipeline.definitions import Positive, number_between
from ppa.pipeline.fields import FieldType, Image, ImageTensor, image_size
from ppa.pipeline.kinds import Draws, Map

Strength = Annotated[float, number_between(0), Field(description="a number of 0 or more")]


def _listed(value: object) -> object:
    return (value,) if isinstance(value, int | float) else value


def _grey(image: Pixels) -> Pixels:
    if image.shape[2] == 1:
        return image
    grey = np.empty((*image_size(image), 1), np.uint8)
    color.to_luma(image.reshape(-1), grey.reshape(-1))
    return grey


class Grayscale(Map):
    """Turns an image grey: luma by ITU-R 601, in one channel or repeated in three."""

    key = "grayscale"
    accepts = (Image,)

    channels: Literal[1, 3] = 1

    def output(self, value: Image) -> FieldType:
        return Image((*value.size, self.channels))

    def apply(self, image: Pixels, draws: Draws) -> Pixels:
        grey = _grey(image)
        return grey if self.channels == 1 else np.repeat(grey, 3, axis=2)


class ColorJitter(Map):
    """Changes brightness, contrast, saturation and hue at random, in a random order.

    Each factor is uniform in 1 ± its option, and the hue turns by up to ± `hue` of the circle.
    """

    key = "color_jitter"
    work = "augment"
    accepts = (Image,)
    draws = 8

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, number_between(0, 0.5)] = Field(0.0, description="a number from 0 to 0.5")

    def apply(self, image: Pixels, draws: Draws) -> Pixels:
        image = image.copy()
        flat, coloured = image.reshape(-1), image.shape[2] == 3
        for change in np.argsort(draws[4:]).tolist():
            strength = (self.brightness, self.contrast, self.saturation, self.hue)[change]
            if not strength:
                continue
            least = max(1 - strength, 0)
            factor = least + (1 + strength - least) * draws[change]
            if change == 0:
                color.blend_with_constant(flat, 0.0, factor)
            elif change == 1:
                color.blend_with_constant(flat, float(int(_grey(image).mean() + 0.5)), factor)
            elif change == 2 and coloured:
                color.adjust_saturation(flat, factor)
            elif coloured:
                color.rotate_hue(flat, factor - 1)
        return image


class Normalize(FusibleOp):
    """Converts pixels to floats: (pixel ÷ 255 − mean) ÷ std, as float32 with the channels first."""

    key = "normalize"
    accepts = (Image,)

    mean: Annotated[
        tuple[Annotated[float, number_between(-1e6)], ...], BeforeValidator(_listed)
    ] = Field((0.0,), description="a number, or a list with one for each channel")
    std: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] = Field(
        (1.0,), description="a number above zero, or a list with one for each channel"
    )

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.mean or not self.std:
            raise ValueError("mean and std can't be empty lists")
        return self

    def output(self, value: Image) -> FieldType:
        for option, numbers in (("mean", self.mean), ("std", self.std)):
            if value.channels and len(numbers) not in (1, value.channels):
                raise SpecError(
                    f'{self.name}: "{option}" has {len(numbers)} numbers, but the image has '
                    f"{value.channels} channel(s) here. Give one for each channel."
                )
        return ImageTensor((value.channels, *value.size))

    def apply(self, image: Pixels, draws: Draws) -> Any:
        channels = image.shape[2]
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise BadValueError(f"mean and std don't fit the image's {channels} channel(s)")
        return kernel_for(self, channels, TENSORS).apply(image, image_size(image))

    def scale_and_bias(self, channels: int) -> NDArray[np.float32]:
        mean, std = np.broadcast_to(self.mean, channels), np.broadcast_to(self.std, channels)
        return np.array([1 / (255 * std), -mean / std], np.float32)
