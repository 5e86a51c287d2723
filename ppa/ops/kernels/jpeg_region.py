"""Decodes a rectangle of a JPEG to RGB, one row of MCUs at a time.

Each component's samples go into a ring of a few rows, which stays in the CPU's cache. From there,
the rows whose neighbours are known are interpolated and converted.
"""

from typing import Any

import numpy as np

from ppa.native import kernel, subroutine
from ppa.ops.kernels.jpeg_bits import load_byte, store_byte
from ppa.ops.kernels.jpeg_header import Bytes, Records
from ppa.ops.kernels.jpeg_pixels import (
    LANES,
    convert_to_rgb,
    transform_block,
    upsample_across,
    upsample_down,
)
from ppa.ops.kernels.jpeg_scan import (
    NATURAL_ORDER,
    SPARE_BYTES,
    begin_mcu,
    is_within_interval,
    jump_towards,
    open_scan,
    read_block,
    skip_to,
)
from ppa.ops.kernels.vectors import address_of

SPARE_PIXELS = LANES
"""The room that `decode_region` needs after its pixels."""
_RING_ROWS = 32
_WORK_ROWS = 3 * _RING_ROWS + 2
"""A ring for each component, and a row for each of the two interpolated ones."""
_MARGIN = 64
"""The bytes on each side of a row, for whole MCUs and whole vectors."""

REGION = np.dtype(
    [
        *((name, np.int64) for name in ("rings", "stride")),  # an address, and bytes for a row
        *((name, np.int64) for name in ("first_mcu", "end_mcu")),  # the columns of MCUs
        ("block", np.int16, 64),
        ("factors", np.int32, 3 * 64),  # each component's quantisation table
    ]
)


def work_bytes(file_bytes: int, width: int) -> int:
    """The working memory that `decode_region` needs for a file."""
    return file_bytes + SPARE_BYTES + _WORK_ROWS * (width + 2 * _MARGIN)


@subroutine
def _row_address(region: Any, component: int, row: int) -> int:
    return int(region.rings + (component * _RING_ROWS + (row & (_RING_ROWS - 1))) * region.stride)


@subroutine
def _decode_mcu_row(
    header: Any, restarts: Records, tables: Records, cursor: Any, region: Any, row: int
) -> bool:
    """Decode the region's MCUs from the cursor on, into the rings."""
    wide, tall, block = header.halved_across, header.halved_down, region.block
    for column in range(region.end_mcu - region.first_mcu):
        fine = begin_mcu(header, restarts, cursor)
        for number in range(header.blocks):
            component = max(number + header.components - header.blocks, 0)
            y, x = row, column
            if component == 0:
                y, x = (row << tall) + (number >> wide), (column << wide) + (number & wide)
            target = _row_address(region, component, 8 * y) + 8 * x
            factors = address_of(region.factors) + 4 * 64 * component
            fine = fine and read_block(header, tables, cursor, component, address_of(block))
            if not (fine and transform_block(target, region.stride, address_of(block), factors)):
                return False
    return True


@subroutine
def _chroma_row(header: Any, region: Any, component: int, y: int) -> int:
    """The address of a colour component's samples for a row of pixels, one for each pixel."""
    wide, tall = header.halved_across, header.halved_down
    target = _row_address(region, 3, component - 1)
    near = _row_address(region, component, y >> tall)
    if header.components == 1:
        return target
    if not (wide or tall):
        return near
    other = min(max(y - 1 + 2 * (y & 1), 0), header.height - 1) >> 1 if tall else y
    far = _row_address(region, component, other)
    count = min(8 * region.end_mcu, (header.width + wide) >> wide) - 8 * region.first_mcu
    for row in (near, far):  # beyond the image's edge, the last sample is repeated
        store_byte(row - 1, load_byte(row))
        store_byte(row + count, load_byte(row + count - 1))
    x = 0
    while x < count:  # with libjpeg's roundings, which alternate so as to leave no bias
        if wide:
            upsample_across(target + 2 * x, near + x, far + x, 4 + 4 * tall, 8 - tall)
        else:
            upsample_down(target + x, near + x, far + x, 1 + (y & 1))
        x += LANES
    return target


@kernel
def decode_region(
    data: Bytes,
    headers: Records,
    work: Bytes,
    restarts: Records,
    tables: Records,
    cursors: Records,
    points: Records,
    regions: Records,
    box: tuple[int, int, int, int],
    pixels: Bytes,
) -> bool:
    """Write the RGB pixels in `box` to `pixels`. False if the file is damaged.

    The box is top, left, bottom and right, and lies within the image. `points` may be empty.
    """
    header, cursor, region, (top, left, bottom, right) = headers[0], cursors[0], regions[0], box
    if not open_scan(data, header, address_of(work), restarts, tables, cursor):
        return False
    # Where colours are halved, a pixel's depend on those of the pixels next to it.
    wide, tall = header.halved_across, header.halved_down
    region.first_mcu = max(left - wide, 0) >> (3 + wide)
    region.end_mcu = (min(right - 1 + wide, header.width - 1) >> (3 + wide)) + 1
    row, start = max(top - tall, 0) >> (3 + tall), left - (region.first_mcu << (3 + wide))
    region.stride = ((region.end_mcu - region.first_mcu) << (3 + wide)) + _MARGIN
    region.rings = address_of(work) + len(data) + SPARE_BYTES + _MARGIN
    for place in range(64 * header.components):
        factor = load_byte(address_of(data) + header.factors_at[place >> 6] + (place & 63))
        region.factors[(place & ~63) + NATURAL_ORDER[place & 63]] = factor
        region.block[place & 63] = 0
    for x in range(2 * region.stride):  # the colours of a grey image
        store_byte(_row_address(region, 3, 0) + x, 128)

    y, target = top, address_of(pixels)
    while y < bottom:
        mcu = row * header.mcus_across + region.first_mcu
        jump_towards(header, cursor, points, mcu)
        fine = skip_to(header, restarts, tables, cursor, mcu)
        if not (fine and _decode_mcu_row(header, restarts, tables, cursor, region, row)):
            return False
        row += 1
        decoded = row << (3 + tall)
        while y < bottom and (y + tall < decoded or decoded >= header.height):
            luma = _row_address(region, 0, y) + start
            blue, red = _chroma_row(header, region, 1, y), _chroma_row(header, region, 2, y)
            x = 0
            while x < right - left:
                convert_to_rgb(target + 3 * x, luma + x, blue + start + x, red + start + x)
                x += LANES
            y, target = y + 1, target + 3 * (right - left)
    return is_within_interval(header, restarts, cursor)
