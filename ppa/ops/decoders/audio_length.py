"""The length of a decoded recording, from its header where the file bears that out."""

import io

from ppa.errors import import_extra
from ppa.ops.decoders.audio_containers import AudioStream, audio_streams

_FLAC_SYNC = b"\xff\xf8"
"""What a frame starts with, in a FLAC file whose frames have one size."""


def stated_length(data: bytes, rate: int) -> int | None:
    """How many samples a FLAC, WAV or AIFF file has at `rate`. None if only decoding can tell."""
    soundfile, total = import_extra("soundfile", "audio"), 0
    for stream in audio_streams(data):
        if stream.fault or stream.container not in ("flac", "wav", "aiff"):
            return None
        try:
            with soundfile.SoundFile(io.BytesIO(stream.data)) as file:
                frames, own_rate, coding = file.frames, file.samplerate, file.subtype
        except soundfile.LibsndfileError:
            return None
        if stream.container == "flac":
            frames = stream.frames if _flac_ends_as_stated(stream) else 0
        if not (frames and coding.startswith(("PCM", "FLOAT", "DOUBLE"))):
            return None
        total += int(frames / (own_rate / rate) + 0.5)  # as soxr rounds
    return total or None


def _flac_ends_as_stated(stream: AudioStream) -> bool:
    """Whether the number and size of the last frame add up to the length in the header."""
    start = stream.data.rfind(_FLAC_SYNC)
    header = stream.data[start : start + 16].ljust(16)
    leading_ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as UTF-8 is
    number, end = header[4] & 0x7F >> leading_ones, 4 + max(leading_ones, 1)
    for byte in header[5:end]:
        number = number << 6 | byte & 0x3F
    if (code := header[2] >> 4) in (6, 7):
        size = int.from_bytes(header[end : end + code - 5]) + 1
    else:
        size = 1 << code if code > 7 else 144 << code if code > 1 else 192
    return number * int.from_bytes(stream.data[10:12]) + size == stream.frames
