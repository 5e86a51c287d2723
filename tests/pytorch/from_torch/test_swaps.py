"""Each library's transforms become ppa's ops, with the originals' values and distributions."""

import random

import albumentations as album
import numpy as np
import pytest
import scipy.stats
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from timm.data.random_erasing import RandomErasing
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ppa
from conftest import only_batch, same
from pictures import distance, picture
from ppa.pipeline.python import Python
from ppa.pytorch.from_torch import libraries
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded

COUNT = 1200
BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC
IMAGE = (
    np.array(Image.fromarray(picture(1, 4, 5)).resize((40, 30), Image.Resampling.BICUBIC)) // 8 * 7
)


class Repeated(Dataset):
    def __init__(self, image, transform, count=COUNT):
        self.image, self.transform, self.count = image, transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if isinstance(self.image, np.ndarray):
            return self.transform(image=self.image)["image"], 0
        return self.transform(self.image), 0


def own_stages(pipeline):
    return [stage.name for stage in pipeline.stages if isinstance(stage, Python)]


def summaries(images):
    """Numbers that a shift, a turn or another colour changes, coarser than a level's difference."""
    images = images.float()
    halves = [*images.chunk(2, dim=2), *images.chunk(2, dim=3)]
    parts = [it.mean((2, 3)) for it in halves] + [
        images.std((2, 3)),
        images.diff().abs().mean((2, 3)),
    ]
    return torch.cat([*parts, images[:, :, 1, 2], images[:, :, -3, -2]], dim=1).numpy()


def assert_same_distribution(dataset, level=1 / 255, adapters=()):
    pipeline = ppa.from_torch(dataset, quiet=True)
    assert own_stages(pipeline) == list(adapters), pipeline.origin.summary
    torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
    theirs = next(iter(DataLoader(dataset, COUNT)))[0]
    ours = next(iter(ppa.Loader(pipeline, batch_size=COUNT, workers=0)))[0]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for mine, wanted in zip(summaries(ours).T, summaries(theirs).T, strict=True):
        for shift, side in ((-2 * level, "less"), (2 * level, "greater")):
            assert scipy.stats.ks_2samp(mine + shift, wanted, side, "asymp").pvalue > 1e-5


def on_any_pixels(T):
    return [
        T.RandomCrop(26, padding=(1, 9, 4, 2), padding_mode="reflect"),
        T.RandomCrop((35, 20), pad_if_needed=True, fill=99),
        T.Pad((2, 5), fill=(10, 200, 30) if T is v2 else 77),
        T.Resize(12, max_size=14),
        T.ColorJitter(0.4, (0.3, 0.9), 0.8, 0.2),
        T.RandomApply([T.GaussianBlur((9, 5), (0.5, 3)), T.RandomInvert(0.3)], 0.7),
        T.RandomChoice(
            [T.RandomSolarize(100, 1), T.RandomEqualize(), T.RandomGrayscale(0.6)], [1, 2, 3]
        ),
        T.Compose([T.RandomPosterize(2), T.RandomAutocontrast(0.3), T.RandomAdjustSharpness(2)]),
    ]


def on_pil_images(T):
    return [
        T.RandomResizedCrop((20, 24), interpolation=BICUBIC),
        T.RandomRotation((-10, 50), BILINEAR, center=(5, 9), fill=200),
        T.RandomAffine(20, (0.3, 0.1), (0.7, 1.1), (0, 30, -10, 0)),
        T.RandomPerspective(0.7, 0.8, fill=(255, 0, 9)),
        T.RandAugment(3, 15, fill=99),
        T.TrivialAugmentWide(interpolation=BILINEAR),
        T.AutoAugment(T.AutoAugmentPolicy.CIFAR10),
    ]


def name_of(transform):
    return f"{'v2' if '.v2' in type(transform).__module__ else 'v1'}.{type(transform).__name__}"


@pytest.mark.parametrize(
    "transform", [it for T in (v1, v2) for it in on_any_pixels(T) + on_pil_images(T)], ids=name_of
)
def test_torchvision_on_pil_images(transform):
    assert_same_distribution(
        Repeated(Image.fromarray(IMAGE), v1.Compose([transform, v1.ToTensor()]))
    )


@pytest.mark.parametrize("transform", on_any_pixels(v2), ids=name_of)
def test_torchvision_on_a_datasets_own_tensors(transform):
    steps = v2.Compose(
        [v2.ToDtype(torch.uint8, scale=True), transform, v2.ToDtype(torch.float32, scale=True)]
    )
    assert_same_distribution(
        Repeated(torch.from_numpy(IMAGE).permute(2, 0, 1), steps), adapters=["channels_last"]
    )


@pytest.mark.parametrize("transform", [*on_pil_images(v2), v2.ColorJitter(contrast=1)], ids=name_of)
def test_what_is_further_than_a_level_on_tensors_is_not_swapped(transform):
    assert libraries.swap_for([transform], Image.new("RGB", (1, 1)))
    assert not libraries.swap_for([transform], torch.zeros(3, 1, 1, dtype=torch.uint8))


@pytest.mark.parametrize(
    "erasing",
    [
        v1.RandomErasing(0.8, value=(1, -2, 3)),
        v2.RandomErasing(0.8, (0.3, 0.9), (0.1, 2), "random"),
        RandomErasing(0.9, mode="rand", max_count=3, device="cpu"),
    ],
)
def test_erasing(erasing):
    assert_same_distribution(Repeated(Image.fromarray(IMAGE), v1.Compose([v1.ToTensor(), erasing])))


