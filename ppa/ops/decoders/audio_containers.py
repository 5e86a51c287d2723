"""Finds all the audio in a file, and any sign of loss, whatever its header says of its length.

libsndfile reports neither audio past the stated length nor a file that ends before it. Nor does
PyAV 18: it decoded 8 of 10 formats cut in half without an error, and only the first of two joined
WAVs. So each container's framing is walked first, which decodes nothing.
"""

import functools
import re
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

ENDS_EARLY = "the file ends early"

_PLACEHOLDER = 0x7F00_0000
"""From here up, a size was written by a program that could not yet know it, as into a pipe."""
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_CHUNKED_START = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|FORM....AIF[FC]", re.DOTALL)
_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MP3_LOW_RATE_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class AudioStream(NamedTuple):
    """One recording from an audio file, as bytes that decode to their full length on their own."""

    data: bytes
    container: str | None = None
    """FFmpeg's name for it, if PyAV may decode it."""
    frames: int | None = None
    """How many samples of each channel it must at least give, if that is known."""
    fault: str | None = None
    """What shows that some of the audio is lost."""


def audio_streams(data: bytes) -> Iterator[AudioStream]:
    """The recordings in a file. There are several where files were joined, as by `cat`."""
    tagged, data = data.startswith(b"ID3"), data[_past_id3(data, 0) :]
    if data.startswith((b"RIFF", b"RIFX", b"RF64", b"FORM")):
        while data:
            stream, data = _wav_or_aiff(data)
            yield stream
    elif data.startswith(b"fLaC"):
        yield from _flac(data)
    elif data.startswith(b"OggS"):
        yield from _ogg(data)
    elif tagged or data.startswith(b"\xff"):
        yield from list(_mp3(data)) or [AudioStream(data, "mp3")]
    else:
        yield AudioStream(data, fault=ENDS_EARLY if _stated_bytes(data) > len(data) else None)


def _uint(data: bytes, at: int, width: int, order: Literal["big", "little"] = "big") -> int:
    return int.from_bytes(data[at : at + width], order)


def _past_id3(data: bytes, at: int) -> int:
    while data.startswith(b"ID3", at) and at + 10 <= len(data):
        size = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(data[at + 9 : at + 5 : -1]))
        at += size + (20 if data[at + 5] & 0x10 else 10)
    return at


def _stated_bytes(data: bytes) -> int:
    """The size that an AU, Wave64 or uncompressed NIST SPHERE file should have."""
    if data.startswith(b".snd") and _uint(data, 8, 4) < _PLACEHOLDER:
        return _uint(data, 4, 4) + _uint(data, 8, 4)
    if data.startswith(b"riff") and _uint(data, 16, 8, "little") < 2**62:
        return _uint(data, 16, 8, "little")
    if data.startswith(b"NIST_1A") and b"shorten" not in data[:1024]:
        stated = dict(re.findall(rb"(\w+) -i (\d+)", data[:1024]))
        count, width = (int(stated.get(key, 0)) for key in (b"sample_count", b"sample_n_bytes"))
        return 1024 + count * width * int(stated.get(b"channel_count", 1))
    return 0


def _wav_or_aiff(data: bytes) -> tuple[AudioStream, bytes]:
    """A WAV or AIFF file's stream, and any file that follows it."""
    order: Literal["big", "little"] = "little" if data[:4] in (b"RIFF", b"RF64") else "big"
    container, wanted = ("aiff", b"SSND") if data.startswith(b"FORM") else ("wav", b"data")

    def past(chunk: int) -> int:
        return chunk + 8 + _uint(data, chunk + 4, 4, order)

    def is_chunk(at: int) -> bool:
        named = data.startswith((b"LIST", b"id3 ", *_TAGS), at)
        return named or bool(_CHUNK_NAME.match(data, at) and past(at) <= len(data))

    at = 12
    while at + 8 <= len(data) and not data.startswith(wanted, at):
        at = past(at) + past(at) % 2
    if (start := at + 8) > len(data):
        return AudioStream(data, container), b""
    # RF64 keeps both sizes in a chunk of its own, in 64 bits.
    whole_at, size_at, width = (20, 28, 8) if data.startswith(b"RF64") else (4, at + 4, 4)
    whole, size = (_uint(data, place, width, order) for place in (whole_at, size_at))
    end = start + size
    if end > len(data):
        unknown = size >= (_PLACEHOLDER if width == 4 else 2**62)
        miscounted = whole + 8 == len(data) or size in (len(data), len(data) - 8)
        if not (unknown or miscounted):
            return AudioStream(data, container, fault=ENDS_EARLY), b""
    else:
        if following := _CHUNKED_START.search(data, end):
            return _wav_or_aiff(data[: following.start()])[0], data[following.start() :]
        left = len(data) - end
        padding = left < 8 or (size > 0 and left < 4096 and data[end:].isascii())
        if padding or is_chunk(end) or is_chunk(end + size % 2):
            return AudioStream(data, container), b""
    repaired = bytearray(data)
    for place, length in (whole_at, len(data) - 8), (size_at, len(data) - start):
        repaired[place : place + width] = min(length, 256**width - 1).to_bytes(width, order)
    return AudioStream(bytes(repaired), container), b""


