"""Parses the header of a JPEG whose regions can be decoded alone.

That is a sequential Huffman-coded file of 8 bits with one scan, in grey or in colour with 4:4:4,
4:2:2, 4:4:0 or 4:2:0 sampling. Its scan is a sequence of MCUs (minimum coded units): tiles of 8 or
16 pixels a side, row after row, each with a few blocks of 64 coefficients.

Only what decoding relies on is checked here. libjpeg is asked about the rest.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel_holding_gil, subroutine
from ppa.ops.kernels.jpeg_bits import load_byte
from ppa.ops.kernels.vectors import address_of

Bytes = NDArray[np.uint8]
Records = NDArray[Any]

_START_OF_IMAGE, _START_OF_SCAN, FIRST_RESTART, END_OF_IMAGE = 0xD8, 0xDA, 0xD0, 0xD9
_BASELINE, _EXTENDED, _APPLICATION, _COMMENT = 0xC0, 0xC1, 0xE0, 0xFE
_HUFFMAN_TABLES, _QUANTIZATION, _RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
_MAX_FILE_BYTES = 2**29
"""Below this, the position of a bit fits in 32 bits."""
_NARROWEST = 5
"""libjpeg does not interpolate the colours of a narrower image."""

_NUMBERS = (
    *("height", "width", "mcus"),
    "interval",  # the MCUs from one restart marker to the next; all of them if there is none
    *("scan_at", "frame_at"),  # offsets in the file
    *("components", "mcus_across"),
    *("halved_across", "halved_down"),  # 1 if a sample of colour stands for two pixels that way
    "blocks",  # in an MCU: the first component's, and then one for each other
)
HEADER = np.dtype(
    [
        *((name, np.int64) for name in _NUMBERS),
        ("table_at", np.int64, 12),  # offsets: four each of DC, AC and quantisation tables
        ("dc_table", np.int64, 3),  # each component's place in `table_at`
        ("ac_table", np.int64, 3),
        ("factors_at", np.int64, 3),  # the offset of each component's quantisation table
    ]
)


@subroutine
def _pair(address: int) -> int:
    return int(load_byte(address) << 8 | load_byte(address + 1))


@subroutine
def _read_huffman(file: int, at: int, end: int, header: Any) -> bool:
    while at + 17 <= end:
        kind, symbols = load_byte(file + at), 0
        for length in range(1, 17):
            symbols += load_byte(file + at + length)
        if kind & ~0x13 or symbols > 256:
            return False
        header.table_at[kind >> 2 | kind & 3] = at + 1
        at += 17 + symbols
    return at == end


@subroutine
def _read_quantization(file: int, at: int, end: int, header: Any) -> bool:
    while at < end and load_byte(file + at) < 4:  # any other has factors of 16 bits
        header.table_at[8 + load_byte(file + at)] = at + 1
        at += 65
    return at == end


@subroutine
def _read_frame(frame: int, length: int, header: Any) -> bool:
    components = load_byte(frame + 5) if length > 5 else 0
    if components not in (1, 3) or length != 6 + 3 * components or load_byte(frame) != 8:
        return False
    height, width, wide, tall = _pair(frame + 1), _pair(frame + 3), 0, 0
    if components == 3:  # a lone component's MCU is one block, whatever its sampling says
        wide, tall = (load_byte(frame + 7) >> 4) - 1, (load_byte(frame + 7) & 15) - 1
        if (wide | tall) >> 1 or load_byte(frame + 10) != 0x11 or load_byte(frame + 13) != 0x11:
            return False
    header.height, header.width, header.components = height, width, components
    header.halved_across, header.halved_down = wide, tall
    header.blocks = (1 << (wide + tall)) + components - 1
    header.mcus_across = ((width - 1) >> (3 + wide)) + 1
    header.mcus = header.mcus_across * (((height - 1) >> (3 + tall)) + 1)
    return bool(header.mcus and width >= _NARROWEST * wide)


@subroutine
def _read_scan_header(file: int, at: int, length: int, header: Any) -> bool:
    if length != 4 + 2 * header.components or load_byte(file + at) != header.components:
        return False
    fine = _pair(file + at + length - 3) == 63 and load_byte(file + at + length - 1) == 0
    for component in range(header.components):
        entry, in_frame = file + at + 1 + 2 * component, file + header.frame_at + 6 + 3 * component
        tables, factors = load_byte(entry + 1), load_byte(in_frame + 2)
        if tables & ~0x33 or factors > 3 or load_byte(entry) != load_byte(in_frame):
            return False
        header.dc_table[component] = dc = tables >> 4
        header.ac_table[component] = ac = 4 + (tables & 3)
        header.factors_at[component] = factors_at = header.table_at[8 + factors]
        fine &= min(header.table_at[dc], header.table_at[ac], factors_at) > 0
    header.scan_at, header.interval = at + length, header.interval or header.mcus
    return bool(fine)


@kernel_holding_gil
def read_header(data: Bytes, headers: Records, row: int) -> bool:
    """Fill in a row of `headers`, which starts as zeros. False for any other kind of file."""
    file, header, at = address_of(data), headers[row], 2
    fine = 2 <= len(data) < _MAX_FILE_BYTES and _pair(file) == 0xFF00 | _START_OF_IMAGE
    while fine and at + 4 <= len(data) and load_byte(file + at) == 0xFF:
        marker, length = load_byte(file + at + 1), _pair(file + at + 2) - 2
        at += 4
        if length < 0 or at + length > len(data):
            return False
        if marker == _START_OF_SCAN:
            return bool(header.frame_at and _read_scan_header(file, at, length, header))
        if marker == _QUANTIZATION:
            fine = _read_quantization(file, at, at + length, header)
        elif marker == _HUFFMAN_TABLES:
            fine = _read_huffman(file, at, at + length, header)
        elif _BASELINE <= marker <= _EXTENDED:
            header.frame_at, fine = at, _read_frame(file + at, length, header)
        elif marker == _RESTART_INTERVAL and length == 2:
            header.interval = _pair(file + at)
        else:
            fine = marker & 0xF0 == _APPLICATION or marker == _COMMENT
        at += length
    return False
