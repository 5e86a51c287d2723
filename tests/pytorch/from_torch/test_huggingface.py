"""Hugging Face's map-style datasets split at the transforms that their function calls."""

import functools
import io
from pathlib import Path

import datasets
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from transformers.trainer_utils import seed_worker

import ppa
from conftest import assert_identical, encoded, only_batch, pixels

SURE = T.Compose([T.Resize(20), T.CenterCrop(16), T.RandomHorizontalFlip(1), T.ToTensor()])


def photograph(number):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6 if number == 2 else 1
    return encoded(pixels(number, 24, 30), exif=exif)


def table(in_files=False, count=6):
    files = [{"bytes": photograph(number), "path": None} for number in range(count)]
    for number, file in enumerate(files if in_files else ()):
        (path := Path(f"{number}.jpg").absolute()).write_bytes(file["bytes"])
        file.update(bytes=None, path=str(path))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(2))
    columns = {"image": files, "label": [number % 2 for number in range(count)]}
    return datasets.Dataset.from_dict(columns, features)


def as_in_the_tutorial(batch):
    batch["pixel_values"] = [SURE(image.convert("RGB")) for image in batch["image"]]
    del batch["image"]
    return batch


def stacking(batch, transform):
    images = torch.stack([transform(image.convert("RGB")) for image in batch["image"]])
    return {"pixel_values": images * 2, "labels": torch.tensor(batch["label"])}


def assert_splits(loader, split):
    pipeline = ppa.from_torch(loader)
    assert "RandomHorizontalFlip" in pipeline.origin.swapped
    online = only_batch(pipeline)
    torch.testing.assert_close(online, next(iter(loader)), atol=0.02, rtol=0)
    store = ppa.build(pipeline, "store", split=split, workers=1)
    assert_identical(only_batch(pipeline, store), online)
    return store[0]


@pytest.mark.parametrize("in_files", [False, True])
def test_with_transform_is_split_and_packed_keeps_the_files(in_files):
    dataset = table(in_files).with_transform(as_in_the_tutorial)
    stored = assert_splits(DataLoader(dataset, 99), "packed")
    assert stored["pixel_values"] in [photograph(number) for number in range(6)]


def test_after_map_and_select_a_function_that_does_more_is_split_under_trainers_worker_init():
    rows = table().map(lambda row: {"label": 1 - row["label"]}).select([4, 2, 1])
    rows.set_transform(functools.partial(stacking, transform=SURE))
    seeding = functools.partial(seed_worker, num_workers=1, rank=0)
    assert_splits(DataLoader(rows, 99, num_workers=1, worker_init_fn=seeding), "resize")


def test_what_map_has_made_is_stored_as_it_is():
    def shrunk(row):
        return {"image": Image.open(io.BytesIO(encoded(row["image"].resize((8, 8)))))}

    dataset = table().map(shrunk).with_format("torch")
    store = ppa.build(pipeline := ppa.from_torch(dataset), "store", split="packed", workers=1)
    assert_identical(only_batch(pipeline, store), next(iter(DataLoader(dataset, 99))))


def test_a_function_that_pads_to_its_batchs_longest_is_refused():
    def padded(batch):
        longest = max(batch["length"])
        return {"mask": [torch.arange(longest) < length for length in batch["length"]]}

    dataset = datasets.Dataset.from_dict({"length": [1, 3, 2]}).with_transform(padded)
    with pytest.raises(ppa.InputError, match="Move what depends on the batch"):
        ppa.from_torch(DataLoader(dataset, 1))
