"""Each recipe's parameters, from which every library's version of it is made."""

from dataclasses import dataclass, replace
from typing import Literal

CLASSES = 1000
BLUR_SIGMA = (0.1, 2.0)
SOLARIZE_THRESHOLD = 128


@dataclass(frozen=True)
class View:
    """The steps that make one output image, in their order. A `_p` is a step's probability."""

    size: int = 224
    scale: tuple[float, float] = (0.08, 1.0)
    bicubic: bool = False
    rotation: float = 0
    """In degrees. With it, a rotation and a centre crop replace the resized crop and the flip."""
    policy: Literal["trivial_augment", "rand_augment"] | None = None
    """torchvision's TrivialAugmentWide, or timm's `rand-m9-mstd0.5-inc1`."""
    jitter: tuple[float, float, float, float] | None = None
    """Brightness, contrast, saturation and hue."""
    jitter_p: float = 1
    gray_p: float = 0
    blur_p: float = 0
    blur_taps: int = 0
    solarize_p: float = 0
    erase_p: float = 0
    """Erasing comes after normalising."""
    erase_with_noise: bool = False


@dataclass(frozen=True)
class Recipe:
    views: tuple[View, ...]
    resizes: bool = False
    """Whether the shorter side is first brought to 256, which can be done offline."""
    mix_alphas: tuple[float, float] | None = None
    """Of MixUp and of CutMix, one of which is applied to each batch."""


_JITTER = (0.4, 0.4, 0.4, 0)
_SIMCLR = View(jitter=(0.8, 0.8, 0.8, 0.2), jitter_p=0.8, gray_p=0.2, blur_p=0.5, blur_taps=23)
_DINO = View(
    scale=(0.32, 1),
    bicubic=True,
    jitter=(0.4, 0.4, 0.2, 0.1),
    jitter_p=0.8,
    gray_p=0.2,
    blur_taps=9,
)
_DINO_GLOBAL = replace(_DINO, blur_p=1), replace(_DINO, blur_p=0.1, solarize_p=0.2)
_DINO_LOCAL = replace(_DINO, size=96, scale=(0.05, 0.32), blur_p=0.5)
_RESNET = View(size=176, policy="trivial_augment", erase_p=0.1)
_DEIT = View(bicubic=True, policy="rand_augment", erase_p=0.25, erase_with_noise=True)

RECIPES = {
    "imagenet": Recipe((View(),)),
    "mae": Recipe((View(scale=(0.2, 1), bicubic=True),)),
    "jitter": Recipe((View(jitter=_JITTER),)),
    "resnet-v2": Recipe((_RESNET,), mix_alphas=(0.2, 1.0)),
    "deit": Recipe((_DEIT,), mix_alphas=(0.8, 1.0)),
    "simclr": Recipe((_SIMCLR,) * 2),
    "dino": Recipe(_DINO_GLOBAL + (_DINO_LOCAL,) * 8),
    "rotate": Recipe((View(rotation=15, jitter=_JITTER),), resizes=True),
}
