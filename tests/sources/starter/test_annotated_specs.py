"""`ppa init` and `ppa demo` on images with annotations."""

import json
from pathlib import Path

import numpy as np
import pytest

import ppa
from annotated_files import (
    HEIGHT,
    WIDTH,
    annotated,
    coco_document,
    mask_file,
    picture,
    samples_of,
    write_coco,
)
from conftest import encoded, only_batch
from ppa.progress import Progress
from ppa.sources.demo import folder, shapes
from table_files import write


def started(place="set", task=None):
    """The notes, the spec that was written, and its batch."""
    notes = ppa.init(place, task=task).notes
    return " ".join(notes), (pipeline := ppa.load("pipeline.yaml")), only_batch(pipeline)


@pytest.mark.parametrize("place", ["set", "set/annotations/instances_train.json"])
def test_coco_gives_a_spec_for_detection_on_the_training_part(place):
    for part, count in (("train", 3), ("val", 4)):
        write_coco(coco_document(count), f"set/annotations/instances_{part}.json", f"set/{part}")
    notes, _, batch = started(place)
    assert [it["labels"].tolist() for it in batch["targets"]] == [[1, 3], [], [3]]
    assert "fit: instance-segmentation, segmentation." in notes


def test_coco_gives_a_spec_for_either_kind_of_segmentation():
    write_coco()
    batch = started(task="instance-segmentation")[2]
    assert batch["targets"][0]["masks"].shape == (2, *batch["image"][0].shape[1:])
    Path("pipeline.yaml").unlink()
    batch = started(task="segmentation")[2]
    assert (batch["masks"].shape, "boxes" in batch) == ((3, 480, 480), False)


@pytest.mark.parametrize(("names", "flips"), [(["LeftEye", "RightEye"], True), (["a", "b"], False)])
def test_keypoints_are_flipped_only_if_their_sides_are_known(names, flips):
    document = coco_document()
    document["categories"][0]["keypoints"] = names
    document["annotations"][0]["keypoints"] = [1, 1, 2, 5, 5, 2]
    write_coco(document)
    _, pipeline, batch = started(task="keypoints")
    assert pipeline.source.mirrored == ((1, 0) if flips else (0, 1))
    assert ("random_flip" in [it.key for it in pipeline.stages]) == flips
    assert batch["targets"][0]["keypoints"].shape == (2, 2, 3)


@pytest.mark.parametrize("place", ["set", "set/data.yaml"])
def test_yolo_takes_its_skeleton_from_its_settings_and_turns_photographs(place):
    picture("set/images/train/a.jpg", orientation=6)
    write("set/labels/train/a.txt", "0 .5 .5 .5 .5 .4 .4 .6 .6")
    write("set/data.yaml", "train: images/train\nnames: [a]\nkpt_shape: [2, 2]\nflip_idx: [1, 0]")
    _, pipeline, batch = started(place, "keypoints")
    assert (pipeline.source.mirrored, pipeline.stages[0].exif) == ((1, 0), "apply")
    assert batch["targets"][0]["keypoints"].shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("labels/{}.txt", "0 0.5 0.5 0.5 0.5", "yolo"),
        ("masks/{}.png", None, "masks"),
        ("images/{}_mask.png", None, "masks"),
        ("masks/other_{}.png", None, "files"),
        ("captions.json", json.dumps({"images": [{"id": 1}], "annotations": [{}]}), "files"),
    ],
)
def test_a_layout_is_told_by_what_its_files_hold(name, content, kind):
    for stem in "ab":
        picture(f"set/images/{stem}.jpg")
        path = f"set/{name.format(stem)}"
        write(path, content) if content else mask_file(path)
    assert started()[1].source.key == kind


def test_a_fault_in_a_layout_is_named_and_a_black_and_white_mask_is_noted():
    for stem in "abc":
        picture(f"set/images/{stem}.jpg")
    write("set/masks/a.png", encoded(np.eye(HEIGHT, WIDTH, dtype=np.uint8) * 255, "PNG"))
    mask_file("set/masks/b.png")
    with pytest.raises(ppa.InputError, match=r"\(c\.jpg\) with no mask"):
        ppa.init("set")
    with pytest.raises(ppa.InputError, match="for detection"):
        ppa.init("set", task="detection")
    mask_file("set/masks/c.png")
    assert "a.png has only 0 and 255" in started()[0]


def test_the_demos_shapes_lie_under_their_masks_and_inside_their_boxes(monkeypatch, tmp_path):
    specs = {}
    for name in ("segmentation", "detection"):
        monkeypatch.setitem(folder.DEMOS, name, folder.DEMOS[name]._replace(files=3))
        specs[name] = ppa.load(folder.write_demo(name, tmp_path, True, Progress()))
        assert not ppa.check(specs[name]).failures
    by_class = annotated(
        "masks", ["decode_image", "decode_mask"], specs["segmentation"].source.path
    )
    by_object = annotated("coco", path=specs["detection"].source.path)
    for pair, objects in zip(samples_of(by_class), samples_of(by_object), strict=True):
        assert np.array_equal(pair["image"], objects["image"])
        mask, label = pair["mask"].numpy(), int(objects["labels"][-1])
        left, top, right, bottom = objects["boxes"][-1].int().tolist()
        assert (mask[top:bottom, left:right] == label).mean() > 0.4
        colour = pair["image"].numpy()[mask == label].mean(axis=0)
        assert np.abs(colour - shapes.COLOURS[label]).max() < 45


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "detection"])
def test_the_demo_is_profiled(name, monkeypatch):
    monkeypatch.setitem(folder.DEMOS, name, folder.DEMOS[name]._replace(files=16))
    assert ppa.recommend(ppa.demo(name, budget="8s", quiet=True)).best.samples_per_s > 0
