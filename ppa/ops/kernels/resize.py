"""Antialiased bilinear resizing of 8-bit pixels, in 16-bit fixed point.

The filter is Pillow's. Pillow rounds to bytes between its two passes and this does not, so the
two differ by at most one level. A band of 16 rows is blended from the source's rows, turned on
its side, blended again and turned back, so that both passes fill whole vectors.
"""

import numpy as np
from numpy.typing import NDArray

from ppa.native import subroutine
from ppa.ops.kernels.vectors import (
    U8,
    U16,
    convert,
    load,
    multiply_high,
    prefetch,
    splat,
    store,
    transpose,
)

BAND = 16
MAX_TAPS = 64
"""How many inputs an output may blend. Each can add 1/256 of a level to the error."""

Taps = NDArray[np.int32]
"""For one output: the first input that it blends, then the weights from there on, of 65,535."""

_TURNED = 2 * BAND
"""The bytes that one column of a band takes, once it lies on its side."""


@subroutine
def tap_count(before: int, after: int) -> int:
    """How many inputs each output blends. One count for all keeps the branches predictable."""
    return min(int(np.ceil(2 * max(before / after, 1.0))), before)


@subroutine
def first_tap(before: int, after: int, index: int) -> int:
    scale = before / after
    first = int(np.floor((index + 0.5) * scale - max(scale, 1.0) + 0.5))
    return min(max(first, 0), before - tap_count(before, after))


@subroutine
def fill_taps(before: int, after: int, index: int, taps: Taps) -> None:
    scale, count, first = before / after, tap_count(before, after), first_tap(before, after, index)
    reach, centre = max(scale, 1.0), (index + 0.5) * scale - 0.5 - first
    total, so_far, given = 0.0, 0.0, 0
    for tap in range(count):
        total += max(reach - abs(tap - centre), 0.0)
    taps[0], unit = first, 65535 / total
    for tap in range(count):  # rounding the running sum makes the weights add up exactly
        so_far += max(reach - abs(tap - centre), 0.0)
        taps[1 + tap] = int(so_far * unit + 0.5) - given
        given += taps[1 + tap]


@subroutine
def _line_bytes(length: int) -> int:
    """The bytes for a row of 16-bit values, with room for the vectors that run past its end."""
    return 64 * (length // 32 + 3)


@subroutine
def work_bytes(source_row: int, output_row: int) -> int:
    """The scratch memory that `resize_band` needs, for rows of these many bytes."""
    return 2 * BAND * (_line_bytes(source_row) + _line_bytes(output_row))


@subroutine
def _blend_rows(line: int, source: int, stride: int, length: int, taps: Taps, count: int) -> None:
    """Write to `line` the blend of rows of `length` bytes, in 256ths of a level."""
    source += taps[0] * stride
    bias = count // 2  # each product is cut short by half a unit on average
    for column in range(length if length < 64 else 0):
        total = splat(bias, U16, 1)
        for tap in range(count):
            level = convert(load(source + tap * stride + column, U8, 1), U16) * splat(256, U16, 1)
            total += multiply_high(level, splat(taps[1 + tap], U16, 1))
        store(line + 2 * column, total)
    for step in range(0, length if length >= 64 else 0, 64):
        column = min(step, length - 64)  # the last vector overlaps, so as not to read past the row
        totals = splat(bias, U16, 64)
        for tap in range(count):
            at = source + tap * stride + column
            prefetch(at + 2 * count * stride)
            levels = convert(load(at, U8, 64), U16) * splat(256, U16, 64)
            totals += multiply_high(levels, splat(taps[1 + tap], U16, 64))
        store(line + 2 * column, totals)


@subroutine
def _blend_columns(blended: int, turned: int, channels: int, across: Taps, count: int) -> None:
    """The horizontal pass, on three channels. With one, the next pixel overwrites the others."""
    pixel = channels * _TURNED
    for column in range(len(across)):
        at = turned + (across[column, 0] - across[0, 0]) * pixel
        red = green = blue = splat(128 + count // 2, U16, 16)  # so that the top byte is rounded
        for tap in range(count):
            weights = splat(across[column, 1 + tap], U16, 16)
            red += multiply_high(load(at, U16, 16), weights)
            green += multiply_high(load(at + _TURNED, U16, 16), weights)
            blue += multiply_high(load(at + 2 * _TURNED, U16, 16), weights)
            at += pixel
        store(blended, red)
        store(blended + _TURNED, green)
        store(blended + 2 * _TURNED, blue)
        blended += pixel


@subroutine
def resize_band(
    source: int,
    stride: int,
    channels: int,
    down: Taps,
    across: Taps,
    counts: tuple[int, int],
    work: int,
) -> tuple[int, int]:
    """Make a row for each of `down`. Returns where in `work` they lie, and how far apart."""
    length = (across[-1, 0] + counts[1] - across[0, 0]) * channels
    made = len(across) * channels
    line_step, done_step = _line_bytes(length), _line_bytes(made)
    lines, turned = work, work + BAND * line_step
    blended = turned + BAND * line_step
    done = blended + BAND * done_step

    source += across[0, 0] * channels
    for row in range(len(down)):
        _blend_rows(lines + row * line_step, source, stride, length, down[row], counts[0])
    for column in range(0, length, 8):
        block = (lines + 2 * column, line_step, 8 * line_step)
        transpose((turned + column * _TURNED, _TURNED, 16), block)
    _blend_columns(blended, turned, channels, across, counts[1])
    for pair in range((made + 1) // 2):  # two bytes to a word halves what is turned back
        at = blended + 2 * pair * _TURNED
        low = load(at, U16, 16) >> splat(8, U16, 16)
        high = load(at + _TURNED, U16, 16) & splat(0xFF00, U16, 16)
        store(blended + pair * _TURNED, low + high)
    for pair in range(0, (made + 1) // 2, 8):
        block = (done + 2 * pair, done_step, 8 * done_step)
        transpose(block, (blended + pair * _TURNED, _TURNED, 16))
    return done, done_step
