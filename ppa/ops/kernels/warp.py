"""Pixel kernels for affine and perspective warps of RGB pixels, as Pillow's `transform` does them.

Their parameters are the output's height and width, three levels of fill, and the eight numbers of
an `ImageWarp`'s matrix. The source is first copied with a border that repeats its edges, and a
patch of the fill below it. Every output then reads its neighbours with no test of where they are.
"""

from typing import Any

import numpy as np

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import (
    F32,
    F64,
    I32,
    U8,
    address_of,
    convert,
    copy_bytes,
    floor,
    lanes_from,
    load,
    pointer_to,
    store,
    to_bytes,
    where,
)

_BORDER = 2
_CENTRES = np.arange(16) + 0.5
_CUBIC = np.array([[-1, 1, -1, 1], [2, -2, 1, -1], [-1, 0, 1, 0], [0, 1, 0, 0]], np.float32)
"""The weights of four neighbours in a row, as polynomials: the highest power's factors first."""
_CUBIC_BY_CHANNEL = np.pad(np.repeat(_CUBIC, 3, axis=1), ((0, 0), (0, 4)))
_NUDGE = 2**-12
"""Pillow rounds down. This keeps a flat area at its level, where float32 falls just short of it."""


def warp_work_bytes(height: int, width: int, columns: int) -> int:
    """The scratch memory for warping `height` × `width` to rows of `columns` pixels."""
    return 3 * (width + 2 * _BORDER) * (height + 2 * _BORDER + 4) + 64 * (columns + 32)


@subroutine
def _pad_source(call: KernelCall, parameters: Parameters) -> tuple[int, int]:
    """Copy the source to `work`. Returns the copy's stride, and the memory that is left."""
    stride = 3 * (call.width + 2 * _BORDER)
    for y in range(call.height + 2 * _BORDER):
        row = call.source + min(max(y - _BORDER, 0), call.height - 1) * call.stride
        to = call.work + y * stride
        copy_bytes(to + 3 * _BORDER, row, call.stride)
        for x in range(_BORDER):
            copy_bytes(to + 3 * x, row, 3)
            copy_bytes(to + stride - 3 * x - 3, row + call.stride - 3, 3)
    patch = call.work + (call.height + 2 * _BORDER) * stride
    for y in range(4):
        for at in range(12):
            pointer_to(patch + y * stride, U8)[at] = int(parameters[2 + at % 3])
    return stride, (patch + 4 * stride + 127) & -64


@subroutine
def _locate(call: KernelCall, parameters: Parameters, y: int, shift: float, tables: Any) -> None:
    """Where the pixels of an output row come from, less `shift`.

    The three tables get the whole part, as an offset in `work`, and the fractions in x and y.
    """
    stride, down = 3 * (call.width + 2 * _BORDER), y + 0.5
    origin, fill = _BORDER * (stride + 3), (call.height + 2 * _BORDER + 1) * stride + 3
    for x in range(0, int(parameters[1]), 16):
        across = load(address_of(_CENTRES), F64, 16) + x
        xs = across * parameters[5] + parameters[6] * down + parameters[7]
        ys = across * parameters[8] + parameters[9] * down + parameters[10]
        if parameters[11] or parameters[12]:
            depth = across * parameters[11] + parameters[12] * down + 1
            xs, ys = xs / depth, ys / depth
        inside = (xs >= 0) & (xs < call.width) & (ys >= 0) & (ys < call.height)
        xs, ys = where(inside, xs - shift, 0), where(inside, ys - shift, 0)
        columns, rows = floor(xs), floor(ys)
        store(
            tables[0] + 4 * x,
            convert(where(inside, rows * stride + columns * 3 + origin, fill), I32),
        )
        store(tables[1] + 4 * x, convert(xs - columns, F32))
        store(tables[2] + 4 * x, convert(ys - rows, F32))


@subroutine
def _store_row(target: int, line: int, length: int) -> None:
    for at in range(0, length, 16):
        store(target + at, to_bytes(load(line + 4 * at, F32, 16) + _NUDGE))


@pixel_kernel
def warp_nearest(call: KernelCall, parameters: Parameters) -> None:
    width, (_, free) = int(parameters[1]), _pad_source(call, parameters)
    step, offsets = 64 * (width // 16 + 1), pointer_to(free, I32)
    for y in range(int(parameters[0])):
        _locate(call, parameters, y, 0.0, (free, free + step, free + 2 * step))
        for x in range(width):  # the next pixel overwrites the fourth byte
            copy_bytes(call.target + 3 * (y * width + x), call.work + offsets[x], 4)


@pixel_kernel
def warp_bilinear(call: KernelCall, parameters: Parameters) -> None:
    width, (stride, free) = int(parameters[1]), _pad_source(call, parameters)
    step, offsets = 64 * (width // 16 + 1), pointer_to(free, I32)
    across, down, line = (
        pointer_to(free + step, F32),
        pointer_to(free + 2 * step, F32),
        free + 3 * step,
    )
    for y in range(int(parameters[0])):
        _locate(call, parameters, y, 0.5, (free, free + step, free + 2 * step))
        for x in range(width):  # a vector holds two neighbours in a row
            upper = convert(load(call.work + offsets[x], U8, 8), F32)
            lower = convert(load(call.work + offsets[x] + stride, U8, 8), F32)
            pair = upper + (lower - upper) * down[x]
            left, right = lanes_from(pair, 0, 4), lanes_from(pair, 3, 4)
            store(line + 12 * x, left + (right - left) * across[x])
        _store_row(call.target + 3 * y * width, line, 3 * width)


@pixel_kernel
def warp_bicubic(call: KernelCall, parameters: Parameters) -> None:
    width, (stride, free) = int(parameters[1]), _pad_source(call, parameters)
    step, offsets = 64 * (width // 16 + 1), pointer_to(free, I32)
    across, weights, line = pointer_to(free + step, F32), free + 3 * step, free + 7 * step
    cubic = address_of(_CUBIC_BY_CHANNEL)
    cubes, squares = load(cubic, F32, 16), load(cubic + 64, F32, 16)
    linear, constant = load(cubic + 128, F32, 16), load(cubic + 192, F32, 16)
    for y in range(int(parameters[0])):
        _locate(call, parameters, y, 0.5, (free, free + step, free + 2 * step))
        for row in range(4):
            for at in range(0, 4 * width, 64):
                down = load(free + 2 * step + at, F32, 16)
                highest = (down * _CUBIC[0, row] + _CUBIC[1, row]) * down
                store(weights + row * step + at, (highest + _CUBIC[2, row]) * down + _CUBIC[3, row])
        for x in range(width):  # a vector holds four neighbours in a row
            corner = call.work + offsets[x] - stride - 3
            four = convert(load(corner, U8, 16), F32) * pointer_to(weights, F32)[x]
            for row in range(1, 4):
                levels = convert(load(corner + row * stride, U8, 16), F32)
                four += levels * pointer_to(weights + row * step, F32)[x]
            four = four * (
                ((cubes * across[x] + squares) * across[x] + linear) * across[x] + constant
            )
            two = lanes_from(four, 0, 8) + lanes_from(four, 6, 8)
            store(line + 12 * x, lanes_from(two, 0, 4) + lanes_from(two, 3, 4))
        _store_row(call.target + 3 * y * width, line, 3 * width)
