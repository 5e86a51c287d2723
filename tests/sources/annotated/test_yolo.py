"""The `yolo` source, in the layouts that Ultralytics reads."""

import os
from pathlib import Path

import numpy as np
import pytest

import ppa
from annotated_files import (
    HEIGHT,
    WIDTH,
    annotated,
    column,
    listed,
    picture,
    rebuilt,
    samples_of,
)
from conftest import same
from ppa.building import input_table
from table_files import write

BOX = "1 0.5 0.25 0.5 0.25\n"
IN_PIXELS = [[15, 5, 45, 15]]


def labelled(text=BOX, name="a", images="set/images", labels="set/labels"):
    picture(f"{images}/{name}.jpg")
    write(f"{labels}/{name}.txt", text)


def test_boxes_come_in_the_pixels_of_each_image_and_follow_it():
    labelled()
    labelled(name="b")
    picture("set/images/b.jpg", (80, 20))
    labelled("", "c")
    picture("set/images/d.png")
    assert column(annotated("yolo"), "boxes") == [IN_PIXELS, [[5, 10, 15, 30]], [], []]
    assert column(annotated("yolo"), "labels") == [[2], [2], [], []]
    resized = annotated("yolo", ["decode_image", {"resize": {"size": [8, 8]}}], empty="drop")
    assert column(resized, "boxes") == [[[2, 1, 6, 3]]] * 2
    assert ppa.Loader(resized).classes == ["__background__", "0", "1"]


@pytest.mark.parametrize(
    ("images", "settings"),
    [
        ("images/{}", None),
        ("{}/images", None),
        ("images/{}", "path: ../datasets/elsewhere\ntrain: images/train\nval: images/valid\ntest:"),
        ("{}/images", "train: ../train/images\nval: ../valid/images"),
        ("data/{}/images", "path: data\ntrain: [train]\nval: valid"),
        ("images/{}", "train: train.txt\nval: valid.txt"),
    ],
)
def test_the_training_part_is_read_unless_another_is_named(images, settings):
    for part in ("train", "valid"):
        folder = images.format(part)
        labelled(BOX, f"{part[0]}1", f"set/{folder}", f"set/{folder}".replace("images", "labels"))
        write(f"set/{part}.txt", f"./{folder}/{part[0]}1.jpg\r\n")
    if settings:
        write("set/data.yaml", f"{settings}\nnames: {{0: no, 1: yes}}")
        assert listed("yolo", path="set/data.yaml").catalog.classes[1:] == ("no", "yes")
    for options, key in (({}, "t1.jpg"), ({"split": "val"}, "v1.jpg")):
        assert listed("yolo", **options).catalog.keys.to_pylist() == [key]
        assert column(annotated("yolo", **options), "boxes") == [IN_PIXELS]


def test_labels_beside_their_images_and_a_list_of_classes():
    labelled("\ufeff\r\n1.0\t.5  2.5e-1 0.5 0.25 \r\n\r\n", "A", "set", "set")
    os.rename("set/A.txt", "set/a.TXT")
    write("set/classes.txt", "cat\ndog\nemu\n")
    assert column(annotated("yolo"), "boxes") == [IN_PIXELS]
    assert listed("yolo").catalog.classes == ("__background__", "cat", "dog", "emu")
    with pytest.raises(ppa.InputError, match='no parts, so none is "val"'):
        listed("yolo", split="val")


def test_a_polygon_gives_a_box_and_a_mask():
    labelled("0 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5")
    (sample,) = samples_of(annotated("yolo", ["decode_image", "decode_instance_masks"], masks=True))
    expected = np.zeros((1, HEIGHT, WIDTH))
    expected[0, 10:20, 15:45] = 1
    assert np.array_equal(sample["masks"], expected)
    assert sample["boxes"].tolist() == [[15, 10, 45, 20]]
    labelled()
    with pytest.raises(ppa.InputError, match="has no polygons"):
        listed("yolo", masks=True)


