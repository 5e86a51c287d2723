"""Resizing, padding and warping against Pillow, torchvision and OpenCV."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import ppa
from conftest import pixels
from pictures import as_pil, distance, draws_for, pictures, seeds

sides = st.integers(1, 140)
interpolations = st.sampled_from(["nearest", "bilinear", "bicubic"])
fills = st.sampled_from([0, 77, 255])
modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])


@settings(max_examples=300)
@given(pictures, sides, sides, st.sampled_from(["nearest", "bicubic", "lanczos"]))
def test_the_other_filters_give_pillows_bits(image, rows, columns, name):
    ours = ppa.Resize(size=(rows, columns), interpolation=name).apply(image, ())
    assert (
        distance(ours, as_pil(image).resize((columns, rows), Image.Resampling[name.upper()])) == 0
    )


@given(pictures, sides, sides)
def test_without_antialiasing_it_is_within_a_level_of_opencv_and_torch(image, rows, columns):
    ours = ppa.Resize(size=(rows, columns), antialias=False).apply(image, ())
    assert distance(ours, cv2.resize(image, (columns, rows))) <= 1
    tensor = torch.from_numpy(image).permute(2, 0, 1)
    assert distance(ours, v2.resize(tensor, [rows, columns], antialias=False)) <= 1


@given(
    st.integers(20, 90), st.integers(20, 90), st.sampled_from([None, 8, 30]), st.integers(31, 60)
)
def test_max_size_is_torchvisions(height, width, size, max_size):
    image = pixels(0, height, width)
    ours = ppa.Resize(size=size, max_size=max_size, interpolation="bicubic").apply(image, ())
    theirs = v2.resize(as_pil(image), size, InterpolationMode.BICUBIC, max_size)
    assert distance(ours, theirs) == 0


@given(
    pictures,
    st.lists(st.integers(0, 90), min_size=4, max_size=4),
    st.sampled_from([2, 4]),
    modes,
    fills,
)
def test_padding_is_torchvisions_alone_and_fused(image, sides, count, mode, fill):
    op = ppa.Pad(padding=sides[:count], padding_mode=mode, fill=fill)
    theirs = v1.pad(as_pil(image), sides[:count], fill, mode)
    assert distance(op.apply(image, ()), theirs) == 0
    assert distance(ppa.ops.image_kernel.PixelOp.apply(op, image, ()), theirs) == 0


@given(pictures, sides, sides, modes, seeds)
def test_a_crop_pads_as_needed_alike_alone_and_fused(image, rows, columns, mode, seed):
    op = ppa.RandomCrop(
        size=(rows, columns), padding=(1, 9), pad_if_needed=True, padding_mode=mode, fill=(1, 2, 3)
    )
    draws = draws_for(op, seed)
    ours = op.apply(image, draws)
    assert ours.shape[:2] == (rows, columns)
    assert np.array_equal(ours, ppa.ops.image_kernel.PixelOp.apply(op, image, draws))


def assert_warps_alike(op, image, draws, function, *arguments, **options):
    theirs = function(
        as_pil(image),
        *arguments,
        interpolation=InterpolationMode(op.interpolation),
        fill=op.fill,
        **options,
    )
    assert distance(op.apply(image, draws), theirs) <= (op.interpolation != "nearest")


@settings(max_examples=300)
@given(
    pictures,
    st.floats(-400, 400) | st.sampled_from([0.0, 45.0, 90.0, 180.0, -90.0]),
    interpolations,
    fills,
    st.booleans(),
    st.sampled_from([None, (3, 11)]),
)
def test_rotation_is_within_a_level_of_pillow(image, degrees, interpolation, fill, expand, center):
    places = {"expand": expand, "center": center}
    op = ppa.RandomRotation(
        degrees=(degrees, degrees), interpolation=interpolation, fill=fill, **places
    )
    assert_warps_alike(op, image, [0.5], v1.rotate, degrees, **places)


@settings(max_examples=200)
@given(pictures, seeds, interpolations, fills, st.sampled_from([0, 180]))
def test_an_affine_warp_is_within_a_level_of_pillow(image, seed, interpolation, fill, degrees):
    ranges = {
        "translate": (0.3, 0.2),
        "scale": (0.4, 2.5),
        "shear": (-degrees / 6, 0, 0, degrees / 9),
    }
    op = ppa.RandomAffine(degrees=degrees, **ranges, interpolation=interpolation, fill=fill)
    angle, shift, scale, shear = op.pick(image.shape[:2], draws := draws_for(op, seed))
    assert_warps_alike(op, image, draws, v1.affine, angle, list(shift), scale, list(shear))


@given(st.integers(20, 70), st.integers(20, 70), seeds, st.sampled_from(["bilinear", "bicubic"]))
def test_a_perspective_warp_is_within_a_level_of_pillow(height, width, seed, interpolation):
    op = ppa.RandomPerspective(p=1, distortion_scale=0.6, interpolation=interpolation, fill=9)
    corners = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
    moved = op.corners((height, width), draws := draws_for(op, seed))
    assert_warps_alike(op, pixels(seed, height, width), draws, v1.perspective, corners, moved)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_warp_keeps_every_flat_level(interpolation):
    for level in range(256):
        op = ppa.RandomRotation(degrees=(17, 17), interpolation=interpolation, fill=level)
        assert (op.apply(np.full((9, 20, 3), level, np.uint8), [0]) == level).all()


@pytest.mark.parametrize(
    "op",
    [
        ppa.RandomRotation(degrees=90, expand=True, fill=9),
        ppa.RandomAffine(degrees=30, translate=(0.2, 0.2), shear=10, fill=9),
        ppa.RandomPerspective(p=1, interpolation="nearest", fill=9),
        ppa.Pad(padding=(3, 50), padding_mode="symmetric"),
        ppa.RandomCrop(size=60, pad_if_needed=True, fill=9),
    ],
    ids=lambda op: op.key,
)
def test_a_mask_follows_its_image(op):
    image = np.kron(pixels(1, 5, 7, 1), np.ones((8, 8, 1), np.uint8))
    for draws in draws_for(op, 0, 20):
        move, mask = op.window(image.shape[:2], draws), ppa.Mask(fill=9)
        moved = (mask.warp if isinstance(move, ppa.ImageWarp) else mask.move)(image[:, :, 0], move)
        assert (moved != op.apply(image, draws)[:, :, 0]).mean() < 5e-3  # at ties


@pytest.mark.parametrize(
    "stages",
    [
        ["decode_mask", "rand_augment"],
        ["decode_mask", "normalize", {"cutmix": {"classes": 2}}],
        [{"maybe": {"stages": ["trivial_augment"]}}, "decode_mask"],
    ],
)
def test_a_stage_that_would_leave_a_mask_behind_is_refused(stages):
    source = {"type": "table", "path": "pairs.csv", "extras": ["mask"], "paths": ["image", "mask"]}
    with pytest.raises(ppa.SpecError, match="mask can't follow"):
        ppa.Pipeline(source=source, stages=["decode_image", *stages])
