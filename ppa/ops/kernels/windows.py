"""Which pixels a chain of one resize and any crops and flips takes from each image.

A chain is a table with a row for each op: its code, then its height and width or its probability,
and for a random window the ends of its scale and ratio.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel_holding_gil, subroutine
from ppa.ops.kernels.resize import MAX_TAPS, first_tap, tap_count

CROP_ATTEMPTS = 10
"""How many random windows are tried before the middle is taken, as in torchvision."""
CENTER_CROP, RANDOM_CROP, FLIP_ROWS, FLIP_COLUMNS, RESIZE, RESIZE_SHORTER, RANDOM_WINDOW = range(7)
OP_ROW_LENGTH = 7
"""The length of a chain's rows."""

Integers = NDArray[np.int64]
FloatTable = NDArray[np.float64]

_FIELDS = (
    *("full_height", "full_width"),  # of the image
    *("top", "left", "height", "width"),  # the part of it that is resized
    *("rows", "columns"),  # the size that this part takes
    *("y", "x", "upside_down", "mirrored"),  # where the output lies in that
    *("first_row", "end_row"),  # the rows of the image that the output depends on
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


@subroutine
def _resize(op_row: FloatTable, draws: FloatTable, window: Any) -> int:
    """Returns how many draws it took."""
    height, width = window.height, window.width
    window.rows, window.columns = op_row[1], op_row[2]
    if op_row[0] == RESIZE_SHORTER:
        longer = int(op_row[1] * max(height, width) / min(height, width))
        window.rows, window.columns = (
            (op_row[1], longer) if height <= width else (longer, op_row[1])
        )
    if op_row[0] != RANDOM_WINDOW:
        return 0
    window.top, window.left, window.height, window.width = random_window(
        op_row, height, width, draws
    )
    return 2 + 2 * CROP_ATTEMPTS


@subroutine
def _follow(chain: FloatTable, axis: int, length: int, draws: FloatTable) -> tuple[int, int, bool]:
    """Along one axis: the first pixel that is left, how many are, and whether reversed."""
    first, reversed_, used = 0, False, 0
    for op in range(len(chain)):
        code = int(chain[op, 0])
        if code in (FLIP_ROWS, FLIP_COLUMNS):
            reversed_ ^= code == FLIP_ROWS + axis and draws[used] < chain[op, 1]
            used += 1
        elif code in (CENTER_CROP, RANDOM_CROP):
            room = length - int(chain[op, 1 + axis])
            if room < 0:
                return 0, -1, False
            offset = crop_offset(code, room, draws[used + axis] if code == RANDOM_CROP else 0.0)
            first += room - offset if reversed_ else offset
            length -= room
            used += 2 if code == RANDOM_CROP else 0
    return first, length, reversed_


@kernel_holding_gil
def find_windows(
    chain: FloatTable,
    sizes: Integers,
    draws: FloatTable,
    height: int,
    width: int,
    windows: WindowTable,
) -> bool:
    """False if some output would not be `height` × `width`, or would shrink its image too far."""
    for image in range(len(windows)):
        it, used = windows[image], 0
        it.top = it.left = 0
        it.full_height = it.height = it.rows = sizes[image, 0]
        it.full_width = it.width = it.columns = sizes[image, 1]
        if len(chain) and chain[0, 0] >= RESIZE:
            used = _resize(chain[0], draws[image], it)
        it.y, rows, it.upside_down = _follow(chain, 0, it.rows, draws[image, used:])
        it.x, columns, it.mirrored = _follow(chain, 1, it.columns, draws[image, used:])
        taps = tap_count(it.height, it.rows)
        if (rows, columns) != (height, width) or max(
            taps, tap_count(it.width, it.columns)
        ) > MAX_TAPS:
            return False
        if (it.rows, it.columns) == (it.height, it.width):
            it.first_row, it.end_row = it.top + it.y, it.top + it.y + rows
        else:
            it.first_row = it.top + first_tap(it.height, it.rows, it.y)
            it.end_row = it.top + first_tap(it.height, it.rows, it.y + rows - 1) + taps
    return True
