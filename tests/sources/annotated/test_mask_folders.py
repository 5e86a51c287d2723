"""The `masks` source, in the layouts of the usual segmentation datasets."""

import os
from pathlib import Path

import pytest

import ppa
from annotated_files import (
    annotated,
    column,
    listed,
    mask_file,
    picture,
    rebuilt,
)
from conftest import only_batch, same
from ppa.building import input_table
from table_files import write

STAGES = ["decode_image", "decode_mask"]


def classes(store=None, **options):
    return [mask[0][0] for mask in column(annotated("masks", STAGES, **options), "mask", store)]


def write_pairs(image="images/{stem}.jpg", mask="masks/{stem}.png", parts=("",)):
    """Each part has two pairs, whose masks hold 1 and 2, then 3 and 4."""
    for number in range(2 * len(parts)):
        names = {"part": parts[number // 2], "stem": f"x{number}"}
        picture(f"set/{image.format(**names)}")
        mask_file(f"set/{mask.format(**names)}", number + 1)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{stem}.jpg", "masks/{stem}.png"),
        ("Images/{stem}.JPEG", "Labels/{stem}_MASK.PNG"),
        ("imgs/{stem}_img.png", "masks/{stem}_seg.png"),
        ("{stem}.png", "{stem}_mask.png"),
        ("patient/{stem}_sat.jpg", "patient/{stem}_mask.png"),
    ],
)
def test_images_and_masks_are_paired_by_stem(image, mask):
    write_pairs(image, mask)
    assert classes() == [1, 2]
    assert listed("masks").notes == ()


@pytest.mark.parametrize(
    ("image", "mask", "parts"),
    [
        ("images/{part}/{stem}.jpg", "annotations/{part}/{stem}.png", ["training", "validation"]),
        ("{part}/images/{stem}.jpg", "{part}/masks/{stem}.png", ["Train", "Valid"]),
        ("{part}_images/{stem}.jpg", "{part}_masks/{stem}.png", ["train", "val"]),
        (
            "leftImg8bit/{part}/ulm/{stem}_leftImg8bit.png",
            "gtFine/{part}/ulm/{stem}_gtFine_labelTrainIds.png",
            ["train", "val", "train_extra"],
        ),
    ],
)
def test_the_training_part_is_read_unless_another_is_named(image, mask, parts):
    write_pairs(image, mask, parts)
    assert (classes(), classes(split="val")) == ([1, 2], [3, 4])


def test_of_cityscapes_files_the_training_ids_are_taken_before_the_raw_ones():
    image, mask = "leftImg8bit/{stem}_leftImg8bit.png", "gtFine/{stem}_gtFine_"
    write_pairs(image, f"{mask}color.png")
    write_pairs(image, f"{mask}labelIds.png")
    ignored, raw = listed("masks").notes
    assert "x0_gtFine_color.png" in ignored
    assert "raw ids" in raw
    for stem in ("x0", "x1"):
        mask_file(f"set/gtFine/{stem}_gtFine_labelTrainIds.png", 9)
    assert (classes(), classes(suffix="_gtFine_labelIds")) == ([9, 9], [1, 2])


def test_pascal_vocs_lists_choose_the_pairs():
    voc = "VOCdevkit/VOC2012"
    write_pairs(f"{voc}/JPEGImages/{{stem}}.jpg", f"{voc}/SegmentationClass/{{stem}}.png", "ab")
    picture(f"set/{voc}/JPEGImages/boxes_only.jpg")
    write(f"set/{voc}/Annotations/x0.xml", "<annotation/>")
    lists = {"train": "x2\r\nX0 \r\n\r\n", "val": "x1", "trainval": "x0\nx1\nboxes_only"}
    for name, stems in lists.items():
        write(f"set/{voc}/ImageSets/Segmentation/{name}.txt", stems)
    write("set/mine.txt", "x3")
    assert (classes(), classes(split="val"), classes(split="mine.txt")) == ([1, 3], [2], [4])
    with pytest.raises(ppa.InputError, match=r"trainval\.txt has 1 name \(boxes_only\) with no m"):
        classes(split="trainval")


def test_folders_of_any_name_can_be_given():
    write_pairs("photos/{stem}.jpg", "truth/{stem}.png")
    assert classes(images="photos", masks="truth") == [1, 2]
    assert classes(path="set/photos", masks="../truth") == [1, 2]
    with pytest.raises(ppa.InputError, match="holds no masks"):
        classes()


@pytest.mark.parametrize(
    ("images", "message"), [("images/train", "different parts"), ("images", "would be mixed")]
)
def test_held_out_files_never_stand_in_for_the_training_part(images, message):
    write_pairs("images/val/{stem}.jpg", "masks/val/{stem}.png")
    write_pairs(images + "/{stem}.jpg", "masks/val/{stem}.png")
    with pytest.raises(ppa.InputError, match=message):
        listed("masks")


def test_letter_case_counts_only_where_it_tells_two_files_apart():
    for number, (image, mask) in enumerate([("A", "A"), ("B", "b"), ("a", "a")]):
        picture(f"set/images/{image}.jpg")
        mask_file(f"set/masks/{mask}.png", number)
    assert classes() == [0, 1, 2]


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("masks/x1.png", r"images has 1 image \(x1\.jpg\) with no mask"),
        ("images/x1.jpg", r"masks has 1 mask \(x1\.png\) with no image"),
    ],
)
def test_an_unpaired_file_is_named(gone, message):
    write_pairs()
    os.remove(f"set/{gone}")
    with pytest.raises(ppa.InputError, match=message):
        listed("masks")


@pytest.mark.parametrize("later", [[], [{"random_resized_crop": {"size": 8}}, "normalize"]])
def test_a_mask_of_another_size_or_a_damaged_one_is_named(later):
    write_pairs()
    pipeline = annotated("masks", STAGES + later)
    mask_file("set/masks/x1.png", size=(20, 30))
    with pytest.raises(ppa.SampleError, match=r"x1\.jpg.* 60×40, but 30×20 in .*masks/x1\.png"):
        only_batch(pipeline)
    write("set/masks/x1.png", "no picture")
    with pytest.raises(ppa.SampleError, match=r"masks/x1\.png: it is not an image"):
        only_batch(pipeline)


@pytest.mark.parametrize("large", [False, True])
def test_a_changed_mask_redoes_only_its_sample(large, monkeypatch):
    monkeypatch.setattr(input_table, "LARGE_SOURCE_SAMPLES", 1 if large else 100)
    monkeypatch.setattr(input_table, "_LANDMARK_SAMPLES", 1)
    write_pairs()
    store = ppa.build(pipeline := annotated("masks", STAGES), "store", split="decode_mask")
    mask_file("set/masks/x1.png", 7)
    with pytest.raises(ppa.StoreError, match=r"x1\.jpg now comes out otherwise"):
        ppa.Loader(pipeline, store)
    assert (rebuilt(pipeline), classes("store")) == (1, [1, 7])


def test_it_is_read_from_a_url(s3):
    write_pairs("images/{part}/{stem}.jpg", "masks/{part}/{stem}.png", ["train", "val"])
    local = annotated("masks", STAGES)
    assert same(only_batch(local.with_data(s3.upload(Path("set"), "set"))), only_batch(local))
