"""One pass over an image: resize, crop, flip, normalise and convert, straight into a batch.

An image is given by the address of its first byte. Only its window's rows are read, so the
others need not exist. The caller keeps all memory alive.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel, kernel_holding_gil, subroutine
from ppa.ops.kernels.resize import BAND, Taps, fill_taps, resize_band, tap_count, work_bytes
from ppa.ops.kernels.rows import Factors, OutputBuffer, mirror_pixels, put_floats, put_pixels
from ppa.ops.kernels.vectors import address_of, fence, prefetch
from ppa.ops.kernels.windows import Integers, WindowTable

_ROWS_AHEAD = 4


class RowWriter(NamedTuple):
    """The normalising factors, resize taps and scratch memory passed to `write_image`."""

    from_pixels: bool
    """Otherwise the images are float32 with their channels first, and so is the output."""
    factors: Factors
    taps: Taps
    """With a row for each of the output's columns, and one for each row of a band."""
    work: NDArray[np.uint8]


@kernel_holding_gil
def scratch_bytes(out: OutputBuffer, windows: WindowTable) -> int:
    widest, row = 0, out.width * out.channels
    for window in windows:
        widest = max(widest, window.width)
    return 64 + row + work_bytes(widest * out.channels, row)


@subroutine
def needed_bytes(out: OutputBuffer, writer: RowWriter, window: Any) -> tuple[int, int]:
    """Where those that `write_image` reads begin in the image, and where they end."""
    if writer.from_pixels:
        stride = window.full_width * out.channels
        return window.first_row * stride, window.end_row * stride
    stride, before_last = 4 * window.full_width, (out.channels - 1) * window.full_height
    return window.first_row * stride, (before_last + window.end_row) * stride


@subroutine
def _write_floats(out: OutputBuffer, window: Any, image: int, slot: int) -> None:
    height, to = out.height, out.address
    to += 4 * slot * out.channels * height * out.width
    for channel in range(out.channels):
        for y in range(height):
            row = channel * window.full_height + window.y
            row += height - 1 - y if window.upside_down else y
            source = image + 4 * (row * window.full_width + window.x)
            for ahead in range(0, 4 * out.width + 64, 64):
                prefetch(source + 4 * _ROWS_AHEAD * window.full_width + ahead)
            put_floats(out, to, source, window.mirrored != 0)
            to += 4 * out.width


@subroutine
def write_image(out: OutputBuffer, writer: RowWriter, window: Any, image: int, slot: int) -> None:
    """Call `fence` after the last."""
    if not writer.from_pixels:
        _write_floats(out, window, image, slot)
        return
    height, width, channels = out.height, out.width, out.channels
    stride = window.full_width * channels
    part = image + window.top * stride + window.left * channels
    spare = address_of(writer.work)
    work = (spare + width * channels + 63) & -64
    across, down = writer.taps[:width], writer.taps[width:]
    counts = tap_count(window.height, window.rows), tap_count(window.width, window.columns)
    resized = (window.rows, window.columns) != (window.height, window.width)
    for x in range(width if resized else 0):
        fill_taps(window.width, window.columns, window.x + x, across[x])

    for first in range(0, height, BAND):
        count = min(BAND, height - first)
        band, step = part + (window.y + first) * stride + window.x * channels, stride
        if resized:
            for y in range(count):
                fill_taps(window.height, window.rows, window.y + first + y, down[y])
            band, step = resize_band(part, stride, channels, down[:count], across, counts, work)
        for y in range(first, first + count):
            row = band + (y - first) * step
            for ahead in range(0, 0 if resized else width * channels + 64, 64):
                prefetch(row + _ROWS_AHEAD * step + ahead)
            if window.mirrored:
                mirror_pixels(spare, row, width, channels)
                row = spare
            place = height - 1 - y if window.upside_down else y
            put_pixels(out, slot, place, row, writer.factors)


@kernel
def write_batch(
    out: OutputBuffer, writer: RowWriter, windows: WindowTable, images: Integers, slots: Integers
) -> None:
    for number in range(len(windows)):
        write_image(out, writer, windows[number], images[number], slots[number])
    fence()
