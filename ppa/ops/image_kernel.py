"""The one native kernel behind resizing, cropping, flipping and normalising.

It runs a resize and then any of the others in a single pass, which makes only the pixels wanted.
Crops and flips only choose which pixels are made, and normalising treats each pixel alone. So the
bits are those of the separate ops, which use this kernel too.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.ops.kernels import resize, windows, write
from ppa.ops.kernels.rows import FACTOR_LANES, OutputBuffer
from ppa.ops.kernels.windows import FloatTable, Integers, WindowTable
from ppa.ops.kernels.write import RowWriter
from ppa.pipeline.kinds import Map


class ImageFormat(NamedTuple):
    """The dtype and layout of the images in a batch. As uint8, they are not normalised."""

    dtype: str = "float32"
    channels_last: bool = False

    def shape(self, channels: int, height: int, width: int) -> tuple[int, int, int]:
        return (height, width, channels) if self.channels_last else (channels, height, width)


TENSORS, PIXELS = ImageFormat(), ImageFormat("uint8", channels_last=True)


class FusibleOp(Map):
    """An op that `ImageKernel` can run in one pass with its neighbours."""

    resizes: ClassVar[bool] = False
    """A resize can only be the first op of a pass."""

    @property
    def fusion_obstacle(self) -> str | None:
        """Why these options keep it out of the kernel, if they do."""
        return None

    def kernel_row(self) -> tuple[float, ...]:
        """Its row in the table of `kernels/windows.py`. Empty if it moves no pixel."""
        return ()

    def scale_and_bias(self, channels: int) -> NDArray[np.float32] | None:
        """What each channel is multiplied by, and what is then added. None leaves the values."""
        return None


@functools.lru_cache(256)
def table_row(op: FusibleOp) -> FloatTable:
    """The op's `kernel_row`, at its full length."""
    row = np.array(op.kernel_row(), np.float64)
    return np.pad(row, (0, windows.OP_ROW_LENGTH - len(row)))


class ImageKernel:
    """Runs a chain of resize, crop, flip and normalise ops as one native pass per image.

    `from_pixels` is False for images that are tensors already.
    """

    def __init__(
        self, ops: Sequence[FusibleOp], channels: int, output: ImageFormat, from_pixels: bool = True
    ) -> None:
        rows = [table_row(op) for op in ops if op.kernel_row()]
        self._table = np.array(rows, np.float64).reshape(-1, windows.OP_ROW_LENGTH)
        self.channels, self.output, self.from_pixels = channels, output, from_pixels
        self.resizes = any(op.resizes for op in ops)
        factors = np.array([[1], [0]], np.float32)
        for op in ops if output.dtype != "uint8" else ():
            factors = factors if (own := op.scale_and_bias(channels)) is None else own
        self._factors = np.tile(factors, FACTOR_LANES // factors.shape[1])

    def output_buffer(self, out: NDArray[Any]) -> OutputBuffer:
        """`out`, a C-contiguous batch in this kernel's format, as native code takes it."""
        planar, address = not self.output.channels_last, out.ctypes.data
        height, width = out.shape[2:] if planar else out.shape[1:3]
        # A batch outgrows the caches, and a single image does not.
        streaming = len(out) > 1 and address % 64 == 0 and width % 16 == 0
        return OutputBuffer(address, height, width, self.channels, out.itemsize, planar, streaming)

    def find_windows(
        self, out: OutputBuffer, shapes: Integers, draws: FloatTable
    ) -> WindowTable | None:
        """The part of each image that is wanted. `draws` has the ops' draws side by side.

        None if some image needs padding or is at fault, which the separate ops deal with.
        """
        # A copy is contiguous, so one compiled variant serves all.
        sizes = (shapes[:, :2] if self.from_pixels else shapes[:, 1:3]).copy()
        found = np.empty(len(sizes), windows.WINDOW)
        fits = windows.find_windows(self._table, sizes, draws, out.height, out.width, found)
        return found if fits else None

    def row_writer(self, out: OutputBuffer, found: WindowTable) -> RowWriter:
        """The factors and the scratch memory for writing these windows."""
        rows = out.width + resize.BAND if self.resizes else 0
        room = write.scratch_bytes(out, found) if self.resizes else out.width * self.channels
        taps = np.empty((rows, 1 + resize.MAX_TAPS), np.int32)
        return RowWriter(self.from_pixels, self._factors, taps, np.empty(room, np.uint8))

    def apply(
        self, image: NDArray[Any], size: tuple[int, int], draws: Sequence[float] | FloatTable = ()
    ) -> NDArray[Any] | None:
        """The ops on one image, whose output has `size`. None where `find_windows` gives that."""
        result = np.empty(self.output.shape(self.channels, *size), self.output.dtype)
        out = self.output_buffer(result[None])
        found = self.find_windows(out, np.array([image.shape]), np.array([draws], np.float64))
        if found is None:
            return None
        images, slots = np.array([image.ctypes.data]), np.zeros(1, np.int64)
        write.write_batch(out, self.row_writer(out, found), found, images, slots)
        return result


@functools.lru_cache(256)
def kernel_for(op: FusibleOp, channels: int, output: ImageFormat = PIXELS) -> ImageKernel:
    """The kernel for one op alone."""
    return ImageKernel([op], channels, output)
