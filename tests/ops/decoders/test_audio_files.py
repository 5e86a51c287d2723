"""Audio files whose headers misstate their length, and those that libsndfile can't read."""

import io
import wave as wave_module

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import ppa
from ppa.errors import BadValueError

RATE = 48_000
# Loud and then quiet, so that the first frames mislead about a compressed file's length.
LEVELS = np.concatenate(
    [
        np.random.default_rng(0).integers(-9000, 9000, RATE // 4),
        np.sin(np.arange(RATE * 2) / 20) * 8000,
    ]
).astype(np.int16)
WAVE = LEVELS / np.float32(2**15)
LOSSLESS = ["WAV", "RF64", "AIFF", "FLAC"]
ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
ID3V2 = b"ID3\3\0\0\0\0\1\0" + bytes(128)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def decode(data, **options):
    return ppa.DecodeAudio(**{"rate": RATE, **options}).apply(data, ())


def saved(kind, levels=LEVELS, rate=RATE, **options):
    options |= {"format": "OGG", "subtype": "OPUS"} if kind == "OPUS" else {"format": kind}
    soundfile.write(file := io.BytesIO(), levels, rate, **options)
    return file.getvalue()


def piped(container, codec, **options):
    with av.open(pipe := Pipe(), "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(LEVELS[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return pipe.getvalue()


def patched(data, at, value, width=4, order="little"):
    return data[:at] + value.to_bytes(width, order) + data[at + width :]


FILES = {kind: saved(kind) for kind in [*LOSSLESS, "MP3", "OGG", "OPUS", "AU", "W64", "NIST"]}


def assert_whole(got):
    """For lossy codecs, which may add a little silence at each end."""
    assert 0 <= len(got) - len(WAVE) < 3000
    assert got[-RATE // 2 : -3000].std() == pytest.approx(WAVE[-RATE:].std(), rel=0.05)


@pytest.mark.parametrize("kind", FILES)
def test_a_sound_file_gives_libsndfiles_samples_with_or_without_tags(kind):
    with soundfile.SoundFile(io.BytesIO(data := FILES[kind])) as file:
        expected = file.read(dtype="float32")
    assert np.array_equal(decode(data), expected)
    if kind not in ("AU", "W64", "NIST"):
        for tagged in (ID3V2 + data, data + ID3V1, data + ID3V2, data + bytes(300)):
            assert np.array_equal(decode(tagged), expected)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("aiff", "pcm_s16be", {}),
        ("flac", "flac", {}),
        ("ogg", "flac", {}),
    ],
)
def test_lossless_audio_written_to_a_pipe_is_exact(container, codec, options):
    assert np.array_equal(decode(piped(container, codec, **options)), WAVE)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("mp2", "mp2"), ("ogg", "libopus"), ("wav", "libmp3lame")],
)
def test_lossy_audio_written_to_a_pipe_is_whole(container, codec):
    assert_whole(decode(piped(container, codec)))


@pytest.mark.parametrize("size", [0, 2, 4096, 100_001, 0x7FFF_F000, 0xFFFF_FFFF])
def test_a_wav_is_whole_whatever_size_its_header_gives(size):
    data = patched(FILES["WAV"], 40, size)
    assert np.array_equal(decode(data), WAVE)
    assert np.array_equal(decode(patched(data, 4, min(size + 36, 2**32 - 1))), WAVE)


def test_a_wavs_other_chunks_are_not_audio():
    with wave_module.open(file := io.BytesIO(), "wb") as odd:
        odd.setparams((1, 1, RATE, 0, "NONE", ""))
        odd.writeframes(bytes([192] * 101))
    for padding in (b"", b"\0"):
        got = decode(file.getvalue() + padding + b"cue \x10\0\0\0" + bytes(range(16)))
        assert got.tolist() == [0.5] * 101


@pytest.mark.parametrize("trailer", [b"\x1a" * 100, b"\r\n--a form's boundary--\r\n"])
def test_padding_or_text_after_a_wav_is_not_audio(trailer):
    assert np.array_equal(decode(FILES["WAV"] + trailer), WAVE)