def _flac(data: bytes) -> Iterator[AudioStream]:
    """A FLAC file's streams, with their lengths set to unknown, so that decoders read all."""
    starts = [0, *(found.start() for found in _FLAC_START.finditer(data, 1))]
    for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
        rest, frames = divmod(_uint(data, start + 21, 5), 2**36)
        parts = data[start : start + 21], (rest << 36).to_bytes(5, "big"), data[start + 26 : end]
        yield AudioStream(b"".join(parts), "flac", frames)


def _ogg(data: bytes) -> Iterator[AudioStream]:
    """An Ogg file's streams. A chained file starts each with a page that is flagged as first."""
    start = at = 0
    starting, fault = True, None
    expected: dict[int, int] = {}
    """The next page's number, by the serial number of its stream."""
    while (page := data.find(b"OggS\0", at)) >= 0:
        body = page + 27 + _uint(data, page + 26, 1)
        if (end := body + sum(data[page + 27 : body])) > len(data):
            break
        first = bool(data[page + 5] & 2)
        if first and not starting:
            yield AudioStream(data[start:at], "ogg", fault=fault)
            start, at, fault, expected = page, page, None, {}
        serial, number = (_uint(data, page + place, 4, "little") for place in (14, 18))
        # A recording of a broadcast jumps once, from its headers to where the listener came in.
        in_turn = page == at and number == expected.get(serial, number)
        if not (in_turn and _ogg_checksum_matches(data[page:end])):
            fault = fault or f"it is damaged near byte {at:,}"
        if _uint(data, page + 6, 8):
            expected[serial] = number + 1
        starting, at = first, end
    cut = at < len(data) and b"OggS".startswith(data[at : at + 4])
    yield AudioStream(data[start:at], "ogg", fault=ENDS_EARLY if cut else fault)


def _ogg_checksum_matches(page: bytes) -> bool:
    """Checks a page's CRC, which is zlib's with mirrored bits and no inversion at either end."""
    blanked, ones = page[:22] + bytes(4) + page[26:], 0xFFFF_FFFF
    crc = zlib.crc32(blanked.translate(_MIRRORED_BITS), ones) ^ ones
    return crc.to_bytes(4, "big").translate(_MIRRORED_BITS) == page[22:26]


class _Mp3Frame(NamedTuple):
    """The fields of an MP3 frame's header."""

    size: int
    samples: int
    layout: tuple[int, bool]
    """Its sample rate, and whether it is mono."""
    xing_at: int
    """Where a Xing tag would start, which makes the frame a header for those after it."""


@functools.lru_cache(4096)
def _mp3_frame(header: bytes) -> _Mp3Frame | None:
    if len(header) < 4 or not _MP3_SYNC.match(header):
        return None
    divisor, mono = {3: 1, 2: 2, 0: 4}[header[1] >> 3 & 3], header[3] >> 6 == 3
    rate = (44_100, 48_000, 32_000, 0)[header[2] >> 2 & 3] // divisor
    if divisor == 1:
        kbits, samples, side_info = _MP3_KBITS[header[2] >> 4], 1152, 17 if mono else 32
    else:
        kbits, samples, side_info = _MP3_LOW_RATE_KBITS[header[2] >> 4], 576, 9 if mono else 17
    if not (rate and kbits):
        return None
    size = 125 * samples * kbits // rate + (header[2] >> 1 & 1)
    return _Mp3Frame(size, samples, (rate, mono), 4 + side_info)


def _next_mp3_frame(data: bytes, at: int) -> tuple[int, _Mp3Frame] | None:
    """Finds a header that two more follow, or the file's end, since others may be chance."""
    for found in _MP3_SYNC.finditer(data, _past_id3(data, at)):
        place, first = found.start(), _mp3_frame(data[found.start() : found.start() + 4])
        for _ in range(3):
            frame = _mp3_frame(data[place : place + 4])
            if not (first and frame and frame.layout == first.layout):
                break
            if (place := place + frame.size) == len(data):
                return found.start(), first
        else:
            assert first is not None
            return found.start(), first
    return None


def _mp3(data: bytes) -> Iterator[AudioStream]:
    """An MP3 file's runs of frames. A Xing header that counts too few of them is left out."""
    opening = _mp3_frame(data[:4])
    upcoming = (0, opening) if opening else _next_mp3_frame(data, 0)
    while upcoming:
        (start, first), count, stated = upcoming, 0, None
        audio, tag = start, start + first.xing_at
        if _has_xing(data, start, first):
            audio += first.size
            stated = _uint(data, tag + 8, 4) if _uint(data, tag + 4, 4) & 1 else None
        at = audio
        while (frame := _mp3_frame(data[at : at + 4])) and at + frame.size <= len(data):
            if frame.layout != first.layout or _has_xing(data, at, frame):
                break
            at, count = at + frame.size, count + 1
        upcoming = _next_mp3_frame(data, at) if at > start else None
        fault = None
        if upcoming and upcoming[0] > at and not data.startswith(_TAGS, at):
            joined = _has_xing(data, *upcoming) or b"ID3" in data[at : upcoming[0]]
            fault = None if joined else f"it is damaged near byte {at:,}"
        partial = frame is not None and not upcoming
        # Some encoders count the header's own frame.
        if partial or (stated and count + 1 < stated):
            fault = fault or ENDS_EARLY
        if stated and count <= stated:
            yield AudioStream(data[start:at], "mp3", 0, fault)
        else:
            yield AudioStream(data[audio:at], "mp3", count * first.samples, fault)


def _has_xing(data: bytes, at: int, frame: _Mp3Frame) -> bool:
    return data.startswith((b"Xing", b"Info"), at + frame.xing_at)
