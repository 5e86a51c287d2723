"""Whether a video file is as long as its container says. FFmpeg reads a cut one without a word."""

from collections.abc import Callable

ReadAt = Callable[[int, int], bytes]
"""Gives the bytes at an offset, up to a length."""

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MP4_MEDIA_BOXES = (b"moov", b"mdat", b"moof")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_FILE_PROPERTIES = b"\x30\x26\xb2\x75", b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_TS_PACKET, _TS_SYNC = 188, b"\x47"


def declared_size(read: ReadAt, size: int) -> int:
    """The fewest bytes that a file of `size` bytes should have. 0 if its container does not say."""
    head = read(0, 1024)
    if head[4:8] in _MP4_FIRST_BOXES:
        return _mp4_size(read, size)
    if head.startswith(_EBML):
        return _matroska_size(head)
    if head.startswith(b"RIFF"):
        return _avi_size(read, size)
    if head.startswith(_ASF) and (at := head.find(_ASF_FILE_PROPERTIES)) > 0:
        is_broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
        return 0 if is_broadcast else int.from_bytes(head[at + 40 : at + 48], "little")
    if head[: 4 * _TS_PACKET : _TS_PACKET] == 4 * _TS_SYNC:
        return size + -size % _TS_PACKET
    return 0


def _mp4_size(read: ReadAt, size: int) -> int:
    """Where the last box with media ends. What follows, such as a camera's trailer, is no box."""
    at = end = 0
    while at + 8 <= size:
        header = read(at, 16)
        length = int.from_bytes(header[:4])
        if (length := int.from_bytes(header[8:]) if length == 1 else length) < 8:
            break
        at += length
        end = at if header[4:8] in _MP4_MEDIA_BOXES else end
    return end


def _matroska_size(head: bytes) -> int:
    """Where its segment ends. A live recording leaves all the bits of that length set."""
    if (at := head.find(_SEGMENT) + 4) < 4 or at >= len(head):
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[at : at + width]) & unknown
    return 0 if length == unknown else at + width + length


def _avi_size(read: ReadAt, size: int) -> int:
    """A file of over a gigabyte is several RIFF chunks."""
    at = 0
    while at + 8 <= size and (header := read(at, 8)).startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) == 2**32 - 1:  # written to a pipe
            return 0
        at += 8 + length
    return at
