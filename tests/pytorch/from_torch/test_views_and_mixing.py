"""`from_torch` sees into transforms that make several views, and collate functions that mix."""

import random
from pathlib import Path

import pytest
import timm.data
import torch
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ppa
from conftest import only_batch, pixels, same, write_photos

CROP = T.Compose([T.RandomResizedCrop(16), T.RandomApply([T.ColorJitter(0.4)]), T.ToTensor()])
SMALL = T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])
FIXED = T.Compose([T.Resize((8, 8), T.InterpolationMode.BICUBIC), T.ToTensor()])


class TwoCrops:
    def __init__(self, base):
        self.base = base

    def __call__(self, image):
        return [self.base(image), self.base(image)]


class MultiCrop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.finish, self.small = v2.RandomResizedCrop(16), [T.ToTensor()], SMALL

    def forward(self, image):
        large = self.finish[0](self.large(image))
        return {"global": large, "local": [self.small(image) for _ in range(3)]}


def upside_down(image):
    return image.rotate(180)


class Pairs(Dataset):
    """It calls its transform twice."""

    def __init__(self, transform, other_at=None):
        self.transform, self.other_at = transform, other_at

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image = Image.fromarray(pixels(index, 30, 30))
        other = image.rotate(90) if index == self.other_at else image
        return self.transform(image), index, self.transform(other)


def shapes(batch):
    if isinstance(batch, dict):
        return {key: shapes(value) for key, value in batch.items()}
    return (
        type(batch)(map(shapes, batch))
        if isinstance(batch, list | tuple)
        else (batch.shape, batch.dtype)
    )


def keys(pipeline):
    return " ".join(stage.key for stage in pipeline.stages)


@pytest.mark.parametrize(
    ("transform", "stages", "split"),
    [
        (TwoCrops(CROP), "decode_image views", "decode_image"),
        (lambda image: (CROP(image), SMALL(image)), "decode_image views views", "decode_image"),
        (T.Compose([T.Resize(40), MultiCrop()]), "decode_image resize views views", "resize"),
        (
            TwoCrops(T.Compose([T.RandomCrop(9), upside_down, T.ToTensor()])),
            "decode_image views" + 2 * " random_crop python normalize",
            "decode_image",
        ),
    ],
)
def test_views_come_from_one_decode_and_are_the_same_from_a_store(photos, transform, stages, split):
    dataset = ImageFolder(photos, transform)
    pipeline = ppa.from_torch(dataset)
    assert keys(pipeline) == stages, pipeline.origin.summary
    batch = only_batch(pipeline)
    assert shapes(batch) == shapes(next(iter(DataLoader(dataset, 99))))
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split=split)), batch)
    first, second = batch[0]["local"][:2] if isinstance(batch[0], dict) else batch[0]
    assert not any(map(same, first, second))


@pytest.mark.parametrize("swap", [True, False])
def test_each_view_gets_its_own_transforms_in_its_own_place(photos, swap):
    negative = T.Compose([T.RandomInvert(1), FIXED])

    def views(image):
        later = negative(image)
        return FIXED(image), later

    dataset = ImageFolder(photos, views)
    pipeline = ppa.from_torch(dataset, swap=swap)
    assert "views" in keys(pipeline)
    torch.testing.assert_close(only_batch(pipeline), next(iter(DataLoader(dataset, 99))))


def test_a_dataset_that_calls_its_transform_twice_stores_its_image_once():
    pipeline = ppa.from_torch(Pairs(CROP))
    assert keys(pipeline) == "views", pipeline.origin.summary
    first, labels, second = batch = only_batch(pipeline)
    assert labels.tolist() == list(range(40))
    assert not any(map(same, first, second))
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="packed")), batch)


def test_an_item_whose_views_are_of_two_images_is_noticed():
    dataset = Pairs(FIXED, other_at=1)
    with pytest.warns(UserWarning, match="runs whole"):
        batch = only_batch(ppa.from_torch(dataset))
    torch.testing.assert_close(batch, next(iter(DataLoader(dataset, 99))))


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: [CROP(image), (FIXED if random.random() < 1e-9 else CROP)(image)],
        lambda image: [CROP(image)] * 2,
        lambda image: [CROP(image), CROP(image.rotate(90))],
    ],
)
def test_views_that_are_chosen_at_random_or_share_draws_run_as_they_are(photos, transform):
    assert "views" not in keys(ppa.from_torch(ImageFolder(photos, transform)))


