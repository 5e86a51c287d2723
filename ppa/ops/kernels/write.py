"""One pass over an image: its window is resized, its program is run, and the result is written.

An image is given by the address of its first byte. Only its window's pixels are read, so the
others need not exist. The caller keeps all memory alive.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel, subroutine
from ppa.ops.kernels.calls import KernelCall, run_kernel
from ppa.ops.kernels.vectors import F64, address_of, fence, pointer_to
from ppa.ops.kernels.windows import FloatTable, Integers, WindowTable

CALL_HEADER = 5
"""A program's call starts with so many numbers: its kernel's address, its own length, and its
output's height, width and channels. The parameters follow. A 0 ends an image's calls."""


class BatchWriter(NamedTuple):
    """The kernels, the programs and the memory with which images are written into one batch."""

    address: int
    slot_bytes: int
    from_pixels: bool
    """Otherwise the images are float32 with their channels first, and so is the output."""
    resize_takes_writer: bool
    resize: int
    """The address of a pixel kernel, as are the next two."""
    copy: int
    write: int
    parameters: FloatTable
    """A row for `resize`, and one for `write`. Each image's own are filled in here."""
    programs: FloatTable
    image_bytes: int
    memory: NDArray[np.uint8]
    """Two scratch images of that size, which the kernels write to in turn, and their `work`."""


@subroutine
def needed_bytes(writer: BatchWriter, window: Any) -> tuple[int, int]:
    """Where those that `write_image` reads begin in the image, and where they end."""
    if writer.from_pixels:
        stride = window.full_width * window.channels
        return window.first_row * stride, window.end_row * stride
    stride, before_last = 4 * window.full_width, (window.channels - 1) * window.full_height
    return window.first_row * stride, (before_last + window.end_row) * stride


@subroutine
def write_image(writer: BatchWriter, window: Any, image: int, slot: int) -> None:
    """Call `fence` after the last."""
    height, width, channels = window.out_height, window.out_width, window.channels
    pixel = channels if writer.from_pixels else 4
    stride = window.full_width * pixel
    source = image + window.top * stride + window.left * pixel
    target = (address_of(writer.memory) + 63) & -64
    spare, work = target + writer.image_bytes, target + 2 * writer.image_bytes
    resizing_at, at = (
        address_of(writer.parameters),
        address_of(writer.programs) + 8 * window.program,
    )
    writing_at, output = (
        resizing_at + writer.parameters.strides[0],
        writer.address + slot * writer.slot_bytes,
    )
    resizing, writing, has_program = (
        pointer_to(resizing_at, F64),
        pointer_to(writing_at, F64),
        pointer_to(at, F64)[0] != 0,
    )
    writing[0], writing[1], writing[2], writing[3] = window.mirrored, window.upside_down, 0, height
    if not writer.from_pixels:
        writing[6] = window.full_height * stride

    is_written = False  # flipped, and to the batch or else to a scratch image for the program
    if window.rows != window.height or window.columns != window.width:
        resizing[0], resizing[1], resizing[2] = window.rows, window.columns, window.y
        resizing[3], resizing[4], resizing[5] = window.x, height, width
        if writer.resize_takes_writer:
            is_written, target = True, target if has_program else output
            resizing[7], resizing[8] = writer.copy if has_program else writer.write, writing_at
        call = KernelCall(source, stride, window.height, window.width, channels, target, work)
        run_kernel(writer.resize, call, resizing)
        source, stride, target, spare = target, width * channels, spare, target
    else:
        source += window.y * stride + window.x * pixel
    if is_written and not has_program:
        return
    if has_program and not is_written:
        run_kernel(
            writer.copy, KernelCall(source, stride, height, width, channels, target, work), writing
        )
        source, stride, target, spare = target, width * channels, spare, target

    while pointer_to(at, F64)[0]:
        header = pointer_to(at, F64)
        call = KernelCall(source, stride, height, width, channels, target, work)
        run_kernel(int(header[0]), call, pointer_to(at + 8 * CALL_HEADER, F64))
        height, width, channels = int(header[2]), int(header[3]), int(header[4])
        source, stride, target, spare = target, width * channels, spare, target
        at += 8 * np.int64(header[1])

    if has_program:
        writing[0], writing[1], writing[2], writing[3] = 0, 0, 0, height
    run_kernel(
        writer.write, KernelCall(source, stride, height, width, channels, output, work), writing
    )


@kernel
def write_batch(
    writer: BatchWriter, windows: WindowTable, images: Integers, slots: Integers
) -> None:
    for number in range(len(windows)):
        write_image(writer, windows[number], images[number], slots[number])
    fence()