@pytest.mark.parametrize(
    "options",
    [
        {
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "interpolation": "bicubic",
            "re_prob": 0.25,
            "re_mode": "pixel",
        },
        {"auto_augment": "rand-m7-n3-p0.7-tweights", "interpolation": "random"},
        {"auto_augment": "originalr-mstd1"},
        {"auto_augment": "3a", "color_jitter": 0.3},
        {"color_jitter_prob": 0.8, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.3},
        {"is_training": False, "interpolation": "bicubic"},
    ],
)
def test_timm(options):
    transform = timm.data.create_transform(24, **{"is_training": True} | options)
    assert_same_distribution(Repeated(Image.fromarray(IMAGE), transform), level=1 / 57)


def test_a_timm_policy_that_was_edited_is_not_swapped():
    transform = timm.data.rand_augment_transform("rand-m9", {})
    assert libraries.swap_for([transform], Image.new("RGB", (1, 1)))
    transform.ops[3].prob = 1.0
    assert not libraries.swap_for([transform], Image.new("RGB", (1, 1)))


ALBUMENTATIONS = [
    album.RandomResizedCrop((20, 24), (0.3, 1)),
    album.Compose(
        [
            album.Resize(50, 21),
            album.RandomCrop(20, 9),
            album.HorizontalFlip(0.3),
            album.VerticalFlip(),
        ]
    ),
    album.Pad((1, 2, 3, 4), border_mode=4),
    album.ColorJitter(0.4, 0.4, 0.4, 0, p=0.8),
    album.RandomBrightnessContrast((0, 0.3), 0.5),
    album.OneOf(
        [album.ToGray(p=0.2), album.InvertImg(), album.Solarize((0.4, 0.4)), album.Posterize(2)],
        0.9,
    ),
    album.GaussianBlur((7, 7), (0.5, 3), p=0.9),
]


@pytest.mark.parametrize("transform", ALBUMENTATIONS, ids=lambda it: type(it).__name__)
def test_albumentations(transform):
    steps = album.Compose([transform, album.Normalize(), ToTensorV2()])
    assert_same_distribution(Repeated(IMAGE, steps), level=1 / 57)


@pytest.mark.parametrize("amount", np.linspace(0.1, 1.9, 19).tolist())
def test_albumentations_values_are_within_a_level(amount):
    fixed, plain = (amount, amount), {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
    transforms = [
        album.ColorJitter(**plain | {name: fixed}, p=1)
        for name in list(plain)[: 3 if 0.5 <= amount <= 1.5 else 2]
    ]
    transforms += [
        album.RandomBrightnessContrast((0.1, 0.1), (amount - 1,) * 2, p=1),
        album.ToGray(p=1),
    ]
    transforms += [album.GaussianBlur(size, fixed, p=1) for size in (0, (5, 5))]
    for transform in transforms:
        for image in (picture(seed, 60, 70) for seed in range(4)):
            op = libraries.swap_for([Keyworded(transform, ("image",))], image).op
            assert (
                distance(op.apply(image, np.zeros(op.draws)), transform(image=image)["image"]) <= 1
            ), op


def test_runs_between_a_users_functions_are_swapped_and_take_any_mode():
    def transparent_at_times(image):
        return image.convert("RGBA") if random.random() < 0.02 else image

    steps = [transparent_at_times, v1.Resize(20), v1.RandomRotation(30), v1.RandomCrop(16)]
    steps += [lambda image: image.convert("RGB"), v1.ColorJitter(0.5), v1.ToTensor()]
    dataset = Repeated(Image.fromarray(IMAGE), v1.Compose(steps))
    assert_same_distribution(
        dataset, adapters=["transparent_at_times", "resize", "random_rotation", "lambda"]
    )
    assert (
        "Run as they are: transparent_at_times, lambda." in ppa.from_torch(dataset).origin.summary
    )


def test_a_store_of_the_originals_output_goes_on_feeding_its_dataset(photos):
    steps = [
        v1.Resize(30, max_size=35),
        v1.Pad(9),
        v1.RandomCrop(24),
        v1.ColorJitter(0.3),
        v1.ToTensor(),
    ]
    pipeline = ppa.from_torch(ImageFolder(photos, v1.Compose(steps)))
    basic = pipeline.origin.with_basic_swaps(pipeline)
    assert (own_stages(pipeline), own_stages(basic)) == ([], ["resize", "pad", "color_jitter"])
    ppa.build(basic, "store", split="pad")
    assert same(only_batch(pipeline, "store"), only_batch(basic))
    assert ppa.build(pipeline, "store", split="pad").outcome.built == 0
    assert ppa.verify("store", pipeline).ok
    ppa.build(pipeline, "store", split="pad", overwrite=True)
    assert same(only_batch(pipeline, "store"), only_batch(pipeline))


def test_a_transform_with_a_hook_or_an_edited_list_of_ops_is_not_swapped(monkeypatch):
    image, hooked, edited = Image.new("RGB", (1, 1)), v1.RandomInvert(), v2.RandAugment()
    hooked.register_forward_hook(lambda *_: image)
    edited._AUGMENTATION_SPACE = dict(edited._AUGMENTATION_SPACE, Rotate=(lambda *_: None, False))
    monkeypatch.delitem(v2.TrivialAugmentWide._AUGMENTATION_SPACE, "Solarize")
    assert [
        libraries.swap_for([it], image) for it in (hooked, edited, v2.TrivialAugmentWide())
    ] == [None] * 3


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "to_floats", [[v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]]
)
def test_a_run_that_ends_in_floats_is_swapped_ahead_of_a_users_function(to_floats, mode):
    steps = [v1.RandomResizedCrop(16), *to_floats, v1.Normalize([0.5], [0.5]), torch.neg]
    dataset = Repeated(Image.fromarray(IMAGE).convert(mode), v1.Compose(steps))
    assert_same_distribution(dataset, level=2 / 255, adapters=["random_resized_crop", "neg"])
