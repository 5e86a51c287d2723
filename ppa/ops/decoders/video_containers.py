"""Checking that a video's container is whole. FFmpeg passes over a cut or a hole without a word."""

import re

from ppa.errors import BadValueError
from ppa.pipeline.lazy import StreamedFile

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MP4_MEDIA_BOXES = (b"moov", b"mdat", b"moof")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
"""Of a box in an MP4 file, or a chunk in an AVI file."""
_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_MATROSKA_ELEMENTS = {
    *(_EBML, _SEGMENT, _CLUSTER, 0xEC, 0xBF),  # the last are padding and a checksum
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF),
}
"""Those that may stand in a segment, and then those in a cluster."""
_FLV_TAGS = (8, 9, 18)
_ASF, _ASF_FILE_PROPERTIES = b"\x30\x26\xb2\x75", b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_TS_PACKET, _TS_SYNC = 188, b"\x47"


def check_container(file: StreamedFile) -> None:
    """Raise `BadValueError` if the file is shorter than it says, or its structure is broken."""
    if not file.size:
        raise BadValueError("the file is empty")
    if (declared := _declared_size(file)) > file.size:
        raise BadValueError(f"the file ends early, after {file.size:,} of {declared:,} bytes")


def _declared_size(file: StreamedFile) -> int:
    """The fewest bytes that the file should have. 0 if its container does not say."""
    head = file.read(0, 1024)
    if head[4:8] in _MP4_FIRST_BOXES:
        return _mp4_size(file)
    if int.from_bytes(head[:4]) == _EBML:
        return _matroska_size(file)
    if head.startswith(b"RIFF"):
        return _avi_size(file)
    if head.startswith(b"FLV\x01"):
        return _flv_size(file, int.from_bytes(head[5:9]) + 4)
    if head.startswith(_ASF) and (at := head.find(_ASF_FILE_PROPERTIES)) > 0:
        is_broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
        return 0 if is_broadcast else int.from_bytes(head[at + 40 : at + 48], "little")
    if head[: 4 * _TS_PACKET : _TS_PACKET] == 4 * _TS_SYNC:
        return _transport_stream_size(file)
    return 0


def _damaged(at: int) -> BadValueError:
    return BadValueError(f"it is damaged at byte {at:,}")


def _mp4_size(file: StreamedFile) -> int:
    """Where the last box with media ends. What follows, such as a camera's trailer, is no box.

    Among fragments, up to their closing index, that is a hole: FFmpeg would miss all later ones.
    """
    at, end, is_fragmented = 0, 0, False
    while at + 8 <= file.size:
        header = file.read(at, 16)
        length, name = int.from_bytes(header[:4]), header[4:8]
        if is_fragmented and not _CHUNK_NAME.fullmatch(name):
            raise _damaged(at)
        if (length := int.from_bytes(header[8:]) if length == 1 else length) < 8:
            break
        end = at + length if name in _MP4_MEDIA_BOXES else end
        at += 8 if name in (b"moof", b"traf") else length
        is_fragmented = name == b"moof" or (is_fragmented and name != b"mfra")
    return end


def _matroska_size(file: StreamedFile) -> int:
    """Go from block to block. A live recording does not say where its segment ends."""
    at, end = 0, 0
    while at < (end or file.size) and end <= file.size:
        header = file.read(at, 12).ljust(18, b"\1")
        id_bytes = 9 - header[0].bit_length()
        element, width = int.from_bytes(header[:id_bytes]), 9 - header[id_bytes].bit_length()
        if element not in _MATROSKA_ELEMENTS or width > 8:
            raise _damaged(at)
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + width]) & unknown
        at += id_bytes + width
        if element == _SEGMENT and length != unknown:
            end = at + length
        at += 0 if element in (_SEGMENT, _CLUSTER) else length
    return max(at, end)


def _avi_size(file: StreamedFile) -> int:
    """A file of over a gigabyte is several RIFF chunks."""
    at = 0
    while at + 8 <= file.size and (header := file.read(at, 8)).startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) == 2**32 - 1:  # written to a pipe
            return 0
        if at + 8 + length <= file.size:
            _check_avi_frames(file, at + 12, at + 8 + length)
        at += 8 + length
    return at


def _check_avi_frames(file: StreamedFile, at: int, end: int) -> None:
    """Go from chunk to chunk. The header's frame count won't do: it includes empty frames."""
    frames_end = 0
    while at + 8 <= end:
        header = file.read(at, 12)
        name, length = header[:4], int.from_bytes(header[4:8], "little")
        if not _CHUNK_NAME.fullmatch(name):
            if at < frames_end or not frames_end:
                raise _damaged(at)
            return
        if name == b"LIST" and header[8:] in (b"movi", b"rec "):
            frames_end, length = max(frames_end, at + 8 + length), 4
        elif name == b"idx1":  # FFmpeg may read only the frames that it lists
            entries = file.read(at + 8, length)
            if (hole := entries[::16].rstrip(b"\0").find(0)) >= 0:
                raise _damaged(at + 8 + 16 * hole)
        at += 8 + length + length % 2


def _flv_size(file: StreamedFile, at: int) -> int:
    """Each tag has a header of 11 bytes, and is followed by its length."""
    while at < file.size:
        if (header := file.read(at, 4))[0] & 0x1F not in _FLV_TAGS:
            raise _damaged(at)
        at += 11 + int.from_bytes(header[1:]) + 4
    return at


def _transport_stream_size(file: StreamedFile) -> int:
    at = 0
    for block in file.blocks(1024 * _TS_PACKET):
        firsts = block[::_TS_PACKET]
        at += _TS_PACKET * (len(firsts) - len(rest := firsts.lstrip(_TS_SYNC)))
        if rest:
            raise _damaged(at)
    return at
