"""Pixel kernels that remap each channel's levels by its histogram, as Pillow's `ImageOps` do."""

from ppa.native import subroutine
from ppa.ops.kernels.calls import KernelCall, Parameters, pixel_kernel
from ppa.ops.kernels.vectors import I32, U8, pointer_to

EQUALIZE, STRETCH_IN_FLOATS, STRETCH_IN_INTEGERS = range(3)
"""The methods. To stretch is to spread a channel's range over 0–255."""


@subroutine
def _fill_table(table_at: int, counts_at: int, pixels: int, method: int) -> None:
    table, counts, darkest, lightest = pointer_to(table_at, U8), pointer_to(counts_at, I32), 0, 255
    while not counts[darkest]:
        darkest += 1
    while not counts[lightest]:
        lightest -= 1
    step = (pixels - counts[lightest]) // 255
    scale, below = 255.0 / (lightest - darkest), step // 2
    for level in range(256):
        if lightest == darkest or (method == EQUALIZE and not step):
            table[level] = level
        elif method == EQUALIZE:
            table[level] = min(below // step, 255)
        elif method == STRETCH_IN_INTEGERS:
            table[level] = min(max((level - darkest) * 255 // (lightest - darkest), 0), 255)
        else:
            table[level] = min(max(int(level * scale - darkest * scale), 0), 255)
        below += counts[level]


@pixel_kernel
def spread_levels(call: KernelCall, parameters: Parameters) -> None:
    """Equalises or stretches each channel. Parameter: the method.

    `work` takes a histogram of int32 for each channel, and then a look-up table for each.
    """
    source, target = pointer_to(call.source, U8), pointer_to(call.target, U8)
    counts, tables_at = pointer_to(call.work, I32), call.work + 3 * 256 * 4
    pixels, tables, is_rgb = call.height * call.width, pointer_to(tables_at, U8), call.channels == 3
    for level in range(3 * 256):
        counts[level] = 0
    for at in range(0, pixels * call.channels, call.channels):
        counts[source[at]] += 1
        if is_rgb:
            counts[256 + source[at + 1]] += 1
            counts[512 + source[at + 2]] += 1
    for channel in range(call.channels):
        _fill_table(
            tables_at + 256 * channel, call.work + 1024 * channel, pixels, int(parameters[0])
        )
    for at in range(0, pixels * call.channels, call.channels):
        target[at] = tables[source[at]]
        if is_rgb:
            target[at + 1] = tables[256 + source[at + 1]]
            target[at + 2] = tables[512 + source[at + 2]]
