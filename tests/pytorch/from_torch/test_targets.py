"""Transforms of an image with its masks, boxes or keypoints are swapped, and give the same."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import albumentations as album
import numpy as np
import pytest
import scipy.stats
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import ppa
from conftest import assert_identical, real
from pictures import picture
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.pytorch.from_torch import convert, targets
from ppa.pytorch.from_torch.libraries import torchvision_targets

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILL = {tv_tensors.Mask: 255, "others": 9}
DTYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def scene(index):
    """An image, and the boxes and masks of up to three objects. Some boxes pass its edge."""
    rng = np.random.default_rng(index)
    height, width = rng.integers(30, 50, 2).tolist()
    corners = rng.uniform(0, 22, (index % 4, 2))
    boxes = np.hstack([corners, corners + rng.uniform(2, 14, corners.shape)]).astype(np.float32)
    masks = rng.integers(0, 2, (len(boxes), height, width), np.uint8)
    return (
        picture(index, height, width),
        boxes,
        masks,
        rng.integers(0, 21, (height, width), np.uint8),
    )


def segmented(transform, index):
    image, _, _, classes = scene(index)
    return transform(Image.fromarray(image), tv_tensors.Mask(classes))


def detected(transform, index, form="XYXY", dtype=torch.float32):
    image, boxes, masks, _ = scene(index)
    size = image.shape[:2]
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, dtype=dtype)
    target = {
        "boxes": v2.ConvertBoundingBoxFormat(form)(boxes),
        "masks": tv_tensors.Mask(masks > 0),
        "labels": torch.arange(len(boxes)),
        "points": tv_tensors.KeyPoints(boxes.reshape(-1, 2, 2), canvas_size=size),
        "id": index,
    }
    return transform(tv_tensors.Image(torch.from_numpy(image).permute(2, 0, 1)), target)


def in_one_dict(transform, index):
    image, _, _, classes = scene(index)
    masks = {"classes": tv_tensors.Mask(classes), "depth": tv_tensors.Mask(classes / np.float32(7))}
    return transform({"image": Image.fromarray(image), **masks, "name": f"n{index}"})


class Scenes(Dataset):
    def __init__(self, load, transform, count=12, **options):
        is_list = isinstance(transform, list)
        self.transform = v2.Compose(transform) if is_list else transform
        self.load, self.count, self.options = load, count, options

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(self.transform, index, **self.options)


def listed(dataset):
    return DataLoader(dataset, len(dataset), collate_fn=list)


def converted(given, kept=""):
    """The pipeline, in which all transforms but those that are `kept` must have been swapped."""
    pipeline = ppa.from_torch(given, quiet=True)
    assert pipeline.origin.summary.startswith("Swapped"), pipeline.origin.summary
    assert pipeline.origin.summary.partition("Run as they are: ")[2].rstrip(".") == kept
    return pipeline


def stored(pipeline, split):
    """A store, built without rerunning each stage hundreds of times."""
    inspected = inspect_stages(pipeline, SampleIndex.from_source(pipeline), reruns=False)
    return ppa.build(inspected, split, split=split, quiet=True)


def first_batch(pipeline, store=None):
    return next(iter(ppa.Loader(pipeline, store, workers=0)))


def assert_alike(ours, theirs, level):
    """As `assert_identical`, with images within `level` and coordinates up to rounding."""
    assert type(ours) is type(theirs) or isinstance(theirs, Image.Image)
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair, level)
    elif isinstance(theirs, torch.Tensor | np.ndarray | Image.Image):
        assert not torch.is_tensor(theirs) or vars(ours) == vars(theirs)
        is_mask, ours, theirs = (
            type(theirs) is tv_tensors.Mask,
            np.asarray(ours),
            np.asarray(theirs),
        )
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        is_image = ours.ndim > 2 and 3 in ours.shape and min(ours.shape[-3:-1]) > 2 and not is_mask
        tolerance = level if is_image and ours.dtype != np.int64 else 1e-4
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, tolerance)
    else:
        assert ours == theirs


def assert_gives_the_same(loader, kept="", level=1.01 / 255):
    pipeline = converted(loader, kept)
    assert_alike(first_batch(pipeline), next(iter(loader)), level)
    return pipeline


# Random transforms are made certain, since ppa draws in its own way.
CERTAIN = [
    v2.RandomHorizontalFlip(1),
    v2.Pad((3, 0, 1, 2), fill=FILL),
    v2.RandomResizedCrop((41, 37), scale=(9, 9), ratio=(0.9, 0.9)),
    v2.RandomVerticalFlip(1),
]


@pytest.mark.parametrize(
    "resize",
    [
        v2.Resize(23),
        v2.RandomResize(61, 62),
        v2.RandomShortestSize(45, max_size=52),
        v2.ScaleJitter((64, 32), scale_range=(1.013, 1.013)),
    ],
    ids=lambda it: type(it).__name__,
)
def test_an_image_and_its_mask_are_batched_as_by_torch(resize):
    ending = [v2.ToDtype(DTYPES, scale=True), v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    steps = [resize, v2.Pad(2, fill=FILL), v2.CenterCrop((40, 50)), v2.ToImage(), *ending]
    assert_gives_the_same(DataLoader(Scenes(segmented, steps), 12), level=1.01 / 255 / min(STD))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("XYXY", torch.float32), slow("XYWH", torch.int64), slow("CXCYWH", torch.float64)],
)
def test_a_target_keeps_its_classes_formats_and_canvas(form, dtype):
    steps = [*CERTAIN, v2.RandomInvert(1), v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes(8)]
    dataset = Scenes(detected, steps + FLOATS, form=form, dtype=dtype)
    assert_gives_the_same(listed(dataset))
    assert 0 < sum(len(dataset[it][1]["labels"]) for it in range(12)) < 18


def test_a_dict_with_two_masks_is_batched_as_by_torch():
    assert_gives_the_same(DataLoader(Scenes(in_one_dict, CERTAIN + FLOATS), 12))


def test_pixels_come_back_in_the_datasets_own_class():
    assert_gives_the_same(listed(Scenes(segmented, CERTAIN)), level=1)


def pad_if_smaller(image, mask):
    padding = [0, 0, *(max(0, 44 - side) for side in image.size)]
    return v2.functional.pad(image, padding), v2.functional.pad(mask, padding, 255)


def test_other_transforms_stay_in_the_middle_and_every_split_gives_the_same():
    steps = [v2.Resize(33), pad_if_smaller, v2.CenterCrop(44), v2.RandomRotation((30, 30))]
    loader = DataLoader(Scenes(segmented, [*steps, v2.RandomHorizontalFlip(1), *FLOATS]), 12)
    pipeline = assert_gives_the_same(loader, "pad_if_smaller, random_rotation")
    for split in ("packed", "pixels", "resize", "center_crop"):
        store = stored(pipeline, split)
        assert_identical(first_batch(pipeline, store), first_batch(pipeline))


def without_points(transform, index):
    def call(image, target):
        del target["points"]
        return transform(image, target)

    return detected(call, 4 * index + 3)


@pytest.mark.slow
def test_the_detection_tutorials_transforms_keep_what_has_no_op():
    steps = [
        v2.ToImage(),
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(FILL),
        v2.RandomIoUCrop(),
    ]
    steps += [v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), FLOATS[1]]
    kept = "to_image, random_photometric_distort, random_zoom_out, random_io_ucrop"
    for image, target in first_batch(converted(listed(Scenes(without_points, steps)), kept)):
        assert target["boxes"].canvas_size == image.shape[1:] == target["masks"].shape[1:]
        assert len(target["boxes"]) == len(target["labels"]) == len(target["masks"])


def painted(transform, index):
    """One white object on black."""
    image = torch.zeros((3, 40, 50), dtype=torch.uint8)
    image[:, 10:26, 8:30] = 255
    boxes = tv_tensors.BoundingBoxes([[8.0, 10, 30, 26]], format="XYXY", canvas_size=(40, 50))
    return transform(tv_tensors.Image(image), {"boxes": boxes, "mask": tv_tensors.Mask(image[0])})


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomResize(30, 34), v2.RandomCrop((36, 30), pad_if_needed=True, fill=0)],
        slow([v2.ScaleJitter((60, 40), (0.5, 2)), v2.RandomHorizontalFlip()]),
        slow([v2.RandomShortestSize((30, 50, 70), 80), v2.RandomCrop(30, padding=(1, 9, 4, 2))]),
        slow([v2.RandomResizedCrop(40, scale=(0.3, 1))]),
    ],
    ids=lambda it: type(it[0]).__name__,
)
def test_random_geometry_has_the_same_distribution_and_keeps_all_in_line(steps):
    def numbers(items):
        rows = [[*it["boxes"][0].tolist(), *it["mask"].shape, it["mask"].sum()] for _, it in items]
        return np.round(np.array(rows, float), 2).T

    loader = listed(Scenes(painted, steps + FLOATS, count=500))
    torch.manual_seed(0)
    ours, theirs = first_batch(converted(loader)), next(iter(loader))
    for mine, wanted in zip(numbers(ours), numbers(theirs), strict=True):
        assert scipy.stats.ks_2samp(mine, wanted, method="asymp").pvalue > 1e-4
    for image, target in ours:
        left, top, right, bottom = target["boxes"][0].round().int().tolist()
        inside = slice(top + 2, max(bottom - 2, 0)), slice(left + 2, max(right - 2, 0))
        assert (image[0][inside] > 0.5).all()
        assert target["mask"][inside].all()
        assert target["mask"].count_nonzero() <= (right - left + 1) * (bottom - top + 1)


@pytest.mark.parametrize("fault", ["masks", "boxes", "fill"])
def test_a_swap_that_moves_masks_or_boxes_otherwise_is_found_out(monkeypatch, fault):
    def wrong_masks(masks, windows, fill, nearest):
        options = (fill, "centre") if fault == "masks" else (0, nearest)
        return targets.moved_masks(masks, windows, *options)

    def wrong_crop(boxes, top, left, *size):
        return v2.functional.crop(boxes, top + 1, left, *size)

    if fault == "boxes":
        functions = SimpleNamespace(**vars(v2.functional) | {"crop": wrong_crop})
        monkeypatch.setattr(torchvision_targets, "functional", functions)
    else:
        monkeypatch.setattr(torchvision_targets, "moved_masks", wrong_masks)
    loader = listed(
        Scenes(
            detected, [v2.RandomCrop(60, pad_if_needed=True, fill=FILL), v2.RandomResizedCrop(25)]
        )
    )
    pipeline = ppa.from_torch(loader, quiet=True)
    assert "gave other masks, boxes or labels" in pipeline.origin.summary
    assert not pipeline.origin.swapped


def test_a_label_that_goes_through_the_transforms_can_still_be_mixed():
    def labelled(transform, index):
        return transform(Image.fromarray(scene(index)[0]), index % 3)

    mix = v2.MixUp(num_classes=3)
    dataset = Scenes(labelled, [v2.RandomResizedCrop(16), *FLOATS])
    loader = DataLoader(dataset, 12, collate_fn=lambda items: mix(*default_collate(items)))
    pipeline = converted(loader)
    assert pipeline.batch_stages
    torch.testing.assert_close(first_batch(pipeline)[1].sum(0), torch.full((3,), 4.0))


@pytest.mark.slow
def test_threads_and_spawned_workers_give_the_same():
    steps = [v2.RandomResizedCrop(30), v2.SanitizeBoundingBoxes(), *FLOATS]
    pipeline = converted(listed(Scenes(detected, steps)))
    store = stored(pipeline, "pixels")
    for options in ({"executor": "threads"}, {"executor": "processes", "start_method": "spawn"}):
        batch = next(iter(ppa.Loader(pipeline, store, workers=1, **options)))
        assert_identical(batch, first_batch(pipeline))


def one_is_grey(transform, index):
    image, _, _, classes = scene(index)
    image = Image.fromarray(image).convert("L" if index == 1 else "RGB")
    return transform(image, tv_tensors.Mask(classes))


def test_an_unusual_image_is_neither_skipped_nor_changed():
    loader = listed(Scenes(one_is_grey, [v2.RandomHorizontalFlip(1), *FLOATS], count=200))
    pipeline = converted(loader)
    with pytest.warns(UserWarning, match="an image that is not rgb"):
        ours = next(iter(ppa.Loader(pipeline, workers=0, on_error="skip")))
    assert_identical(ours, next(iter(loader)))
    with pytest.raises(ppa.InputError, match="Pass swap=False"):
        ppa.build(pipeline, "store", split="pixels", on_error="skip", quiet=True)


def upright(image, mask):
    return ImageOps.exif_transpose(image), mask


def test_nothing_is_swapped_ahead_of_a_transform_that_reads_exif_tags():
    loader = listed(Scenes(segmented, [v2.RandomHorizontalFlip(1), upright, *FLOATS]))
    assert not ppa.from_torch(loader, quiet=True).origin.swapped


def test_a_store_is_stale_once_a_stored_masks_fill_changes():
    def padded(fill):
        steps = [v2.Pad(2, fill={tv_tensors.Mask: fill, "others": 0}), *FLOATS]
        return converted(listed(Scenes(segmented, steps)))

    store = stored(padded(255), "pad")
    assert first_batch(padded(255), store)[0][1][0, 0] == 255
    with pytest.raises(ppa.Error, match="stale"):
        first_batch(padded(254), store)


@pytest.fixture
def coco(tmp_path):
    """The last but one of 40 images has no object, which no probe reads."""
    images, objects = [], []
    for number in range(40):
        image, boxes, _, _ = scene(4 * number + 2)
        Image.fromarray(image).save(tmp_path / f"{number}.jpg")
        height, width, _ = image.shape
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "height": height, "width": width}
        )
        for x, y, right, bottom in boxes.tolist() if number != 38 else ():
            shape = {"bbox": [x, y, right - x, bottom - y], "iscrowd": 0}
            shape["segmentation"] = [[x, y, right, y, x, bottom]]
            objects.append({"id": len(objects), "image_id": number, "category_id": 3, **shape})
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": objects}))
    return tmp_path, tmp_path / "instances.json"


def wrapped_coco(folder, annotations, steps):
    dataset = datasets.CocoDetection(folder, annotations, transforms=v2.Compose(steps))
    keys = ("boxes", "labels", "masks", "image_id")
    return listed(datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=keys))


def test_wrapped_coco_with_an_image_that_has_no_object(coco):
    pipeline = assert_gives_the_same(wrapped_coco(*coco, [v2.ToImage(), *CERTAIN, FLOATS[1]]))
    items = first_batch(pipeline, stored(pipeline, "pixels"))
    assert_identical(items, first_batch(pipeline))
    assert items[38][1] == {"image_id": 38}


@pytest.mark.slow
def test_wrapped_coco_on_real_photographs():
    steps = [v2.ToImage(), v2.RandomShortestSize(333, 450), v2.RandomHorizontalFlip(1), FLOATS[1]]
    assert_gives_the_same(
        wrapped_coco(real("coco") / "images", real("coco") / "instances.json", steps)
    )


def test_wrapped_voc(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / folder).mkdir(parents=True)
    for number in range(6):
        image, _, _, classes = scene(number)
        Image.fromarray(image).save(root / "JPEGImages" / f"{number}.jpg")
        Image.fromarray(classes).convert("P").save(root / "SegmentationClass" / f"{number}.png")
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join("012345"))
    steps = v2.Compose([*CERTAIN, v2.ToImage(), v2.ToDtype(DTYPES, scale=True)])
    dataset = datasets.VOCSegmentation(tmp_path, transforms=steps)
    loader = DataLoader(datasets.wrap_dataset_for_transforms_v2(dataset), 6)
    pipeline = assert_gives_the_same(loader)
    assert not pipeline.runs_users_code([it.name for it in pipeline.stages].index("pixels") + 1)
    store = stored(pipeline, "pixels")
    assert_identical(first_batch(pipeline, store), first_batch(pipeline))


def keyworded(transform, index, form="pascal_voc", as_lists=False):
    image, boxes, _, classes = scene(index)
    size = np.tile(image.shape[1::-1], 2)
    boxes = np.minimum(boxes, size - 1).astype(np.float32)
    points, (corners, ends) = boxes[:, 2:].copy(), np.hsplit(boxes, 2)
    boxes = {
        "pascal_voc": boxes,
        "coco": np.hstack([corners, ends - corners]),
        "yolo": np.hstack([(corners + ends) / 2, ends - corners]) / size,
    }[form]
    given = {"mask": classes, "bboxes": boxes, "names": list("abc"[: len(boxes)])}
    given |= {"masks": [classes, classes // 2], "keypoints": points}
    if as_lists:
        given |= {"bboxes": boxes.tolist(), "keypoints": points.tolist()}
    made = transform(image=image, **given)
    return made["image"], {name: made[name] for name in given}


def composed(steps, form="pascal_voc", **limits):
    boxes = album.BboxParams(form, label_fields=["names"], **limits)
    return album.Compose(copy.deepcopy(steps), boxes, album.KeypointParams("xy"))


ALBUMENTATIONS = [
    album.HorizontalFlip(1),
    album.Pad((3, 0, 1, 2), fill=9, fill_mask=255),
    album.RandomResizedCrop((41, 37), scale=(1, 1), ratio=(0.4, 0.4)),
    album.CenterCrop(30, 30),
    album.VerticalFlip(1),
    album.InvertImg(1),
    album.Resize(33, 47),
    album.Normalize(MEAN, STD),
    ToTensorV2(),
]


@pytest.mark.parametrize(
    ("form", "as_lists", "limits"),
    [
        ("pascal_voc", False, {"min_visibility": 0.4}),
        slow("coco", True, {"min_area": 40}),
        slow("yolo", False, {"min_area": 40, "check_each_transform": False}),
    ],
)
def test_albumentations_with_masks_boxes_and_keypoints(form, as_lists, limits):
    transform = composed(ALBUMENTATIONS, form, **limits)
    dataset = Scenes(keyworded, transform, form=form, as_lists=as_lists)
    pipeline = assert_gives_the_same(listed(dataset), "center_crop", level=2.01 / 255 / min(STD))
    assert 0 < sum(len(dataset[it][1]["names"]) for it in range(12)) < 18
    store = stored(pipeline, "pixels")
    assert_identical(first_batch(pipeline, store), first_batch(pipeline))


def with_two_points(transform, index):
    made = transform(image=scene(index)[0], keypoints=[(3, 4), (25, 26)])
    return made["image"], made["keypoints"]


def test_a_list_of_keypoints_that_a_crop_may_shorten_is_one_value():
    transform = album.Compose([album.RandomCrop(24, 24)], keypoint_params={"format": "xy"})
    items = first_batch(converted(listed(Scenes(with_two_points, transform, count=60))))
    assert {len(points) for _, points in items} >= {0, 1}


def test_a_compose_with_boxes_is_split_even_if_nothing_in_it_is_swapped():
    loader = listed(Scenes(keyworded, composed([album.LongestMaxSize(25), album.Transpose(p=1)])))
    pipeline = ppa.from_torch(loader, quiet=True)
    assert pipeline.origin.summary == "Run as they are: longest_max_size, transpose."
    store = stored(pipeline, "longest_max_size")
    assert_identical(first_batch(pipeline, store), next(iter(loader)))


def test_albumentations_keeps_its_fingerprint_once_called_and_in_another_process():
    first, second = (Scenes(keyworded, composed([album.Transpose(p=1)] * 2)) for _ in range(2))
    second[1]
    for transform in second.transform:  # its order follows the process's hashes of strings
        transform._key2func = dict(sorted(transform._key2func.items(), reverse=True))
    assert (
        len({ppa.from_torch(listed(it), quiet=True).fingerprint() for it in (first, second)}) == 1
    )


def with_mask(transform, index):
    image, _, _, classes = scene(index)
    made = transform(image=image, mask=np.dstack([classes, classes % 2]).astype(np.float32))
    return made["image"], made["mask"]


def test_albumentations_segmentation_is_batched_as_by_torch():
    steps = [album.Resize(51, 20), album.HorizontalFlip(1), album.Normalize(), ToTensorV2(True)]
    loader = DataLoader(Scenes(with_mask, album.Compose(steps)), 12)
    assert_gives_the_same(loader, level=1.01 / 255 / min(STD))


@pytest.mark.slow
def test_albumentations_random_crops_drop_as_many_boxes():
    steps = [
        album.RandomCrop(20, 20, p=0.8),
        album.RandomResizedCrop((24, 24)),
        album.HorizontalFlip(),
    ]
    loader = listed(Scenes(keyworded, composed(steps, min_visibility=0.3), count=400))
    ours, theirs = first_batch(converted(loader)), next(iter(loader))
    for name in ("names", "keypoints"):
        counts = [[len(target[name]) for _, target in items] for items in (ours, theirs)]
        assert scipy.stats.ttest_rel(*counts).pvalue > 1e-5


@pytest.mark.parametrize(
    ("dataset", "split"),
    [
        (lambda: Scenes(detected, [v2.Resize(20), v2.RandomHorizontalFlip(1), *FLOATS]), "resize"),
        (lambda: Scenes(detected, [v2.Resize(20), *FLOATS]), "packed"),
        (lambda: Scenes(keyworded, composed([album.Resize(20, 20)])), "packed"),
    ],
)
def test_a_store_from_before_these_swaps_still_opens(dataset, split):
    earlier = convert.from_torch(listed(dataset()), True, True, None, basic_swaps=True)
    assert not earlier.origin.swapped
    store = stored(earlier, split)
    level = 1.01 if dataset().load is keyworded else 1.01 / 255
    assert_alike(
        first_batch(converted(listed(dataset())), store),
        list(map(dataset().__getitem__, range(12))),
        level,
    )


def as_format_1(store):
    path = Path(store) / "manifest.json"
    manifest = json.loads(path.read_text()) | {"version": 1}
    del manifest["checksum"]
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("swap", [True, False])
def test_a_store_of_format_1_is_refused_since_it_lost_the_classes_of_masks(swap):
    dataset = Scenes(segmented, [v2.Resize((20, 20)), *FLOATS, v2.ToPureTensor()])
    pipeline = ppa.from_torch(dataset, swap=swap, quiet=True)
    as_format_1(stored(pipeline, "packed"))
    with pytest.raises(ppa.StoreError, match=r"plain tensors.*Build it again with overwrite"):
        ppa.Loader(pipeline, "packed")
    with pytest.raises(ppa.InputError, match="plain tensors"):
        stored(pipeline, "packed")
    store = ppa.build(pipeline, "packed", split="packed", overwrite=True, quiet=True)
    assert first_batch(pipeline, store)[1].shape == (12, 20, 20)
