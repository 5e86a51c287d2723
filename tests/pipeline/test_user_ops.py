import dataclasses
import random

import numpy as np
import pytest
import torch

import ppa
from conftest import STAGES, ok, only_batch, pipeline_on, same

CROP = ["decode_image", {"center_crop": {"size": 32}}]


class Brighten(ppa.Map):
    key = "brighten"
    accepts = (ppa.Image,)
    draws = 1

    most: int = 50

    def apply(self, image, draws):
        image //= 2  # against the rules, and still harmless
        return image + np.uint8(draws[0] * self.most)


class KeepLarge(ppa.Filter):
    key = "keep_large"
    accepts = (ppa.Image,)

    def keep(self, image, draws):
        return len(image) > 60


class Halves(ppa.FlatMap):
    key = "halves"
    accepts = (ppa.Image,)

    def output(self, image):
        return image.with_size(16, 32)

    def expand(self, image, draws):
        return image[:16], image[16:]


def test_a_users_op_is_named_in_a_spec_checks_its_options_and_draws_as_ppas_do(photos):
    pipeline = pipeline_on(photos, [*CROP, {"brighten": {"most": 100}}, "normalize"])
    assert ppa.Pipeline(**pipeline.to_dict()).fingerprint() == pipeline.fingerprint()
    batch, plain = only_batch(pipeline), only_batch(pipeline_on(photos, CROP))
    added = (batch["image"] * 255).round().permute(0, 2, 3, 1) - plain["image"] // 2
    assert (added == added[:, :1, :1, :1]).all()
    assert 50 < added.max() < 100
    assert len(added.unique()) > 12
    store = ppa.build(pipeline, "store", split="center_crop")
    for options in ({"cache": "memory"}, {"executor": "threads"}, {"start_method": "spawn"}):
        assert same(only_batch(pipeline, store, workers=1, **options), batch)
    with pytest.raises(ppa.InputError, match="freeze brighten"):
        ppa.build(pipeline, "frozen", split="brighten")
    with pytest.raises(ppa.SpecError, match='Did you mean "most"'):
        pipeline_on(photos, [*CROP, {"brighten": {"mots": 1}}])
    with pytest.raises(ppa.SpecError, match="brighten needs 8-bit pixels"):
        pipeline_on(photos, ["brighten"])


def test_a_users_filter_and_expansion_give_the_same_samples_from_a_store(photos):
    pipeline = pipeline_on(photos, ["decode_image", KeepLarge(), CROP[1], Halves()])
    batch = only_batch(pipeline)
    assert batch["image"].shape == (24, 16, 32, 3)  # twelve of the photographs have over 60 rows
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="halves")), batch)


OPS = """
import ppa

class Shift(ppa.Map):
    key = "shift"
    accepts = (ppa.Image,)
    by: int = 1

    def apply(self, image, draws):
        return image // 2 + self.by
"""


def test_a_spec_imports_an_op_and_its_store_is_stale_once_that_changes(photos, tmp_path):
    (tmp_path / "my_ops.py").write_text(OPS)
    (tmp_path / "spec.yaml").write_text(
        f"imports: [my_ops.py]\nsource: {{path: {photos}}}\n"
        "stages: [decode_image, center_crop: {size: 8}, shift: {by: 100}]\n"
    )
    ok("build", "spec.yaml", "--out", "store", "--split", "shift")
    assert only_batch(ppa.load("spec.yaml"), "store")["image"].min() >= 100
    (tmp_path / "my_ops.py").write_text(OPS.replace("// 2", "// 4"))
    with pytest.raises(ppa.StoreError, match=r"stale.*apply"):
        only_batch(ppa.load("spec.yaml"), "store")
    (tmp_path / "my_ops.py").write_text(OPS)
    assert len(only_batch(ppa.load("spec.yaml"), "store")["image"]) == 24


def test_randomness_that_an_op_does_not_declare_is_never_stored(photos):
    class Noisy(ppa.Map):
        key = "noisy"

        def apply(self, image, draws):
            return image // random.randint(1, 4)

    with pytest.raises(ppa.InputError, match="freeze noisy"):
        ppa.build(pipeline_on(photos, [*CROP, Noisy()]), "store", split="noisy")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: image[1:], "needs the shape 32×32×3, but got uint8 31×32×3"),
        (lambda image: image / 2, "needs 8-bit pixels, but got float64"),
        (lambda image: None, "returned None"),
        (lambda image: {}["x"], "KeyError"),
    ],
)
def test_an_op_that_fails_or_breaks_its_declared_type_is_named(photos, function, message):
    class Faulty(ppa.Map):
        key = "faulty"

        def apply(self, image, draws):
            return function(image)

    with pytest.raises(ppa.SampleError, match=f"faulty failed: .*{message}"):
        only_batch(pipeline_on(photos, [*CROP, Faulty(), "normalize"]))


def test_an_op_can_not_take_the_name_of_one_of_ppas():
    with pytest.raises(ppa.SpecError, match='ppa has an op "resize"'):

        class Mine(ppa.Map):
            key = "resize"


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("make", [lambda it: it[::-1], np.negative, lambda it: it[:, 0] + 0])
def test_the_arrays_that_a_users_batch_stage_returns_are_the_batch(photos, executor, make):
    class Replace(ppa.BatchMap):
        key = "replace"

        def apply(self, batch, rng):
            return {self.field: make(batch[self.field]), "before": batch[self.field]}

    options = {"batch_size": 4, "workers": 1, "executor": executor}
    batches = ppa.Loader(pipeline_on(photos, [*STAGES, Replace()]), **options)
    for ours, plain in zip(batches, ppa.Loader(pipeline_on(photos), batch_size=4), strict=True):
        assert np.array_equal(ours["image"], make(plain["image"].numpy()))
        assert same(ours["before"], plain["image"])


@dataclasses.dataclass(frozen=True)
class Point(ppa.Annotation):
    """A pixel's row and column, through crops and flips that keep the scale."""

    def move(self, value, window):
        point = value - window.corner
        if (axis := window.flipped_axis) is not None:
            point[axis] = window.size[axis] - 1 - point[axis]
        return point


class AsPoint(ppa.Map):
    key = "as_point"

    def output(self, value):
        return Point((2,))

    def apply(self, value, draws):
        return np.array(value)


def dots():
    images = np.zeros((12, 20, 20, 3), np.uint8)
    images[:, 9, 11] = 255
    return [{"image": image, "dot": [9, 11]} for image in images]


def test_an_annotation_of_the_users_own_type_follows_its_image():
    stages = [AsPoint(field="dot"), ppa.RandomCrop(size=14), ppa.RandomFlip()]
    batch = only_batch(ppa.Pipeline(source=ppa.PythonSource(call=dots), stages=stages))
    assert (batch["image"][torch.arange(12), *batch["dot"].T] == 255).all()
    assert len(batch["dot"].unique(dim=0)) > 6


def test_an_annotation_type_without_move_is_refused_when_it_is_made():
    class Unmovable(ppa.Annotation):
        pass

    with pytest.raises(TypeError, match=r"Unmovable.*move"):
        Unmovable()
