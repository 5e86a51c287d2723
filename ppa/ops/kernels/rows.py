"""One row of an image, mirrored, normalised and converted on its way into a batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.native import subroutine
from ppa.ops.kernels.vectors import (
    F16,
    F32,
    U8,
    address_of,
    convert,
    copy_bytes,
    load,
    load_channel,
    reverse,
    splat,
    store,
    store_nontemporal,
)

Factors = NDArray[np.float32]
"""A row of scales and a row of biases, each with the channels repeated to `FACTOR_LANES`."""
FACTOR_LANES = 12


class OutputBuffer(NamedTuple):
    """The address and the format of the batch of images that the kernel writes into."""

    address: int
    height: int
    width: int
    channels: int
    item_bytes: int
    """1 for uint8, 2 for float16 and 4 for float32."""
    planar: bool
    """Whether the channels come first."""
    streaming: bool
    """Whether to write past the caches, which saves first reading what is replaced."""


@subroutine
def _put(out: OutputBuffer, address: int, values: Any) -> None:
    if out.item_bytes == 4 and out.streaming:
        store_nontemporal(address, values)
    elif out.item_bytes == 4:
        store(address, values)
    elif out.item_bytes == 2:
        store(address, convert(values, F16))
    else:
        store(address, convert(values, U8))


@subroutine
def mirror_pixels(target: int, source: int, width: int, channels: int) -> None:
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
def put_pixels(out: OutputBuffer, slot: int, y: int, source: int, factors: Factors) -> None:
    """Write `pixel * scale + bias` for the row at `source`. A last vector overlaps the others."""
    _, height, width, channels, size, planar, _ = out
    planar, length, plane = planar and channels > 1, width * channels, size * height * width
    to = out.address + slot * channels * plane + size * y * (width if planar else length)
    if size == 1 and not planar:
        copy_bytes(to, source, length)
    elif width < 8:
        for item in range(length):
            x, channel = divmod(item, channels)
            value = convert(load(source + item, U8, 1), F32) * splat(factors[0, channel], F32, 1)
            place = channel * plane + size * x if planar else size * item
            _put(out, to + place, value + splat(factors[1, channel], F32, 1))
    elif planar:
        for channel in range(3):  # one at a time, since memory takes a single stream fastest
            scale, bias = splat(factors[0, channel], F32, 8), splat(factors[1, channel], F32, 8)
            row, into = source + channel, to + channel * plane
            for x in range(0, width - 8, 8):
                _put(out, into + size * x, load_channel(row + 3 * x) * scale + bias)
            x = width - 8
            _put(out, into + size * x, load_channel(row + 3 * x) * scale + bias)
    else:
        for step in range(0, length, 8):
            item = min(step, length - 8)
            scales = address_of(factors) + 4 * (np.uint32(item) % np.uint32(3))
            values = convert(load(source + item, U8, 8), F32) * load(scales, F32, 8)
            _put(out, to + size * item, values + load(scales + 4 * FACTOR_LANES, F32, 8))


@subroutine
def put_floats(out: OutputBuffer, to: int, source: int, mirrored: bool) -> None:
    """One row of one channel, unchanged."""
    width = out.width
    for x in range(0, width - 7, 8):
        if mirrored:
            _put(out, to + 4 * x, reverse(load(source + 4 * (width - 8 - x), F32, 8), 1))
        else:
            _put(out, to + 4 * x, load(source + 4 * x, F32, 8))
    for x in range(width - width % 8, width):
        copy_bytes(to + 4 * x, source + 4 * (width - 1 - x if mirrored else x), 4)
