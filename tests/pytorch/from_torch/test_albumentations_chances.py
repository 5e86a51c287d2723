"""albumentations' `Compose`, `Sequential` and single transforms with `p` below 1."""

from collections import Counter

import albumentations as album
import numpy as np
import pytest
import scipy.stats
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader, Dataset

import ppa
from conftest import assert_identical
from pictures import picture
from ppa.engine.inspection import inspect_stages
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex

BOXES = {"bbox_params": album.BboxParams("pascal_voc", label_fields=["labels"], min_area=20)}


class OneScene(Dataset):
    """Every item is the same before its transform, so an outcome shows what was drawn."""

    def __init__(self, transform, targets, count=400):
        self.transform, self.targets, self.count = transform, targets, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = picture(0, 12, 16)
        given = {"mask": image[:, :, 0].copy()} if "mask" in self.targets else {}
        if "boxes" in self.targets:
            given |= {"bboxes": [[1, 2, 9, 8], [3, 3, 5, 5]], "labels": [4, 7]}
        made = self.transform(image=image, **given)
        return made["image"], *(made[name] for name in given)


def flips():
    return [album.HorizontalFlip(p=0.7), album.InvertImg(p=0.4), album.VerticalFlip(p=1)]


def outcomes(loader):
    def described(value):
        array = np.asarray(value)
        return (
            type(value),
            array.shape,
            array.dtype,
            (np.round(array.astype(float), 2) + 0).tobytes(),
        )

    return Counter(tuple(map(described, item)) for batch in loader for item in batch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


RECIPES = {
    "whole": lambda **options: album.Compose(flips(), p=0.6, **options),
    "nested": lambda **options: album.Compose(
        [album.Compose(flips(), p=0.6), album.Sequential([album.InvertImg(p=1)], p=0.3)], **options
    ),
    "twice nested": lambda **options: album.Compose(
        [album.Sequential([album.Compose(flips(), p=0.5), album.InvertImg(p=1)], p=0.7)], **options
    ),
    "single": lambda **options: album.Compose(
        [album.RandomCrop(11, 15, p=0.4), *flips()], **options
    ),
    "cropping": lambda **options: album.Compose(
        [album.Sequential([album.RandomCrop(11, 15), album.HorizontalFlip()], p=0.6)], **options
    ),
    "to tensors": lambda **options: album.Compose([*flips(), ToTensorV2()], p=0.6, **options),
}


@pytest.mark.parametrize(
    ("recipe", "targets", "is_swapped"),
    [
        ("whole", "", True),
        slow("whole", "mask", True),
        slow("whole", "mask boxes", False),
        ("nested", "mask boxes", True),
        slow("twice nested", "mask", True),
        slow("single", "mask boxes", True),
        slow("cropping", "mask", True),
        slow("cropping", "boxes", False),
        slow("to tensors", "mask", False),
    ],
)
def test_every_outcome_is_as_likely_as_in_the_original_with_or_without_a_store(
    recipe, targets, is_swapped
):
    transform = RECIPES[recipe](**BOXES if "boxes" in targets else {})
    RandomGenerators(transform).seed(0)
    loader = DataLoader(OneScene(transform, targets), 100, collate_fn=list)
    pipeline = ppa.from_torch(loader, quiet=True)
    assert bool(pipeline.origin.swapped) == is_swapped, pipeline.origin.summary
    assert pipeline.stages

    batches = list(ppa.Loader(pipeline, workers=0))
    ours, theirs = outcomes(batches), outcomes(loader)
    assert set(ours) == set(theirs)
    table = [[counts[it] for it in theirs] for counts in (ours, theirs)]
    assert len(theirs) > 3
    assert scipy.stats.chi2_contingency(table).pvalue > 1e-3

    if recipe != "whole":
        return
    inspected = inspect_stages(pipeline, SampleIndex.from_source(pipeline), reruns=False)
    store = ppa.build(inspected, "store", split="packed", quiet=True)
    assert_identical(list(ppa.Loader(pipeline, store, workers=2)), batches)
