"""Resizing 8-bit pixels to the bits that Pillow gives: nearest, bicubic, Lanczos and bilinear.

Each resizing kernel makes only a window of the resized image. Its first six parameters are the
resized image's height and width, and then the window's top, left, height and width.

Pillow's filters have weights of 22 bits, and it clips and rounds to bytes between its two passes.
An output's *taps* are int32: the first input that it blends, then the weights from there on.
"""

import math
from typing import NamedTuple

from ppa.native import kernel_holding_gil, subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import (
    F64,
    I32,
    U8,
    convert,
    copy_bytes,
    load,
    pointer_to,
    prefetch,
    splat,
    store,
    to_bytes,
    transpose,
)

BILINEAR, BICUBIC, LANCZOS = 1, 2, 3
"""Each filter is named by its radius, in pixels."""

_BITS = 22
_HALF = 1 << (_BITS - 1)
_BAND = 16


class FilterTaps(NamedTuple):
    """The taps of all outputs along one axis."""

    address: int
    outputs: int
    count: int  # type: ignore[assignment]
    """How many inputs each output blends. One count for all keeps the branches predictable."""
    first: int
    """The first input that any output blends. Each output's own first is counted from it."""
    inputs: int


@kernel_holding_gil
def resize_work_bytes(height: int, width: int, rows: int, columns: int) -> int:
    """Enough scratch memory for any kernel to resize `height` × `width` to `rows` × `columns`."""
    between_passes = 3 * max(height * columns, rows * width)
    return between_passes + 512 * (width + columns + 32) + 128 * (height + rows)


@subroutine
def _weight(radius: int, x: float) -> float:
    x = abs(x)
    if x >= radius:
        return 0.0
    if radius == BILINEAR:
        return 1.0 - x
    if radius == BICUBIC:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1.0 else (((x - 5) * x + 8) * x - 4) * -0.5
    angle, third = x * math.pi, x / 3 * math.pi
    return math.sin(angle) / angle * (math.sin(third) / third) if x else 1.0


@subroutine
def _make_taps(
    address: int, radius: int, before: int, after: int, start: int, outputs: int
) -> FilterTaps:
    """The taps of the outputs from `start` on, where `before` pixels become `after`."""
    scale = before / after
    reach, squeeze = radius * max(scale, 1.0), 1.0 / max(scale, 1.0)
    count = min(math.ceil(2 * reach), before)
    weights, address = pointer_to(address, F64), address + 8 * count
    origin = first = 0
    for output in range(outputs):
        centre, total = (start + output + 0.5) * scale, 0.0
        first = min(max(int(centre - reach + 0.5), 0), before - count)
        origin = origin if output else first
        for tap in range(count):
            weights[tap] = _weight(radius, (tap + first - centre + 0.5) * squeeze)
            total += weights[tap]
        taps = pointer_to(address + 4 * (1 + count) * output, I32)
        taps[0] = first - origin
        for tap in range(count):
            scaled = weights[tap] / total * (1 << _BITS)
            taps[1 + tap] = int(scaled + math.copysign(0.5, scaled))
    return FilterTaps(address, outputs, count, origin, first + count - origin)


@subroutine
def _end_of(taps: FilterTaps) -> int:
    return (taps.address + 4 * (1 + taps.count) * taps.outputs + 63) & -64


@subroutine
def _vertical_pass(target: int, source: int, stride: int, length: int, down: FilterTaps) -> None:
    """Blend rows of `length` bytes. The last vector overlaps, so as not to read past a row."""
    for y in range(down.outputs):
        taps = pointer_to(down.address + 4 * (1 + down.count) * y, I32)
        rows, to = source + taps[0] * stride, target + y * length
        for column in range(length if length < 64 else 0):
            total = splat(_HALF, I32, 1)
            for tap in range(down.count):
                total += convert(load(rows + tap * stride + column, U8, 1), I32) * taps[1 + tap]
            store(to + column, to_bytes(total >> _BITS))
        for step in range(0, length if length >= 64 else 0, 64):
            column, totals = min(step, length - 64), splat(_HALF, I32, 64)
            for tap in range(down.count):
                totals += convert(load(rows + tap * stride + column, U8, 64), I32) * taps[1 + tap]
            store(to + column, to_bytes(totals >> _BITS))


