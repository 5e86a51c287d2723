"""Scales grey images of 16 or 32 bits, or of floats, to 8-bit pixels.

Pillow clips their values to 0-255, which is right for those that lie there, and turns other
pictures white or black.
"""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ppa.errors import BadValueError, InputError
from ppa.ops.decoders.image_files import Pixels, to_rgb

if TYPE_CHECKING:
    from ppa.ops.image_decoding import DecodeImage

EIGHT_BITS = (0.0, 255.0)
_BLOCK_PIXELS = 2**20
"""Scaled at once, since that takes eight bytes for each."""
_first_seen: dict[int, dict[bool, float]] = {}
"""The highest value in a stage's first image of integers, by its `id` and `is_32_bits`."""


def to_eight_bits(stage: "DecodeImage", image: Image.Image) -> Pixels:
    if not image.mode.startswith(("I", "F")) or stage.grey_range == EIGHT_BITS:
        return to_rgb(image)
    values = np.asarray(image)
    black, white = stage.grey_range or _implied_range(stage, image, values)
    if values.dtype.kind == "f":
        if np.isnan(values).any():
            raise BadValueError("it holds NaN, for which there is no grey level")
        scale = 255 / (white - black)
    else:
        scale = 256 / (white - black + 1)  # so that 0 to 65,535 keeps the top 8 bits
    pixels, rows = np.empty((*values.shape, 3), np.uint8), _BLOCK_PIXELS // image.width + 1
    for top in range(0, image.height, rows):
        block = values[top : top + rows]
        grey = (np.subtract(block, black, dtype=np.float64) * scale).clip(0, 255).astype(np.uint8)
        grey[block >= white] = 255
        pixels[top : top + rows] = np.repeat(grey[:, :, None], 3, axis=2)
    return pixels


def _implied_range(
    stage: "DecodeImage", image: Image.Image, values: NDArray[Any]
) -> tuple[float, float]:
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind == "f":
        if low > -1 and high < 256 and not 0 < high <= 1:  # resampling overshoots a little
            return EIGHT_BITS
    elif stage.field and stage.is_mask(stage.field) and low >= 0:
        if high > 255 and not np.isin(values, (0, 2**16 - 1)).all():
            raise BadValueError(
                f"the mask has the value {high}, which 8 bits can't hold; decode it in a python "
                "stage, or if it is a picture, give the option grey_range: [BLACK, WHITE]"
            )
        return EIGHT_BITS
    elif low >= 0 and high < 2**16:
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
            return 0, 2**12 - 1
        if high:
            _refuse_two_scales(stage, high, is_32_bits=values.itemsize == 4)
        return EIGHT_BITS if high < 256 else (0, 2**16 - 1)
    raise BadValueError(
        f"its values run from {low:g} to {high:g}, and it does not say which are black and white; "
        f"give {stage.name} the option grey_range: [BLACK, WHITE]"
    )


def _refuse_two_scales(stage: "DecodeImage", high: float, is_32_bits: bool) -> None:
    """Raises if images under and over 256 are mixed: the former may be dark, or 8-bit."""
    if id(stage) not in _first_seen:
        weakref.finalize(stage, _first_seen.pop, id(stage), None)
    first = _first_seen.setdefault(id(stage), {}).setdefault(is_32_bits, high)
    if (first < 256) != (high < 256):
        raise InputError(
            f"{stage.name}: one grey image of 16 or 32 bits reaches only {min(first, high)} and "
            f"another {max(first, high)}, so their scale is not clear. Give it the values of black "
            "and white, as in grey_range: [0, 65535]."
        )
