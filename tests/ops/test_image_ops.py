import io

import numpy as np
import PIL
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, features
from torchvision import transforms
from torchvision.transforms import functional as tv

import ppa
from conftest import encoded, pixels
from ppa.engine.draws import uniform
from ppa.errors import BadValueError
from ppa.ops.image_kernel import table_row
from ppa.ops.kernels.windows import random_window
from ppa.sources.demo.images import png16

sides, seeds = st.integers(1, 90), st.integers(0, 1000)
NO_DRAWS = np.empty(0)


def distance(ours, theirs):
    theirs = np.asarray(theirs).reshape(ours.shape)
    return np.abs(ours.astype(float) - theirs).max()


def decode(data, **options):
    return ppa.DecodeImage(**options).apply(data, NO_DRAWS)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": 3}),
        ("1", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "WEBP", {}),
        ("RGB", "TIFF", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_decoding_gives_pillows_pixels(mode, kind, options):
    if kind == "WEBP" and not features.check("webp"):
        pytest.skip("this PIL was built without libwebp")
    data = encoded(Image.fromarray(pixels(0, 37, 50)).convert(mode), kind, **options)
    assert np.array_equal(decode(data), Image.open(io.BytesIO(data)).convert("RGB"))


def test_sixteen_bit_grey_does_not_turn_white():
    grey = pixels(0, 9, 9, 1)
    data = encoded(grey[:, :, 0].astype(np.uint16) * 257, "PNG")
    assert np.array_equal(decode(data), np.repeat(grey, 3, axis=2))


def test_sixteen_bit_colour_keeps_its_top_bits():
    image = pixels(0, 9, 11)
    assert np.array_equal(decode(png16(image.astype(np.uint16) * 256 + 99)), image)


@pytest.mark.parametrize("tag", range(1, 9))
def test_an_exif_rotation_is_applied_only_on_request_and_is_counted(tag, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    (tmp_path / "a.jpg").write_bytes(data := encoded(pixels(0, 20, 30), exif=exif))
    assert np.array_equal(decode(data), Image.open(io.BytesIO(data)))
    assert np.array_equal(
        decode(data, exif="apply"), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )
    notes = ppa.check(ppa.Pipeline(source={"path": tmp_path}, stages=["decode_image"])).notes
    assert [note[:16] for note in notes] == ["1 of the 1 files"] * (tag > 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_bad_file_says_what_is_wrong(kind):
    data = encoded(pixels(0, 60, 60), kind)
    for broken, reason in [(data[:-900], "ends early"), (b"", "empty"), (b"text", "not an image")]:
        with pytest.raises(BadValueError, match=reason):
            decode(broken)
    with pytest.raises(BadValueError, match="60×60 is more than max_pixels"):
        decode(data[:-900], max_pixels=3599)


@given(seeds, sides, sides, sides, sides, st.sampled_from([1, 3]))
def test_resizing_is_within_one_level_of_pillow(seed, height, width, rows, columns, channels):
    image = pixels(seed, height, width, channels)
    picture = Image.fromarray(image if channels == 3 else image[:, :, 0])
    ours = ppa.Resize(size=(rows, columns)).apply(image, NO_DRAWS)
    assert distance(ours, picture.resize((columns, rows), Image.Resampling.BILINEAR)) <= 1


@given(seeds, sides, sides, st.integers(1, 20), st.sampled_from(["bilinear", "bicubic", "nearest"]))
def test_resizing_the_shorter_side_is_torchvisions(seed, height, width, size, interpolation):
    image = pixels(seed, height, width)
    theirs = tv.resize(Image.fromarray(image), size, tv.InterpolationMode(interpolation))
    ours = ppa.Resize(size=size, interpolation=interpolation).apply(image, NO_DRAWS)
    assert ours.shape == np.shape(theirs)
    assert distance(ours, theirs) <= 1


def test_real_photographs_decode_and_resize_as_in_pillow(real_photos):
    for path in sorted(real_photos.glob("*/*.jpg"))[::15]:
        picture = Image.open(path).convert("RGB")
        assert np.array_equal(image := decode(path.read_bytes()), picture)
        assert distance(ppa.Resize(size=256).apply(image, ()), tv.resize(picture, 256)) <= 1


@given(seeds, sides, sides, sides, sides)
def test_a_centre_crop_is_torchvisions_even_where_it_pads(seed, height, width, rows, columns):
    image = pixels(seed, height, width)
    ours = ppa.CenterCrop(size=(rows, columns)).apply(image, NO_DRAWS)
    assert np.array_equal(ours, tv.center_crop(Image.fromarray(image), [rows, columns]))


@given(seeds, sides, sides, st.sampled_from([1, 3]))
def test_greyscale_and_normalising_are_torchvisions(seed, height, width, channels):
    image = pixels(seed, height, width)
    grey = ppa.Grayscale(channels=channels).apply(image, NO_DRAWS)
    slack = ".post" in PIL.__version__  # Pillow-SIMD's grey is itself a level off Pillow's
    assert distance(grey, tv.to_grayscale(Image.fromarray(image), channels)) <= slack
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    ours = ppa.Normalize(mean=mean, std=std).apply(image, NO_DRAWS)
    assert distance(ours, tv.normalize(tv.to_tensor(image), mean, std)) < 1e-6


@given(seeds, st.floats(0, 0.999), st.sampled_from(["brightness", "contrast", "saturation"]))
def test_colour_jitter_is_within_one_level_of_torchvision(seed, draw, change):
    image = pixels(seed, 20, 30)
    ours = ppa.ColorJitter(**{change: 0.8}).apply(image, np.full(8, draw))
    theirs = getattr(tv, f"adjust_{change}")(Image.fromarray(image), 0.2 + 1.6 * draw)
    assert distance(ours, theirs) <= 1


@given(seeds, st.floats(0, 0.999))
def test_turning_the_hue_is_within_one_level_of_torchvision_on_floats(seed, draw):
    image = pixels(seed, 20, 30)
    ours = ppa.ColorJitter(hue=0.5).apply(image, np.full(8, draw))
    assert (
        distance(ours, 255 * tv.adjust_hue(tv.to_tensor(image), draw - 0.5).permute(1, 2, 0)) <= 1
    )


@pytest.mark.parametrize(("height", "width"), [(375, 500), (40, 900)])
def test_random_windows_have_torchvisions_distribution(height, width):
    stage, count = ppa.RandomResizedCrop(size=8), 3000
    draws = uniform(0, 0, "crop", np.arange(count, dtype=np.uint64), stage.draws)
    ours = np.array([random_window(table_row(stage), height, width, row) for row in draws])
    torch.manual_seed(0)
    arguments = torch.empty(3, height, width), stage.scale, stage.ratio
    theirs = np.array([transforms.RandomResizedCrop.get_params(*arguments) for _ in range(count)])
    assert scipy.stats.ks_2samp(ours, theirs).pvalue.min() > 0.001


def test_a_random_crop_reaches_every_place_equally_often():
    image, stage = np.arange(25, dtype=np.uint8).reshape(5, 5, 1), ppa.RandomCrop(size=3)
    draws = uniform(0, 0, "crop", np.arange(1800, dtype=np.uint64), 2)
    corners = [stage.apply(image, row)[0, 0, 0] for row in draws]
    places, counts = np.unique(corners, return_counts=True)
    assert places.tolist() == [0, 1, 2, 5, 6, 7, 10, 11, 12]
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_flips_are_numpys():
    image = pixels(0, 4, 6)
    for direction, axis in (("horizontal", 1), ("vertical", 0)):
        stage = ppa.RandomFlip(p=0.3, direction=direction)
        assert np.array_equal(stage.apply(image, [0.29]), np.flip(image, axis))
        assert np.array_equal(stage.apply(image, [0.3]), image)
