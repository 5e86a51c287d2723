"""`from_torch` splits datasets at their transforms, and swaps those for ppa's ops."""

import json
import random

import albumentations
import numpy as np
import pytest
import scipy.stats
import torch
from albumentations.pytorch import ToTensorV2
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder, VisionDataset
from torchvision.transforms import v2

import ppa
from conftest import only_batch, pixels, run_ppa, same, write_photos

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
LEVEL = 1.001 / 255 / min(STD)
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
USUAL = v1.Compose([v1.Resize(40), v1.CenterCrop(32), *FINISH])


def theirs(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=1000, **options)))


def kinds(pipeline):
    return [stage.name if stage.key == "python" else stage.key.upper() for stage in pipeline.stages]


def assert_agrees(dataset, pipeline, tolerance=LEVEL):
    ours, expected = only_batch(pipeline), theirs(dataset)
    assert type(ours) is type(expected)
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("transforms", "stages"),
    [
        ([USUAL], "RESIZE CENTER_CROP NORMALIZE"),
        (
            [v1.Resize((30, 20), v1.InterpolationMode.BICUBIC), v1.Grayscale(), v1.ToTensor()],
            "RESIZE GRAYSCALE NORMALIZE",
        ),
        (
            [
                v2.ToImage(),
                v2.Resize((20, 20)),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ],
            "RESIZE NORMALIZE",
        ),
        (
            [v1.Resize(30, max_size=35), v1.Pad(2), v1.CenterCrop(24), *FINISH],
            "RESIZE PAD CENTER_CROP NORMALIZE",
        ),
        (
            [v1.CenterCrop(9), lambda image: image.rotate(90), *FINISH],
            "CENTER_CROP lambda NORMALIZE",
        ),
        (
            [*FINISH, v1.CenterCrop(9), v1.Lambda(lambda x: x.double())],
            "NORMALIZE CENTER_CROP lambda",
        ),
        ([v1.CenterCrop(9), v1.PILToTensor()], "CENTER_CROP original_type"),
        ([v1.ToTensor(), v1.Resize((9, 9))], "NORMALIZE resize"),
    ],
)
def test_an_image_folder_gives_its_own_batches_swapped_or_not(photos, transforms, stages):
    dataset = ImageFolder(photos, v1.Compose(transforms))
    pipeline = ppa.from_torch(dataset)
    assert kinds(pipeline) == ["DECODE_IMAGE", *stages.split()]
    assert_agrees(dataset, pipeline)
    assert_agrees(dataset, ppa.from_torch(dataset, swap=False), tolerance=0)


@pytest.mark.parametrize("swap", [True, False])
def test_every_split_of_a_compose_gives_the_same_bits(photos, swap):
    steps = [
        v1.Resize(40),
        v1.ToTensor(),
        v1.RandomCrop(32),
        v1.ColorJitter(0.5),
        v1.RandomErasing(),
    ]
    pipeline = ppa.from_torch(ImageFolder(photos, v1.Compose(steps)), swap=swap)
    eligible = [stage.stage for stage in ppa.check(pipeline).stages[1:] if stage.eligible]
    assert eligible == ["decode_image", "resize", "normalize" if swap else "to_tensor"]
    for split in eligible:
        assert same(
            only_batch(pipeline, ppa.build(pipeline, split, split=split)), only_batch(pipeline)
        )


def test_what_differs_from_ours_is_not_swapped_and_the_user_is_told(photos, capsys):
    class Mine(v1.Resize):
        pass

    steps = [
        v1.RandomHorizontalFlip(),
        v1.Resize(20, v1.InterpolationMode.HAMMING),
        v1.RandomOrder([v1.RandomInvert(), v1.RandomEqualize()]),
        Mine(5),
    ]
    assert ppa.from_torch(ImageFolder(photos, v1.Compose(steps))).origin.swapped == (
        "RandomHorizontalFlip",
    )
    assert "Run as they are: resize, random_order, mine." in capsys.readouterr().err


