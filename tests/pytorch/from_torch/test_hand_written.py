"""Datasets split as people write them: whatever they call, and whatever they do around it."""

import contextlib
import cProfile
import functools
import io
import os
import random
import runpy
import shutil
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import read_image
from torchvision.transforms import v2

import ppa
from conftest import ROOT, assert_identical, only_batch, pixels, write_photos
from ppa.building import input_table
from ppa.errors import StoreError
from ppa.pytorch.from_torch import convert

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
SIDE, COUNT = 16, 6


def sure(*more):
    """Transforms that draw, and yet always give the same, so batches can be compared exactly."""
    return T.Compose([T.CenterCrop(SIDE), T.RandomHorizontalFlip(1), *more, T.ToTensor()])


def sure_albumentations(**options):
    crop = A.Crop(2, 2, 2 + SIDE, 2 + SIDE)
    return A.Compose([crop, A.HorizontalFlip(p=1), A.Normalize(), ToTensorV2()], **options)


GLOBAL_TRANSFORM = sure()


def write_rows(folder, count=COUNT, first=0):
    rows = []
    for number in range(first, first + count):
        path = Path(folder, f"c{number % 2}", f"{number}.jpg").absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels(number, 24 + number % 3, 30))
        image.convert("L" if number == 3 else "RGB").save(path)
        image.convert("L").point(lambda level: level // 64).save(path.with_suffix(".mask"), "PNG")
        rows.append((str(path), number % 2))
    return rows


class Rows(Dataset):
    def __init__(self, rows, **held):
        self.rows = rows
        vars(self).update({"prep": sure()} | held)

    def __len__(self):
        return len(self.rows)

    def open(self, index):
        return Image.open(self.rows[index][0]).convert("RGB")

    def __getitem__(self, index):
        path, label = self.rows[index]
        return self.prep(Image.open(path).convert("RGB")), label


class InDict(Rows):
    def __getitem__(self, index):
        with open(self.rows[index][0], "rb") as file, Image.open(file) as image:
            if image.mode != "RGB":
                image = image.convert("RGB")
            inputs = {"pixels": self.by_part["train"](image)}
        return {"inputs": inputs, "y": torch.tensor([index, 2.5]), "name": f"row {index % 2}"}


class UsesGlobal(Rows):
    def __getitem__(self, index):
        return GLOBAL_TRANSFORM(self.open(index)), np.int32(index)


class InSteps(Rows):
    def __getitem__(self, index):
        image = self.open(index)
        for step in self.prep.transforms:
            image = step(image)
        return image, self.rows[index][1]


class InMethod(Rows):
    def mirror(self, image):
        box = (random.randint(0, 0), 0, SIDE, SIDE)
        return torch.from_numpy(np.array(ImageOps.mirror(image.crop(box))))

    def __getitem__(self, index):
        return self.mirror(self.open(index)), self.rows[index][1]


class DoesMore(Rows):
    def __getitem__(self, index):
        path, label = self.rows[index]
        image = Image.open(path).convert("RGB")
        width, scale = image.width, 2
        image = self.prep(image) if self.prep else image
        if label:
            scale = 3
        return {"x": (image * scale).half(), "bright": image.max() > 0.9, "width": width}


class InTry(Rows):
    def __getitem__(self, index):
        try:
            return self.prep(self.open(index)).double(), self.rows[index][1]
        except OSError:
            return self[(index + 1) % len(self)]


class LongMask(Rows):
    def __getitem__(self, index):
        path = self.rows[index][0]
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        mask = np.array(Image.open(path.replace(".jpg", ".mask")))
        if self.aug is not None:
            out = self.aug(image=image, mask=mask)
            image, mask = out["image"], out["mask"]
        return image, mask.long()


class LongV2Mask(Rows):
    def __getitem__(self, index):
        mask = tv_tensors.Mask(Image.open(self.rows[index][0].replace(".jpg", ".mask")))
        image, mask = self.both(self.open(index), mask)
        return {"image": image, "mask": mask.squeeze(0).long() * 200}


class Boxes(Rows):
    def __getitem__(self, index):
        boxes = [[3, 3, 9 + n, 12] for n in range(index % 3)]
        out = self.aug(image=np.array(self.open(index)), bboxes=boxes, names=[1] * len(boxes))
        padded = torch.zeros(2, 4)
        if len(out["bboxes"]):
            padded[: len(out["bboxes"])] = torch.tensor(out["bboxes"])
        return out["image"], padded


class FromTensor(Rows):
    def __getitem__(self, index):
        return self.on_tensor(read_image(self.rows[index][0], "RGB")), self.rows[index][1]


class FromBytes(Rows):
    def __getitem__(self, index):
        return self.prep(Image.open(io.BytesIO(self.files[index])).convert("RGB")), index


class TwoViews(Rows):
    def __getitem__(self, index):
        image = self.first(self.open(index))
        return self.weak(image), self.strong(image), self.rows[index][1]


class StackedViews(Rows):
    def __getitem__(self, index):
        image = self.open(index)
        views = [self.prep(image) for _ in range(3)]
        return torch.stack(views), self.rows[index][1]


class UnpackedViews(Rows):
    def __getitem__(self, index):
        query, key = self.two(self.open(index))
        return query, key


class AlbumentationsViews(Rows):
    def __getitem__(self, index):
        image = np.asarray(self.open(index))
        return self.aug(image=image)["image"], self.aug(image=image)["image"]


class Pairs(Rows):
    def __getitem__(self, index):
        return self.prep(self.open(index)), self.prep(self.open(index - 1)), index


class WithOptions(Rows):
    def __getitem__(self, index):
        return self.cut(self.open(index), SIDE, flips=index % 2)["pixels"][0], index


class Wrapper(Dataset):
    def __init__(self, inner, read):
        self.inner, self.read = inner, read

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.read(self.inner, index)


def read_twice(inner, index):
    return {"views": [inner[index][0], inner[index][0]]}


def read_and_scale(inner, index):
    image, label = inner[index]
    return image * 2 - 1, label + 10


def twice(transform, image):
    return transform(image), transform(image)


def cut(image, side, flips):
    image = image.crop((random.randint(0, 0), 0, side, side))
    return {"pixels": [T.ToTensor()(ImageOps.mirror(image) if flips else image)]}


def v2_transforms(*first):
    last = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    return v2.Compose([*first, v2.CenterCrop(SIDE), v2.RandomHorizontalFlip(1), last])


def folder_of(rows):
    return ImageFolder(Path(rows[0][0]).parents[1], sure())


FILES, BYTES, PIXELS = "files", "bytes", "pixels"
BOXES = {"bbox_params": A.BboxParams("pascal_voc", ["names"])}
CASES = {
    "any name": (Rows, FILES, False),
    "a dict around it": (lambda it: InDict(it, by_part={"train": sure()}), FILES, False),
    "a global": (UsesGlobal, FILES, False),
    "one by one": (InSteps, FILES, False),
    "a method": (InMethod, FILES, False),
    "more to the result": (DoesMore, BYTES, True),
    "in a try": (InTry, BYTES, True),
    "a long mask": (lambda it: LongMask(it, aug=sure_albumentations()), FILES, True),
    "a long v2 mask": (lambda it: LongV2Mask(it, both=v2_transforms(v2.ToImage())), BYTES, True),
    "boxes": (lambda it: Boxes(it, aug=sure_albumentations(**BOXES)), FILES, True),
    "read_image": (lambda it: FromTensor(it, on_tensor=v2_transforms(v2.ToImage())), FILES, False),
    "bytes": (lambda it: FromBytes(it, files=[Path(p).read_bytes() for p, _ in it]), BYTES, False),
    "two views": (
        lambda it: TwoViews(it, first=T.Resize(20), weak=sure(), strong=sure(T.RandomInvert(1))),
        FILES,
        False,
    ),
    "stacked views": (StackedViews, FILES, True),
    "unpacked views": (
        lambda it: UnpackedViews(it, two=functools.partial(twice, sure())),
        FILES,
        False,
    ),
    "albumentations' views": (
        lambda it: AlbumentationsViews(it, aug=sure_albumentations()),
        FILES,
        False,
    ),
    "pairs": (Pairs, FILES, False),
    "options": (lambda it: WithOptions(it, cut=cut), PIXELS, True),
    "a wrapper's views": (lambda it: Wrapper(folder_of(it), read_twice), FILES, False),
    "a wrapper that does more": (
        lambda it: Wrapper(Subset(folder_of(it), [4, 0, 2]), read_and_scale),
        FILES,
        True,
    ),
    "joined": (lambda it: ConcatDataset([Rows(it[:2]), Subset(Rows(it), [5, 4, 4])]), FILES, False),
}


def assert_close(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)
    elif isinstance(theirs, dict | list):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_close(ours[key], theirs[key])
    else:
        assert ours == theirs


def split_names(pipeline):
    return [stage.name for stage in pipeline.stages]


@pytest.mark.parametrize("case", CASES)
def test_a_dataset_splits_and_its_store_gives_the_dataloaders_batches(case):
    make, stored, does_more = CASES[case]
    dataset = make(rows := write_rows("photos"))
    pipeline, theirs = ppa.from_torch(dataset), next(iter(DataLoader(dataset, 99)))
    assert pipeline.stages, pipeline.origin.summary
    assert (split_names(pipeline)[-1] == "after_transform") == does_more
    assert (pipeline.source.key == "dataset_files") == (stored == FILES)
    online = only_batch(pipeline)
    assert_close(online, theirs)

    store = ppa.build(pipeline, "store", split="packed", workers=1)
    files = {Path(path).read_bytes() for path, _ in rows}
    value = store[0][pipeline.source.field]
    assert (isinstance(value, bytes) and value in files) == (stored != PIXELS)
    shutil.rmtree("photos")
    assert_identical(only_batch(pipeline, store), online)


def usual_recipe():
    crop = T.RandomResizedCrop(SIDE)
    return T.Compose([T.Resize(20), crop, T.RandomHorizontalFlip(), T.ToTensor()])


def test_it_gets_the_stages_and_the_samples_of_an_image_folder():
    write_rows("photos")
    folder = ImageFolder("photos", usual_recipe())
    ours, theirs = (
        ppa.from_torch(Rows(folder.samples, prep=folder.transform)),
        ppa.from_torch(folder),
    )
    assert ours.stages == theirs.stages
    assert not ours.runs_users_code()
    assert_identical(only_batch(ours), only_batch(theirs))


@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_new_or_changed_row_is_built_again(is_large, monkeypatch):
    monkeypatch.setattr(input_table, "LARGE_SOURCE_SAMPLES", 2 if is_large else 99)
    rows, (new,) = write_rows("photos"), write_rows("photos", 1, first=7)

    def built(rows):
        pipeline = ppa.from_torch(Rows(rows, prep=usual_recipe()))
        if os.path.exists("store"):
            with pytest.raises(StoreError, match="is stale"):
                ppa.Loader(pipeline, "store")
        store = ppa.build(pipeline, "store", split="resize", workers=1)
        assert_identical(only_batch(pipeline, store), only_batch(pipeline))
        assert only_batch(pipeline, store)[1].tolist() == [label for _, label in rows]
        return store.outcome.built

    assert built(rows) == COUNT
    assert built(rows := [*rows[:2], new, *rows[2:]]) == 1
    assert built([(rows[0][0], 5), *rows[1:]]) == 0


def test_the_online_transforms_and_the_folder_may_change():
    rows = write_rows("photos")
    ppa.build(ppa.from_torch(Rows(rows, prep=usual_recipe())), "store", split="resize", workers=1)
    os.rename("photos", "moved")
    rows = [(path.replace("/photos/", "/moved/"), label) for path, label in rows]
    other = T.Compose([T.Resize(20), T.RandomCrop(8), T.ToTensor()])
    pipeline = ppa.from_torch(Rows(rows, prep=other))
    assert_identical(only_batch(pipeline, "store"), only_batch(pipeline))


def test_without_its_files_a_store_of_other_labels_is_not_taken_in_silence():
    rows = write_rows("photos")
    ppa.build(ppa.from_torch(Rows(rows)), "store", split="packed", workers=1)
    relabelled = ppa.from_torch(Rows([(path, 1) for path, _ in rows]))
    shutil.rmtree("photos")
    with pytest.warns(UserWarning, match="the dataset holds other values"):
        ppa.Loader(relabelled, "store")


class GivesBlanks(Rows):
    def __getitem__(self, index):
        image = cv2.imread(self.rows[index][0])
        if image is None:
            image = np.zeros((24, 30, 3), np.uint8)
        return self.aug(image=image)["image"]


@pytest.mark.parametrize("kind", [InTry, GivesBlanks])
def test_a_datasets_own_way_with_a_damaged_file_is_kept(kind):
    rows = write_rows("photos", 40)
    Path(rows[1][0]).write_bytes(Path(rows[1][0]).read_bytes()[: 300 if kind is InTry else 1])
    dataset = kind(rows, aug=sure_albumentations())
    pipeline = ppa.from_torch(dataset)
    store = ppa.build(pipeline, "store", split="packed", workers=1)
    assert_close(only_batch(pipeline, store), next(iter(DataLoader(dataset, 99))))


class Caches(Rows):
    def __getitem__(self, index):
        return self.prep(self.cached(self.rows[index][0]))


class LooksAtPixels(Rows):
    def __getitem__(self, index):
        image = self.open(index)
        return self.prep(image), image.getpixel((0, 0))[0]


class ConvertsOnlyPalettes(Rows):
    def __getitem__(self, index):
        image = Image.open(self.rows[index * 2 % COUNT][0])
        return self.prep(image.convert("RGB") if image.mode == "P" else image)


@pytest.mark.parametrize("kind", [Caches, LooksAtPixels, ConvertsOnlyPalettes])
def test_a_dataset_that_needs_its_pixels_decodes_them_itself(kind):
    cached = functools.lru_cache(2)(lambda path: Image.open(path).convert("RGB"))
    dataset = kind(write_rows("photos"), cached=cached)
    pipeline = ppa.from_torch(dataset)
    assert pipeline.stages
    assert "decode_image" not in split_names(pipeline)
    assert_close(only_batch(pipeline, workers=0), next(iter(DataLoader(dataset, 99))))


class RetriesForEver(Rows):
    def __getitem__(self, index):
        while True:
            with contextlib.suppress(BaseException):
                return self.transform(self.open(index)).double()


class SeedsBoth(Rows):
    def __getitem__(self, index):
        seed, image = random.getrandbits(30), self.open(index)
        torch.manual_seed(seed)
        first = self.prep(image)
        torch.manual_seed(seed)
        return (first - self.prep(image)).abs().max()


class CropsSome(Rows):
    def __getitem__(self, index):
        image = self.open(index)
        crops = [self.prep(image) for _ in range(2 + (index == 1))]
        return torch.stack(crops).sum(0)


@pytest.mark.filterwarnings("ignore:.*runs whole from here on")
@pytest.mark.parametrize("kind", [RetriesForEver, SeedsBoth, CropsSome])
def test_code_that_cannot_be_parted_still_gives_its_items(kind):
    prep = usual_recipe() if kind is SeedsBoth else sure()
    dataset = kind(write_rows("photos", 40), prep=prep, transform=sure())
    assert_close(only_batch(ppa.from_torch(dataset)), next(iter(DataLoader(dataset, 99))))


SCRIPT = """
class Scaled:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][0].clamp(max=5.0)
"""


def test_a_file_that_was_edited_since_it_ran_is_not_taken_for_the_code():
    Path("script.py").write_text(SCRIPT)
    dataset = runpy.run_path(os.path.abspath("script.py"))["Scaled"](Rows(write_rows("photos")))
    Path("script.py").write_text(SCRIPT.replace("5.0", "6.0"))
    assert not ppa.from_torch(dataset).stages
    Path("script.py").write_text(SCRIPT)
    assert split_names(ppa.from_torch(dataset))[-1] == "after_transform"


def test_spawned_workers_run_the_code_before_and_after():
    pipeline = ppa.from_torch(DoesMore(write_rows("photos")))
    spawned = only_batch(pipeline, workers=1, start_method="spawn")
    assert_identical(spawned, only_batch(pipeline, workers=0))


class ChoosesUnseeded(Rows):
    def __getitem__(self, index):
        return self.prep(self.open(np.random.default_rng().integers(len(self))))


def test_a_file_that_is_chosen_by_a_generator_out_of_reach_is_not_frozen():
    pipeline = ppa.from_torch(ChoosesUnseeded(write_rows("photos", 20)))
    loader = ppa.Loader(pipeline, shuffle=False)
    assert not torch.equal(*loader, *loader)


class UsesItsTables(Rows):
    def __getitem__(self, index):
        target, table = self.targets[index], self.table
        return self.prep(self.open(index)) + target + table[0]


def test_an_items_own_variables_are_stored_and_the_datasets_are_not():
    held = {"targets": list(torch.arange(COUNT)), "table": torch.ones(9)}
    dataset = UsesItsTables(write_rows("photos"), **held)
    store = ppa.build(pipeline := ppa.from_torch(dataset), "store", split="packed", workers=1)
    assert set(store[0]) == {"input", "target"}
    assert_close(only_batch(pipeline, store), next(iter(DataLoader(dataset, 99))))


@pytest.mark.parametrize(("kind", "swap"), [(Rows, False), (DoesMore, True), (InTry, True)])
def test_a_store_of_the_dataset_as_format_1_had_it_still_opens(kind, swap):
    fixed = T.Compose([T.CenterCrop(SIDE), T.ToTensor()])
    dataset = kind(write_rows("photos"), prep=fixed)
    then = convert.from_torch(dataset, swap, split=True, name=None, basic_swaps=True)
    assert not then.stages
    store = ppa.build(then, "store", split="packed", workers=1)
    ours = only_batch(ppa.from_torch(dataset, swap=swap), store)
    assert_identical(ours, next(iter(DataLoader(dataset, 99))))


class ReadsItsRowLater(Rows):
    def __getitem__(self, index):
        row = self.table.iloc[index]
        image = self.prep(Image.open(row.path).convert("RGB")).half()
        return image, torch.tensor(row["label"]), self.rows[index][0].endswith("0.jpg")


def test_what_is_looked_up_after_the_transform_is_stored_in_place_of_the_row_and_its_index():
    rows, (new,) = write_rows("photos"), write_rows("photos", 1, first=10)
    for own, count in ((rows, COUNT), ([new, *rows], 1)):
        dataset = ReadsItsRowLater(own, table=pd.DataFrame(own, columns=["path", "label"]))
        store = ppa.build(pipeline := ppa.from_torch(dataset), "store", split="packed", workers=1)
        assert store.outcome.built == count
        assert_close(only_batch(pipeline, store), next(iter(DataLoader(dataset, 99))))


def test_it_splits_alike_under_a_profiler():
    with cProfile.Profile():
        assert ppa.from_torch(Rows(write_rows("photos"))).stages


def test_the_manuals_example():
    write_photos(Path("photos"), 6)
    page = (ROOT / "docs/reference/hand-written-datasets.md").read_text()
    Path("example.py").write_text(page.split("```python\n")[1].split("```")[0])
    example = runpy.run_path(os.path.abspath("example.py"))
    assert only_batch(example["pipeline"])["pixels"].dtype == torch.float16
