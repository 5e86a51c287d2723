"""Reading TFRecord files: each record is its length, its bytes, and a checksum after each."""

import os
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ppa.errors import ReadError
from ppa.native import kernel
from ppa.sources.file_hashes import naming_read_errors
from ppa.storage.locations import storage_path

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_CASTAGNOLI, _MASK = 0x82F63B78, 0xA282EAD8


def _crc_tables() -> NDArray[np.uint32]:
    """Row n has the CRC of each byte followed by n zero bytes."""
    crcs, rows = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            crcs = (crcs >> 1) ^ ((crcs & 1) * np.uint32(_CASTAGNOLI))
        rows.append(crcs)
    return np.stack(rows)


_TABLES = _crc_tables()


@kernel
def _crc32c(data: NDArray[np.uint8], tables: NDArray[np.uint32]) -> int:
    """Eight bytes a step. The standard library has only the CRC of another polynomial."""
    crc, whole = 0xFFFFFFFF, len(data) & -8
    for first in range(0, whole, 8):
        before, crc = crc, 0
        for n in range(8):
            crc ^= tables[7 - n, (data[first + n] ^ (before >> 8 * n)) & 255]
    for place in range(whole, len(data)):
        crc = tables[0, (crc ^ data[place]) & 255] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def checksum(data: bytes) -> int:
    """The CRC-32C, masked as TFRecord stores it."""
    crc = _crc32c(np.frombuffer(data, np.uint8), _TABLES)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def scan_records(path: str) -> Iterator[tuple[int, int, int]]:
    """Each record's offset, length and checksum."""
    with naming_read_errors(path), storage_path(path).open("rb") as file:
        size, offset = file.seek(0, os.SEEK_END), 0
        file.seek(0)
        while offset < size:
            header = file.read(_HEADER.size).ljust(_HEADER.size)
            (length, crc), start = _HEADER.unpack(header), offset + _HEADER.size
            if crc != checksum(header[:8]) or start + length + _FOOTER.size > size:
                raise ReadError(
                    f"{path} ends early, or is damaged at byte {offset:,}. "
                    "Prepare the dataset again."
                )
            offset = file.seek(start + length) + _FOOTER.size
            yield start, length, _FOOTER.unpack(file.read(_FOOTER.size))[0]


def read_record(path: str, offset: int, length: int, crc: int) -> bytes:
    """Read a record, and check it against the listed checksum, which a replaced file fails too."""
    data = storage_path(path).read_range(offset, length)
    if checksum(data) != crc:
        raise ReadError(
            f"{path} is damaged, or has changed since it was listed: the record at byte "
            f"{offset - _HEADER.size:,} fails its checksum. Restore it."
        )
    return data
