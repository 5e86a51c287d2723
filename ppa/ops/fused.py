"""A resize, then crops, flips and normalising, as one pass that makes only the pixels wanted.

Crops and flips only choose which pixels are made, and normalising treats each pixel alone, so
their order does not matter and the bits are those of the separate ops, which use this pass too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.ops import decode, jpeg
from ppa.ops.kernels import paint, resize, windows
from ppa.ops.kernels.paint import Brush
from ppa.ops.kernels.rows import FACTOR_LANES, Canvas
from ppa.ops.kernels.windows import Integers, Table, Windows
from ppa.spec.image import (
    CenterCrop,
    DecodeImage,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from ppa.spec.registry import Stage


class ImageFormat(NamedTuple):
    """How a batch holds its images. As uint8, they are not normalised."""

    dtype: str = "float32"
    channels_last: bool = False

    def shape(self, channels: int, height: int, width: int) -> tuple[int, int, int]:
        return (height, width, channels) if self.channels_last else (channels, height, width)


TENSORS, PIXELS = ImageFormat(), ImageFormat("uint8", channels_last=True)


def fusable(stage: Stage) -> bool:
    if isinstance(stage, RandomCrop):
        return stage.padding == 0
    return isinstance(stage, CenterCrop | RandomFlip | Normalize)


def can_lead(stage: Stage) -> bool:
    """Whether it is a resize that a pass may begin with."""
    return isinstance(stage, Resize | RandomResizedCrop) and stage.interpolation == "bilinear"


def decodes_plainly(stage: Stage) -> bool:
    return isinstance(stage, DecodeImage) and stage.is_plain


def frame_within_limit(stage: Stage, data: jpeg.Encoded) -> jpeg.Frame | None:
    assert isinstance(stage, DecodeImage)
    frame = jpeg.frame_of(data)
    return frame if frame and decode.within_limit(*frame[:2], stage.max_pixels) else None


def link(stage: Stage) -> Table:
    """The stage's row in a chain."""
    row: tuple[float, ...]
    if isinstance(stage, RandomFlip):
        row = windows.FLIP_ROWS if stage.direction == "vertical" else windows.FLIP_COLUMNS, stage.p
    elif isinstance(stage, RandomResizedCrop):
        row = windows.RANDOM_WINDOW, *stage.size, *stage.scale, *stage.ratio
    elif isinstance(stage, Resize):
        size = stage.size
        row = (windows.RESIZE_SHORTER, size) if isinstance(size, int) else (windows.RESIZE, *size)
    else:
        assert isinstance(stage, CenterCrop | RandomCrop)
        row = windows.RANDOM_CROP if stage.declared_random else windows.CENTER_CROP, *stage.size
    return np.array([*row, *[0] * (windows.LINK - len(row))], np.float64)


def scale_and_bias(stage: Normalize, channels: int) -> NDArray[np.float32]:
    """Normalising as one multiplication and one addition for each channel."""
    mean, std = np.broadcast_to(stage.mean, channels), np.broadcast_to(stage.std, channels)
    return np.array([1 / (255 * std), -mean / std], np.float32)


class Pass:
    """`from_pixels` is False for images that are tensors already."""

    def __init__(
        self, stages: Sequence[Stage], channels: int, output: ImageFormat, from_pixels: bool = True
    ) -> None:
        links = [link(stage) for stage in stages if not isinstance(stage, Normalize)]
        self._chain = np.array(links, np.float64).reshape(-1, windows.LINK)
        self.channels, self.output, self.from_pixels = channels, output, from_pixels
        self.resizes = any(map(can_lead, stages))
        factors = np.array([[1], [0]], np.float32)
        for stage in stages:
            if isinstance(stage, Normalize) and output.dtype != "uint8":
                factors = scale_and_bias(stage, channels)
        self._factors = np.tile(factors, FACTOR_LANES // factors.shape[1])

    def canvas(self, out: NDArray[Any]) -> Canvas:
        """`out` is a C-contiguous batch in this pass's format."""
        planar, address = not self.output.channels_last, out.ctypes.data
        height, width = out.shape[2:] if planar else out.shape[1:3]
        # A batch outgrows the caches, and a single image does not.
        streaming = len(out) > 1 and address % 64 == 0 and width % 16 == 0
        return Canvas(address, height, width, self.channels, out.itemsize, planar, streaming)

    def place(self, canvas: Canvas, shapes: Integers, draws: Table) -> Windows | None:
        """`draws` has the stages' side by side.

        None if some image needs padding or is at fault, which the separate ops deal with.
        """
        # A copy is contiguous, so one compiled variant serves all.
        sizes = (shapes[:, :2] if self.from_pixels else shapes[:, 1:3]).copy()
        placed = np.empty(len(sizes), windows.WINDOW)
        fits = windows.place(self._chain, sizes, draws, canvas.height, canvas.width, placed)
        return placed if fits else None

    def brush(self, canvas: Canvas, placed: Windows) -> Brush:
        rows = canvas.width + resize.BAND if self.resizes else 0
        room = paint.room_to_work(canvas, placed) if self.resizes else canvas.width * self.channels
        taps = np.empty((rows, 1 + resize.MAX_TAPS), np.int32)
        return Brush(self.from_pixels, self._factors, taps, np.empty(room, np.uint8))

    def of_one(
        self, image: NDArray[Any], size: tuple[int, int], draws: Sequence[float] | Table = ()
    ) -> NDArray[Any] | None:
        """The pass on a single image, whose output has `size`."""
        out = np.empty(self.output.shape(self.channels, *size), self.output.dtype)
        canvas = self.canvas(out[None])
        placed = self.place(canvas, np.array([image.shape]), np.array([draws], np.float64))
        if placed is None:
            return None
        images, slots = np.array([image.ctypes.data]), np.zeros(1, np.int64)
        paint.paint(canvas, self.brush(canvas, placed), placed, images, slots)
        return out
