"""A region of a JPEG has the pixels of a whole decode, with or without a seek table."""

import ctypes
import io
import mmap
import random
import struct

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ppa
from conftest import encoded, pixels, real
from ppa.errors import BadValueError
from ppa.ops.decoders import jpeg

SAMPLINGS = ["444", "422", "420", "440", "Gray"]


@pytest.fixture(autouse=True)
def _small_files_are_treated_as_large(monkeypatch):
    monkeypatch.setattr(jpeg, "_SMALL_SCAN_BYTES", 0)
    monkeypatch.setattr(jpeg, "_BYTES_PER_POINT", 60)


def fenced(size):
    """Memory that ends at a page which can't be read or written, so that an overrun crashes."""
    end = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    memory[:end] = 0xA5
    return memory[end - size : end]


def fenced_copy(data):
    (copy := fenced(len(data)))[:] = np.frombuffer(data, np.uint8)
    return copy.data


def any_box(draw, height, width):
    (top, bottom), (left, right) = (sorted(draw.sample(range(n + 1), 2)) for n in (height, width))
    return top, left, bottom, right


def regions_of(data, table=b""):
    decoder = ppa.DecodeImage(max_pixels=10**7)
    return decoder.jpeg_regions([fenced_copy(data)], [fenced_copy(table)], fenced)


def crop(regions, box):
    if (region := regions.decode(0, box)) is None:
        return None
    top, left, bottom, right = np.subtract(box, [region.top, region.left] * 2)
    return region.pixels[top:bottom, left:right].copy()


def whole(data):
    return ppa.DecodeImage(max_pixels=10**7).apply(data, ())


def assert_same_as_whole(data, draw, boxes=4):
    expected = whole(data)
    height, width, _ = expected.shape
    for regions in regions_of(data), regions_of(data, jpeg.make_seek_table(data)):
        assert regions.sizes == {0: (height, width)}
        for box in [(0, 0, height, width), *(any_box(draw, height, width) for _ in range(boxes))]:
            wanted = expected[box[0] : box[2], box[1] : box[3]]
            assert np.array_equal(crop(regions, box), wanted), box