def test_swapped_augmentation_has_the_originals_distribution(tmp_path):
    (tmp_path / "a/a").mkdir(parents=True)
    Image.fromarray(np.indices((50, 60, 3))[:2].sum(0, np.uint8) * 2).save("a/a/ramp.png")
    steps = [
        v1.RandomResizedCrop(8),
        v1.RandomHorizontalFlip(0.3),
        v1.RandomCrop(8, 1),
        v1.ToTensor(),
    ]
    dataset = Subset(ImageFolder("a", v1.Compose(steps)), [0] * 1000)
    torch.manual_seed(0)
    pair = [
        images[:, 0, [0, 2, 6], [0, 1, 6]]
        for images, _ in (theirs(dataset), only_batch(ppa.from_torch(dataset)))
    ]
    assert scipy.stats.ks_2samp(*pair).pvalue.min() > 0.001


def test_subsets_and_concatenations_keep_their_order_and_share_a_store_only_if_equal(
    photos, tmp_path
):
    other = ImageFolder(write_photos(tmp_path / "more", 5), USUAL)
    dataset = Subset(
        ConcatDataset([ImageFolder(photos, USUAL), Subset(other, [4, 0])]), [25, 3, 3, -2, 9]
    )
    pipeline = ppa.from_torch(dataset)
    assert kinds(pipeline)[0] == "DECODE_IMAGE"
    assert_agrees(dataset, pipeline)
    store = ppa.build(ppa.from_torch(Subset(other, [0, 1])), "store", split="resize")
    with pytest.raises(ppa.StoreError, match=r"has 5 samples, and had 2\. Build it again\."):
        ppa.Loader(ppa.from_torch(other), store)
    with pytest.raises(ppa.StoreError, match="lists other files"):
        ppa.Loader(ppa.from_torch(other), store, verify=False)
    assert ppa.build(ppa.from_torch(other), "store", split="resize").outcome.built == 3


def test_datasets_with_different_transforms_each_keep_theirs(photos):
    inverted = v1.Compose([USUAL, torch.neg])
    dataset = ConcatDataset(
        [ImageFolder(photos, USUAL), ImageFolder(photos, inverted, lambda n: n + 5)]
    )
    assert_agrees(dataset, ppa.from_torch(dataset), tolerance=0)


class Own(torch.utils.data.Dataset):
    def __init__(self, transform, apply):
        self.transform, self.apply = transform, apply

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.apply(self.transform, pixels(index, 48, 50), index)


class Digits(VisionDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(Image.fromarray(pixels(index, 28, 28)[:, :, 0])), index


def as_dict(transform, image, index):
    return {
        "id": f"n{index}",
        "pixels": transform(Image.fromarray(image)),
        "meta": {"weight": index / 2},
    }


def in_a_loop(transforms, image, index):
    for transform in transforms:
        image = transform(image)
    return image, index


def with_mask(transform, image, _):
    done = transform(image=image, mask=(image[:, :, 0] > 99).astype(np.uint8))
    return done["image"], done["mask"]


def test_any_map_style_dataset_is_split_at_its_transform_and_keeps_its_structure():
    pipeline = ppa.from_torch(dataset := Own(USUAL, as_dict))
    assert kinds(pipeline) == ["RESIZE", "CENTER_CROP", "NORMALIZE"]
    ours, expected = (
        only_batch(pipeline, ppa.build(pipeline, "store", split="resize")),
        theirs(dataset),
    )
    assert (ours.pop("id"), dataset.transform) == (expected.pop("id"), USUAL)
    torch.testing.assert_close(ours, expected, rtol=0, atol=LEVEL)


def test_editing_an_online_transform_keeps_a_vision_datasets_store_valid():
    def fake(size, crop):
        steps = [v1.Resize(size), v1.RandomCrop(crop), v1.ToTensor()]
        return ppa.from_torch(Digits(".", transform=v1.Compose(steps)))

    store = ppa.build(fake(20, 8), "store", split="resize")
    assert only_batch(fake(20, 9), store)[0].shape == (4, 1, 9, 9)
    with pytest.raises(ppa.StoreError, match="stale"):
        ppa.Loader(fake(21, 8), store)


def test_a_list_of_callables_and_a_dataset_without_transforms():
    pipeline = ppa.from_torch(dataset := Own([np.sqrt, torch.from_numpy], in_a_loop))
    assert kinds(pipeline) == ["sqrt", "from_numpy"]
    assert_agrees(dataset, pipeline, tolerance=0)
    tensors = TensorDataset(
        torch.arange(12.0).reshape(4, 3).bfloat16(), torch.arange(4), torch.ones(4) > 0
    )
    assert_agrees(tensors, ppa.from_torch(tensors), tolerance=0)
    assert only_batch(ppa.from_torch(tensors), with_index=True)[-1].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "apply",
    [
        lambda transform, image, _: (transform(Image.fromarray(image)) * 2, 0),
        lambda transform, image, n: (
            transform(Image.fromarray(image)) if n < 3 else torch.ones(3, 32, 32),
            0,
        ),
        lambda transform, image, _: (x := transform(Image.fromarray(image)), torch.is_tensor(x)),
    ],
)
def test_a_lambda_that_does_more_with_its_transform_runs_whole(apply):
    pipeline = ppa.from_torch(dataset := Own(USUAL, apply))
    assert (kinds(pipeline), "runs whole" in pipeline.origin.summary) == ([], True)
    torch.testing.assert_close(list(only_batch(pipeline)), theirs(dataset), rtol=0, atol=0)


