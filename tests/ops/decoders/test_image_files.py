"""`decode_image` reads what Pillow reads, to the same values, one image at a time."""

import contextlib
import io
import tracemalloc
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

import ppa
from conftest import encoded, only_batch, pixels
from ppa.errors import BadValueError
from ppa.ops.decoders.pillow_settings import WithPillowSettings
from ppa.ops.image_decoding import DecodeAsImageFolder

PICTURE = Image.fromarray(pixels(0, 48, 64))
MODES = ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I", "I;16", "F"]


def decode(data, **options):
    return ppa.DecodeImage(**options).apply(data, ())


def pillows(data):
    with Image.open(io.BytesIO(data)) as image:
        return np.array(image.convert("RGB"))


def on_files(files, *stages):
    Path("images").mkdir(exist_ok=True)
    for number, data in enumerate(files):
        Path(f"images/{number:03d}.jpg").write_bytes(data)
    return ppa.Pipeline(source={"path": "images"}, stages=stages)


def formats_that_pillow_writes():
    Image.init()
    return sorted(Image.SAVE.keys() & Image.OPEN.keys() - {"EPS", "ICNS"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", formats_that_pillow_writes())
def test_every_format_and_mode_gives_pillows_pixels(kind):
    readable = {}
    for mode in MODES:
        with contextlib.suppress(Exception):
            picture = PICTURE.convert("L" if mode[0] in "IF" else "RGB").convert(mode)
            readable[mode] = (data := encoded(picture, kind)), pillows(data)
    if not readable:
        pytest.skip("Pillow needs a handler or a library for this format")
    for mode, (data, expected) in readable.items():
        assert np.array_equal(decode(memoryview(data)), expected), mode


JPEGS = [
    encoded(PICTURE),
    encoded(PICTURE.convert("L")),
    encoded(PICTURE, subsampling=1, progressive=True),
    encoded(PICTURE, keep_rgb=True),
    encoded(PICTURE, restart_marker_blocks=2),
    encoded(PICTURE.convert("CMYK")),
    encoded(PICTURE, "MPO", save_all=True, append_images=[PICTURE.rotate(180)]),
]


def test_the_fused_pass_gives_pillows_pixels_for_any_mix_of_files():
    files = [*JPEGS, JPEGS[0] + b"trailer", *(encoded(PICTURE, it) for it in ("PNG", "TGA"))]
    batch = only_batch(on_files(files, "decode_image", ppa.CenterCrop(size=(20, 30))))
    assert np.array_equal(batch["image"], [pillows(data)[14:34, 17:47] for data in files])


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from([*JPEGS, *(encoded(PICTURE, it) for it in ("PNG", "GIF", "TIFF", "BMP"))]),
    st.floats(0, 1),
    st.integers(0, 40),
    st.binary(max_size=4),
)
def test_a_damaged_file_gives_pillows_pixels_or_a_reason(data, share, cut, junk):
    at = int(share**3 * len(data))  # mostly in the header
    damaged = data[:at] + junk + data[at + cut :]
    try:
        got = decode(damaged, max_pixels=10**6)
    except BadValueError as error:
        if "max_pixels" not in str(error):
            with pytest.raises(Exception):  # noqa: B017, PT011
                pillows(damaged)
    else:
        assert np.array_equal(got, pillows(damaged))


def grey(values, dtype, kind="TIFF"):
    return encoded(np.array([values], dtype), kind)


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (grey([0, 60, 255], np.int32), {}, [0, 60, 255]),
        (grey([0, 1, 20], np.uint16, "PNG"), {}, [0, 1, 20]),
        (grey([0, 60.5, 255], np.float32), {}, [0, 60, 255]),
        (grey([255, 256, 65_535], np.uint16, "PNG"), {}, [0, 1, 255]),
        (grey([15, 2048, 5000], np.uint16), {"grey_range": (0, 4095)}, [0, 128, 255]),
        (grey([-2000, 0, 999], np.int32), {"grey_range": (-1000, 999)}, [0, 128, 255]),
        (grey([0, 0.5, 1], np.float32), {"grey_range": (0, 1)}, [0, 127, 255]),
    ],
    ids=["int32", "mask", "float", "16 bits", "12 bits", "signed", "unit"],
)
def test_deep_grey_keeps_its_picture(data, options, expected):
    assert decode(data, **options)[0].tolist() == [[level] * 3 for level in expected]
    assert np.array_equal(DecodeAsImageFolder().apply(data, ()), pillows(data))