def picture(seed, height, width):
    """Smooth in part and noisy in part, so that blocks have few coefficients and all of them."""
    smooth = np.array(Image.fromarray(pixels(seed, 4, 4)).resize((width, height)))
    smooth[: height // 2, width // 3 :] = pixels(seed, height, width)[: height // 2, width // 3 :]
    return smooth


def jpeg_of(image, sampling, quality=85, **options):
    if sampling == "440":  # which Pillow does not write
        return simplejpeg.encode_jpeg(image, quality, colorsubsampling=sampling)
    if sampling == "Gray":
        return encoded(Image.fromarray(image).convert("L"), quality=quality, **options)
    return encoded(image, quality=quality, subsampling=":".join(sampling), **options)


@settings(max_examples=400)
@given(
    st.integers(1, 90),
    st.integers(5, 90),
    st.sampled_from(SAMPLINGS),
    st.sampled_from([30, 75, 95, 100]),
    st.sampled_from([0, 0, 1, 2, 7]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_any_region_is_that_of_the_whole(
    height, width, sampling, quality, restarts, optimize, seed
):
    options = {"optimize": optimize, "restart_marker_blocks": restarts}
    data = jpeg_of(picture(seed, height, width), sampling, quality, **options)
    assert_same_as_whole(data, random.Random(seed))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_single_row_and_column_is_that_of_the_whole(sampling):
    data = jpeg_of(pixels(0, 35, 34), sampling)
    regions, expected = regions_of(data, jpeg.make_seek_table(data)), whole(data)
    for at in range(34):
        assert np.array_equal(crop(regions, (at, 0, at + 1, 34))[0], expected[at])
        assert np.array_equal(crop(regions, (0, at, 35, at + 1))[:, 0], expected[:, at])


@pytest.mark.parametrize("folder", ["photos", "coco"])
def test_real_photographs_give_the_pixels_of_the_whole(folder):
    paths, draw = sorted(real(folder).rglob("*.jpg")), random.Random(0)
    for path in draw.sample(paths, 12):
        assert_same_as_whole(path.read_bytes(), draw)


def test_every_colour_is_converted_as_libjpeg_does():
    ycc = np.zeros((256, 256, 3), np.uint8)
    ycc[..., 1], ycc[..., 2] = np.indices((256, 256))
    for luma in (0, 77, 128, 255):
        ycc[..., 0] = luma
        data = encoded(Image.frombytes("YCbCr", (256, 256), ycc), quality=100, subsampling=0)
        assert_same_as_whole(data, random.Random(0), boxes=0)


def test_a_grey_files_sampling_and_bytes_after_the_end_change_nothing():
    data = encoded(Image.fromarray(picture(0, 40, 50)).convert("L"), subsampling=2)
    assert_same_as_whole(data + b"\xff\xd0trailer", random.Random(0))


IMAGE = picture(0, 70, 40)
OTHERS = {
    "progressive": encoded(IMAGE, progressive=True),
    "CMYK": encoded(Image.fromarray(IMAGE).convert("CMYK")),
    "RGB": encoded(IMAGE, keep_rgb=True),
    "4:1:1": simplejpeg.encode_jpeg(IMAGE, colorsubsampling="411"),
    "16-bit factors": encoded(IMAGE, qtables=[[300] * 64]),
    "too narrow to interpolate": encoded(IMAGE[:, :4]),
    "cut off": encoded(IMAGE)[:-2],
    "PNG": encoded(IMAGE, "PNG"),
    "empty": b"",
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_files_are_left_to_the_whole_decoder(kind):
    regions = regions_of(OTHERS[kind], jpeg.make_seek_table(OTHERS[kind]))
    assert not regions.sizes or regions.decode(0, (0, 0, 1, 1)) is None


def test_an_image_beyond_the_limits_is_left_to_the_whole_decoder():
    data = encoded(IMAGE)
    assert not ppa.DecodeImage(max_pixels=70 * 40 - 1).jpeg_regions([data], None, fenced).sizes
    too_tall = data.replace(struct.pack(">BHH", 8, 70, 40), struct.pack(">BHH", 8, 65_501, 40))
    assert regions_of(too_tall).decode(0, (0, 0, 1, 1)) is None


def test_a_box_outside_the_image_is_refused():
    for box in (0, 0, 71, 40), (0, -1, 5, 5), (3, 3, 3, 5):
        with pytest.raises(ValueError, match="not within"):
            regions_of(encoded(IMAGE)).decode(0, box)


def test_a_seek_table_spares_reading_the_scan_before_the_region():
    data = encoded(pixels(0, 64, 64))
    table, start = jpeg.make_seek_table(data), data.index(b"\xff\xda") + 14
    plain = next(at for at in range(start, len(data)) if 0xFF not in data[at - 1 : at + 40])
    blanked, box = data[:plain] + bytes(40) + data[plain + 40 :], (48, 0, 64, 64)
    assert np.array_equal(crop(regions_of(blanked, table), box), whole(data)[48:])
    assert not np.array_equal(crop(regions_of(blanked), box), whole(data)[48:])


def damaged(data, draw):
    data = bytearray(data)
    at = draw.randrange(2, len(data) if draw.random() < 0.6 else data.index(b"\xff\xda") + 14)
    if draw.random() < 0.8:
        data[at] = draw.choice([0xFF, draw.randrange(256), data[at] ^ 1 << draw.randrange(8)])
    else:
        data[at : at + draw.choice([0, 1, 50, len(data)])] = draw.choice([b"", b"\xff\xd9", b"\0"])
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("options", [{}, {"optimize": True, "restart_marker_blocks": 4}], ids=str)
def test_a_damaged_file_gives_the_pixels_of_the_whole_or_none(sampling, options):
    original, draw, compared = jpeg_of(IMAGE, sampling, **options), random.Random(0), 0
    for number in range(600):
        data = damaged(original, draw)
        if not (regions := regions_of(data)).sizes:
            continue
        top, left, bottom, right = box = any_box(draw, *regions.sizes[0])
        got = crop(regions, box)
        assert np.array_equal(got, crop(regions_of(data, jpeg.make_seek_table(data)), box)), number
        if got is not None:
            try:
                assert np.array_equal(got, whole(data)[top:bottom, left:right]), number
            except BadValueError as error:
                pytest.fail(f"{number}: {error}")
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("sampling", ["444", "Gray"])
def test_coefficients_that_no_picture_has_give_libjpegs_pixels_or_none(sampling):
    original, outcomes = jpeg_of(IMAGE, sampling, quality=100), set()
    for factor in range(1, 256):
        data = original.replace(b"C\0" + bytes([1] * 64), b"C\0" + bytes([factor] * 64))
        for top in range(0, 64, 16):
            got = crop(regions_of(data), (top, 0, top + 8, 8))
            assert got is None or np.array_equal(got, whole(data)[top : top + 8, :8]), factor
            outcomes.add(got is None)
    assert outcomes == {False, True}


@pytest.mark.parametrize("restarts", [0, 3])
def test_a_damaged_seek_table_leads_to_no_stray_access(restarts):
    data, draw = encoded(IMAGE, restart_marker_blocks=restarts, subsampling=0), random.Random(0)
    for _ in range(500):
        bits = (
            draw.randrange(draw.choice([8 * len(data), 2**32])) for _ in range(draw.randrange(60))
        )
        table = b"".join(struct.pack("<I", bit) + draw.randbytes(6) for bit in bits)
        crop(regions_of(data, table + draw.randbytes(draw.randrange(3))), any_box(draw, 70, 40))


def test_a_small_file_is_decoded_whole_and_gets_no_seek_table(monkeypatch):
    monkeypatch.undo()
    data = encoded(pixels(0, 16, 16))
    region = regions_of(data).decode(0, (3, 4, 5, 6))
    assert (region.top, region.left, jpeg.make_seek_table(data)) == (0, 0, b"")
    assert np.array_equal(region.pixels, Image.open(io.BytesIO(data)))