@pytest.mark.parametrize("frames", [0, 1, 4096, 50_000])
def test_a_flac_or_mp3_that_understates_its_length_is_whole(frames):
    assert np.array_equal(decode(patched(FILES["FLAC"], 22, frames, order="big")), WAVE)
    count_at = FILES["MP3"].index(b"Xing") + 8
    assert_whole(decode(patched(FILES["MP3"], count_at, frames // 1152, order="big")))


def test_an_mp3_of_variable_bitrate_needs_no_xing_header():
    assert_whole(decode(FILES["MP3"][FILES["MP3"].index(b"\xff\xfb", 4) :]))


@pytest.mark.parametrize("kind", [*LOSSLESS, "MP3", "OGG", "OPUS"])
def test_joined_files_give_each_in_turn(kind):
    parts = [FILES[kind], saved(kind, np.stack([LEVELS[:9000]] * 2, axis=1), 16_000), FILES[kind]]
    expected = np.concatenate([decode(part) for part in parts])
    assert np.array_equal(decode(b"".join(parts)), expected)
    assert np.array_equal(decode((ID3V1 + ID3V2).join(parts)), expected)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_cut_short_is_refused_unless_salvaged(kind):
    whole, cut = decode(FILES[kind]), FILES[kind][:-301]
    with pytest.raises(BadValueError, match=r"(ends early|cut short).*salvage"):
        decode(cut)
    left = decode(cut, salvage=True)
    assert RATE / 2 < len(left) < len(whole)
    assert np.array_equal(left, whole[: len(left)])


@given(st.sampled_from(list(FILES)), st.floats(0, 0.999))
def test_no_cut_loses_audio_in_silence(kind, share):
    data = FILES[kind][: int(share * len(FILES[kind]))]
    with pytest.raises(BadValueError):
        decode(data)


@given(st.sampled_from(["FLAC", "MP3", "OGG", "OPUS"]), st.floats(0.02, 0.9), st.booleans())
def test_no_hole_loses_audio_in_silence(kind, share, zeroed):
    at = int(share * len(data := FILES[kind]))
    with pytest.raises(BadValueError):
        decode(data[:at] + bytes(1000 * zeroed) + data[at + 1000 :])


def flac_of(depth, levels):
    """One verbatim frame of mono samples. No encoder at hand writes every depth."""

    def bits(*fields):
        spelt = "".join(f"{value % 2**width:0{width}b}" for value, width in fields)
        return int(spelt, 2).to_bytes(len(spelt) // 8, "big")

    def checked(data, width, polynomial):
        rest = int.from_bytes(data, "big") << width
        while rest >> width:
            rest ^= polynomial << rest.bit_length() - width - 1
        return data + bits((rest, width))

    count = len(levels)
    info = bits((count, 16), (count, 16), (0, 48), (RATE, 20), (0, 3), (depth - 1, 5), (count, 36))
    header = checked(bits((0xFFF8, 16), (0x60, 8), (0, 16), (count - 1, 8)), 8, 0x107)
    frame = checked(header + bits((2, 8), *((level, depth) for level in levels)), 16, 0x18005)
    return b"fLaC\x80\0\0\x22" + info + bytes(16) + frame


@pytest.mark.parametrize("depth", [4, 8, 12, 15, 16, 17, 20, 24, 32])
def test_flac_of_any_depth_has_its_values(depth):
    levels = np.random.default_rng(depth).integers(-(2 ** (depth - 1)), 2 ** (depth - 1), 64)
    expected = (levels / 2 ** (depth - 1)).astype(np.float32)
    assert np.array_equal(decode(flac_of(depth, levels.tolist())), expected)


def test_max_seconds_holds_where_the_header_gives_no_length():
    with pytest.raises(BadValueError, match="max_seconds"):
        decode(piped("flac", "flac"), max_seconds=1.0)


def test_a_file_without_samples_is_not_silence():
    with pytest.raises(BadValueError, match="no audio"):
        decode(saved("WAV", LEVELS[:0]))
