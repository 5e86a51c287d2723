"""The auto-augment ops against torchvision's and timm's: what they pick, and what that does."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import auto_augment as timm
from torchvision.transforms import InterpolationMode, autoaugment

import ppa
from pictures import as_pil, distance, draws_for, picture, pictures, seeds

TRIES, SIZE = 4000, (40, 56)
interpolations = st.sampled_from(["nearest", "bilinear", "bicubic"])
TIMM_CHANGES = {
    "rand-m9-mstd0.5-inc1",
    "rand-m7-n3-p0.8-mstd101",
    "rand-m12-mmax15-mstd2",
    "rand-tweights",
    "rand-m6-t3a",
    "rand-n3-t3aw",
    "original-mstd0.5",
    "originalr",
    "v0",
    "v0r",
    "3a",
}


def assert_same_distribution(ours, theirs):
    """Each is a list, for every image, of its changes' names and amounts."""
    tallies = [
        [Counter(map(len, it)), Counter(change[0] for row in it for change in row)]
        for it in (ours, theirs)
    ]
    for mine, wanted in zip(*tallies, strict=True):
        assert mine.keys() == wanted.keys()
        table = [[mine[key] for key in wanted], list(wanted.values())]
        assert scipy.stats.chi2_contingency(table).pvalue > 1e-4
    amounts = defaultdict(lambda: ([], []))
    for side, rows in enumerate((ours, theirs)):
        for name, amount in (change for row in rows for change in row):
            amounts[name][side].append(round(amount + 1e-6, 3))
    for name, pair in amounts.items():
        assert scipy.stats.ks_2samp(*pair, method="asymp").pvalue > 1e-4, name


@pytest.mark.parametrize(
    ("op", "original"),
    [
        (ppa.RandAugment(), autoaugment.RandAugment()),
        (
            ppa.RandAugment(num_ops=3, magnitude=7, num_magnitude_bins=9),
            autoaugment.RandAugment(3, 7, 9),
        ),
        (ppa.TrivialAugment(), autoaugment.TrivialAugmentWide()),
        *(
            (ppa.AutoAugment(policy=it.value), autoaugment.AutoAugment(it))
            for it in autoaugment.AutoAugmentPolicy
        ),
    ],
)
def test_the_changes_have_torchvisions_distribution(op, original, monkeypatch):
    theirs, image = [], Image.new("RGB", SIZE[::-1])
    monkeypatch.setattr(
        autoaugment, "_apply_op", lambda image, *change, **_: theirs[-1].append(change) or image
    )
    torch.manual_seed(0)
    for _ in range(TRIES):
        theirs.append([])
        original(image)
    assert_same_distribution([list(op.pick(SIZE, it)) for it in draws_for(op, 0, TRIES)], theirs)


@settings(max_examples=600)
@given(pictures, seeds, interpolations, st.sampled_from([0, 128]))
def test_each_change_is_within_a_level_of_torchvision(image, seed, interpolation, fill):
    op = ppa.TrivialAugment(interpolation=interpolation, fill=fill)
    ((name, amount),) = op.pick(image.shape[:2], draws := draws_for(op, seed))
    theirs = autoaugment._apply_op(
        as_pil(image), name, amount, InterpolationMode(interpolation), [fill]
    )
    assert distance(op.apply(image, draws), theirs) <= 1, name


def timm_transform(config):
    make = timm.rand_augment_transform if config.startswith("rand") else timm.auto_augment_transform
    return make(config, {})


@pytest.mark.parametrize("config", sorted(TIMM_CHANGES))
def test_the_changes_have_timms_distribution(config, monkeypatch):
    theirs = []

    def recording(name):
        return lambda image, amount=0.0, **_: theirs[-1].append((name, amount))

    for name in timm.NAME_TO_OP.keys() - {"Desaturate", "GaussianBlurRand"}:
        plain = name.removesuffix("Increasing").removesuffix("Original")
        monkeypatch.setitem(timm.NAME_TO_OP, name, recording(plain))
    monkeypatch.setattr(
        timm.ImageEnhance, "Color", lambda _: type("Color", (), {"enhance": recording("Color")})()
    )
    monkeypatch.setattr(timm.ImageFilter, "GaussianBlur", lambda radius: radius)
    image = type("Image", (), {"filter": recording("GaussianBlur")})()
    original, op = timm_transform(config), ppa.TimmAugment(config=config)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    for _ in range(TRIES):
        theirs.append([])
        original(image)
    ours = [[change[:2] for change in op.pick(it)] for it in draws_for(op, 0, TRIES)]
    assert_same_distribution(ours, theirs)


@settings(max_examples=800)
@given(pictures, seeds, interpolations, st.sampled_from(["inc1", "inc0", "t3a"]))
def test_each_change_is_within_a_level_of_timm(image, seed, interpolation, kind):
    op = ppa.TimmAugment(config=f"rand-n1-p1-mstd101-{kind}", interpolation=interpolation)
    ((name, amount, _),) = op.pick(draws := draws_for(op, seed).tolist())
    options = {
        "resample": Image.Resampling[interpolation.upper()],
        "fillcolor": (128,) * image.shape[2],
    }
    amounts = () if timm.LEVEL_TO_ARG[name] is None else (amount,)
    assert (
        distance(op.apply(image, draws), timm.NAME_TO_OP[name](as_pil(image), *amounts, **options))
        <= 1
    ), name


def test_random_interpolation_is_bilinear_or_bicubic_alike():
    op = ppa.TimmAugment(config="rand-n1-p1")
    counts = Counter(change[2] for draws in draws_for(op, 0, 2000) for change in op.pick(draws))
    assert counts == {
        "bilinear": pytest.approx(1000, abs=90),
        "bicubic": pytest.approx(1000, abs=90),
    }


def test_several_changes_run_in_their_order():
    op, image = ppa.RandAugment(num_ops=4, magnitude=20), picture(2, *SIZE)
    for draws in draws_for(op, 0, 100):
        theirs = as_pil(image)
        for name, amount in op.pick(SIZE, draws):
            theirs = autoaugment._apply_op(theirs, name, amount, InterpolationMode.NEAREST, None)
        assert distance(op.apply(image, draws), theirs) == 0
