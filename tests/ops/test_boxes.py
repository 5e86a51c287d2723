import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import ppa
from conftest import assert_identical, only_batch

SAMPLES = 8


class PaintedMasks(ppa.Map):
    key = "painted_masks"

    def output(self, value):
        return ppa.InstanceMasks()

    def apply(self, value, draws):
        shape, boxes = value["size"], value["boxes"]
        masks = np.zeros((len(boxes), *shape), np.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = 1
        return masks


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Black images with up to three rectangles. The one with label n fills channel n − 1."""
    folder, rng, rows = tmp_path_factory.mktemp("objects"), np.random.default_rng(0), []
    for number in range(SAMPLES):
        pixels = np.zeros((60 + 3 * number, 90 - 4 * number, 3), np.uint8)
        labels, boxes = rng.permutation([1, 2, 3])[: number % 4].tolist(), []
        for label in labels:
            left, top = rng.integers(0, 38, 2).tolist()
            boxes.append([left, top, left + 20, top + 16])
            pixels[top : top + 16, left : left + 20, label - 1] = 255
        Image.fromarray(pixels).save(folder / f"{number}.png")
        points = [[[x + 10, y + 8], [x + 5, y + 8], [x + 15, y + 8]] for x, y, *_ in boxes]
        masks = {"size": pixels.shape[:2], "boxes": boxes}
        row = {"boxes": boxes, "labels": labels, "keypoints": points, "masks": masks}
        rows.append(json.dumps({"image": f"{number}.png", **row}))
    (folder / "objects.jsonl").write_text("\n".join(rows))
    return ppa.Table(path=folder / "objects.jsonl", extras=list(row))


def pipeline_of(table, *stages, **options):
    decoding = [
        "decode_image",
        ppa.DecodeBoxes(format="xyxy", per_box=["labels"], **options),
        ppa.DecodeKeypoints(mirrored=[0, 2, 1]),
        PaintedMasks(field="masks"),
    ]
    return ppa.Pipeline(source=table, stages=[*decoding, *stages])


def assert_objects_line_up(sample):
    pixels, labels = sample["image"].numpy(), list(sample["labels"].tolist())
    height, width = pixels.shape[:2]
    assert sample["masks"].shape == (len(labels), height, width)
    assert len(sample["boxes"]) == len(sample["keypoints"]) == len(labels)
    for label in {1, 2, 3} - set(labels):  # only a blurred edge may be left of a dropped object
        assert pixels[..., label - 1].max() < 200
    for row, label in enumerate(labels):
        paint, mask = pixels[..., label - 1], sample["masks"][row].numpy()
        left, top, right, bottom = sample["boxes"][row].tolist()
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        assert (paint[mask == 1] > 0).all()
        assert mask[paint == 255].mean() > 0.9 if (paint == 255).sum() > 100 else True
        ys, xs = np.nonzero((mask == 1) | (paint == 255))
        slack = 3
        assert ((xs > left - slack) & (xs < right + slack)).all()
        assert ((ys > top - slack) & (ys < bottom + slack)).all()
        for x, y, visibility in sample["keypoints"][row].tolist():
            if visibility and 3 < x < width - 3 and 3 < y < height - 3:
                assert paint[int(y) - 3 : int(y) + 4, int(x) - 3 : int(x) + 4].max() > 100


SIZES = st.tuples(st.integers(40, 90), st.integers(40, 90))
EVERY_OP = [
    ppa.Resize(size=(50, 100)),
    ppa.Resize(size=40, max_size=50),
    ppa.RandomResize(size=(40, 90)),
    ppa.RandomShortestSize(sizes=(50, 80), max_size=100),
    ppa.ScaleJitter(size=80, scale=(0.6, 1.5)),
    ppa.RandomResizedCrop(size=48, scale=(0.3, 1)),
    ppa.CenterCrop(size=(30, 100)),
    ppa.RandomCrop(size=(40, 70), pad_if_needed=True),
    ppa.RandomCrop(size=30, padding=(3, 5)),
    ppa.Pad(padding=(1, 7, 3, 0)),
    ppa.PadTo(size=75),
    ppa.RandomFlip(),
    ppa.RandomFlip(direction="vertical"),
    ppa.RandomRotation(degrees=60, expand=True),
    ppa.RandomAffine(degrees=20, translate=(0.3, 0.3), scale=(0.8, 1.2), shear=10),
    ppa.RandomPerspective(distortion_scale=0.4, p=1),
    ppa.Maybe(p=0.5, stages=[ppa.CenterCrop(size=40), ppa.RandomFlip()]),
]


def test_every_geometric_op_is_tried():
    ops = (getattr(ppa, name) for name in dir(ppa) if name[0].isupper())
    geometric = {op for op in ops if isinstance(op, type) and issubclass(op, ppa.GeometricMap)}
    assert geometric - {ppa.GeometricMap} <= set(map(type, EVERY_OP))


@pytest.mark.parametrize("op", EVERY_OP, ids=lambda op: op.key)
def test_a_painted_object_is_under_its_mask_and_inside_its_box_after_each_op(table, op):
    dataset = ppa.Dataset(pipeline_of(table, op))
    for _, number in itertools.product(range(3), range(SAMPLES)):
        assert_objects_line_up(dataset[number])


def numbered(ops):
    return [op.model_copy(update={"name": f"op{n}"}) for n, op in enumerate(ops)]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(EVERY_OP), min_size=2, max_size=4))
def test_fused_ops_give_the_bits_of_one_op_at_a_time(table, ops):
    apart = [
        stage
        for op in numbered(ops)
        for stage in (op, ppa.Python(np.copy, name=f"after_{op.name}", returns="rgb"))
    ]
    fused, separate = (
        only_batch(pipeline_of(table, *it, "detection_targets"), workers=0)
        for it in (numbered(ops), apart)
    )
    assert_identical(fused, separate)


SIZE = (60, 80)
TORCHVISION = [
    (ppa.Resize(size=(45, 130)), [], lambda it: tv.resize(it, [45, 130])),
    # Where it pads by an odd number, torchvision's boxes can be a pixel off its own image.
    (ppa.CenterCrop(size=(31, 94)), [], lambda it: tv.center_crop(it, [31, 94])),
    (ppa.Pad(padding=(1, 2, 3, 4)), [], lambda it: tv.pad(it, [1, 2, 3, 4])),
    (ppa.RandomCrop(size=41), [0.5, 0.25], lambda it: tv.crop(it, 10, 10, 41, 41)),
    (ppa.RandomFlip(), [0], tv.horizontal_flip),
    (ppa.RandomFlip(direction="vertical"), [0], tv.vertical_flip),
    (ppa.RandomRotation(degrees=(30, 30)), [0], lambda it: tv.rotate(it, 30)),
    (
        ppa.RandomAffine(degrees=(10, 10), translate=(0.1, 0.1), scale=(1.2, 1.2), shear=(5, 5)),
        [0.0] * 6,
        lambda it: tv.affine(it, 10, [-8, -6], 1.2, [5, 0]),
    ),
    (
        ppa.RandomPerspective(distortion_scale=0.2, p=1),
        [0, 0.99, 0, 0, 0.99, 0, 0, 0, 0],
        lambda it: tv.perspective(
            it, [[0, 0], [79, 0], [79, 59], [0, 59]], [[8, 0], [79, 6], [79, 59], [0, 59]]
        ),
    ),
]


@pytest.mark.parametrize(
    ("op", "draws", "theirs"), TORCHVISION, ids=lambda it: getattr(it, "key", "")
)
def test_boxes_move_as_torchvisions_do(op, draws, theirs):
    corners = np.sort(np.random.default_rng(1).random((50, 2, 2)) * SIZE[::-1], axis=1)
    boxes = corners.reshape(-1, 4).astype(np.float32)
    expected = theirs(tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=SIZE))
    moved = ppa.Boxes().follow(boxes, [op.window(SIZE, draws)])
    np.testing.assert_allclose(moved, tv.clamp_bounding_boxes(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ppa.RandomResize(size=(20, 29)), v2.RandomResize(20, 30)),
        (ppa.RandomShortestSize(sizes=(23, 49), max_size=60), v2.RandomShortestSize([23, 49], 60)),
        (ppa.ScaleJitter(size=(30, 20), scale=(0.9, 1.2)), v2.ScaleJitter((20, 30), (0.9, 1.2))),
    ],
    ids=lambda it: getattr(it, "key", ""),
)
def test_random_sizes_are_torchvisions(ours, theirs):
    torch.manual_seed(0)
    image = torch.zeros(1, 49, 71, dtype=torch.uint8)
    expected = {tuple(theirs(image).shape[1:]) for _ in range(400)}
    draws = np.linspace(0, 1, 400, endpoint=False)
    assert {ours.window((49, 71), [draw]).output_size for draw in draws} == expected


def test_a_flip_swaps_left_and_right_points_and_a_crop_hides_those_outside():
    points = np.array([[[10, 5, 2], [4, 5, 1], [0, 0, 0]]], np.float32)
    kind, flip = ppa.Keypoints(mirrored=(0, 2, 1)), ppa.RandomFlip().window((20, 30), [0])
    assert kind.move(points, flip).tolist() == [[[20, 5, 2], [0, 0, 0], [26, 5, 1]]]
    crop = ppa.CenterCrop(size=20).window((20, 30), [])
    assert kind.move(points, crop).tolist() == [[[5, 5, 2], [0, 0, 0], [0, 0, 0]]]


def test_a_box_that_vanishes_takes_its_label_mask_and_keypoints_with_it(table):
    whole = only_batch(pipeline_of(table, "detection_targets"))["targets"]
    crop = ppa.CenterCrop(size=10)
    cropped = only_batch(pipeline_of(table, crop, "detection_targets"))["targets"]
    assert 0 < sum(len(it["labels"]) for it in cropped) < sum(len(it["labels"]) for it in whole)
    kept = only_batch(pipeline_of(table, crop, "detection_targets", keep_empty=True))["targets"]
    assert [it["labels"].tolist() for it in kept] == [it["labels"].tolist() for it in whole]
    sanitised = pipeline_of(table, crop, "drop_small_boxes", "detection_targets", keep_empty=True)
    assert_identical(only_batch(sanitised)["targets"], cropped)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_targets_are_lists_that_are_the_same_at_every_split(table, executor):
    pipeline = pipeline_of(table, ppa.RandomResize(size=(40, 50)), "normalize", "detection_targets")
    batch = only_batch(pipeline, executor=executor)
    assert batch.keys() == {"image", "targets"}
    assert [it.dtype for it in batch["image"]] == [torch.float32] * SAMPLES
    empty = {name: (it.dtype, it.shape[0]) for name, it in batch["targets"][0].items()}
    dtypes = {"boxes": torch.float32, "keypoints": torch.float32, "masks": torch.uint8}
    assert empty == {name: (it, 0) for name, it in (dtypes | {"labels": torch.int64}).items()}
    for split in ("packed", "decode_boxes", "painted_masks"):
        store = ppa.build(pipeline, split, split=split)
        assert_identical(only_batch(pipeline, store, executor=executor), batch)


def test_images_of_one_size_are_a_list_too_and_take_the_loaders_dtype(table):
    pipeline = pipeline_of(table, ppa.Resize(size=(8, 8)), "normalize", "detection_targets")
    batch = only_batch(pipeline, dtype="float16")
    assert [(it.shape, it.dtype) for it in batch["image"]] == [((3, 8, 8), torch.float16)] * SAMPLES
    assert batch["targets"][1]["boxes"].dtype == torch.float32


def test_padded_targets_have_lengths_and_no_label_where_there_is_no_object(table):
    batch = only_batch(pipeline_of(table, ppa.Resize(size=(32, 32))))
    assert batch["boxes"].shape == (SAMPLES, 3, 4)
    assert batch["masks"].shape == (SAMPLES, 3, 32, 32)
    assert batch["boxes_length"].tolist() == batch["masks_length"].tolist() == [0, 1, 2, 3] * 2
    assert ((batch["labels"] == -1).sum(1) == 3 - batch["labels_length"]).all()


@pytest.mark.parametrize(
    ("form", "box"), [("xyxy", [2, 3, 6, 9]), ("xywh", [2, 3, 4, 6]), ("cxcywh", [4, 6, 4, 6])]
)
def test_boxes_are_read_in_each_format(form, box):
    assert ppa.DecodeBoxes(format=form, per_box=[]).apply([box], ()).tolist() == [[2, 3, 6, 9]]


@pytest.mark.parametrize("boxes", [[[5, 5, 2, 9]], [[1, 2, 3]], [[0, 0, float("nan"), 1]], "1 2"])
def test_what_is_no_box_is_refused(boxes):
    with pytest.raises(ppa.BadValueError):
        ppa.DecodeBoxes(format="xyxy", per_box=[]).apply(boxes, ())


def test_labels_that_do_not_match_the_boxes_in_number_are_a_bad_sample(table):
    fewer = ppa.Python(lambda labels: labels[1:], field="labels", name="fewer")
    with pytest.raises(ppa.SampleError, match=r"fewer failed: .*1 in boxes, 0 in labels"):
        only_batch(pipeline_of(table, fewer, "random_flip"))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["drop_small_boxes"], "Put decode_boxes before it"),
        ([{"decode_boxes": {"format": "xyxy", "per_box": ["label"]}}], 'Did you mean "labels"'),
        ([{"decode_boxes": {"format": "xyxy"}}], '"per_box" is missing'),
        ([{"decode_keypoints": {"mirrored": [1, 2, 0]}}], "must swap pairs"),
    ],
)
def test_a_spec_that_would_misalign_objects_is_refused(table, stages, message):
    with pytest.raises(ppa.SpecError, match=message):
        ppa.Pipeline(source=table, stages=stages)


def test_lists_of_targets_move_to_the_device_and_stay_lists(table):
    pipeline = pipeline_of(table, ppa.Resize(size=(8, 8)), "normalize", "detection_targets")
    batch = only_batch(pipeline, device="meta")
    assert isinstance(batch["image"], list)
    assert {it.device.type for it in (*batch["image"], *batch["targets"][1].values())} == {"meta"}


def test_each_view_has_its_own_objects(table):
    views = ppa.Views(names=["a", "b"], stages=[ppa.RandomCrop(size=24), ppa.RandomFlip()])
    for sample, view in itertools.product(ppa.Dataset(pipeline_of(table, views)), "ab"):
        names = ("boxes", "labels", "masks", "keypoints")
        assert_objects_line_up(
            {it: sample[f"{view}_{it}"] for it in names} | {"image": sample[view]}
        )
