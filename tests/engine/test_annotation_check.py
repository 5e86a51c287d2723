"""Stages that would part an image from its annotations are refused, whoever wrote them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ppa

BOXES = [[2, 4, 10, 12], [20, 10, 16, 8]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("annotated")
    for name, mode in (("images", "RGB"), ("masks", "L")):
        (folder / name).mkdir()
        Image.new(mode, (60, 40)).save(folder / name / "a.png")
    objects = [
        {
            "id": n,
            "image_id": 1,
            "category_id": 1,
            "bbox": box,
            "segmentation": [[1, 1, 9, 1, 9, 9]],
        }
        for n, box in enumerate(BOXES)
    ]
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 60}],
        "annotations": objects,
        "categories": [{"id": 1, "name": "kiwi"}],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "rows.jsonl").write_text(json.dumps({"image": "images/a.png", "boxes": BOXES}))
    return folder


def source_of(folder: Path, kind: str):
    if kind == "masks":
        return ppa.MaskFolders(path=folder)
    if kind == "table":
        return ppa.Table(path=folder / "rows.jsonl", extras=["boxes"])
    return ppa.Coco(path=folder / "coco.json", masks=kind == "instances")


def first_sample(folder, kind, stages):
    pipeline = ppa.Pipeline(source=source_of(folder, kind), stages=stages)
    batch = next(iter(ppa.Loader(pipeline, workers=0)))
    return {name: values[0] for name, values in batch.items()}


def halve(image):
    return image[::2, ::2]


def decode(data):
    return np.array(Image.open(io.BytesIO(data)))


class HalvedImage(ppa.Map):
    key = "halved_image"

    def apply(self, value, draws):
        return halve(value)


TILES = ppa.Python(lambda image: [image[:20], image[20:]], kind="expand")


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        ("coco", ["decode_image", HalvedImage()]),
        ("coco", ["decode_image", TILES]),
        ("masks", ["decode_image", "decode_mask", TILES]),
        ("coco", [ppa.Python(lambda data: halve(decode(data)))]),
        ("table", ["decode_image", ppa.Python(halve), ppa.DecodeBoxes(format="xywh", per_box=[])]),
    ],
)
def test_code_that_resizes_the_image_alone_is_refused(folder, kind, stages):
    with pytest.raises(ppa.SampleError, match=r"which (boxes|mask) can't follow"):
        first_sample(folder, kind, stages)


def test_code_may_decode_an_image_and_resize_it_with_its_boxes_but_not_their_labels(folder):
    both = ppa.Python(lambda image, boxes: (halve(image), boxes / 2), fields=["image", "boxes"])
    sample = first_sample(folder, "coco", [ppa.Python(decode), both, ppa.RandomFlip(p=1)])
    assert sample["boxes"].tolist() == [[24, 2, 29, 8], [12, 5, 20, 9]]
    assert sample["labels"].tolist() == [1, 1]


def test_code_that_drops_a_box_must_drop_its_label(folder):
    alone = ppa.Python(lambda boxes: boxes[1:], field="boxes")
    with pytest.raises(ppa.SampleError, match="1 in boxes, 2 in labels"):
        first_sample(folder, "coco", ["decode_image", alone])
    names = ["boxes", "labels", "iscrowd", "area"]
    together = ppa.Python(lambda *fields: [it[1:] for it in fields], fields=names)
    assert first_sample(folder, "coco", ["decode_image", together])["labels"].tolist() == [1]


def test_a_record_with_more_labels_than_boxes_is_a_bad_sample(folder):
    labels = ppa.Python(lambda boxes: {"boxes": boxes, "labels": [1, 2, 3]}, fields=["boxes"])
    stages = ["decode_image", labels, ppa.DecodeBoxes(format="xywh", per_box=["labels"])]
    with pytest.raises(ppa.SampleError, match="2 boxes, but 3 rows in labels"):
        first_sample(folder, "table", stages)


OWN_MASK = ppa.Python(decode, field="mask")


@pytest.mark.parametrize(
    ("kind", "stages", "message"),
    [
        ("masks", [OWN_MASK, "random_flip"], "not mask. Put decode_mask before it"),
        ("masks", [ppa.DecodeImage(field="mask", name="rgb"), "random_flip"], "not mask"),
        ("masks", [OWN_MASK, ppa.Views(names=["a"], stages=["random_flip"])], "not mask"),
        ("instances", [ppa.Maybe(stages=["random_flip"])], "Put decode_instance_masks"),
        ("instances", ["drop_small_boxes", "decode_instance_masks"], "drops objects before"),
        ("coco", [ppa.Pad(padding=9, padding_mode="reflect")], "would repeat objects"),
    ],
)
def test_a_spec_that_leaves_annotations_behind_is_refused(folder, kind, stages, message):
    with pytest.raises(ppa.SpecError, match=message):
        ppa.Pipeline(source=source_of(folder, kind), stages=["decode_image", *stages])


def test_a_mask_of_ones_own_making_may_follow_or_be_named_in_fields(folder):
    crop = ppa.CenterCrop(size=8, fields=["image", "mask"])
    for stages in (["decode_mask", ppa.CenterCrop(size=8)], [crop]):
        sample = first_sample(folder, "masks", ["decode_image", OWN_MASK, *stages])
        assert sample["mask"].shape[:2] == (8, 8)
