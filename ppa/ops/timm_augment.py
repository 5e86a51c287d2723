"""timm's RandAugment and AutoAugment, whose changes and magnitudes differ from torchvision's."""

import itertools
import math
from bisect import bisect
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, Literal, Self

from pydantic import model_validator

from ppa.ops import color
from ppa.ops.auto_augment import ENHANCEMENTS, MISALIGNS, add_plain_change
from ppa.ops.filters import add_pillow_blur
from ppa.ops.image_kernel import PixelOp
from ppa.ops.image_options import Fill
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels.color import lighten_shadows
from ppa.ops.timm_config import TimmConfig, parse_config
from ppa.ops.warping import add_warp, rotation
from ppa.pipeline.definitions import NonEmptyStr
from ppa.pipeline.fields import Image, ImageWarp

_DRAWS_PER_CHANGE = 4
"""Whether it runs, its magnitude's noise, its sign, and its interpolation."""
_WARPS = {
    "Rotate": 30.0,
    "ShearX": 0.3,
    "ShearY": 0.3,
    "TranslateXRel": 0.45,
    "TranslateYRel": 0.45,
}
"""Each one's amount at a magnitude of 10."""
_NORMAL = NormalDist()


def _amount(name: str, level: float, draw: float) -> tuple[str, float]:
    """A change's plain name and its amount. `level` is a tenth of the magnitude."""
    plain, signed = name.removesuffix("Increasing"), level if draw < 0.5 else -level
    if name in _WARPS:
        return name, signed * _WARPS[name]
    if plain in ENHANCEMENTS:
        return plain, level * 1.8 + 0.1 if name == plain else max(0.1, 1 + signed * 0.9)
    if plain == "Posterize":
        return plain, int(level * 4) if name == plain else 4 - int(level * 4)
    if plain == "Solarize":
        threshold = min(256, int(level * 256))
        return plain, threshold if name == plain else 256 - threshold
    if name == "PosterizeOriginal":
        return "Posterize", int(level * 4) + 4
    if name == "SolarizeAdd":
        return name, min(128, int(level * 110))
    if name == "Desaturate":
        return "Color", 1 - min(0.5 + 0.5 * level, 1)
    if name == "GaussianBlur":
        return name, min(0.1 + 1.9 * level, 2)
    if name == "GaussianBlurRand":
        return "GaussianBlur", 0.1 + (2 * min(level, 1) - 0.1) * draw
    return name, 0.0


def _level(config: TimmConfig, magnitude: float, draw: float) -> float:
    if config.magnitude_std == math.inf:
        magnitude *= draw
    elif config.magnitude_std:
        magnitude += config.magnitude_std * _NORMAL.inv_cdf(draw or 0.5)
    return min(max(magnitude, 0), config.magnitude_max) / 10


def _warp(name: str, amount: float, size: tuple[int, int]) -> ImageWarp:
    if name == "Rotate":
        return rotation(size, amount)
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0]
    if name.startswith("Shear"):
        matrix[1 if name == "ShearX" else 3] = amount
    elif name == "TranslateXRel":
        matrix[2] = amount * size[1]
    else:
        matrix[5] = amount * size[0]
    return ImageWarp(size, size, tuple(matrix))


class TimmAugment(PixelOp):
    """timm's RandAugment or AutoAugment, from the string that its `--aa` option takes."""

    key = "timm_augment"
    work = "augment"
    accepts = (Image,)
    misaligns = MISALIGNS

    config: NonEmptyStr
    """Such as `rand-m9-mstd0.5-inc1` or `original-mstd0.5`."""
    interpolation: Literal["random", "nearest", "bilinear", "bicubic"] = "random"
    """`random` picks bilinear or bicubic for each change."""
    fill: Fill = 128

    @model_validator(mode="after")
    def _parses(self) -> Self:
        parse_config(self.config)
        return self

    @property
    def draws(self) -> int:  # type: ignore[override]
        config = parse_config(self.config)
        return config.layers * (1 + _DRAWS_PER_CHANGE * len(config.choices[0]))

    def pick(self, draws: Any) -> Iterator[tuple[str, float, str]]:
        """The changes that these draws choose, each with its amount and its interpolation."""
        config, at = parse_config(self.config), 0
        weights = config.weights and list(config.weights)
        for _ in range(config.layers):
            if weights:
                ends = list(itertools.accumulate(weights))
                weights[choice := bisect(ends, draws[at] * ends[-1])] = 0
            else:
                choice = int(draws[at] * len(config.choices))
            at += 1
            for name, p, magnitude in config.choices[choice]:
                runs, noise, sign, which = draws[at : (at := at + _DRAWS_PER_CHANGE)]
                if runs < p:
                    either = "bilinear" if which < 0.5 else "bicubic"
                    interpolation = either if self.interpolation == "random" else self.interpolation
                    yield *_amount(name, _level(config, magnitude, noise), sign), interpolation

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        for name, amount, interpolation in self.pick(draws):
            if name in _WARPS:
                add_warp(program, _warp(name, amount, program.size), interpolation, self.fill)
            elif name in ENHANCEMENTS:
                ENHANCEMENTS[name](program, amount)
            elif name == "Posterize":
                color.add_posterize(program, int(amount))
            elif name == "Solarize":
                color.add_solarize(program, amount)
            elif name == "SolarizeAdd":
                program.call(lighten_shadows, amount)
            elif name == "GaussianBlur":
                add_pillow_blur(program, amount)
            else:
                add_plain_change(program, name)
