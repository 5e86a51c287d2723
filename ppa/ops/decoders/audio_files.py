"""Decodes audio files: with libsndfile, and with PyAV where that would refuse or stop short."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError, import_extra
from ppa.ops.decoders.audio_containers import ENDS_EARLY, AudioStream, audio_streams

if TYPE_CHECKING:
    from ppa.ops.audio import DecodeAudio

Floats = NDArray[np.float32]
Blocks = Iterator[tuple[int, Floats]]
"""Decoded pieces of a recording: each one's sample rate, and its frames × channels."""

MAX_FRAMES = 2**30
"""Silence packs into next to nothing, and at a high rate `max_seconds` alone would allow 20 GB."""
_BLOCK_VALUES = 2**21
_UNKNOWN_FRAMES = 2**62
"""libsndfile gives more than this for a length that it does not know."""
_CODEC_SLACK = 2048
"""Frames by which a lossy codec's whole output may fall short of its stated length."""


class _LostAudioError(BadValueError):
    """Some of a recording can't be decoded."""


def decode_waveform(stage: "DecodeAudio", data: bytes) -> Floats:
    """An audio file's waveform: the mean of its channels, resampled to the stage's rate."""
    waves, seconds, frames = [], 0.0, 0
    for stream in audio_streams(data):
        blocks, rate = [], stage.rate
        try:
            if stream.fault and not stage.salvage:
                raise _LostAudioError(stream.fault)
            for rate, block in _blocks(stream, stage):
                seconds, frames = seconds + len(block) / rate, frames + len(block)
                if seconds > stage.max_seconds + 1e-6:
                    raise BadValueError(f"it lasts more than max_seconds, {stage.max_seconds:,g} s")
                if max(frames, seconds * stage.rate) > MAX_FRAMES:
                    raise BadValueError(f"it has more than the limit of {MAX_FRAMES:,} samples")
                blocks.append(block[:, 0] if block.shape[1] == 1 else block.mean(axis=1))
            if sum(map(len, blocks)) < (stream.frames or 0):
                raise _LostAudioError(ENDS_EARLY)
        except _LostAudioError as error:
            if not stage.salvage:
                raise BadValueError(f"{error} (salvage: true keeps what is left)") from None
        if blocks:
            wave = np.concatenate(blocks)
            blocks.clear()
            if rate != stage.rate:
                wave = import_extra("soxr", "audio").resample(wave, rate, stage.rate)
            waves.append(wave)
    if not waves:
        raise BadValueError("it holds no audio")
    return waves[0] if len(waves) == 1 else np.concatenate(waves)


def _blocks(stream: AudioStream, stage: "DecodeAudio") -> Blocks:
    soundfile = import_extra("soundfile", "audio")
    try:
        file = soundfile.SoundFile(io.BytesIO(stream.data))
    except soundfile.LibsndfileError as error:
        if stream.container is None:
            raise BadValueError(f"it is not audio, or damaged ({error.error_string})") from None
        yield from _with_pyav(stream)  # FLAC of 12, 20 or 32 bits, for one
        return
    file.seekable = lambda: False  # or it seeks after each read, which fails at an unknown length
    with file:
        stated = stream.frames or (file.frames if file.frames < _UNKNOWN_FRAMES else 0)
        if (seconds := stated / file.samplerate) > stage.max_seconds and not stream.fault:
            raise BadValueError(f"it lasts {seconds:,.0f} s, which is more than max_seconds")
        # Without a Xing header, libsndfile guesses an MP3's length, and reads no further.
        guessed = stream.frames is None or file.frames < stream.frames
        stops_short = file.subtype.startswith("MPEG") and guessed and stream.container
        # It also discards all that it decoded in the read that meets a fault in a FLAC.
        if stops_short or (stage.salvage and stream.container == "flac"):
            yield from _with_pyav(stream)
        else:
            yield from _with_libsndfile(file, stated)


def _with_libsndfile(file: Any, stated: int) -> Blocks:
    done, most = 0, _BLOCK_VALUES // file.channels
    while True:
        wanted = min(most, stated - done) if done < stated else min(most, max(done - stated, 1024))
        try:
            block = file.read(wanted, dtype="float32", always_2d=True)
        except import_extra("soundfile", "audio").LibsndfileError as error:
            if done == stated > 0:  # at a tag or padding after the audio
                return
            raise _LostAudioError(f"it is cut short or damaged: {error.error_string}") from None
        if not len(block):
            break
        done += len(block)
        yield file.samplerate, block
    if done < stated - _CODEC_SLACK and file.format != "OGG":  # whose clock may skip silences
        raise _LostAudioError(f"only {done:,} of its {stated:,} samples can be decoded")


def _with_pyav(stream: AudioStream) -> Blocks:
    """Decodes with the container named, since some that FFmpeg would detect open files or URLs."""
    av, rates = import_extra("av", "audio"), set()
    try:
        with av.open(io.BytesIO(stream.data), format=stream.container) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise BadValueError("it holds no audio of a known kind")
            codec = container.streams.audio[0].codec_context
            codec.thread_count = 1  # threads would not survive a fork
            codec.options = {"err_detect": "crccheck+explode"} if codec.name == "flac" else {}
            for frame in container.decode(audio=0):
                rates.add(frame.sample_rate)
                if len(rates) > 1:
                    raise _LostAudioError("its sample rate changes")
                yield frame.sample_rate, _floats(frame)
    except (av.FFmpegError, EOFError) as error:
        if not rates:
            raise BadValueError("it is not audio, or damaged") from None
        raise _LostAudioError(f"it is cut short or damaged: {error}") from None


def _floats(frame: Any) -> Floats:
    """Frames × channels, from -1 to 1. FFmpeg puts any depth in an integer's top bits."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    floats: Floats = values.astype(np.float32, order="C")
    if values.dtype.kind != "f":
        floats /= 2 ** (8 * values.itemsize - 1)
    return floats - 1 if values.dtype.kind == "u" else floats
