"""Pixel kernels that turn the hue of RGB pixels: through floats, or through Pillow's 8-bit HSV."""

from typing import Any

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import (
    F32,
    F64,
    I32,
    convert,
    floor,
    load_rgb,
    maximum,
    minimum,
    store_rgb,
    to_bytes,
    where,
)


@subroutine
def _channel(place: Any, top: Any, chroma: Any) -> Any:
    """One channel of HSV colours. `place` is the hue in sixths, plus 5, 3 or 1 for R, G or B."""
    place = place - floor(place / 6) * 6
    return to_bytes(top - chroma * maximum(minimum(minimum(place, 4 - place), 1), 0) + 0.5)


@subroutine
def _store_hsv(address: int, sixths: Any, top: Any, chroma: Any) -> None:
    red, green = _channel(sixths + 5, top, chroma), _channel(sixths + 3, top, chroma)
    store_rgb(address, red, green, _channel(sixths + 1, top, chroma))


@pixel_kernel
def turn_hue(call: KernelCall, parameters: Parameters) -> None:
    """Parameter: the share of the circle. Each pixel keeps its largest and smallest level."""
    shift = 6 * parameters[0]
    for at in range(0, 3 * call.height * call.width, 48):
        levels = load_rgb(call.source + at)
        red, green, blue = convert(levels[0], F32), convert(levels[1], F32), convert(levels[2], F32)
        top = maximum(maximum(red, green), blue)
        chroma = top - minimum(minimum(red, green), blue)
        lean = where(top == red, green - blue, where(top == green, blue - red, red - green))
        lean = lean / maximum(chroma, 1)
        sixths = where(top == red, lean, where(top == green, lean + 2, lean + 4))
        _store_hsv(call.target + at, sixths + shift, top, chroma)


@pixel_kernel
def turn_hue_in_bytes(call: KernelCall, parameters: Parameters) -> None:
    """Parameter: what is added to the 8-bit hue.

    One step of that hue is up to six levels, so it is rounded at just the places where Pillow's is.
    """
    shift = int(parameters[0])
    for at in range(0, 3 * call.height * call.width, 48):
        levels = load_rgb(call.source + at)
        red, green, blue = convert(levels[0], F32), convert(levels[1], F32), convert(levels[2], F32)
        top = maximum(maximum(red, green), blue)
        chroma = top - minimum(minimum(red, green), blue)
        # The two channels beside the largest: before it on the colour wheel, and after it.
        before = where(top == red, blue, where(top == green, red, green))
        after = where(top == red, green, where(top == green, blue, red))
        plus = convert((top - before) / maximum(chroma, 1), F64)
        minus = convert((top - after) / maximum(chroma, 1), F64)
        plus = where(top == red, plus, where(top == green, plus + 2, plus + 4))
        turns = convert(convert(plus - minus, F32), F64) / 6 + 1
        turns = convert(convert(turns - floor(turns), F32), F64)
        hue = (convert(turns * 255, I32) + shift) & 255
        saturation = convert(convert(chroma / maximum(top, 1), F64) * 255, I32)
        chroma = top * convert(saturation, F32) * (1 / 255)
        _store_hsv(call.target + at, convert(hue, F32) * (6 / 255), top, chroma)
