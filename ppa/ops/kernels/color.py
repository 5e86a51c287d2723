"""Pixel kernels that treat each pixel alone. Their arithmetic and rounding are Pillow's."""

from typing import Any

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import (
    F32,
    F64,
    I32,
    U8,
    convert,
    load,
    load_rgb,
    minimum,
    pointer_to,
    splat,
    store,
    store_rgb,
    to_bytes,
    where,
)


@subroutine
def _luma(red: Any, green: Any, blue: Any) -> Any:
    """Grey levels by ITU-R 601, in 16-bit fixed point."""
    return (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16


@subroutine
def blend(levels: Any, base: Any, factor: float, offset: float) -> Any:
    """Bytes whose distance from `base` is `factor` times that of `levels`. Both are I32.

    `offset` is added before rounding down, so 0.5 rounds to the nearest level.
    """
    return to_bytes(convert(base, F32) + convert(levels - base, F32) * factor + offset)


@pixel_kernel
def to_grey(call: KernelCall, parameters: Parameters) -> None:
    """RGB to luma. Parameter: the output's channels."""
    for pixel in range(0, call.height * call.width, 16):
        red, green, blue = load_rgb(call.source + 3 * pixel)
        grey = convert(_luma(red, green, blue), U8)
        if parameters[0] == 1:
            store(call.target + pixel, grey)
        else:
            store_rgb(call.target + 3 * pixel, grey, grey, grey)


@pixel_kernel
def repeat_channel(call: KernelCall, parameters: Parameters) -> None:
    """Grey to RGB."""
    for pixel in range(0, call.height * call.width, 16):
        grey = load(call.source + pixel, U8, 16)
        store_rgb(call.target + 3 * pixel, grey, grey, grey)


@subroutine
def _mean_luma(call: KernelCall) -> int:
    count, totals, total = call.height * call.width, splat(0, F64, 16), 0.0
    store(call.source + count * call.channels, splat(0, U8, 64))  # the last vector reads these
    for pixel in range(0, count, 16):
        if call.channels == 3:
            red, green, blue = load_rgb(call.source + 3 * pixel)
            totals += convert(_luma(red, green, blue), F64)
        else:
            totals += convert(load(call.source + pixel, U8, 16), F64)
    store(call.work, totals)
    for lane in range(16):
        total += pointer_to(call.work, F64)[lane]
    return int(total / count + 0.5)


@pixel_kernel
def scale_levels(call: KernelCall, parameters: Parameters) -> None:
    """Brightness or contrast.

    Parameters: `blend`'s factor and offset, and whether its base is the mean luma.
    """
    factor, offset = parameters[0], parameters[1]
    base = splat(_mean_luma(call) if parameters[2] else 0, I32, 16)
    for at in range(0, call.height * call.width * call.channels, 16):
        levels = convert(load(call.source + at, U8, 16), I32)
        store(call.target + at, blend(levels, base, factor, offset))


@pixel_kernel
def multiply_add(call: KernelCall, parameters: Parameters) -> None:
    """Parameters: what each level is multiplied by, and what is then added."""
    factor, added = parameters[0], parameters[1]
    for at in range(0, call.height * call.width * call.channels, 16):
        store(
            call.target + at,
            to_bytes(convert(load(call.source + at, U8, 16), F32) * factor + added),
        )


@pixel_kernel
def scale_saturation(call: KernelCall, parameters: Parameters) -> None:
    """For RGB. Parameters: `blend`'s factor and offset."""
    factor, offset = parameters[0], parameters[1]
    for at in range(0, 3 * call.height * call.width, 48):
        red, green, blue = load_rgb(call.source + at)
        grey = _luma(red, green, blue)
        store_rgb(
            call.target + at,
            blend(red, grey, factor, offset),
            blend(green, grey, factor, offset),
            blend(blue, grey, factor, offset),
        )


@pixel_kernel
def keep_bits(call: KernelCall, parameters: Parameters) -> None:
    """Posterising. Parameter: a mask of the bits to keep."""
    mask = int(parameters[0])
    for at in range(0, call.height * call.width * call.channels, 64):
        store(call.target + at, load(call.source + at, U8, 64) & mask)


@pixel_kernel
def invert_from(call: KernelCall, parameters: Parameters) -> None:
    """Solarising. Parameter: the lowest level that is inverted, up to 255."""
    threshold = int(parameters[0])
    for at in range(0, call.height * call.width * call.channels, 64):
        levels = load(call.source + at, U8, 64)
        store(call.target + at, where(levels < threshold, levels, 255 - levels))


@pixel_kernel
def lighten_shadows(call: KernelCall, parameters: Parameters) -> None:
    """Parameter: what is added to the levels below 128."""
    added = int(parameters[0])
    for at in range(0, call.height * call.width * call.channels, 64):
        levels = load(call.source + at, U8, 64)
        store(call.target + at, where(levels < 128, levels + minimum(255 - levels, added), levels))
