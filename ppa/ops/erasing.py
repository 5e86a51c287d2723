"""Random erasing, which hides rectangles of a normalised image (Zhong et al., 2020)."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from ppa.errors import BadValueError, SpecError
from ppa.ops.image_kernel import InPlaceOp
from ppa.ops.image_options import Range, listed, twice, uniform_in
from ppa.ops.kernels.noise import normal_noise
from ppa.pipeline.definitions import Probability, ascending, number_between
from ppa.pipeline.fields import FieldType, ImageTensor
from ppa.pipeline.kinds import Draws

_ATTEMPTS = 10
_Count = Annotated[int, number_between(1, 1000)]
_Values = Annotated[
    tuple[Annotated[float, number_between(-1e4, 1e4)], ...],
    BeforeValidator(listed),
    Field(min_length=1),
]


class RandomErasing(InPlaceOp):
    """With probability `p`, overwrites random rectangles, as torchvision and timm do."""

    key = "random_erasing"
    work = "augment"
    accepts = (ImageTensor,)
    draws = 2  # whether it erases, and a seed for the rest

    p: Probability = 0.5
    scale: Annotated[tuple[Probability, Probability], AfterValidator(ascending)] = Field(
        (0.02, 0.33), description="[lowest, highest], from 0 to 1"
    )
    """The share of the image's area, for all rectangles together."""
    ratio: Range = (0.3, 3.3)
    """A rectangle's height ÷ width."""
    value: _Values | Literal["noise", "random_color"] = Field(
        (0.0,), description="a number, one for each channel, noise or random_color"
    )
    """Noise is standard normal: for each pixel, or with `random_color` for each rectangle."""
    count: Annotated[tuple[_Count, _Count], BeforeValidator(twice), AfterValidator(ascending)] = (
        Field((1, 1), description="a whole number from 1 to 1000, or [fewest, most]")
    )

    def _misfit(self, channels: int | None) -> str | None:
        if channels and isinstance(self.value, tuple) and len(self.value) not in (1, channels):
            return f'"value" has {len(self.value)} numbers, but the image has {channels} channel(s)'
        return None

    def output(self, value: ImageTensor) -> FieldType:
        if misfit := self._misfit(value.channels):
            raise SpecError(f"{self.name}: {misfit}. Give one for each channel.")
        return value

    def rectangles(
        self, height: int, width: int, rng: np.random.Generator
    ) -> Iterator[tuple[slice, slice]]:
        """The rows and columns of each. One that does not fit in ten attempts is left out."""
        count = self.count[0] + int(rng.random() * (self.count[1] - self.count[0] + 1))
        for _ in range(count):
            for _ in range(_ATTEMPTS):
                draws = rng.random(4).tolist()
                area = height * width * uniform_in(self.scale, draws[0]) / count
                ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws[1]
                rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
                if rows < height and columns < width:
                    top, left = (
                        int(draws[2] * (height - rows + 1)),
                        int(draws[3] * (width - columns + 1)),
                    )
                    yield slice(top, top + rows), slice(left, left + columns)
                    break

    def apply_in_place(self, image: NDArray[Any], draws: Draws) -> None:
        if draws[0] >= self.p:
            return
        if misfit := self._misfit(len(image)):
            raise BadValueError(misfit)
        rng = np.random.Generator(np.random.SFC64(int(draws[1] * 2**53)))
        for rows, columns in self.rectangles(image.shape[1], image.shape[2], rng):
            part = image[:, rows, columns]
            if isinstance(self.value, tuple):
                part[...] = np.array(self.value, np.float32)[:, None, None]
            elif self.value == "noise":
                part[...] = normal_noise(rng, part.size).reshape(part.shape)
            else:
                part[...] = rng.standard_normal((len(image), 1, 1), np.float32)
