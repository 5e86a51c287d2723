"""Pixel kernels that blend each pixel with its neighbours: blurring and sharpening."""

from ppa.ops.kernels.borders import source_index
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.color import blend
from ppa.ops.kernels.vectors import (
    F32,
    I32,
    U8,
    U16,
    convert,
    copy_bytes,
    load,
    multiply_high,
    pointer_to,
    splat,
    store,
    to_bytes,
)

_THIRTEENTH = 5042
"""Of 65,536. Multiplying by it divides exactly up to 6,500."""


@pixel_kernel
def convolve(call: KernelCall, parameters: Parameters) -> None:
    """A separable, symmetric filter in float32, rounded to the nearest level.

    Parameters: the padding mode, the vertical and the horizontal radius, and then for each of the
    two its weights from the centre outwards. `work` needs 16 bytes for each pixel of a padded
    row and each vertical weight, and 512 more.
    """
    mode, radius_y, radius_x = int(parameters[0]), int(parameters[1]), int(parameters[2])
    pixel, across, stride = 4 * call.channels, 4 + radius_y, call.stride
    rows = pointer_to(call.work + 4 * radius_y, I32)  # by their distance from the centre
    line = (call.work + 8 * radius_y + 4 + radius_x * pixel + 63) & -64
    for y in range(call.height):
        for tap in range(-radius_y, radius_y + 1):
            rows[tap] = source_index(y + tap, call.height, mode)
        for at in range(0, stride, 64):
            column = call.source + at
            totals = convert(load(column + y * stride, U8, 64), F32) * parameters[3]
            for tap in range(1, radius_y + 1):
                pair = convert(load(column + rows[-tap] * stride, U8, 64), I32)
                pair += convert(load(column + rows[tap] * stride, U8, 64), I32)
                totals += convert(pair, F32) * parameters[3 + tap]
            store(line + 4 * at, totals)
        for tap in range(1, radius_x + 1):
            for x in (-tap, call.width - 1 + tap):
                copy_bytes(
                    line + x * pixel, line + source_index(x, call.width, mode) * pixel, pixel
                )
        for at in range(0, stride, 64):
            centre = line + 4 * at
            totals = load(centre, F32, 64) * parameters[across]
            for tap in range(1, radius_x + 1):
                both = load(centre - tap * pixel, F32, 64) + load(centre + tap * pixel, F32, 64)
                totals += both * parameters[across + tap]
            store(call.target + y * stride + at, to_bytes(totals + 0.5))


@pixel_kernel
def sharpen(call: KernelCall, parameters: Parameters) -> None:
    """Pillow's sharpness, which leaves the outermost pixels as they are.

    Parameters: `blend`'s factor and offset.
    """
    stride, channels, factor, offset = call.stride, call.channels, parameters[0], parameters[1]
    for y in range(call.height):
        row, to = call.source + y * stride, call.target + y * stride
        if y in (0, call.height - 1):
            copy_bytes(to, row, stride)
            continue
        for at in range(channels, stride - channels, 32):
            levels = convert(load(row + at, U8, 32), U16)
            totals = levels * 4 + 6  # its own weight is 5, and 6 rounds to the nearest
            for above in (row + at - stride, row + at, row + at + stride):
                totals += convert(load(above - channels, U8, 32), U16)
                totals += convert(load(above, U8, 32), U16)
                totals += convert(load(above + channels, U8, 32), U16)
            smooth = multiply_high(totals, splat(_THIRTEENTH, U16, 32))
            store(to + at, blend(convert(levels, I32), convert(smooth, I32), factor, offset))
        copy_bytes(to, row, channels)
        copy_bytes(to + stride - channels, row + stride - channels, channels)