def test_a_rare_image_that_gets_other_views_is_not_taken_for_a_usual_one():
    Image.new("RGB", (40, 999)).save(write_photos(Path("photos"), 99) / "cat" / "000b.jpg")

    def views(image):
        return [FIXED(image), FIXED(image) if image.height < 999 else FIXED(image) * 0]

    dataset = ImageFolder("photos", views)
    pipeline = ppa.from_torch(dataset)
    assert "views" in keys(pipeline)
    with pytest.warns(UserWarning, match="item 1 uses its transforms otherwise"):
        batch = only_batch(pipeline)
    torch.testing.assert_close(batch, next(iter(DataLoader(dataset, 999))))


def mixing_loader(photos, collate):
    return DataLoader(ImageFolder(photos, FIXED), 8, collate_fn=collate)


def test_a_collate_function_that_only_mixes_becomes_a_batch_stage(photos):
    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(alpha=0.2, num_classes=3)], [1, 3])
    loader = mixing_loader(photos, lambda items: mix(*default_collate(items)))
    pipeline = ppa.from_torch(loader)
    assert pipeline.batch_stages == (
        ppa.MixUp(classes=3, alpha=0.2, cutmix_alpha=1.0, switch_p=0.25),
    )
    assert shapes(list(ppa.Loader(pipeline))) == shapes(list(loader))
    assert shapes(
        next(iter(DataLoader(ppa.Dataset(pipeline), 8, collate_fn=loader.collate_fn)))
    ) == shapes(next(iter(loader)))
    assert not ppa.from_torch(loader, swap=False).batch_stages


def test_turning_timms_mixup_off_takes_effect_in_the_next_epoch(photos):
    mix = timm.data.Mixup(8.0, label_smoothing=0.3, num_classes=3)
    pipeline = ppa.from_torch(mixing_loader(photos, lambda items: mix(*default_collate(items))))
    assert pipeline.batch_stages
    loader = ppa.Loader(pipeline, shuffle=True)
    assert torch.cat([labels for _, labels in loader]).amax(1).min() < 0.7
    mix.mixup_enabled = False
    assert torch.cat([labels for _, labels in loader]).amax(1).tolist() == pytest.approx([0.8] * 24)


@pytest.mark.parametrize(
    "more", [lambda it: it * 2, lambda it: it * (1 + (random.random() < 1e-9))]
)
def test_a_collate_function_that_does_more_runs_as_it_is(photos, more):
    mix = v2.MixUp(num_classes=3)

    def collate(items):
        images, labels = mix(*default_collate(items))
        return more(images), labels

    assert not ppa.from_torch(mixing_loader(photos, collate)).batch_stages


def test_a_batch_is_mixed_after_a_users_last_transform(photos):
    mix, dataset = v2.CutMix(num_classes=3), ImageFolder(photos, T.Compose([FIXED, torch.neg]))
    loader = DataLoader(dataset, 8, collate_fn=lambda items: mix(*default_collate(items)))
    assert (pipeline := ppa.from_torch(loader)).batch_stages
    assert shapes(list(ppa.Loader(pipeline))) == shapes(list(loader))


class MixesAtFirst:
    def __init__(self):
        self.mix, self.calls = v2.MixUp(num_classes=3), 0

    def __call__(self, items):
        self.calls += 1
        return self.mix(*default_collate(items)) if self.calls < 400 else default_collate(items)


MIX = v2.MixUp(num_classes=3)


@pytest.mark.parametrize(
    "collate",
    [
        MixesAtFirst(),
        lambda items: MIX(*default_collate(items[: len(items) // 2 * 2])),
        lambda items: MIX(*default_collate(items[:20])),
    ],
)
def test_a_collate_function_that_counts_or_trims_runs_as_it_is(photos, collate):
    assert not ppa.from_torch(
        DataLoader(ImageFolder(photos, FIXED), 24, collate_fn=collate)
    ).batch_stages


class Tagged(Dataset):
    """Only its second image, which `from_torch` does not try, has an EXIF rotation."""

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 40

    def __getitem__(self, index):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 3 if index == 1 else 1
        image = Image.fromarray(pixels(index, 30, 30))
        image.info = {"exif": exif.tobytes(), "dpi": (index, index)}
        return self.transform(image), 0


def test_a_users_transform_after_a_swapped_one_still_finds_the_images_metadata():
    def upright(image):
        return ImageOps.exif_transpose(image).rotate(image.info["dpi"][0])

    tagged = T.Compose([T.CenterCrop(20), upright, T.ToTensor()])
    dataset = Tagged(lambda image: [FIXED(image), tagged(image)])
    pipeline = ppa.from_torch(dataset)
    assert "CenterCrop" in pipeline.origin.swapped
    torch.testing.assert_close(only_batch(pipeline), next(iter(DataLoader(dataset, 99))))
