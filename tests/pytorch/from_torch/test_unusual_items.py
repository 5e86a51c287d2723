"""A split dataset gives its own items also where one is unlike the 16 that were compared."""

from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.io import read_image

import ppa
from conftest import assert_identical, encoded, only_batch, pixels
from ppa.pytorch.from_torch import convert

pytestmark = pytest.mark.filterwarnings("ignore:.*runs whole from here on")
COUNT, RARE, SIDE = 34, 1, 24


def write_files(rare=lambda data: data, ending="jpg"):
    """Files of which one has the bytes that `rare` gives, or is missing."""
    paths = [Path(f"{number}.{ending}").absolute() for number in range(COUNT)]
    for number, path in enumerate(paths):
        data = encoded(pixels(number, SIDE, SIDE))
        if data := rare(data) if number == RARE else data:
            path.write_bytes(data)
    return list(map(str, paths))


def cut_short(data):
    return data[:-40]


class Photos(Dataset):
    def __init__(self, paths):
        self.paths, self.transform = paths, T.ToTensor()

    def __len__(self):
        return len(self.paths)

    def open(self, index):
        return Image.open(self.paths[index]).convert("RGB")

    def __getitem__(self, index):
        return self.transform(self.open(index))


def split(dataset):
    return ppa.from_torch(dataset, swap=False)


def assert_gives_its_items(dataset, pipeline, stored=True):
    store = ppa.build(pipeline, "store", split="packed", workers=1) if stored else None
    ours = only_batch(pipeline, store, workers=0)
    assert_identical(ours, next(iter(DataLoader(dataset, 99))))


class RepeatsGrey(Photos):
    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]))
        if torch.is_tensor(image) and len(image) == 1:
            image = image.repeat(3, 1, 1)
        return image


class RepeatsGreyUnderAnotherName(Photos):
    prepare = T.ToTensor()

    def __getitem__(self, index):
        image = self.prepare(Image.open(self.paths[index]))
        return image.repeat(3, 1, 1) if getattr(image, "shape", [3])[0] == 1 else image


@pytest.mark.parametrize("kind", [RepeatsGrey, RepeatsGreyUnderAnotherName])
def test_code_that_asks_what_the_result_is_runs_on_the_real_one(kind):
    dataset = kind(paths := write_files())
    Image.open(paths[RARE]).convert("L").save(paths[RARE])
    pipeline = split(dataset)
    assert pipeline.stages[-1].name == "after_transform"
    assert_gives_its_items(dataset, pipeline)


def test_a_store_of_such_code_as_format_1_had_it_still_opens():
    dataset = RepeatsGrey(write_files())
    then = convert.from_torch(dataset, False, split=True, name=None, basic_swaps=True)
    assert [stage.name for stage in then.stages] == ["to_tensor"]
    store = ppa.build(then, "store", split="packed", workers=1)
    assert_identical(only_batch(split(dataset), store), next(iter(DataLoader(dataset, 99))))


class CatchesItsOwnError(Photos):
    def __getitem__(self, index):
        image = self.transform(self.open(index))
        try:
            return self.after(image) if index == RARE else image
        except Exception:
            return image


@pytest.mark.parametrize(
    "after", [lambda it: 1 - it, lambda it: it.flip(1), lambda it: it[[2] * 3]]
)
def test_a_caught_error_of_a_token_does_not_pass_for_the_datasets_own(after):
    dataset = CatchesItsOwnError(write_files())
    dataset.after = after
    assert_gives_its_items(dataset, split(dataset), stored=False)


class BlankIfMissing(Photos):
    def open(self, index):
        try:
            return super().open(index)
        except FileNotFoundError:
            return Image.new("RGB", (SIDE, SIDE))


class BlankIfCutShort(Photos):
    def open(self, index):
        image = Image.open(self.paths[index])
        try:
            return image.convert("RGB")
        except OSError:
            return Image.new("RGB", (SIDE, SIDE))


class WithOpenCV(Photos):
    def open(self, index):
        return cv2.imread(self.paths[index])


class FlipsOne(Photos):
    def open(self, index):
        image = cv2.imread(self.paths[index])
        return cv2.flip(image, 0) if index == RARE else image


class EmptyMaskIfMissing(Photos):
    def __init__(self, paths):
        self.paths, self.transform = paths, A.Compose([A.HorizontalFlip(p=1)])
        self.masks = write_files(lambda _: None, "mask")

    def __getitem__(self, index):
        image, mask = cv2.imread(self.paths[index]), cv2.imread(self.masks[index], 0)
        if mask is None:
            mask = np.zeros((SIDE, SIDE), np.uint8)
        made = self.transform(image=image, mask=mask)
        return made["image"], made["mask"]


def joined(paths):
    return ConcatDataset([Photos(paths[2:4]), BlankIfMissing(paths)])


@pytest.mark.parametrize(
    ("make", "rare"),
    [
        (BlankIfMissing, lambda _: None),
        (joined, lambda _: None),
        (BlankIfCutShort, cut_short),
        (WithOpenCV, cut_short),
        (FlipsOne, bytes),
        (EmptyMaskIfMissing, bytes),
    ],
)
def test_a_store_has_what_the_dataset_makes_of_an_unusual_file(make, rare):
    pipeline = split(dataset := make(write_files(rare)))
    assert "decode_image" in [stage.name for stage in pipeline.stages]
    assert_gives_its_items(dataset, pipeline)