def test_a_rare_item_that_skips_its_transform_or_has_longer_lists_is_never_taken_silently():
    class Long(Own):
        def __len__(self):
            return 100

    skipping = Long(np.flipud, lambda transform, image, n: image if n == 1 else transform(image))
    longer = Long(np.flipud, lambda transform, image, n: (transform(image), [0] * (2 + (n == 1))))
    with pytest.warns(UserWarning, match="item 1 calls the dataset's transform 0 times"):
        assert np.array_equal(only_batch(ppa.from_torch(skipping))[1], skipping[1])
    with pytest.raises(ppa.InputError, match="other sizes"):
        only_batch(ppa.from_torch(longer))


def test_lists_that_differ_in_length_stay_whole():
    dataset = Own(None, lambda _, image, n: {"boxes": [[1, 2, 3, 4]] * (n % 3)})
    batch = only_batch(pipeline := ppa.from_torch(dataset))
    assert (batch["boxes"].shape, batch["boxes_length"][:4].tolist()) == ((10, 2, 4), [0, 1, 2, 0])
    assert ppa.Dataset(pipeline)[2] == dataset[2]


def test_transforms_of_a_whole_dict_are_split():
    def halve(sample):
        return {"image": sample["image"][::2], "points": sample["points"] / 2}

    def tensors(sample):
        return {name: torch.tensor(value) for name, value in sample.items()}

    dataset = Own(
        v1.Compose([halve, tensors]),
        lambda it, image, n: it({"image": image, "points": np.ones(2) * n}),
    )
    pipeline = ppa.from_torch(dataset)
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="halve")), theirs(dataset))


def test_a_subset_sampler_makes_a_subset(photos):
    dataset = ImageFolder(photos, USUAL)
    subset = ppa.from_torch(
        DataLoader(dataset, sampler=torch.utils.data.SubsetRandomSampler([0, 23]))
    )
    assert only_batch(subset)[1].tolist() == [0, 2]


def test_randomness_inside_a_dataset_rules_out_every_store():
    class Inline(Own):
        def __getitem__(self, index):
            return index, random.random()

    pipeline = ppa.from_torch(Inline(None, None))
    with pytest.raises(ppa.InputError, match="would freeze the source"):
        ppa.build(pipeline, "store", split="packed")


def test_albumentations_is_split_and_its_own_generator_is_found():
    steps = [albumentations.CenterCrop(30, 30), albumentations.HorizontalFlip(p=0.5), ToTensorV2()]
    pipeline = ppa.from_torch(Own(albumentations.Compose(steps), with_mask), swap=False)
    assert [(s.stage, s.eligible) for s in ppa.check(pipeline).stages[1:3]] == [
        ("center_crop", True),
        ("horizontal_flip", False),
    ]
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="center_crop"), shuffle=False)
    ((images, masks),), ((again, _),) = loader, loader
    assert torch.equal(masks.bool(), images[:, 0] > 99)
    assert same((images, masks), only_batch(pipeline, workers=1))
    assert not torch.equal(images, again)


