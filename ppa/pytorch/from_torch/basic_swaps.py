"""The few swaps that stores of format 1 were built with.

Such a store holds the output of every other transform itself, under that transform's fingerprint.
So it can feed only a pipeline that was converted with no more swaps than these.
"""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from ppa.pytorch.from_torch import libraries
from ppa.pytorch.from_torch.libraries.swaps import TransformSwap
from ppa.pytorch.from_torch.libraries.torchvision import class_name

_OPTIONS = {
    "Resize": {"size", "interpolation"},
    "RandomResizedCrop": {"size", "interpolation", "scale", "ratio"},
    "CenterCrop": {"size"},
    "RandomCrop": {"size", "padding"},
    "RandomHorizontalFlip": {"p"},
    "RandomVerticalFlip": {"p", "direction"},
    "Grayscale": {"channels"},
    **{name: {"mean", "std"} for name in ("ToTensor", "ToDtype", "ConvertImageDtype")},
}
"""By torchvision's class, the options that its op may have."""


def basic_swap_for(transforms: Sequence[Any], given: Any) -> TransformSwap | None:
    swap, name = libraries.swap_for(transforms, given), class_name(transforms[0])
    if not swap or not swap.op:
        return swap if name in ("ToImage", "PILToTensor", "ToPureTensor") else None
    options = swap.op.options("name")
    fits = name in _OPTIONS and options.keys() <= _OPTIONS[name]
    fits &= isinstance(options.get("padding", 0), int)
    return swap if fits and (name != "Grayscale" or isinstance(given, Image.Image)) else None