class GivesItsTensorToTorch(Photos):
    def __getitem__(self, index):
        return self.transform(self.function(read_image(self.paths[index])))


@pytest.mark.parametrize(
    "function",
    [
        lambda it: it + torch.unique(it)[0],
        tv_tensors.Image,
        lambda it: it.float() if isinstance(it, torch.Tensor) else it,
    ],
)
def test_torchs_native_code_never_takes_a_token_for_a_tensor(function):
    dataset = GivesItsTensorToTorch(write_files())
    dataset.function, dataset.transform = function, T.CenterCrop(8)
    assert_gives_its_items(dataset, split(dataset), stored=False)


class SetsAFlag(Photos):
    def __getitem__(self, index):
        self.is_rare = index == RARE
        return self.transform(self.open(index)) * (2 if self.is_rare else 1)


class LoadsOnFirstUse(Photos):
    weights = None

    def load(self):
        self.weights = self.weights or {"usual": 2}

    def __getitem__(self, index):
        self.load()
        return self.transform(self.open(index)) * (self.weights.get("usual") or 1)


class LoadsAfterItsTransform(LoadsOnFirstUse):
    def __getitem__(self, index):
        image = self.transform(self.open(index))
        self.load()
        return image * self.weights["usual"]


class HasAPrivateMethod(Photos):
    def __doubled(self, image):
        return image * 2

    def __getitem__(self, index):
        image = self.transform(self.open(index)).double()
        return self.__doubled(image) if index == RARE else image


class ChangesAnAlias(Photos):
    def __getitem__(self, index):
        boxes = torch.ones(4)
        target = same = {"boxes": boxes}
        image = self.transform(self.open(index)).double()
        if index == RARE:
            boxes *= 2
            same["boxes"] += 1
        return image, target


class ChangesAView(Photos):
    def __init__(self, paths, make):
        super().__init__(paths)
        self.make = [make]

    def __getitem__(self, index):
        boxes, corner = self.make[0](index)
        image = self.transform(self.open(index)).double()
        if index == RARE:
            corner[0][0] += 1
        return image, boxes


@pytest.mark.parametrize(
    ("make", "splits"),
    [
        (lambda _: (it := np.ones(4), [it[2:]]), False),
        (lambda _: ({"boxes": (it := torch.ones(2, 4))}, it.T), False),
        (lambda _: (torch.from_numpy(it := np.ones((2, 4))), it[::-1]), False),
        (lambda _: ({"a": (it := [1, 2])}, [it]), False),
        (lambda n: (it := np.ones((2, 4)), it[1:] if n == RARE else np.ones((1, 4))), True),
        (lambda _: ((it := np.ones((2, 4)))[:, :2], it[:, 2:]), True),
        (lambda _: ((it := np.ones((2, 2, 4)))[0], it[0]), True),
    ],
    ids=["array", "tensor", "both", "nested", "rarely", "apart", "same view"],
)
def test_a_write_after_the_transform_reaches_all_that_shares_its_memory(make, splits):
    pipeline = split(dataset := ChangesAView(write_files(), make))
    assert bool(pipeline.stages) == splits
    assert_gives_its_items(dataset, pipeline, stored=not splits)


class ChangesAViewOfItsInput(Photos):
    def __getitem__(self, index):
        whole = torch.from_numpy(np.array(self.open(index))).permute(2, 0, 1)
        top, centre = whole[:, :12], self.crop(whole)
        if index == RARE:
            centre //= 2
        return centre.clone(), top

    crop = T.CenterCrop(8)


def test_a_write_to_a_result_reaches_the_input_that_it_is_a_view_of():
    dataset = ChangesAViewOfItsInput(write_files())
    assert_gives_its_items(dataset, split(dataset))


class AsksItsBase(Photos):
    def __getitem__(self, index):
        image = self.transform(self.open(index)).double()
        return image * super().__len__() if index == RARE else image


@pytest.mark.parametrize(
    ("kind", "splits"),
    [
        (SetsAFlag, False),
        (LoadsOnFirstUse, False),
        (AsksItsBase, False),
        (LoadsAfterItsTransform, True),
        (HasAPrivateMethod, True),
        (ChangesAnAlias, True),
    ],
)
def test_the_code_after_the_transform_is_a_stage_only_if_it_can_run_by_itself(kind, splits):
    pipeline = split(kind(paths := write_files()))
    assert bool(pipeline.stages) == splits
    assert_gives_its_items(kind(paths), pipeline)


class AdjustsItsTransform(Photos):
    def __getitem__(self, index):
        self.transform.transforms[0].p = index % 2
        return super().__getitem__(index)


def test_a_transform_that_is_adjusted_for_each_item_is_not_swapped_for_one_setting():
    dataset = AdjustsItsTransform(write_files())
    dataset.transform = T.Compose([T.RandomHorizontalFlip(), T.ToTensor()])
    assert_gives_its_items(dataset, ppa.from_torch(dataset), stored=False)


class Delegates:
    def __init__(self, paths):
        self.inner = Photos(paths)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index], index


class AdoptsItsState(Photos):
    def __setstate__(self, state):
        self.__dict__ = state


@pytest.mark.parametrize("kind", [Delegates, AdoptsItsState])
def test_a_dataset_that_is_hard_to_copy_splits_and_stays_as_it_is(kind):
    dataset = kind(write_files())
    transform, pipeline = dataset.transform, split(dataset)
    assert pipeline.stages
    assert dataset.transform is transform
    assert_gives_its_items(dataset, pipeline)
