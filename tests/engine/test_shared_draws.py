import numpy as np
import pytest

import ppa
from conftest import only_batch, pixels, same


def pairs(mask_size=(30, 40)):
    """The mask marks the image's bright half with 200."""
    image = pixels(0, 30, 40) // 4
    image[:, 17:] += 190
    mask = np.where(image[: mask_size[0], : mask_size[1], :1] > 99, 200, 0).astype(np.uint8)
    return [{"image": image, "mask": mask}] * 16


def pipeline_of(*stages, **arguments):
    return ppa.Pipeline(source=ppa.PythonSource(call=pairs, **arguments), stages=stages)


def test_one_stage_moves_an_image_and_its_mask_together():
    both = {"fields": ["image", "mask"]}
    pipeline = pipeline_of(ppa.RandomCrop(size=20, **both), ppa.RandomFlip(**both))
    batch = only_batch(pipeline)
    assert same(batch["image"][..., :1] > 99, batch["mask"] == 200)
    assert len(np.unique(batch["mask"], axis=0)) > 8
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="packed")), batch)


def test_a_mask_is_never_blended_or_coloured():
    crop = ppa.RandomResizedCrop(size=50, fields=["image", "mask"])
    batch = only_batch(pipeline_of(crop))
    assert batch["mask"].unique().tolist() == [0, 200]
    assert ((batch["image"][..., :1] > 125) == (batch["mask"] == 200)).float().mean() > 0.99
    with pytest.raises(ppa.SpecError, match="values of the mask"):
        pipeline_of(ppa.Normalize(fields=["image", "mask"]))


def test_fields_of_different_sizes_share_no_window():
    pipeline = pipeline_of(ppa.RandomCrop(size=9, fields=["image", "mask"]), mask_size=(15, 20))
    with pytest.raises(ppa.SampleError, match="image is 40×30 and mask is 20×15"):
        only_batch(pipeline)


@pytest.mark.parametrize(
    ("op", "options"), [(ppa.RandomCrop, {"size": 9}), (ppa.RandomFlip, {})], ids=["crop", "flip"]
)
def test_two_stages_that_would_part_an_image_from_its_mask_must_be_meant(op, options):
    with pytest.raises(ppa.SpecError, match=r"fields=\[image, mask\]"):
        pipeline_of(op(**options), op(field="mask", name="other", **options))
    meant = pipeline_of(op(**options), op(field="mask", name="other", independent=True, **options))
    batch = only_batch(meant)
    assert not same(batch["image"][..., :1] > 99, batch["mask"] == 200)


def test_a_python_stage_keeps_those_names_for_its_own_keywords():
    assert ppa.Python(print, masks=2, independent=3).arguments == {"masks": 2, "independent": 3}
