"""The shortcuts to an op's output shape give what running the op gives."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ppa
from conftest import encoded, pixels, real
from ppa.ops.shapes import header_rule, shape_rule

NO_DRAWS = np.zeros(32)


def recording(frames, rate=16_000, kind="FLAC", channels=1, **options):
    wave = np.random.default_rng(frames).normal(0, 0.1, (frames, channels))
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind, **options)
    return file.getvalue()


@given(
    frames=st.integers(8, 20_000) | st.sampled_from([192, 576, 4096, 4097, 4608, 600_001]),
    rate=st.sampled_from([8000, 11_025, 16_000, 22_050, 32_000, 44_100, 48_000, 64_000]),
    kind=st.sampled_from(["FLAC", "WAV", "AIFF"]),
    channels=st.integers(1, 2),
    copies=st.integers(1, 2),
)
def test_an_audio_header_gives_the_decoded_length(frames, rate, kind, channels, copies):
    stage, data = ppa.DecodeAudio(), recording(frames, rate, kind, channels) * copies
    stated = header_rule(stage)(data)
    assert stated == stage.apply(data, NO_DRAWS).shape or (kind == "FLAC" and stated is None)


@pytest.mark.parametrize("stated", [0, 4096, 9999, 20_000])
def test_a_flac_header_that_misstates_the_length_is_not_believed(stated):
    data, rule = bytearray(recording(10_000)), header_rule(ppa.DecodeAudio())
    assert rule(bytes(data)) == (10_000,)
    data[22:26] = stated.to_bytes(4)
    assert rule(bytes(data)) is None


def test_a_wav_that_was_written_to_a_pipe_has_its_true_length():
    data = bytearray(recording(5000, kind="WAV"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert header_rule(ppa.DecodeAudio())(bytes(data)) == (5000,)


@pytest.mark.parametrize("data", [b"", b"fLaC", b"RIFF....WAVE", recording(9000, kind="MP3")])
def test_other_files_are_left_to_the_decoder(data):
    assert header_rule(ppa.DecodeAudio())(data) is None
    assert header_rule(ppa.DecodeImage())(data) is None


def test_nearly_all_real_flac_files_need_no_decoding():
    stage, files = ppa.DecodeAudio(), [it.read_bytes() for it in real("speech").rglob("*.flac")]
    stated = {data: shape for data in files if (shape := header_rule(stage)(data))}
    assert len(stated) >= 0.9 * len(files)
    assert all(shape == stage.apply(data, NO_DRAWS).shape for data, shape in stated.items())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", ["ignore", "apply"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_an_image_header_gives_the_decoded_size(kind, exif, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    stage, data = ppa.DecodeImage(exif=exif), encoded(pixels(0, 20, 31), kind, exif=tags)
    assert header_rule(stage)(data) == stage.apply(data, NO_DRAWS).shape


@given(length=st.integers(1, 900), other=st.integers(1, 90))
def test_each_rule_gives_its_ops_shape(length, other):
    for stage, value in [
        (ppa.LogMel(bins=4, window_ms=25), np.zeros(length, np.float32)),
        (ppa.TimeMask(width=3), np.zeros((length, other), np.float32)),
        (ppa.Embed(width=2, vocabulary=3), np.zeros(length, np.int32)),
        (ppa.Resize(size=20, max_size=33), pixels(0, length % 70 + 20, other + 20)),
        (ppa.Normalize(), pixels(0, 5, other)),
    ]:
        assert shape_rule(stage)(value.shape) == stage.apply(value, NO_DRAWS).shape