@pytest.mark.parametrize(
    ("values", "dtype"), [([0, 0.5], np.float32), ([-9, 9], np.int32), ([0, 2**20], np.int32)]
)
def test_deep_grey_of_an_unknown_range_asks_for_it(values, dtype):
    with pytest.raises(BadValueError, match="grey_range"):
        decode(grey(values, dtype))


def test_a_dark_picture_among_16_bit_ones_is_not_brightened():
    files = [grey([0, 60_000], np.uint16), grey([0, 200], np.uint16)]
    with pytest.raises(ppa.InputError, match="grey_range"):
        only_batch(on_files(files, "decode_image"))
    batch = only_batch(on_files(files, ppa.DecodeImage(grey_range=(0, 65_535))))
    assert batch["image"][:, 0, 1, 0].tolist() == [234, 0]


def test_files_of_different_depths_may_have_different_scales():
    files = [grey([0, 60_000], np.uint16), grey([0, 200], np.int32)]
    assert only_batch(on_files(files, "decode_image"))["image"][:, 0, 1, 0].tolist() == [234, 200]


def test_a_masks_numbers_are_never_scaled():
    assert decode(grey([0, 7], np.uint16), field="mask")[0, :, 0].tolist() == [0, 7]
    assert decode(grey([0, 65_535], np.uint16), field="mask")[0, :, 0].tolist() == [0, 255]
    with pytest.raises(BadValueError, match="mask has the value 300"):
        decode(grey([7, 300], np.uint16), field="mask")


def test_a_large_16_bit_image_keeps_the_top_bits_of_every_row():
    values = np.random.default_rng(0).integers(0, 2**16, (1100, 1000), np.uint16)
    assert np.array_equal(decode(encoded(values, "TIFF"))[:, :, 2], values >> 8)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_any_formats_rotation_is_applied_once(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(PICTURE, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == (48, 64)
    assert np.array_equal(decode(data, exif="apply"), expected)


def test_large_metadata_does_not_hide_a_pngs_pixels():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("history", "step " * 400_000, zip=True)
    for options in {"pnginfo": notes}, {"icc_profile": bytes(2_000_000)}:
        assert np.array_equal(decode(encoded(PICTURE, "PNG", **options)), PICTURE)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_the_pixel_limit_is_pillows_until_max_pixels_replaces_it(kind, monkeypatch):
    data = encoded(PICTURE, kind)
    expected = pillows(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(BadValueError, match="max_pixels, which is 2,000"):
        decode(data)
    assert np.array_equal(decode(data, max_pixels=48 * 64), expected)
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pillows_flag_for_truncated_files_holds_and_travels_with_a_function(kind, monkeypatch):
    cut = encoded(PICTURE, kind)[:-700]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    expected, sent = pillows(cut), cloudpickle.dumps(WithPillowSettings(decode))
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    with pytest.raises(BadValueError, match="ends early"):
        decode(cut)
    assert np.array_equal(cloudpickle.loads(sent)(cut), expected)


def test_pillows_flag_for_truncated_files_holds_in_spawned_workers(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    pipeline = on_files([cut := JPEGS[0][:-700]], "decode_image")
    batch = only_batch(pipeline, executor="processes", start_method="spawn", workers=1)
    assert np.array_equal(batch["image"][0], pillows(cut))


def test_postscript_is_not_run():
    with pytest.raises(BadValueError, match="Ghostscript"):
        decode(encoded(PICTURE, "EPS"))


def test_a_worker_holds_one_decoded_image_at_a_time():
    side = 1500
    data = encoded(Image.new("RGB", (side, side)), "PNG")
    pipeline = on_files([data] * 8, "decode_image", ppa.Resize(size=(64, 64)))
    with ppa.Loader(pipeline, batch_size=8, workers=1, executor="threads") as loader:
        list(loader)
        tracemalloc.start()
        try:
            list(loader)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 1 < peak / (3 * side**2) < 4
