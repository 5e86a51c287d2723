"""Which pixels a chain of one resize and any crops and flips takes from each image.

A chain is a table with a row for each op: its code, then its height and width or its probability,
and for a random window the ends of its scale and ratio. A resize by the sides' lengths has the
shorter one and the limit of the longer one, either of which may be 0 for none. One to a given
size finds that among the draws.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel_holding_gil, subroutine
from ppa.ops.kernels.bilinear import MAX_SHRINK
from ppa.ops.kernels.resample import BILINEAR, resize_work_bytes

MAX_PIXELS = 150_000_000
"""In an image that an op makes."""
CROP_ATTEMPTS = 10
"""How many random windows are tried before the middle is taken, as in torchvision."""
CENTER_CROP, RANDOM_CROP, FLIP_ROWS, FLIP_COLUMNS, PAD_TO = range(5)
RESIZE, RESIZE_SHORTER, RESIZE_GIVEN, RANDOM_WINDOW = range(5, 9)
NO_WINDOW = -1
"""In place of a program: the image needs padding, or would shrink or grow too far."""
OP_ROW_LENGTH = 7
"""The length of a chain's rows."""

Integers = NDArray[np.int64]
FloatTable = NDArray[np.float64]

_FIELDS = (
    *("full_height", "full_width", "channels"),  # of the image
    *("top", "left", "height", "width"),  # the part of it that is resized
    *("rows", "columns"),  # the size that this part takes
    *("y", "x", "out_height", "out_width", "upside_down", "mirrored"),  # the output, within that
    *("first_row", "end_row", "first_column", "end_column"),  # what the output depends on
    "program",  # where the calls start that then run on it
)
WINDOW = np.dtype([(name, np.int64) for name in _FIELDS])
WindowTable = NDArray[Any]


@kernel_holding_gil
def crop_offset(code: int, room: int, draw: float) -> int:
    """Where a crop starts on an axis that has `room` pixels to spare."""
    return int(np.rint(room / 2)) if code == CENTER_CROP else int(draw * (room + 1))


@kernel_holding_gil
def random_window(
    op_row: FloatTable, height: int, width: int, draws: FloatTable
) -> tuple[int, int, int, int]:
    """Top, left, height and width: the first attempt that fits, or else the middle."""
    least, most, narrowest, widest = op_row[3], op_row[4], op_row[5], op_row[6]
    for attempt in range(2, 2 + 2 * CROP_ATTEMPTS, 2):
        area = height * width * (least + (most - least) * draws[attempt])
        ratio = narrowest * (widest / narrowest) ** draws[attempt + 1]
        rows, columns = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
            return int(top), int(left), int(rows), int(columns)
    rows = max(1, min(height, np.rint(width / narrowest)))
    columns = max(1, min(width, np.rint(height * widest)))
    return int(height - rows) // 2, int(width - columns) // 2, int(rows), int(columns)


@kernel_holding_gil
def size_by_sides(height: int, width: int, shorter: int, longest: int) -> tuple[int, int]:
    """The size with that shorter side, unless the longer would pass `longest`. 0 means none."""
    short, long = min(height, width), max(height, width)
    if shorter:
        short, long = shorter, int(shorter * long / short)
    if longest and (long > longest or not shorter):
        short, long = max(int(longest * short / long), 1), longest
    return (short, long) if height <= width else (long, short)


@subroutine
def _resize(op_row: FloatTable, draws: FloatTable, window: Any) -> int:
    """Returns how many draws it took."""
    height, width = window.height, window.width
    window.rows, window.columns = op_row[1], op_row[2]
    if op_row[0] == RESIZE_SHORTER:
        window.rows, window.columns = size_by_sides(height, width, window.rows, window.columns)
    if op_row[0] == RESIZE_GIVEN:
        window.rows, window.columns = draws[0], draws[1]
        return 2
    if op_row[0] != RANDOM_WINDOW:
        return 0
    window.top, window.left, window.height, window.width = random_window(
        op_row, height, width, draws
    )
    return 2 + 2 * CROP_ATTEMPTS


