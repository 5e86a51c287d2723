"""Decodes only a region of a JPEG, to exactly the pixels that decoding it whole gives there.

To reach the region, the Huffman codes before it have to be passed over, though not decoded. A seek
table, which a store keeps beside the file, saves most of that too.

The decoder is ppa's own, since libjpeg can't start in the middle of a scan. Splicing the region's
bits into a smaller file for libjpeg works too, but takes 1.8 times as long.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ppa.ops.kernels.jpeg_header import HEADER, Bytes, Records, read_header
from ppa.ops.kernels.jpeg_huffman import HUFFMAN
from ppa.ops.kernels.jpeg_region import REGION, SPARE_PIXELS, decode_region, work_bytes
from ppa.ops.kernels.jpeg_scan import CURSOR, SEEK_POINT, SPARE_BYTES, fill_seek_table

EncodedBytes = bytes | memoryview
Box = tuple[int, int, int, int]
"""Top, left, bottom and right, in pixels. The last two are exclusive."""

_BYTES_PER_POINT = 500
"""A seek table has an entry of 10 bytes for about so many of the scan."""
_SMALL_SCAN_BYTES = 2000
"""libjpeg decodes a smaller scan whole in the time that it takes to set up for a region."""
_BYTE, _NO_POINTS = np.dtype(np.uint8), np.frombuffer(b"", SEEK_POINT)


class DecodedRegion(NamedTuple):
    """RGB pixels, height × width × 3, and where their first lies in the whole image."""

    pixels: NDArray[np.uint8]
    top: int
    left: int


class _Frame(NamedTuple):
    """The first fields of a parsed header."""

    height: int
    width: int
    mcus: int
    interval: int
    scan_at: int

    @classmethod
    def of(cls, headers: Records) -> "list[_Frame]":
        numbers = headers.view(np.int64).reshape(-1, HEADER.itemsize // 8)
        return list(map(cls._make, numbers[:, : len(cls._fields)].tolist()))

    def restarts(self, file_bytes: int) -> NDArray[np.int64]:
        """Room for the start of each restart interval. A marker takes two bytes of the file."""
        return np.empty(min(-(-self.mcus // self.interval), file_bytes // 2), np.int64)


def _as_array(data: EncodedBytes, dtype: np.dtype[Any] = _BYTE) -> NDArray[Any]:
    """A view of the whole items, read-only so that numba compiles each kernel only once."""
    return np.frombuffer(memoryview(data).toreadonly(), dtype, len(data) // dtype.itemsize)


def _libjpeg_accepts(file: Bytes) -> bool:
    """Whether libjpeg finds no fault in the header, and takes the components for grey or YCbCr."""
    try:
        return simplejpeg.decode_jpeg_header(file)[2] in ("Gray", "YCbCr")
    except (ValueError, KeyError):
        return False


def make_seek_table(data: EncodedBytes) -> bytes:
    """A JPEG's seek table. It is empty for any file whose regions it would not speed up."""
    file, headers = _as_array(data), np.zeros(1, HEADER)
    if not read_header(file, headers, 0):
        return b""
    (frame,) = _Frame.of(headers)
    if (scan_bytes := len(data) - frame.scan_at) < _SMALL_SCAN_BYTES:
        return b""
    spacing = -(-frame.mcus // (scan_bytes // _BYTES_PER_POINT + 1))
    points = np.zeros((frame.mcus - 1) // spacing, SEEK_POINT)
    work, restarts = np.empty(len(data) + SPARE_BYTES, np.uint8), frame.restarts(len(data))
    state = np.empty(8, HUFFMAN), np.zeros(1, CURSOR)
    filled = fill_seek_table(file, headers, work, restarts, *state, points)
    return points.tobytes() if filled else b""


class JpegRegions:
    """Decodes regions of several JPEG files, one at a time and into the same memory."""

    def __init__(
        self,
        files: Sequence[EncodedBytes],
        seek_tables: Sequence[EncodedBytes] | None,
        allocate: Callable[[int], Bytes],
        allows: Callable[[int, int], bool],
    ) -> None:
        """`allows` says whether an image of a height and a width may be decoded."""
        self._files, self._seek_tables = list(map(_as_array, files)), seek_tables
        self._headers, self._allocate = np.zeros(len(files), HEADER), allocate
        parsed = [read_header(file, self._headers, row) for row, file in enumerate(self._files)]
        self._frames = _Frame.of(self._headers)
        self.sizes = {
            row: (it.height, it.width)
            for row, it in enumerate(self._frames)
            if parsed[row] and allows(it.height, it.width)
        }
        """By its place in `files`, the height and width of each that `decode` can be asked for."""

    @functools.cached_property
    def _pixels(self) -> Bytes:
        largest = max(height * width for height, width in self.sizes.values())
        return self._allocate(3 * (largest + SPARE_PIXELS))

    @functools.cached_property
    def _work(self) -> Bytes:
        needs = (work_bytes(len(self._files[row]), width) for row, (_, width) in self.sizes.items())
        return self._allocate(max(needs))

    @functools.cached_property
    def _state(self) -> tuple[Records, Records, Records]:
        return np.empty(8, HUFFMAN), np.zeros(1, CURSOR), np.empty(1, REGION)

    def decode(self, row: int, box: Box) -> DecodedRegion | None:
        """Pixels that cover `box`, which last until the next call.

        None if the file is unusual or damaged. It must then be decoded whole, which may succeed.
        """
        (height, width), frame, file = self.sizes[row], self._frames[row], self._files[row]
        top, left, bottom, right = box
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise ValueError(f"{box} is not within {height} rows of {width} pixels")
        if len(file) - frame.scan_at < _SMALL_SCAN_BYTES:
            try:
                return DecodedRegion(simplejpeg.decode_jpeg(file, buffer=self._pixels), 0, 0)
            except (ValueError, KeyError):
                return None
        if not _libjpeg_accepts(file):
            return None
        points = _as_array(self._seek_tables[row], SEEK_POINT) if self._seek_tables else _NO_POINTS
        tables, cursors, regions = self._state
        headers, restarts = self._headers[row : row + 1], frame.restarts(len(file))
        if not decode_region(
            file, headers, self._work, restarts, tables, cursors, points, regions, box, self._pixels
        ):
            return None
        pixels = self._pixels[: 3 * (bottom - top) * (right - left)]
        return DecodedRegion(pixels.reshape(bottom - top, right - left, 3), top, left)
