"""Lists of image ops give the same bits fused or apart, from any split and in any format."""

import random

import pytest
import torch

import ppa
from conftest import ROOT, only_batch, pipeline_on, same
from ppa.engine import compile

RECIPES = ["mae", "jitter", "resnet-v2", "deit", "simclr", "dino"]
ON_PIXELS = [
    ppa.Resize(size=33, max_size=40, interpolation="bicubic"),
    ppa.Resize(size=(21, 50), antialias=False),
    ppa.RandomResizedCrop(size=30, interpolation="lanczos"),
    ppa.RandomResizedCrop(size=(45, 17), interpolation="nearest"),
    ppa.CenterCrop(size=44),
    ppa.RandomCrop(size=28, padding=3, pad_if_needed=True, padding_mode="edge"),
    ppa.RandomCrop(size=9),
    ppa.Pad(padding=2, fill=(9, 80, 200)),
    ppa.RandomFlip(),
    ppa.RandomFlip(direction="vertical"),
    ppa.RandomRotation(degrees=40, interpolation="bicubic", expand=True),
    ppa.RandomPerspective(),
    ppa.ColorJitter(brightness=0.5, hue=0.3),
    ppa.Contrast(factor=1.4),
    ppa.Grayscale(),
    ppa.Autocontrast(),
    ppa.RandAugment(interpolation="bilinear"),
    ppa.TimmAugment(config="v0"),
    ppa.Maybe(
        stages=[
            ppa.GaussianBlur(kernel_size=5),
            ppa.OneOf(stages=["invert", "equalize", "random_flip"]),
        ]
    ),
]
ON_FLOATS = [
    ppa.RandomFlip(),
    ppa.CenterCrop(size=(8, 24)),
    ppa.RandomCrop(size=8, padding=1),
    ppa.RandomErasing(value="noise", count=2),
]


@pytest.mark.parametrize("seed", range(60))
def test_any_list_of_ops_gives_the_same_bits_fused_apart_and_from_a_store(
    photos, seed, monkeypatch
):
    choose = random.Random(seed)
    ops = [*choose.sample(ON_PIXELS, choose.randint(0, 4)), choose.choice(ON_PIXELS[1:7])]
    ops += [*choose.sample(ON_PIXELS[7:], choose.randint(0, 2)), ppa.Normalize(mean=0.4, std=0.3)]
    ops += choose.sample(ON_FLOATS, choose.randint(0, 2))
    named = [op.model_copy(update={"name": f"op{number}"}) for number, op in enumerate(ops)]
    pipeline = pipeline_on(photos, ["decode_image", *named])
    fused = only_batch(pipeline)
    eligible = [it.stage for it in ppa.check(pipeline).stages[1:] if it.eligible]
    ppa.build(pipeline, "store", split=choose.choice(["packed", *eligible]), workers=1, quiet=True)
    for verify in (True, False):
        assert same(only_batch(pipeline, "store", verify=verify), fused)
    halves = only_batch(pipeline, dtype="float16", channels_last=True)["image"]
    assert torch.equal(halves, fused["image"].half())
    monkeypatch.setattr(compile, "fusion_obstacle", lambda step: "this test forbids it")
    assert same(only_batch(pipeline, workers=0), fused)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs_fused_and_the_same_from_every_split(photos, name):
    pipeline = ppa.load(ROOT / "pipelines" / f"{name}.yaml", photos)
    alone = [line.why for line in ppa.check(pipeline).plan if line.runs == "alone"]
    assert all("makes the fields" in why or "size varies" in why for why in alone)
    expected = only_batch(pipeline, workers=2)
    for split in ("packed", "decode_image"):
        assert same(
            only_batch(pipeline, ppa.build(pipeline, split, split=split), workers=1), expected
        )


def test_an_image_that_a_fused_op_can_not_take_is_named(photos):
    stages = ["decode_image", "invert", {"random_crop": {"size": 500}}, "normalize"]
    with pytest.raises(ppa.SampleError, match=r"\.jpg: random_crop failed: the image is"):
        only_batch(pipeline_on(photos, stages))