@subroutine
def _follow(
    chain: FloatTable, axis: int, length: int, draws: FloatTable, used: int
) -> tuple[int, int, bool]:
    """Along one axis: the first pixel that is left, how many are, and whether reversed."""
    first, reversed_ = 0, False
    for op in range(len(chain)):
        code = int(chain[op, 0])
        if FLIP_ROWS <= code <= FLIP_COLUMNS:
            reversed_ ^= code == FLIP_ROWS + axis and draws[used] < chain[op, 1]
            used += 1
        elif code == PAD_TO and length < chain[op, 1 + axis]:
            return 0, -1, False
        elif code <= RANDOM_CROP:
            room = length - int(chain[op, 1 + axis])
            if room < 0:
                return 0, -1, False
            offset = crop_offset(code, room, draws[used + axis] if code == RANDOM_CROP else 0.0)
            first += room - offset if reversed_ else offset
            length -= room
            used += 2 if code == RANDOM_CROP else 0
    return first, length, reversed_


@subroutine
def _inputs(before: int, after: int, first: int, count: int, radius: int) -> tuple[int, int]:
    """The range of pixels that a resize reads for some outputs, also with a weight of 0."""
    scale = before / after
    taps = math.ceil(2 * radius * max(scale, 1.0)) + 1
    start, stop = int(first * scale) - taps, math.ceil((first + count) * scale) + taps
    return max(start, 0), min(stop, before)


@kernel_holding_gil
def find_windows(
    chain: FloatTable, radius: int, shapes: Integers, draws: FloatTable, windows: WindowTable
) -> tuple[bool, int, int]:
    """Fill `windows` for images of these heights, widths and channels.

    `radius` is that of the resize's filter. An image that no window fits is taken whole, and is
    marked `NO_WINDOW`. Returns whether all fit, the largest output's bytes, and the scratch memory
    needed.
    """
    all_fit, image_bytes, work_bytes = True, 0, 0
    for image in range(len(windows)):
        it, own, used = windows[image], draws[image], 0
        it.top = it.left = it.program = 0
        it.full_height = it.height = it.rows = shapes[image, 0]
        it.full_width = it.width = it.columns = shapes[image, 1]
        it.channels = shapes[image, 2]
        if len(chain) and chain[0, 0] >= RESIZE:
            used = _resize(chain[0], own, it)
        it.y, height, it.upside_down = _follow(chain, 0, it.rows, own, used)
        it.x, width, it.mirrored = _follow(chain, 1, it.columns, own, used)
        shrinks = max(it.height / it.rows, it.width / it.columns)
        resizes = it.rows != it.height or it.columns != it.width
        too_far = (radius == BILINEAR and shrinks > MAX_SHRINK) or (
            resizes and it.rows * it.columns > MAX_PIXELS
        )
        if min(height, width) < 0 or too_far:
            all_fit, resizes, it.program = False, False, NO_WINDOW
            it.top = it.left = it.y = it.x = it.upside_down = it.mirrored = 0
            height = it.height = it.rows = it.full_height
            width = it.width = it.columns = it.full_width
        rows, columns = (it.y, it.y + height), (it.x, it.x + width)
        if resizes:
            rows = _inputs(it.height, it.rows, it.y, height, max(radius, 1))
            columns = _inputs(it.width, it.columns, it.x, width, max(radius, 1))
            work_bytes = max(
                work_bytes, resize_work_bytes(it.height, it.width, it.rows, it.columns)
            )
        it.out_height, it.out_width = height, width
        it.first_row, it.end_row = it.top + rows[0], it.top + rows[1]
        it.first_column, it.end_column = it.left + columns[0], it.left + columns[1]
        image_bytes = max(image_bytes, height * width * it.channels)
    return all_fit, image_bytes, work_bytes
