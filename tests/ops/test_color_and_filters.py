"""The colour and filter ops against torchvision, on PIL images and on tensors."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import ColorJitter, Compose, ToImage
from torchvision.transforms.v2 import functional as v2

import ppa
from pictures import as_pil, distance, picture, pictures

factors = st.floats(0, 4)


class Transformed(torch.utils.data.Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index])


def on_tensor(function, image, *arguments):
    return function(torch.from_numpy(image).permute(2, 0, 1), *arguments)


def assert_matches(op, name, image, *arguments, on_pil=0):
    ours = op.apply(image, ())
    assert distance(ours, getattr(v1, name)(as_pil(image), *arguments)) <= on_pil
    for library in (v1, v2):
        assert distance(ours, on_tensor(getattr(library, name), image, *arguments)) <= 1


@pytest.mark.parametrize("op", [ppa.Brightness, ppa.Contrast, ppa.Saturation, ppa.Sharpness])
@given(image=pictures, factor=factors)
def test_adjustments_give_pillows_bits(op, image, factor):
    theirs = getattr(v1, f"adjust_{op.key}")(as_pil(image), factor)
    assert distance(op(factor=factor).apply(image, ()), theirs) == 0


@pytest.mark.parametrize("op", [ppa.Brightness, ppa.Contrast, ppa.Saturation, ppa.Sharpness])
@given(seed=st.integers(0, 999), factor=st.floats(0.1, 1.9))
def test_moderate_adjustments_are_within_a_level_on_tensors(op, seed, factor):
    image = picture(seed, 30, 41)
    ours = op(factor=factor, rounding="down").apply(image, ())
    for library in (v1, v2):
        assert distance(ours, on_tensor(getattr(library, f"adjust_{op.key}"), image, factor)) <= 1


@pytest.mark.parametrize("as_given", [as_pil, lambda it: torch.from_numpy(it).permute(2, 0, 1)])
def test_a_swapped_brightness_rounds_as_the_original_does(as_given):
    image, jitter = picture(0, 30, 41), ColorJitter(brightness=(0.5, 0.5))
    dataset = Transformed([as_given(image)], Compose([jitter, ToImage()]))
    pipeline = ppa.from_torch(dataset, quiet=True)
    assert "Swapped for ppa's ops: ColorJitter" in pipeline.origin.summary
    assert torch.equal(next(iter(ppa.Loader(pipeline, workers=0)))[0], dataset[0])


@pytest.mark.parametrize("op", [ppa.Invert, ppa.Equalize, ppa.Autocontrast])
@given(image=pictures)
def test_ops_without_options_give_pillows_bits(op, image):
    assert_matches(op(), op.key, image)


@given(pictures, st.integers(0, 4 * 255).map(lambda quarters: quarters / 4), st.integers(1, 8))
def test_solarising_and_posterising_give_pillows_bits(image, threshold, bits):
    assert_matches(ppa.Solarize(threshold=threshold), "solarize", image, threshold)
    assert_matches(ppa.Posterize(bits=bits), "posterize", image, bits)


@pytest.mark.parametrize("turns", [0.0, -0.37])
def test_the_8_bit_hue_is_within_a_level_of_pillow_for_every_colour(turns):
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].copy()
    ours = ppa.Hue(factor=turns, hsv="8-bit").apply(colours, ())
    theirs = np.asarray(v1.adjust_hue(as_pil(colours), turns))
    assert np.abs(ours.astype(np.int16) - theirs).max() <= 1
    assert (ours != theirs).mean() < 1e-3


@given(pictures, st.floats(-0.5, 0.5))
def test_the_float_hue_is_within_a_level_of_torchvision_on_tensors(image, turns):
    ours = ppa.Hue(factor=turns).apply(image, ())
    assert max(distance(ours, on_tensor(it.adjust_hue, image, turns)) for it in (v1, v2)) <= 1


@given(pictures, st.integers(0, 12), st.integers(0, 12), st.floats(0.1, 6))
def test_blurring_is_within_a_level_of_torchvision(image, across, down, sigma):
    assume(down < image.shape[0] and across < image.shape[1])
    size = [2 * across + 1, 2 * down + 1]
    op = ppa.GaussianBlur(kernel_size=size, sigma=sigma)
    assert_matches(op, "gaussian_blur", image, size, [sigma, sigma], on_pil=1)


def test_a_factor_is_random_only_if_it_is_a_range():
    assert not ppa.Brightness(factor=1.5).declared_random
    op, grey = ppa.Brightness(factor=(0.5, 1.5)), np.full((2, 2, 3), 100, np.uint8)
    assert op.declared_random
    assert [op.apply(grey, [draw])[0, 0, 0] for draw in (0, 0.75)] == [50, 125]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"gaussian_blur": {"kernel_size": 4}}, "an odd number"),
        ({"hue": {"factor": 0.6}}, "from -0.5 to 0.5"),
        ({"contrast": {"factor": [2, 1]}}, r"\[lowest, highest\]"),
        ({"resize": {"size": [8, 8], "max_size": 9}}, "one number"),
        (
            {"resize": {"size": 8, "antialias": False, "interpolation": "bicubic"}},
            "only for bilinear",
        ),
        ({"pad": {"padding": [1, 2, 3]}}, "left, top, right, bottom"),
        ({"random_rotation": {"degrees": -5}}, "either way"),
        ({"rand_augment": {"magnitude": 31}}, "below num_magnitude_bins"),
        ({"timm_augment": {"config": "rand-m9-foo1"}}, '"foo1" is not a section'),
        ({"timm_augment": {"config": "augmix-m5"}}, '"augmix" is not rand'),
        ("random_erasing", "Put normalize before it"),
    ],
)
def test_options_that_can_not_work_are_refused(stage, message):
    with pytest.raises(ppa.SpecError, match=message):
        ppa.Pipeline(source={"path": "photos"}, stages=["decode_image", stage])
