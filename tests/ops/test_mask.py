import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

import ppa
from conftest import encoded, only_batch, same

BACKGROUND, OBJECT = 3, 7


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Dark photographs with a bright rectangle each, and palette masks that mark it."""
    folder, rng, rows = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0), ["image,mask"]
    for number in range(12):
        classes = np.full((40 + number, 70 - 2 * number), BACKGROUND, np.uint8)
        top, left = rng.integers(0, 12, 2)
        classes[top : top + 22, left : left + 18] = OBJECT
        image = np.where(classes == OBJECT, 240, 40).astype(np.uint8)
        Image.fromarray(image).convert("RGB").save(folder / f"{number}.png")
        mask = Image.fromarray(classes).convert("P")
        mask.putpalette(rng.integers(0, 256, 768, np.uint8).tobytes())
        mask.save(folder / f"{number}-mask.png")
        rows.append(f"{number}.png,{number}-mask.png")
    (folder / "pairs.csv").write_text("\n".join(rows))
    return ppa.Table(path=folder / "pairs.csv", extras=["mask"], paths=["image", "mask"])


def pipeline_of(table, *stages, **options):
    return ppa.Pipeline(source=table, stages=["decode_image", {"decode_mask": options}, *stages])


SIZES = st.tuples(st.integers(24, 90), st.integers(24, 90))
GEOMETRY = st.one_of(
    st.builds(ppa.Resize, size=SIZES | st.integers(30, 90)),
    st.builds(ppa.RandomResizedCrop, size=SIZES, scale=st.just((0.4, 1.0))),
    st.builds(ppa.CenterCrop, size=SIZES),
    st.builds(ppa.RandomCrop, size=st.just(24), padding=st.integers(0, 5)),
    st.builds(ppa.RandomFlip, direction=st.sampled_from(["horizontal", "vertical"])),
)


@settings(max_examples=40)
@given(st.lists(GEOMETRY, min_size=1, max_size=4))
def test_the_object_stays_under_its_mask_through_any_crops_and_flips(table, ops):
    named = [op.model_copy(update={"name": f"op{n}"}) for n, op in enumerate(ops)]
    for sample in ppa.Dataset(pipeline_of(table, *named, fill=255)):
        brightness, mask = sample["image"][..., 0].numpy(), sample["mask"].numpy()
        assert set(np.unique(mask)) <= {BACKGROUND, OBJECT, 255}
        assert (brightness[mask == OBJECT] > 30).all()
        assert (mask[brightness > 200] == OBJECT).all()
        assert (mask[brightness == 0] == 255).all()


@given(SIZES, st.integers(0, 99))
def test_a_resized_mask_is_torchvisions(size, seed):
    classes = np.random.default_rng(seed).integers(0, 200, (37, 53), np.uint8)
    ours = ppa.Mask().move(classes, ppa.Resize(size=size).window((37, 53), ()))
    theirs = tv.resize(tv_tensors.Image(classes), size, InterpolationMode.NEAREST_EXACT)[0].numpy()
    # Where a centre falls just between two pixels, torch's floats may round either way.
    rows, columns = (
        (2 * np.arange(new) + 1) * old % (2 * new) > 0
        for new, old in zip(size, classes.shape, strict=True)
    )
    assert np.array_equal(ours[rows][:, columns], theirs[rows][:, columns])


def test_every_split_gives_the_same_masks_and_the_image_is_as_without_one(table):
    stages = [ppa.Resize(size=48), ppa.Normalize(), ppa.RandomCrop(size=32), ppa.RandomFlip()]
    pipeline = pipeline_of(table, *stages)
    batch = only_batch(pipeline)
    assert (batch["mask"].shape, str(batch["mask"].dtype)) == ((12, 32, 32), "torch.int64")
    for split in ("packed", "decode_mask", "resize", "normalize"):
        assert same(only_batch(pipeline, ppa.build(pipeline, split, split=split)), batch)
    alone = ppa.Pipeline(source=table, stages=["decode_image", *stages])
    assert same(only_batch(alone)["image"], batch["image"])
    assert only_batch(pipeline, dtype="float16")["mask"].dtype == batch["mask"].dtype


def test_a_mask_follows_after_a_function_of_the_users_and_into_each_view(table):
    relabel = ppa.Python(lambda mask: mask == OBJECT, field="mask", name="relabel")
    views = ppa.Views(names=["a", "b"], stages=[ppa.RandomCrop(size=30), ppa.RandomFlip()])
    batch = only_batch(pipeline_of(table, relabel, views))
    assert batch.keys() == {"a", "b", "a_mask", "b_mask"}
    assert not same(batch["a_mask"], batch["b_mask"])
    for view in "ab":
        assert same(batch[view][..., 0] > 200, batch[f"{view}_mask"] == 1)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["decode_image", "random_flip", "decode_mask"], "Put decode_mask before it"),
        (["decode_mask", {"random_flip": {"field": "mask"}}], "Apply it to image"),
        (["decode_mask", {"color_jitter": {"field": "mask"}}], "gets a mask"),
        ([{"decode_mask": {"image": "imgae"}}], 'Did you mean "image"'),
        ([{"decode_mask": {"fill": 300, "dtype": "uint8"}}], 'dtype="int32"'),
    ],
)
def test_a_spec_that_would_misalign_or_change_a_mask_is_refused(table, stages, message):
    with pytest.raises(ppa.SpecError, match=message):
        ppa.Pipeline(source=table, stages=stages)


@pytest.mark.parametrize("order", [1, -1])
def test_a_mask_of_another_size_than_its_image_is_a_bad_sample(order, tmp_path):
    Image.new("RGB", (70, 20)).save(tmp_path / "photo.png")
    Image.new("L", (70, 40)).save(tmp_path / "classes.png")
    (tmp_path / "pairs.csv").write_text("image,mask\nphoto.png,classes.png")
    source = ppa.Table(path=tmp_path / "pairs.csv", extras=["mask"], paths=["image", "mask"])
    pipeline = ppa.Pipeline(source=source, stages=["decode_image", "decode_mask"][::order])
    with pytest.raises(ppa.SampleError, match="the mask is 70×40, but its image is 70×20"):
        only_batch(pipeline)


def test_a_function_that_resizes_the_image_alone_is_refused(table):
    halve = ppa.Python(lambda image: image[::2], name="halve")
    with pytest.raises(ppa.SampleError, match="20×70×3 of uint8 40×70×3, which mask can't follow"):
        only_batch(pipeline_of(table, halve))
    transposed = ppa.Python(lambda image: image.transpose(2, 0, 1) / 255, name="to_floats")
    assert only_batch(pipeline_of(table, transposed))["image"].shape == (12, 3, 51, 70)


def test_a_mask_is_stored_narrow_and_is_padded_in_a_batch_with_its_fill(table):
    pipeline = pipeline_of(table, fill=255)
    assert ppa.build(pipeline, "store", split="decode_mask")[0]["mask"].dtype == np.uint8
    first = only_batch(pipeline, "store")["mask"][0]
    assert first[:40].max() == OBJECT
    assert (first[40:] == 255).all()
    ignored = only_batch(pipeline_of(table, ppa.PadTo(size=80), fill=-100))["mask"]
    assert ignored.unique().tolist() == [-100, BACKGROUND, OBJECT]


def test_a_rewrite_that_would_shrink_the_image_alone_is_refused(table):
    pipeline = pipeline_of(table, ppa.RandomResizedCrop(size=16))
    with pytest.raises(ppa.InputError, match="but not mask"):
        ppa.build(pipeline, "store", split="decode_mask", rewrites="cap20")


CLASSES = np.array([[0, 1, 1, 0, 1], [1, 0, 0, 0, 1]], np.uint8)


@pytest.mark.parametrize(
    "value",
    [
        encoded(CLASSES, "PNG"),
        encoded(CLASSES.astype(np.uint16), "PNG"),
        encoded(CLASSES.astype(bool), "PNG"),
        encoded(np.dstack([CLASSES] * 3), "PNG"),
        encoded(CLASSES.astype(np.int32), "TIFF"),
        Image.open(io.BytesIO(encoded(CLASSES, "PNG"))),
        tv_tensors.Mask(CLASSES[None]),
    ],
    ids=["grey", "16 bits", "1 bit", "grey as RGB", "32 bits", "PIL", "torchvision"],
)
def test_a_mask_gives_its_numbers_however_it_was_saved(value):
    assert same(ppa.DecodeMask().apply(value, ()), CLASSES)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (encoded(CLASSES), "JPEG"),
        (encoded(np.dstack([CLASSES, CLASSES, 1 - CLASSES]), "PNG"), "several channels"),
        (encoded(CLASSES.astype(np.uint16) * 300, "PNG"), "class 300"),
        (CLASSES / 2, "whole numbers"),
        ("mask.png", "in the source's paths"),
    ],
    ids=["lossy", "colours", "wide", "floats", "text"],
)
def test_a_mask_whose_classes_would_change_is_refused(value, message):
    with pytest.raises(ppa.BadValueError, match=message):
        ppa.DecodeMask(dtype="uint8").apply(value, ())
