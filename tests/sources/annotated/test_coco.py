"""The `coco` source, against pycocotools and on files as people write them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import ppa
from annotated_files import (
    HEIGHT,
    WIDTH,
    annotated,
    annotation,
    coco_document,
    column,
    listed,
    mask_file,
    picture,
    rebuilt,
    samples_of,
    write_coco,
)
from conftest import only_batch, real, same
from ppa.building import input_table
from ppa.sources.annotated.coco import mirrored_by_name
from table_files import write

MASKS = ["decode_image", "decode_instance_masks"]
PARTS = "eye ear shoulder elbow wrist hip knee ankle"
PERSON = ["nose", *(f"{side}_{part}" for part in PARTS.split() for side in ("left", "right"))]


def changed(change):
    change(document := coco_document())
    write_coco(document)


def test_each_image_comes_with_its_objects_in_the_order_of_ids():
    write_coco()
    first, empty, last = samples_of(pipeline := annotated("coco"))
    assert sorted(first) == ["area", "boxes", "image", "image_id", "iscrowd", "labels"]
    assert first["boxes"].tolist() == [[10, 5, 30, 20], [35.5, 20, 45.5, 30]]
    assert (first["labels"].tolist(), first["area"].tolist()) == ([1, 3], [300, 100])
    assert (tuple(empty["boxes"].shape), empty["image_id"], last["image_id"]) == ((0, 4), 2, 3)
    assert [str(empty[it].dtype) for it in ("boxes", "labels")] == ["torch.float32", "torch.int64"]
    assert ppa.Loader(pipeline).classes == ["__background__", "cat", "N/A", "dog"]
    assert column(annotated("coco", empty="drop"), "image_id") == [1, 3]


@pytest.mark.parametrize("name", ["instances", "keypoints"])
def test_real_annotations_are_those_of_pycocotools(name):
    coco = pytest.importorskip("pycocotools.coco").COCO(path := real("coco") / f"{name}.json")
    pipeline = annotated("coco", MASKS, path, masks=True, keypoints=name == "keypoints")
    samples = samples_of(pipeline)
    assert [it["image_id"] for it in samples] == sorted(coco.imgs)
    assert sum(len(it["boxes"]) for it in samples) == len(coco.anns)
    for sample in samples:
        for row, theirs in enumerate(coco.imgToAnns[sample["image_id"]]):
            x, y, width, height = theirs["bbox"]
            np.testing.assert_allclose(sample["boxes"][row], [x, y, x + width, y + height], 1e-6)
            assert sample["labels"][row] == theirs["category_id"]
            assert np.array_equal(sample["masks"][row], coco.annToMask(theirs))
            if name == "keypoints":
                assert sample["keypoints"][row].ravel().tolist() == theirs["keypoints"]


def test_polygons_and_both_kinds_of_run_lengths_give_the_pixels_of_pycocotools():
    tools, random = pytest.importorskip("pycocotools.mask"), np.random.default_rng(0)
    document = coco_document() | {"annotations": []}
    for number in range(90):
        mask = np.asfortranarray(random.random((HEIGHT, WIDTH)) < number // 3 / 29, np.uint8)
        edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
        segmentation = [
            [random.uniform(-9, 70, 2 * n).tolist() for n in random.integers(3, 9, number % 4 + 1)],
            {"size": mask.shape, "counts": tools.encode(mask)["counts"].decode()},
            {"size": mask.shape, "counts": np.diff([0, *edges, mask.size]).tolist()},
        ][number % 3]
        document["annotations"].append(annotation(number, 1, segmentation=segmentation))
    write_coco(document)
    coco = pytest.importorskip("pycocotools.coco").COCO("set/instances.json")
    ours, empty, _ = samples_of(annotated("coco", MASKS, masks=True))
    assert np.array_equal(ours["masks"], [coco.annToMask(it) for it in coco.imgToAnns[1]])
    assert empty["masks"].shape == (0, HEIGHT, WIDTH)


def test_crowds_and_flat_boxes_are_left_out_and_the_rest_are_clipped():
    more = [
        annotation(7, 2, 3, iscrowd=1),
        annotation(8, 2, bbox=(70, 0, 5, 5), segmentation=[]),
        annotation(9, 2, bbox=(-4, 30, 10, 20)),
    ]
    changed(lambda it: it["annotations"].extend(more))
    sample = samples_of(pipeline := annotated("coco", MASKS, masks=True))[1]
    assert sample["boxes"].tolist() == [[0, 30, 6, 40]]
    assert sample["masks"].sum((1, 2)).tolist() == [60]
    crowds, flat = ppa.check(pipeline).notes
    assert "1 crowd" in crowds
    assert "annotation 8" in flat
    assert column(annotated("coco", crowds="keep"), "iscrowd")[1] == [1, 0]
    painted = annotated("coco", ["decode_image", "decode_class_mask"], masks=True)
    assert column(painted, "masks")[1][10][15] == 3  # a crowd's pixels are of its class


@pytest.mark.parametrize(("name", "labels"), [("bee", [2, 4]), ("_background_", [1, 3])])
def test_a_category_with_the_id_0_is_not_taken_for_the_background(name, labels):
    changed(lambda it: it["categories"].append({"id": 0, "name": name}))
    assert column(annotated("coco"), "labels")[0] == labels
    classes = ppa.Loader(annotated("coco")).classes
    assert [classes[it] for it in (0, *labels)] == ["__background__", "cat", "dog"]


def with_keypoints(names):
    document = coco_document()
    document["categories"][0]["keypoints"] = names
    document["annotations"][0]["keypoints"] = [v for n in range(len(names)) for v in (n + 1, 7, 2)]
    write_coco(document)


def test_a_flip_swaps_a_persons_left_and_right():
    with_keypoints(PERSON)
    pipeline = annotated("coco", ["decode_image", {"random_flip": {"p": 1}}], keypoints=True)
    person, unlabelled = np.array(column(pipeline, "keypoints")[0])
    was = {name: n + 1 for n, name in enumerate(PERSON)}
    for name, (x, _, _) in zip(PERSON, person, strict=True):
        other = name.replace("left", "right") if "left" in name else name.replace("right", "left")
        assert x == WIDTH - was[other]
    assert not unlabelled.any()


@pytest.mark.parametrize(
    ("names", "suggested"),
    [
        (["l_paw", "tail", "r_paw"], [2, 1, 0]),
        (PERSON[::-1], mirrored_by_name(PERSON[::-1])),
        ([f"point {n}" for n in range(17)], list(range(17))),
    ],
)
def test_another_skeleton_needs_its_mirror_order_in_the_spec(names, suggested):
    with_keypoints(names)
    with pytest.raises(ppa.InputError, match=r"instances\.json has keypoints") as refusal:
        listed("coco", keypoints=True)
    assert f"mirrored: {suggested}" in str(refusal.value)
    stages = ["decode_image", {"random_flip": {"p": 1}}]
    points = column(annotated("coco", stages, keypoints=True, mirrored=suggested), "keypoints")
    assert [WIDTH - x - 1 for x, _, _ in points[0][0]] == suggested
    with pytest.raises(ppa.InputError, match="mirrored lists 2"):
        listed("coco", keypoints=True, mirrored=[1, 0])


@pytest.mark.parametrize(
    ("part", "entry", "message"),
    [
        ("annotations", {"image_id": 9}, 'annotation 1 is of the image 9, which is not among "im'),
        ("annotations", {"category_id": 2}, "annotation 1 has the category 2"),
        ("annotations", {"category_id": "cat"}, 'annotation 1 has the "category_id" "cat"'),
        ("annotations", {"bbox": [1, 2, 3]}, r'annotation 1 has the "bbox" \[1, 2, 3\]'),
        ("annotations", {"bbox": None}, "annotation 1 has no bbox"),
        ("annotations", {"bbox": [9, 9, -3, 3]}, "annotation 1 has a bbox whose width"),
        ("annotations", {"segmentation": [["a"]]}, 'annotation 1 has the "segmentation"'),
        ("images", {"id": 1}, "gives the id 1 to both 3.jpg and 1.jpg"),
        ("images", {"width": "wide"}, "needs an id and a file_name, and numbers"),
        ("categories", {"id": 3}, 'gives the id 3 to both "cat" and "dog"'),
        ("categories", {"id": -1}, "needs an id from 0"),
    ],
)
def test_a_fault_in_the_file_is_named(part, entry, message):
    changed(lambda it: it[part][0].update(entry))
    with pytest.raises(ppa.InputError, match=rf"set/instances\.json.*{message}"):
        listed("coco", masks=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "is not valid JSON"),
        ("[]", 'has no list of "images"'),
        ('{"images": [], "categories": [], "annotations": [{"caption": "A"}]}', "has no image_id"),
    ],
)
def test_another_kind_of_json_is_refused(text, message):
    write("a.json", text)
    with pytest.raises(ppa.InputError, match=rf"a\.json.*{message}"):
        listed("coco", path="a.json")


def test_an_absent_image_and_absent_masks_or_keypoints_are_named():
    changed(lambda it: [each.pop("segmentation") for each in it["annotations"]])
    for option, lack in (("masks", "segmentations"), ("keypoints", "keypoints")):
        with pytest.raises(ppa.InputError, match=rf"instances\.json has no {lack}"):
            listed("coco", **{option: True})
    os.remove("set/images/2.jpg")
    with pytest.raises(
        ppa.InputError, match=r"instances\.json has 1 image \(2\.jpg\) that .*lacks"
    ):
        listed("coco")


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "an object has no segmentation"),
        ([[0, 0, 1e12, 5, 3, 3]], "a polygon is not pairs"),
        ([[0, 0, float("nan"), 5, 3, 3]], "a polygon is not pairs"),
        ({"size": [4, 4], "counts": [16]}, r"height and width are \[4, 4\]"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 9999]}, "do not add up"),
        ({"size": [HEIGHT, WIDTH], "counts": "5ooo0"}, "do not add up"),
    ],
)
def test_a_bad_segmentation_names_its_image(segmentation, message):
    changed(lambda it: it["annotations"][0].update(segmentation=segmentation))
    with pytest.raises(ppa.SampleError, match=rf"images/1\.jpg: .*{message}"):
        samples_of(annotated("coco", MASKS, masks=True))


def test_an_image_of_another_size_is_a_bad_sample_that_can_be_skipped():
    write_coco(coco_document(6))
    picture("set/images/3.jpg", (20, 30))
    message = r"images/3\.jpg: source failed: it is 30×20, but 60×40 in .*instances\.json"
    pipeline = annotated("coco", ["decode_image", {"resize": {"size": [8, 8]}}, "normalize"])
    for options in ({}, {"cache": "memory"}, {"executor": "processes"}):
        with pytest.raises(ppa.SampleError, match=message):
            only_batch(pipeline, **options)
    assert len(ppa.check(pipeline).failures) == 1
    assert 3 not in only_batch(pipeline, on_error="skip", max_rejects=1)["image_id"]
    store = ppa.build(pipeline, "store", split="packed", on_error="skip", max_rejects=1)
    assert column(pipeline, "image_id", store) == [1, 2, 4, 5, 6]


def test_annotations_of_a_turned_photograph_need_it_turned():
    write_coco()
    picture("set/images/1.jpg", (WIDTH, HEIGHT), orientation=6)
    with pytest.raises(ppa.SampleError, match=r"1\.jpg.* so give decode_image exif=.apply"):
        samples_of(annotated("coco"))
    turning = annotated("coco", [{"decode_image": {"exif": "apply"}}])
    assert samples_of(turning)[0]["image"].shape[:2] == (HEIGHT, WIDTH)
    picture("set/images/1.jpg", orientation=6)
    with pytest.raises(ppa.SampleError, match=r"so give decode_image exif=.ignore"):
        samples_of(turning)


def test_a_file_as_other_tools_save_it_gives_the_same():
    write_coco()
    expected, document = samples_of(annotated("coco", MASKS, masks=True)), coco_document()
    for entry in document["annotations"]:
        del entry["area"]
        entry.update(image_id=str(entry["image_id"]), category_id=float(entry["category_id"]))
        entry.update(iscrowd=False, bbox=list(map(str, entry["bbox"])))
        entry["segmentation"].insert(0, [1, 1, 5, 5])
    document["images"][0].update(file_name=".\\3.jpg", width=None)
    write("set/instances.json", json.dumps(document, indent=1, sort_keys=True).encode("utf-16"))
    found = samples_of(annotated("coco", MASKS, masks=True))
    assert same(found, expected)


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}2017.json", "images/{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}.json", "images"),
    ],
)
def test_the_file_and_the_images_of_a_part_are_found(file, images):
    for part, count in (("train", 3), ("val", 4)):
        write_coco(coco_document(count), f"set/{file.format(part)}", f"set/{images.format(part)}")
    write("set/annotations/captions_train2017.json", json.dumps(coco_document(5)))
    assert [len(listed("coco", **it)) for it in ({}, {"split": "val"})] == [3, 4]
    assert len(listed("coco", path=f"set/{file.format('val')}")) == 4
    assert len(listed("coco", annotations=file.format("val"), images=images.format("val"))) == 4
    with pytest.raises(ppa.InputError, match='no part named "test"'):
        listed("coco", split="test")


def test_every_split_gives_the_same_batches_and_the_data_may_move():
    write_coco(coco_document(6))
    stages = [*MASKS, {"random_crop": {"size": 24}}, "random_flip", "detection_targets"]
    expected = only_batch(pipeline := annotated("coco", stages, masks=True))
    assert sum(len(it["masks"]) for it in expected["targets"]) > 2
    for split in ("packed", "decode_image", "none=0.5,decode_instance_masks=0.5"):
        store = ppa.build(pipeline, "store", split=split, overwrite=True)
        assert same(only_batch(pipeline, store, executor="processes"), expected)
    os.rename("set", "moved")
    assert same(only_batch(pipeline.with_data("moved"), store), expected)


@pytest.mark.parametrize(
    "entry", [{"bbox": [1, 1, 5, 5]}, {"category_id": 3}, {"segmentation": [[0, 0, 9, 0, 9, 9]]}]
)
def test_a_changed_annotation_makes_a_store_stale_and_only_its_sample_is_redone(entry):
    write_coco()
    store = ppa.build(pipeline := annotated("coco", MASKS, masks=True), "store", split="packed")
    write("set/instances.json", json.dumps(coco_document(), indent=2))
    assert rebuilt(pipeline) == 0
    changed(lambda it: it["annotations"][0].update(entry))
    with pytest.raises(ppa.StoreError, match=r"1\.jpg now comes out otherwise"):
        ppa.Loader(pipeline, store)
    assert rebuilt(pipeline) == 1
    assert same(samples_of(pipeline, "store"), samples_of(pipeline))


def test_a_source_too_large_to_list_at_each_opening_is_watched_too(monkeypatch):
    monkeypatch.setattr(input_table, "LARGE_SOURCE_SAMPLES", 2)
    write_coco()
    store = ppa.build(pipeline := annotated("coco"), "store", split="packed")
    changed(lambda it: it["annotations"].pop())
    with pytest.raises(ppa.StoreError, match="stale"):
        ppa.Loader(pipeline, store)


def test_a_part_of_the_listing_carries_only_its_own_annotations():
    document = coco_document()
    document["annotations"] += [annotation(n, 1) for n in range(10, 2000)]
    write_coco(document)
    listing = listed("coco", masks=True)
    assert len(pickle.dumps(listing.take(np.array([2, 1])))) < len(pickle.dumps(listing)) / 20


def test_it_is_read_from_a_url(s3):
    write_coco()
    local = annotated("coco", MASKS, masks=True)
    assert same(samples_of(local.with_data(s3.upload(Path("set"), "set"))), samples_of(local))


@pytest.mark.parametrize(
    "options", [{"field": "boxes"}, {"mirrored": [1, 2, 0]}, {"boxes": False}, {"masks": "yes"}]
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(ppa.SpecError, match=next(iter(options))):
        ppa.Coco(path="set", **options)


def test_a_split_of_one_file_asks_for_the_datasets_folder():
    write_coco()
    source = ppa.Coco(path="set/instances.json", split="val")
    with pytest.raises(ppa.InputError, match="make the dataset's folder the source's path"):
        samples_of(ppa.Pipeline(source=source, stages=["decode_image"]))


@pytest.mark.parametrize("kind", ["coco", "masks"])
def test_an_upside_down_photograph_is_refused_until_the_spec_says_how_it_was_annotated(kind):
    write_coco()
    for number in (1, 2, 3):
        mask_file(f"set/masks/{number}.png")
    picture("set/images/1.jpg", orientation=3)
    turning = [{"decode_image": {"exif": "apply"}}]
    for stages in (["decode_image"], turning):
        with pytest.raises(ppa.SampleError, match=r"1\.jpg.* annotated before or after"):
            samples_of(annotated(kind, stages))
    with pytest.raises(ppa.SampleError, match=r"labels are for exif=.apply"):
        samples_of(annotated(kind, exif="apply"))
    upright, coded = annotated(kind, turning, exif="apply"), annotated(kind, exif="ignore")
    assert samples_of(upright)[0]["image"].flip(0, 1).equal(samples_of(coded)[0]["image"])
