"""Decodes only the top rows of a JPEG, for a crop that needs no more.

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
    """A JPEG's size, and the offset in the file at which it states its height."""

    height: int
    width: int
    height_at: int


def read_jpeg_header(data: EncodedBytes) -> JpegHeader | None:
    """The header of a whole colour or grey JPEG in one scan without restart markers, else None."""
    if data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return None
    at, header, components = 2, None, 0
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, length = data[at + 1], _word(data, at + 2)
        if marker in _SEQUENTIAL_FRAMES and data[at + 4] == 8 and data[at + 9] in (1, 3):
            header = JpegHeader(_word(data, at + 5), _word(data, at + 7), at + 5)
            components = data[at + 9]
        elif marker == _START_OF_SCAN:
            return header if header and min(header) and data[at + 4] == components else None
        elif marker not in _TABLES_AND_NOTES and (marker != _RESTARTS or _word(data, at + 4)):
            return None
        at += 2 + length
    return None


def _word(data: EncodedBytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def decode_top_rows(
    data: EncodedBytes, header: JpegHeader, rows: int, out: NDArray[np.uint8]
) -> bool:
    """Write at least the first `rows` to `out`, which could hold them all. False if it failed."""
    shorter, wanted = bytearray(data), min(rows + _CONTEXT_ROWS, header.height)
    shorter[header.height_at : header.height_at + 2] = wanted.to_bytes(2, "big")
    try:
        simplejpeg.decode_jpeg(shorter, buffer=out)
    except ValueError as error:
        # Any complaint stops the decoder. This one comes after the last row, and shows that no
        # stray marker lies below it. Decoding leniently would hide such faults, and worse ones.
        return str(error).endswith("extraneous bytes before marker 0xd9")
    return True
