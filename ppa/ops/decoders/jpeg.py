"""Decoding a JPEG only as far down as it is needed.

Its rows are coded in order, so those below a crop can be left out, but not those above it.
"""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

EncodedBytes = bytes | memoryview

_SEQUENTIAL_FRAMES, _START_OF_SCAN, _RESTARTS = (0xC0, 0xC1), 0xDA, 0xDD
_TABLES_AND_NOTES = frozenset({0xC4, 0xDB, *range(0xE0, 0xF0), 0xFE})
_CONTEXT_ROWS = 8
"""A row's colours are interpolated from those just below it too."""


class JpegHeader(NamedTuple):
    height: int
    width: int
    height_at: int
    """Where the file states its height."""


def read_jpeg_header(data: EncodedBytes) -> JpegHeader | None:
    """None for all but a whole JPEG in colour or grey, in one scan without restart markers."""
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None
    at, frame, components = 2, None, 0
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, length = data[at + 1], _word(data, at + 2)
        if marker in _SEQUENTIAL_FRAMES and data[at + 4] == 8 and data[at + 9] in (1, 3):
            frame, components = (
                JpegHeader(_word(data, at + 5), _word(data, at + 7), at + 5),
                data[at + 9],
            )
        elif marker == _START_OF_SCAN:
            return frame if frame and min(frame) and data[at + 4] == components else None
        elif marker not in _TABLES_AND_NOTES and (marker != _RESTARTS or _word(data, at + 4)):
            return None
        at += 2 + length
    return None


def _word(data: EncodedBytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def decode_top_rows(
    data: EncodedBytes, frame: JpegHeader, rows: int, out: NDArray[np.uint8]
) -> bool:
    """Write at least the first `rows` to `out`, which could hold them all. False if it failed."""
    shorter, wanted = bytearray(data), min(rows + _CONTEXT_ROWS, frame.height)
    shorter[frame.height_at : frame.height_at + 2] = wanted.to_bytes(2, "big")
    try:
        simplejpeg.decode_jpeg(shorter, buffer=out)
    except ValueError as error:
        # Any complaint stops the decoder. This one comes after the last row, and shows that no
        # stray marker lies below it. Decoding leniently would hide such faults, and worse ones.
        return str(error).endswith("extraneous bytes before marker 0xd9")
    return True
