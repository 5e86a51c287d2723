"""Bilinear resizing of 8-bit pixels, in 16-bit fixed point.

The filter is Pillow's. Pillow rounds to bytes between its two passes and this does not, so the
two differ by at most one level. A band of 16 rows is blended from the source's rows, turned on
its side, blended again and turned back, so that both passes fill whole vectors.

An output's *taps* are int32: the first input that it blends, then the weights from there on.
"""

import math

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel, run_kernel
from ppa.ops.kernels.vectors import (
    F64,
    I32,
    U8,
    U16,
    convert,
    copy_bytes,
    load,
    multiply_high,
    pointer_to,
    prefetch,
    splat,
    store,
    transpose,
)

MAX_SHRINK = 32
"""An output then blends 64 inputs, each of which can add 1/256 of a level to the error."""

_BAND = 16
_TURNED = 2 * _BAND
"""The bytes that one column of a band takes, once it lies on its side."""


@subroutine
def _fill_taps(address: int, before: int, after: int, index: int, reach: float, count: int) -> None:
    """The taps of one output. The weights are of 65,535."""
    scale, taps = before / after, pointer_to(address, I32)
    first = min(max(math.floor((index + 0.5) * scale - reach + 0.5), 0), before - count)
    centre, total, so_far, given = (index + 0.5) * scale - 0.5 - first, 0.0, 0.0, 0
    for tap in range(count):
        total += max(reach - abs(tap - centre), 0.0)
    taps[0], unit = first, 65535 / total
    for tap in range(count):  # rounding the running sum makes the weights add up exactly
        so_far += max(reach - abs(tap - centre), 0.0)
        taps[1 + tap] = int(so_far * unit + 0.5) - given
        given += taps[1 + tap]


@subroutine
def _blend_rows(line: int, source: int, stride: int, length: int, down: int, count: int) -> None:
    """Write to `line` the blend of rows of `length` bytes, in 256ths of a level."""
    taps = pointer_to(down, I32)
    source += taps[0] * stride
    bias = count // 2  # each product is cut short by half a unit on average
    for column in range(length if length < 64 else 0):
        total = splat(bias, U16, 1)
        for tap in range(count):
            level = convert(load(source + tap * stride + column, U8, 1), U16) * 256
            total += multiply_high(level, splat(taps[1 + tap], U16, 1))
        store(line + 2 * column, total)
    for step in range(0, length if length >= 64 else 0, 64):
        column = min(step, length - 64)  # the last vector overlaps, so as not to read past the row
        totals = splat(bias, U16, 64)
        for tap in range(count):
            at = source + tap * stride + column
            prefetch(at + 2 * count * stride)
            levels = convert(load(at, U8, 64), U16) * 256
            totals += multiply_high(levels, splat(taps[1 + tap], U16, 64))
        store(line + 2 * column, totals)


@subroutine
def _blend_columns(
    blended: int, turned: int, pixel: int, width: int, across: int, count: int
) -> None:
    """The horizontal pass, on three channels. With one, the next pixel overwrites the others."""
    first = pointer_to(across, I32)[0]
    for column in range(width):
        taps = pointer_to(across + 4 * (1 + count) * column, I32)
        at = turned + (taps[0] - first) * pixel
        red = green = blue = splat(128 + count // 2, U16, 16)  # so that the top byte is rounded
        for tap in range(count):
            weights = splat(taps[1 + tap], U16, 16)
            red += multiply_high(load(at, U16, 16), weights)
            green += multiply_high(load(at + _TURNED, U16, 16), weights)
            blue += multiply_high(load(at + 2 * _TURNED, U16, 16), weights)
            at += pixel
        store(blended, red)
        store(blended + _TURNED, green)
        store(blended + 2 * _TURNED, blue)
        blended += pixel


@pixel_kernel
def resize_bilinear(call: KernelCall, parameters: Parameters) -> None:
    """Parameters: the six that `resample.py` describes, whether to antialias, and a writer or 0.

    The writer is the address of a kernel in `rows.py`, and is followed by that of its parameters.
    It gets each band while that is in the fastest cache, which makes the whole pass a tenth faster.
    """
    rows, columns, top, left = (
        int(parameters[0]),
        int(parameters[1]),
        int(parameters[2]),
        int(parameters[3]),
    )
    height, width, channels = int(parameters[4]), int(parameters[5]), call.channels
    reach_y = max(call.height / rows * parameters[6], 1.0)
    reach_x = max(call.width / columns * parameters[6], 1.0)
    # One count for all outputs keeps the branches predictable.
    count_y = min(math.ceil(2 * reach_y), call.height)
    count_x = min(math.ceil(2 * reach_x), call.width)
    across, step = call.work, 4 * (1 + count_x)
    for x in range(width):
        _fill_taps(across + x * step, call.width, columns, left + x, reach_x, count_x)
    first, last = pointer_to(across, I32)[0], pointer_to(across + (width - 1) * step, I32)[0]
    source, length = call.source + first * channels, (last + count_x - first) * channels
    made, down = width * channels, across + width * step
    # Rows of 16-bit values, with room for the vectors that run past their ends.
    line_step, done_step = 64 * (length // 32 + 3), 64 * (made // 32 + 3)
    lines = (down + 4 * (1 + count_y) + 63) & -64
    turned = lines + _BAND * line_step
    blended = turned + _BAND * line_step
    done = blended + _BAND * done_step

    for band in range(0, height, _BAND):
        count = min(_BAND, height - band)
        for y in range(count):
            _fill_taps(down, call.height, rows, top + band + y, reach_y, count_y)
            _blend_rows(lines + y * line_step, source, call.stride, length, down, count_y)
        for column in range(0, length, 8):
            block = (lines + 2 * column, line_step, 8 * line_step)
            transpose((turned + column * _TURNED, _TURNED, 16), block, U16)
        _blend_columns(blended, turned, channels * _TURNED, width, across, count_x)
        for pair in range((made + 1) // 2):  # two bytes to a word halves what is turned back
            at = blended + 2 * pair * _TURNED
            low, high = load(at, U16, 16) >> 8, load(at + _TURNED, U16, 16) & 0xFF00
            store(blended + pair * _TURNED, low + high)
        for pair in range(0, (made + 1) // 2, 8):
            block = (done + 2 * pair, done_step, 8 * done_step)
            transpose(block, (blended + pair * _TURNED, _TURNED, 16), U16)
        if parameters[7]:
            writing = pointer_to(int(parameters[8]), F64)
            writing[2] = band
            made_rows = KernelCall(done, done_step, count, width, channels, call.target, blended)
            run_kernel(int(parameters[7]), made_rows, writing)
        else:
            for y in range(count):
                copy_bytes(call.target + (band + y) * made, done + y * done_step, made)