@subroutine
def _horizontal_pass(call: KernelCall, across: FilterTaps) -> None:
    """Blend columns, in bands of 16 rows that are turned on their side to fill whole vectors.

    It works on three channels. With one, the next pixel overwrites the other two.
    """
    length, made = across.inputs * call.channels, across.outputs * call.channels
    step, pixel = 64 * (max(length, made) // 64 + 2), _BAND * call.channels
    lines, turned, blended = call.work, call.work + _BAND * step, call.work + 2 * _BAND * step
    for band in range(0, call.height, _BAND):
        source, count = call.source + band * call.stride, min(_BAND, call.height - band)
        for y in range(count):
            copy_bytes(lines + y * step, source + y * call.stride, length)
        for column in range(0, length, 32):
            transpose((turned + _BAND * column, _BAND, 16 * _BAND), (lines + column, step, 16), U8)
            for y in range(_BAND + column // 32 % 2, 2 * _BAND, 2):
                prefetch(source + y * call.stride + column)
        for x in range(across.outputs):
            taps = pointer_to(across.address + 4 * (1 + across.count) * x, I32)
            at, red = turned + taps[0] * pixel, splat(_HALF, I32, 16)
            green = blue = red
            for tap in range(across.count):
                red += convert(load(at, U8, 16), I32) * taps[1 + tap]
                green += convert(load(at + _BAND, U8, 16), I32) * taps[1 + tap]
                blue += convert(load(at + 2 * _BAND, U8, 16), I32) * taps[1 + tap]
                at += pixel
            store(blended + x * pixel, to_bytes(red >> _BITS))
            store(blended + x * pixel + _BAND, to_bytes(green >> _BITS))
            store(blended + x * pixel + 2 * _BAND, to_bytes(blue >> _BITS))
        for column in range(0, made, 32):
            transpose((lines + column, step, 16), (blended + _BAND * column, _BAND, 16 * _BAND), U8)
        for y in range(count):
            copy_bytes(call.target + (band + y) * made, lines + y * step, made)


@pixel_kernel
def resize_filtered(call: KernelCall, parameters: Parameters) -> None:
    """Parameters: the usual six, the filter, and whether to order the passes as Pillow 13 does.

    That version goes down the columns first where the height loses twice what the width does.
    """
    rows, columns, top, left = (
        int(parameters[0]),
        int(parameters[1]),
        int(parameters[2]),
        int(parameters[3]),
    )
    height, width, radius = int(parameters[4]), int(parameters[5]), int(parameters[6])
    channels = call.channels
    down = _make_taps(call.work, radius, call.height, rows, top, height)
    across = _make_taps(_end_of(down), radius, call.width, columns, left, width)
    source, between = (
        call.source + down.first * call.stride + across.first * channels,
        _end_of(across),
    )
    if parameters[7] and call.height - rows > max(2 * (call.width - columns), 0):
        length = across.inputs * channels
        work = (between + height * length + 63) & -64
        _vertical_pass(between, source, call.stride, length, down)
        _horizontal_pass(
            KernelCall(between, length, height, 0, channels, call.target, work), across
        )
    else:
        length = width * channels
        work = (between + down.inputs * length + 63) & -64
        _horizontal_pass(
            KernelCall(source, call.stride, down.inputs, 0, channels, between, work), across
        )
        _vertical_pass(call.target, between, length, length, down)


@subroutine
def _nearest_inputs(address: int, before: int, after: int, count: int) -> None:
    """The input under each output's centre. Adding up the steps breaks ties as Pillow does."""
    inputs, step = pointer_to(address, I32), before / after
    centre = 0.5 * step
    for output in range(count):
        inputs[output] = min(int(centre), before - 1)
        centre += step


@pixel_kernel
def resize_nearest(call: KernelCall, parameters: Parameters) -> None:
    """Parameters: the usual six."""
    top, left, height, width = (
        int(parameters[2]),
        int(parameters[3]),
        int(parameters[4]),
        int(parameters[5]),
    )
    down, across, to = call.work, call.work + 4 * (top + height), call.target
    _nearest_inputs(down, call.height, int(parameters[0]), top + height)
    _nearest_inputs(across, call.width, int(parameters[1]), left + width)
    columns = pointer_to(across, I32)
    for y in range(top, top + height):
        row = call.source + pointer_to(down, I32)[y] * call.stride
        for x in range(left, left + width):
            if call.channels == 3:
                copy_bytes(to, row + 3 * columns[x], 3)
            else:
                copy_bytes(to, row + columns[x], 1)
            to += call.channels