def test_a_dataloaders_collate_function_is_kept():
    dataset = Own(
        USUAL, lambda transform, image, n: (transform(Image.fromarray(image)), list(range(n)))
    )
    pipeline = ppa.from_torch(
        DataLoader(dataset, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    )
    images, boxes = only_batch(pipeline)
    assert (type(images[0]), boxes[3]) == (torch.Tensor, [0, 1, 2])


@pytest.mark.parametrize("given", [iter([1]), torch.utils.data.ChainDataset([]), []])
def test_what_is_no_map_style_dataset_is_refused(given):
    with pytest.raises(ppa.InputError, match=r"map-style|empty"):
        ppa.from_torch(given)


SCRIPT = """
from torch.utils.data import DataLoader
from torchvision import datasets, transforms as T
print("a script may print")

def make_dataset():
    steps = [T.Resize(40), T.Lambda(lambda image: image.rotate(3)), T.RandomCrop(32), T.ToTensor()]
    return DataLoader(datasets.ImageFolder(%r, T.Compose(steps)), num_workers=1)
"""


@pytest.mark.slow
def test_a_scripts_dataset_is_profiled_beside_its_own_dataloader_with_each_executor(
    photos, tmp_path
):
    (tmp_path / "train.py").write_text(SCRIPT % str(photos))
    options = [
        "--splits",
        "resize",
        "--executors",
        "threads,processes,dataloader",
        "--cache",
        "warm",
    ]
    done = run_ppa(
        "profile", "train.py:make_dataset", "--budget", "25s", "--batch-size", 4, *options, "--json"
    )
    assert "Swapped for ppa's ops: Resize, RandomCrop, ToTensor" in done.stderr
    rows = [c for c in json.loads(done.stdout)["candidates"] if c["codec"] == "none"]
    assert [(c["split"], c["executor"], c["basis"]) for c in rows] == [
        ("original", "dataloader", "measured"),
        *(("resize", executor, "measured") for executor in ("threads", "processes", "dataloader")),
    ]
    assert rows[0]["workers"] in ppa.recommend().run.options["workers"]
    assert "`pipeline`" in ppa.recommend(confirm=True).confirmation.reason


@pytest.mark.slow
@pytest.mark.parametrize("before", [[], [v1.Resize(44)]])
@pytest.mark.parametrize(
    "turn", [ImageOps.exif_transpose, lambda it: np.array(ImageOps.exif_transpose(it))]
)
def test_a_transform_that_reads_exif_tags_still_finds_them(tmp_path, before, turn):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    write_photos(tmp_path / "photos", 40, classes=["a"])
    Image.fromarray(pixels(0, 50, 60)).save(tmp_path / "photos/a/017.jpg", exif=exif)
    steps = [*before, turn, v1.ToTensor(), v1.CenterCrop(32)]
    pipeline = ppa.from_torch(dataset := ImageFolder("photos", v1.Compose(steps)))
    assert_agrees(dataset, pipeline)
    store = ppa.build(pipeline, "store", split="decode_image")
    assert same(only_batch(pipeline, store), only_batch(pipeline))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (ImageOps.flip, "flip has changed"),
        (ImageOps.grayscale, "with another transform, where the pipeline now has grayscale"),
    ],
)
def test_a_store_of_another_transform_is_refused_in_the_users_words(photos, other, said):
    def pipeline(first):
        return ppa.from_torch(
            ImageFolder(photos, v1.Compose([first, v1.CenterCrop(8), v1.ToTensor()])), quiet=True
        )

    built = pipeline(ImageOps.mirror)
    ppa.build(built, "store", split=built.stages[1].name, quiet=True)
    with pytest.raises(ppa.StoreError, match=f"{said}.*another folder"):
        ppa.Loader(pipeline(other), "store")
