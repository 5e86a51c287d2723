"""Colour kernels on flat arrays of 8-bit pixels. They work in place unless `out` is given."""

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel, subroutine

FlatPixels = NDArray[np.uint8]
_ZERO, _ONE, _TWO, _FOUR, _SIX = map(np.float32, (0, 1, 2, 4, 6))  # plain numbers would be float64


@subroutine
def _luma(pixels: FlatPixels, pixel: int) -> int:
    """A pixel's grey level by ITU-R 601, in Pillow's 16-bit fixed point."""
    red, green, blue = pixels[3 * pixel], pixels[3 * pixel + 1], pixels[3 * pixel + 2]
    weighted = 19595 * np.int32(red) + 38470 * np.int32(green) + 7471 * np.int32(blue)
    return int(weighted + 32768) >> 16


@subroutine
def _blend(value: int, base: float, factor: float) -> np.uint8:
    blended = np.float32(base) + np.float32(factor) * (np.float32(value) - np.float32(base))
    return np.uint8(np.int32(min(max(blended, _ZERO), np.float32(255))))


@kernel
def to_luma(pixels: FlatPixels, out: FlatPixels) -> None:
    for pixel in range(len(out)):
        out[pixel] = _luma(pixels, pixel)


@kernel
def blend_with_constant(values: FlatPixels, base: float, factor: float) -> None:
    """Multiply each value's distance from `base` by `factor`."""
    for index in range(len(values)):
        values[index] = _blend(values[index], base, factor)


@kernel
def adjust_saturation(pixels: FlatPixels, factor: float) -> None:
    for pixel in range(len(pixels) // 3):
        grey = _luma(pixels, pixel)
        for channel in range(3):
            pixels[3 * pixel + channel] = _blend(pixels[3 * pixel + channel], grey, factor)


@kernel
def rotate_hue(pixels: FlatPixels, turns: float) -> None:
    """Rotate the hue, which leaves each pixel's largest and smallest channel as they are."""

    shift = np.float32(6 * turns)
    for pixel in range(len(pixels) // 3):
        at = 3 * pixel
        red, green = np.float32(pixels[at]), np.float32(pixels[at + 1])
        blue = np.float32(pixels[at + 2])
        top = max(red, green, blue)
        chroma = top - min(red, green, blue)
        if top == red:
            sector, lean = _ZERO, green - blue
        elif top == green:
            sector, lean = _TWO, blue - red
        else:
            sector, lean = _FOUR, red - green
        hue = sector + lean / max(chroma, _ONE) + shift
        for channel in range(3):
            place = hue + np.float32(5 - 2 * channel)
            place -= _SIX * np.floor(place / _SIX)
            drop = chroma * max(min(place, _FOUR - place, _ONE), _ZERO)
            pixels[at + channel] = np.int32(top - drop + np.float32(0.5))
