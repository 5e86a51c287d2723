"""The op that turns 8-bit pixels into the floats that a model takes."""

import functools
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from ppa.errors import BadValueError, SpecError
from ppa.ops.decoders.image_files import Pixels
from ppa.ops.image_kernel import TENSORS, ImageKernel, NormalizingOp
from ppa.ops.image_options import listed
from ppa.pipeline.definitions import Positive, number_between
from ppa.pipeline.fields import FieldType, Image, ImageTensor
from ppa.pipeline.kinds import Draws


class Normalize(NormalizingOp):
    """Converts pixels to floats: (pixel ÷ 255 − mean) ÷ std, as float32 with the channels first."""

    key = "normalize"
    accepts = (Image,)

    mean: Annotated[tuple[Annotated[float, number_between(-1e6)], ...], BeforeValidator(listed)] = (
        Field((0.0,), description="a number, or a list with one for each channel")
    )
    std: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = Field(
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
        return _kernel_for(self).apply(image, {})

    def scale_and_bias(self, channels: int) -> NDArray[np.float32]:
        mean, std = np.broadcast_to(self.mean, channels), np.broadcast_to(self.std, channels)
        return np.array([1 / (255 * std), -mean / std], np.float32)


@functools.lru_cache(64)
def _kernel_for(op: Normalize) -> ImageKernel:
    return ImageKernel([op], TENSORS)