@pytest.mark.parametrize(
    ("numbers", "points"), [(3, ".25 .5 2 .5 .5 0 .5 .25 2"), (2, ".25 .5 0 0 .5 .25")]
)
def test_keypoints_are_mirrored_as_the_spec_says(numbers, points):
    labelled(f"{BOX.strip()} {points}")
    write("set/data.yaml", f"nc: 2\nkpt_shape: [3, {numbers}]\nflip_idx: [2, 1, 0]")
    assert column(annotated("yolo"), "boxes") == [IN_PIXELS]
    with pytest.raises(ppa.InputError, match=r"data\.yaml has keypoints.*mirrored: \[2, 1, 0\]"):
        listed("yolo", keypoints=True)
    stages = ["decode_image", {"random_flip": {"p": 1}}]
    flipped = annotated("yolo", stages, keypoints=True, mirrored=[2, 1, 0])
    assert column(flipped, "keypoints") == [[[[30, 10, 2], [0, 0, 0], [45, 20, 2]]]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 30 10 30 10", "a coordinate is not from 0 to 1"),
        ("0 0.5 nan 0.5 0.5", "a coordinate is not from 0 to 1"),
        ("0 0,5 0,5 0,5 0,5", "is not numbers with spaces between"),
        ("cat 0.5 0.5 0.5 0.5", "is not numbers with spaces between"),
        ("0 0.5 0.5 0.5 0.5 0.98", "it has 5 numbers after the class"),
        ("2 0.5 0.5 0.5 0.5", "the class is 2, but the dataset names 0 to 1"),
        ("0.5 0.5 0.5 0.5 0.5", "the class is 0.5"),
    ],
)
def test_a_bad_line_is_named(line, message):
    labelled(BOX + line)
    write("set/data.yaml", "names: [cat, dog]")
    with pytest.raises(ppa.InputError, match=rf"labels/a\.txt:2: .*{message}"):
        listed("yolo")


def test_labels_with_no_image_and_images_with_no_labels_at_all_are_refused():
    picture("set/images/a.jpg")
    with pytest.raises(ppa.InputError, match=r"no image of .*set has a label file"):
        listed("yolo")
    labelled()
    write("set/labels/b.txt", BOX)
    with pytest.raises(ppa.InputError, match=r"labels has 1 label file \(b\.txt\) with no image"):
        listed("yolo")
    picture("set/images/a.png")
    with pytest.raises(ppa.InputError, match=r"both a\.jpg and a\.png"):
        listed("yolo")


@pytest.mark.parametrize(("orientation", "size"), [(6, (WIDTH, HEIGHT)), (3, (HEIGHT, WIDTH))])
def test_labels_are_of_the_photograph_as_it_is_shown(orientation, size):
    labelled()
    picture("set/images/a.jpg", size, orientation)
    with pytest.raises(ppa.SampleError, match=r"a\.jpg: .*labels are for exif=.apply"):
        samples_of(annotated("yolo"))
    assert column(annotated("yolo", [{"decode_image": {"exif": "apply"}}]), "boxes") == [IN_PIXELS]
    assert column(annotated("yolo", exif="ignore"), "boxes")[0][0][0] == size[1] / 4


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", ["a", "new"])
def test_a_changed_or_added_label_file_redoes_only_its_sample(name, large, monkeypatch):
    monkeypatch.setattr(input_table, "LARGE_SOURCE_SAMPLES", 1 if large else 100)
    for stem in "abc":
        labelled(name=stem)
    picture("set/images/new.jpg")
    store = ppa.build(pipeline := annotated("yolo"), "store", split="decode_image")
    write(f"set/labels/{name}.txt", BOX.replace("1", "0"))
    with pytest.raises(ppa.StoreError, match=rf"{name}\.jpg now comes out otherwise"):
        ppa.Loader(pipeline, store)
    assert rebuilt(pipeline) == 1
    assert same(samples_of(pipeline, "store"), samples_of(pipeline))


def test_it_is_read_from_a_url(s3):
    labelled(images="set/train/images", labels="set/train/labels")
    write("set/data.yaml", "train: ../train/images\nnames: [cat, dog]")
    assert column(annotated("yolo", path=s3.upload(Path("set"), "set")), "boxes") == [IN_PIXELS]
