import numpy as np
import pytest
import scipy.stats

import ppa
from conftest import only_batch, pipeline_on, same

FIXED = ["decode_image", {"center_crop": {"size": 16}}]
MIRROR, UPEND = ppa.RandomFlip(p=1), ppa.RandomFlip(p=1, direction="vertical")


def outcomes(photos, stage, epochs=20):
    """How often an image came out as it was, mirrored, upside down, and both."""
    plain = only_batch(pipeline_on(photos, FIXED))["image"]
    loader = ppa.Loader(pipeline_on(photos, [*FIXED, stage]), shuffle=False)
    images = [batch["image"] for _ in range(epochs) for batch in loader]
    flipped = [plain.flip(axes) for axes in ((), (2,), (1,), (1, 2))]
    return [sum(int((it == own).flatten(1).all(1).sum()) for it in images) for own in flipped]


def test_maybe_runs_all_of_its_stages_or_none(photos):
    plain, mirrored, upended, both = outcomes(photos, ppa.Maybe(p=0.25, stages=[MIRROR, UPEND]))
    assert (mirrored, upended, plain + both) == (0, 0, 480)
    assert scipy.stats.binomtest(both, 480, 0.25).pvalue > 0.001


def test_one_of_runs_one_stage_by_its_weight(photos):
    choice = ppa.OneOf(stages=[MIRROR, ppa.RandomFlip(p=0), UPEND], weights=[3, 0, 1])
    plain, mirrored, upended, both = outcomes(photos, choice)
    assert (plain, both, mirrored + upended) == (0, 0, 480)
    assert scipy.stats.binomtest(mirrored, 480, 0.75).pvalue > 0.001


def test_views_draw_apart_are_each_fused_and_are_the_same_at_every_split(photos):
    large = [ppa.RandomResizedCrop(size=24), "random_flip", "normalize"]
    small = [ppa.RandomCrop(size=8), {"maybe": {"stages": [{"grayscale": {"channels": 3}}]}}]
    pipeline = pipeline_on(
        photos,
        [
            "decode_image",
            {"views": {"names": ["a", "b"], "stages": large, "keep": True}},
            {"views": {"names": ["c"], "stages": small, "name": "local"}},
        ],
    )
    batch = only_batch(pipeline)
    shapes = {name: tuple(value.shape[1:]) for name, value in batch.items()}
    assert shapes == {"a": (3, 24, 24), "b": (3, 24, 24), "c": (8, 8, 3), "label": ()}
    assert not any(map(same, batch["a"], batch["b"]))
    assert 0 < (batch["c"] == batch["c"][..., :1]).flatten(1).all(1).sum() < 24
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="decode_image")), batch)
    fused = [len(line.stages) for line in ppa.check(pipeline).plan if line.runs == "fused"]
    assert fused == [3, 2]
    assert ppa.Pipeline(**pipeline.to_dict()) == pipeline
    with pytest.raises(ppa.InputError, match="freeze views"):
        ppa.build(pipeline, "frozen", split="views")


def test_a_function_that_writes_to_one_view_leaves_the_others_alone(photos):
    def blacken(image):
        image[:] = 0
        return image

    views = ppa.Views(names=["a", "b"], stages=[ppa.RandomFlip(p=0)], keep=True)
    functions = [ppa.Python(blacken, field=it, name=f"blacken_{it}") for it in ("a", "image")]
    batch = only_batch(pipeline_on(photos, [*FIXED, views, *functions]))
    assert same(batch["b"], only_batch(pipeline_on(photos, FIXED))["image"])
    assert not np.any(batch["a"].numpy())


def test_branches_of_different_sizes_give_a_padded_batch(photos):
    choice = ppa.OneOf(stages=[ppa.Resize(size=(8, 4)), ppa.Resize(size=(8, 6))])
    batch = only_batch(pipeline_on(photos, ["decode_image", choice]))
    assert set(batch["image_length"].tolist()) == {4, 6}


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"maybe": {"stages": ["normalize"]}}, "one type of value"),
        ({"maybe": {"stages": []}}, "a list of ops"),
        ({"maybe": {"stages": ["rezise"]}}, 'Did you mean "resize"'),
        ({"maybe": {"stages": [print]}}, "can't stand inside"),
        ({"one_of": {"stages": ["random_flip"], "weights": [1, 2]}}, "a number for each stage"),
        ({"views": {"stages": ["random_flip"], "names": ["a", "a"]}}, "names must differ"),
        ({"views": {"stages": ["random_flip"], "names": ["label"]}}, "is taken"),
    ],
)
def test_a_composite_that_can_not_work_is_refused(photos, stage, message):
    with pytest.raises(ppa.SpecError, match=message):
        pipeline_on(photos, ["decode_image", stage])
