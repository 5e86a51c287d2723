"""The last pixel kernels of a pass, which flip, normalise and convert an image into a batch."""

from typing import Any, NamedTuple

import numpy as np

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import (
    F16,
    F32,
    U8,
    convert,
    copy_bytes,
    load,
    load_channel,
    pointer_to,
    prefetch,
    reverse,
    splat,
    store,
    store_nontemporal,
)

_FACTOR_LANES = 12
"""The channels' scales, and then their biases, are repeated to this many."""
_ROWS_AHEAD = 4


class WriteFormat(NamedTuple):
    """How the values of an image are written."""

    item_bytes: int
    """1 for uint8, 2 for float16 and 4 for float32."""
    streaming: bool
    """Whether to write past the caches, which saves first reading what is replaced."""


@subroutine
def _put(out: WriteFormat, address: int, values: Any) -> None:
    if out.item_bytes == 4 and out.streaming:
        store_nontemporal(address, values)
    elif out.item_bytes == 4:
        store(address, values)
    elif out.item_bytes == 2:
        store(address, convert(values, F16))
    else:
        store(address, convert(values, U8))


@subroutine
def _mirror_pixels(target: int, source: int, width: int, channels: int) -> None:
    end = source + width * channels
    while channels == 3 and end - source >= 16:
        store(target, reverse(load(end - 16, U8, 16), 3))
        target, end = target + 15, end - 15
    while channels == 1 and end - source >= 16:
        store(target, reverse(load(end - 16, U8, 16), 1))
        target, end = target + 16, end - 16
    while end > source:
        copy_bytes(target, end - channels, channels)
        target, end = target + channels, end - channels


@subroutine
def _target_row(parameters: Parameters, y: int) -> int:
    y += int(parameters[2])
    return int(parameters[3]) - 1 - y if parameters[1] else y


@pixel_kernel
def copy_pixels(call: KernelCall, parameters: Parameters) -> None:
    """Copy an image, or a band of its rows.

    Parameters: whether to mirror the columns, and whether the rows; the band's first row, and the
    whole image's height.
    """
    length = call.width * call.channels
    for y in range(call.height):
        row = call.source + y * call.stride
        to = call.target + length * _target_row(parameters, y)
        if parameters[0]:
            _mirror_pixels(to, row, call.width, call.channels)
        else:
            copy_bytes(to, row, length)


@pixel_kernel
def convert_pixels(call: KernelCall, parameters: Parameters) -> None:
    """Write `pixel * scale + bias`. A row's last vector overlaps the others.

    Parameters: the four of `copy_pixels`, the `WriteFormat`, whether the channels come first,
    three scales, three biases, and the bytes from one channel's plane to the next. `work` needs
    room for a row, and 96 bytes.
    """
    height, width, channels = call.height, call.width, call.channels
    out, planar = WriteFormat(int(parameters[4]), parameters[5] != 0), parameters[6] != 0
    size, length, planar = out.item_bytes, width * channels, planar and channels > 1
    factors, spare = pointer_to(call.work, F32), call.work + 8 * _FACTOR_LANES
    for lane in range(2 * _FACTOR_LANES):
        factors[lane] = parameters[7 + 3 * (lane // _FACTOR_LANES) + lane % 3]
    plane = int(parameters[13])
    is_band = height < parameters[3]  # which has just been made, and is in the cache

    for y in range(height):
        source = call.source + y * call.stride
        for ahead in range(0, 0 if is_band else length + 64, 64):
            prefetch(source + _ROWS_AHEAD * call.stride + ahead)
        if parameters[0]:
            _mirror_pixels(spare, source, width, channels)
            source = spare
        to = call.target + size * _target_row(parameters, y) * (width if planar else length)
        if width < 8:
            for item in range(length):
                x, channel = divmod(item, channels)
                value = convert(load(source + item, U8, 1), F32) * factors[channel]
                at = channel * plane + size * x if planar else size * item
                _put(out, to + at, value + factors[_FACTOR_LANES + channel])
        elif planar:
            for channel in range(3):  # one at a time, since memory takes a single stream fastest
                scale = splat(factors[channel], F32, 8)
                bias = splat(factors[_FACTOR_LANES + channel], F32, 8)
                row, into = source + channel, to + channel * plane
                for x in range(0, width - 8, 8):
                    _put(out, into + size * x, load_channel(row + 3 * x) * scale + bias)
                x = width - 8
                _put(out, into + size * x, load_channel(row + 3 * x) * scale + bias)
        else:
            for step in range(0, length, 8):
                item = min(step, length - 8)
                scales = call.work + 4 * (np.uint32(item) % np.uint32(3))
                values = convert(load(source + item, U8, 8), F32) * load(scales, F32, 8)
                _put(out, to + size * item, values + load(scales + 4 * _FACTOR_LANES, F32, 8))


@pixel_kernel
def copy_floats(call: KernelCall, parameters: Parameters) -> None:
    """Copy float32 with the channels first.

    Parameters: the first six of `convert_pixels`, and the bytes from one channel to the next.
    """
    height, width, to = call.height, call.width, call.target
    out, mirrored = WriteFormat(4, parameters[5] != 0), parameters[0] != 0
    for channel in range(call.channels):
        for y in range(height):
            source = call.source + channel * int(parameters[6])
            source += call.stride * (height - 1 - y if parameters[1] else y)
            for ahead in range(0, 4 * width + 64, 64):
                prefetch(source + _ROWS_AHEAD * call.stride + ahead)
            for x in range(0, width - 7, 8):
                if mirrored:
                    _put(out, to + 4 * x, reverse(load(source + 4 * (width - 8 - x), F32, 8), 1))
                else:
                    _put(out, to + 4 * x, load(source + 4 * x, F32, 8))
            for x in range(width - width % 8, width):
                copy_bytes(to + 4 * x, source + 4 * (width - 1 - x if mirrored else x), 4)
            to += 4 * width
