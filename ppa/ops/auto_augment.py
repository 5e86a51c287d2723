"""RandAugment, TrivialAugment and AutoAugment, as torchvision does them with PIL images."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from ppa.ops import color
from ppa.ops.augment_policies import sub_policies
from ppa.ops.filters import add_sharpness
from ppa.ops.image_kernel import PixelOp
from ppa.ops.image_options import Fill
from ppa.ops.image_program import ImageProgram
from ppa.ops.warping import AffineParameters, WarpInterpolation, add_warp, rotation
from ppa.pipeline.definitions import number_between
from ppa.pipeline.fields import Image, ImageWarp

ENHANCEMENTS = {
    "Brightness": color.add_brightness,
    "Color": color.add_saturation,
    "Contrast": color.add_contrast,
    "Sharpness": add_sharpness,
}
MISALIGNS = "rotates and shears its image. Use one_of with random_affine and the colour ops instead"
_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
CHANGES = ("Identity", *_WARPS, *ENHANCEMENTS, "Posterize", "Solarize", "AutoContrast", "Equalize")
_Bins = Annotated[int, number_between(2, 1000), Field(description="a whole number from 2 to 1000")]


class _Strongest(NamedTuple):
    """What each change does at the highest magnitude."""

    shear: float = 0.3
    shift: int | None = None
    """In pixels. By default, 150/331 of the side."""
    degrees: float = 30.0
    enhancement: float = 0.9
    bits_lost: int = 4


def add_plain_change(program: ImageProgram, name: str) -> None:
    """Add one of the changes that have no magnitude."""
    if name == "AutoContrast":
        color.add_autocontrast(program)
    elif name == "Equalize":
        color.add_equalize(program)
    elif name == "Invert":
        color.add_solarize(program, 0)


class _Augmenting(PixelOp):
    """The base of the ops that pick changes and their magnitudes from torchvision's list."""

    work = "augment"
    accepts = (Image,)
    misaligns = MISALIGNS
    strongest: ClassVar[_Strongest] = _Strongest()

    interpolation: WarpInterpolation = "nearest"
    fill: Fill = 0

    @abstractmethod
    def _levels(self, draws: Any) -> Iterator[tuple[str, float, float]]:
        """For each change: its name, its magnitude from 0 to 1, and the draw for its sign."""

    def pick(self, size: tuple[int, int], draws: Any) -> Iterator[tuple[str, float]]:
        """The changes that these draws choose, each with its amount."""
        most = self.strongest
        for name, level, draw in self._levels(draws):
            if name == "Posterize":
                yield name, 8 - round(level * most.bits_lost)
            elif name == "Solarize":
                yield name, round(255 * (1 - level), 6)
            elif name in _WARPS or name in ENHANCEMENTS:
                if name.startswith("Translate"):
                    scale = most.shift or 150 / 331 * size[name == "TranslateX"]
                else:
                    scale = most.shear if name.startswith("Shear") else most.enhancement
                    scale = most.degrees if name == "Rotate" else scale
                yield name, float(np.float32(level * scale if draw < 0.5 else -level * scale))
            else:
                yield name, 0.0

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        for name, amount in self.pick(program.size, draws):
            if name in _WARPS:
                add_warp(program, _warp(name, amount, program.size), self.interpolation, self.fill)
            elif name in ENHANCEMENTS:
                ENHANCEMENTS[name](program, 1 + amount)
            elif name == "Posterize":
                color.add_posterize(program, int(amount))
            elif name == "Solarize":
                color.add_solarize(program, amount)
            else:
                add_plain_change(program, name)


def _warp(name: str, amount: float, size: tuple[int, int]) -> ImageWarp:
    if name == "Rotate":
        return rotation(size, amount)
    is_shear = name.startswith("Shear")
    amount = math.degrees(math.atan(amount)) if is_shear else int(amount)
    pair = (amount, 0.0) if name.endswith("X") else (0.0, amount)
    return ImageWarp(
        size,
        size,
        (AffineParameters(shear=pair) if is_shear else AffineParameters(shift=pair)).matrix((0, 0)),
    )


class RandAugment(_Augmenting):
    """Makes `num_ops` random changes to an image, all of one `magnitude` (Cubuk et al., 2020)."""

    key = "rand_augment"

    num_ops: Annotated[int, number_between(1, 100)] = Field(
        2, description="a whole number from 1 to 100"
    )
    magnitude: Annotated[int, number_between(0)] = Field(
        9, description="a whole number of 0 or more"
    )
    num_magnitude_bins: _Bins = 31

    @model_validator(mode="after")
    def _is_a_bin(self) -> Self:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(
                f"magnitude must be below num_magnitude_bins, which is {self.num_magnitude_bins}"
            )
        return self

    @property
    def draws(self) -> int:  # type: ignore[override]
        return 2 * self.num_ops

    def _levels(self, draws: Any) -> Iterator[tuple[str, float, float]]:
        level = self.magnitude / (self.num_magnitude_bins - 1)
        for at in range(0, len(draws), 2):
            yield CHANGES[int(draws[at] * len(CHANGES))], level, draws[at + 1]


class TrivialAugment(_Augmenting):
    """Makes one change of a random kind and size: TrivialAugmentWide (Müller and Hutter, 2021)."""

    key = "trivial_augment"
    draws = 3
    strongest = _Strongest(shear=0.99, shift=32, degrees=135.0, enhancement=0.99, bits_lost=6)

    num_magnitude_bins: _Bins = 31

    def _levels(self, draws: Any) -> Iterator[tuple[str, float, float]]:
        level = int(draws[1] * self.num_magnitude_bins) / (self.num_magnitude_bins - 1)
        yield CHANGES[int(draws[0] * len(CHANGES))], level, draws[2]


class AutoAugment(_Augmenting):
    """Runs a random one of a learned policy's pairs of changes (Cubuk et al., 2019)."""

    key = "auto_augment"
    draws = 5

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"

    def _levels(self, draws: Any) -> Iterator[tuple[str, float, float]]:
        pairs = sub_policies(self.policy)
        for number, change in enumerate(pairs[int(draws[0] * len(pairs))]):
            if draws[1 + number] < change.p:
                yield change.name, change.magnitude / 9, draws[3 + number]
