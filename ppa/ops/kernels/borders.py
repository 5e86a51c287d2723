"""The pixel kernel that crops and pads, and what lies beyond an image's edges in each mode."""

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import U8, copy_bytes, pointer_to

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
"""NumPy's names, in the order of their codes."""
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


@subroutine
def source_index(index: int, length: int, mode: int) -> int:
    """The pixel that shows at `index` on an axis of `length`; −1 for the constant fill."""
    if 0 <= index < length:
        return index
    if mode == CONSTANT:
        return -1
    if mode == EDGE or length == 1:
        return 0 if index < 0 else length - 1
    period = 2 * length - 2 if mode == REFLECT else 2 * length
    index %= period
    return index if index < length else period - index - (mode == SYMMETRIC)


@pixel_kernel
def cut_window(call: KernelCall, parameters: Parameters) -> None:
    """Parameters: the window's top, left, height and width, the mode, and three levels of fill."""
    top, left, width, mode = (
        int(parameters[0]),
        int(parameters[1]),
        int(parameters[3]),
        int(parameters[4]),
    )
    channels, to = call.channels, call.target
    for channel in range(3):
        pointer_to(call.work, U8)[channel] = int(parameters[5 + channel])
    for y in range(top, top + int(parameters[2])):
        row, x = source_index(y, call.height, mode), left
        while x < left + width:
            column, count = source_index(x, call.width, mode), 1
            pixel = call.source + row * call.stride + column * channels
            if row >= 0 and column == x >= 0:
                count = min(left + width, call.width) - x
                copy_bytes(to, pixel, count * channels)
            else:  # the next pixel overwrites the bytes that are too many
                copy_bytes(to, pixel if min(row, column) >= 0 else call.work, 4)
            x, to = x + count, to + count * channels
