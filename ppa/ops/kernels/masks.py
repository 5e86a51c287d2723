"""The kernel that crops, pads, resizes and flips masks, whose values are never blended."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel, subroutine
from ppa.ops.kernels.borders import source_index
from ppa.ops.kernels.windows import Integers

NEAREST_RULES = ("centre", "torch", "opencv")
"""Which pixel a resized one shows: that under its centre, or in those libraries its corner."""


@subroutine
def _nearest(at: int, taken: int, made: int, rule: int) -> int:
    if rule == 0:
        return (2 * at + 1) * taken // (2 * made)
    if rule == 1:  # each library's own rounding decides the ties
        return min(int(np.float32(at) * (np.float32(taken) / np.float32(made))), taken - 1)
    return min(int(at * (1 / (made / taken))), taken - 1)


@subroutine
def _find_sources(windows: Integers, sources: NDArray[np.int32]) -> tuple[int, int]:
    """For each output pixel on an axis, the mask's pixel that it shows, or −1 for the fill.

    Returns the range that is read.
    """
    lowest, highest = 2**31, -1
    for pixel in range(len(sources)):
        at = pixel
        for op in range(len(windows) - 1, -1, -1):
            length, first, taken = windows[op, 0], windows[op, 1], windows[op, 2]
            made, flipped, mode = windows[op, 3], windows[op, 4], windows[op, 5]
            at = made - 1 - at if flipped else at
            if taken != made:
                at = _nearest(at, taken, made, windows[op, 6])
            at = source_index(first + at, length, mode)
            if at < 0:
                break
        sources[pixel] = at
        if at >= 0:
            lowest, highest = min(lowest, at), max(highest, at)
    return min(lowest, highest + 1), highest + 1


@subroutine
def _is_all(row: NDArray[Any], value: Any) -> bool:
    differing = value ^ value
    for x in range(len(row)):  # with no early exit, this is vectorised
        differing |= row[x] ^ value
    return bool(differing == 0)


@kernel
def move_masks(
    masks: NDArray[Any],
    windows: Integers,
    fill: NDArray[Any],
    sources: NDArray[np.int32],
    out: NDArray[Any],
) -> None:
    """Apply several windows to each of a stack of masks, in one pass.

    `windows` is axes × ops × (length, first pixel, pixels taken, pixels made, flipped, padding
    mode, nearest rule). `sources` is scratch memory, as long as the output's two sides together.
    """
    rows, columns = sources[: out.shape[1]], sources[out.shape[1] :]
    _find_sources(windows[0], rows)
    first, end = _find_sources(windows[1], columns)
    padding = fill[0]
    for number in range(len(masks)):
        for y in range(len(rows)):
            target = out[number, y]
            if y and rows[y] == rows[y - 1]:
                above = out[number, y - 1]
                for x in range(len(target)):
                    target[x] = above[x]
            elif rows[y] < 0 or _is_all(masks[number, rows[y], first:end], padding):
                for x in range(len(target)):
                    target[x] = padding
            else:
                row = masks[number, rows[y]]
                for x in range(len(target)):
                    target[x] = padding if columns[x] < 0 else row[np.uint32(columns[x])]
