"""A change to a dataset, a transform or a collate function takes effect in the next epoch."""

import os

import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import ppa
from conftest import pipeline_on


class Curriculum(Dataset):
    def __init__(self):
        self.epoch, self.count = 0, 6

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return 100 * self.epoch + index


def cropping(resize, crop):
    return v1.Compose([v1.Resize(resize), v1.RandomCrop(crop), v1.ToTensor()])


def through_torch(workers):
    return lambda pipeline: DataLoader(ppa.Dataset(pipeline), 4, num_workers=workers)


@pytest.mark.parametrize("make", [ppa.Loader, through_torch(0), through_torch(1)])
def test_a_datasets_attributes_and_length_are_followed(make):
    original = DataLoader(dataset := Curriculum(), 4)
    loader = make(ppa.from_torch(original))
    for dataset.epoch, dataset.count in [(1, 6), (2, 6), (2, 9)]:
        assert len(loader) == len(original)
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in original]


def test_the_environment_and_the_batch_size_are_followed(monkeypatch):
    class Shifted(Curriculum):
        def __getitem__(self, index):
            return int(os.environ.get("SHIFT", "0")) + index

    loader = ppa.Loader(ppa.from_torch(original := DataLoader(Shifted(), 4)))
    for shift, original.batch_sampler.batch_size in [("0", 4), ("10", 4), ("10", 5)]:
        monkeypatch.setenv("SHIFT", shift)
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in original]


def test_a_new_transform_is_used_and_refused_only_if_it_changes_what_is_stored(photos):
    pipeline = ppa.from_torch(dataset := ImageFolder(photos, cropping(40, 8)))
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="resize"))
    assert next(iter(loader))[0].shape[-1] == 8
    dataset.transform = cropping(40, 16)
    assert next(iter(loader))[0].shape[-1] == 16
    dataset.transform.transforms[1].size = (24, 24)
    assert next(iter(loader))[0].shape[-1] == 24
    dataset.transform = cropping(44, 16)
    for _ in range(2):
        with pytest.raises(ppa.StoreError, match="stale"):
            next(iter(loader))


def test_a_change_to_a_stored_dataset_is_an_error_and_a_build_takes_it_in():
    pipeline = ppa.from_torch(DataLoader(dataset := Curriculum(), 6))
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="packed"))
    dataset.epoch = 1
    with pytest.raises(ppa.StoreError, match="stale"):
        list(loader)
    (batch,) = ppa.Loader(pipeline, ppa.build(pipeline, "other", split="packed"))
    assert batch.tolist() == list(range(100, 106))


def test_a_subset_samplers_new_indices_are_followed():
    sampler = SubsetRandomSampler([0, 1])
    loader = ppa.Loader(ppa.from_torch(DataLoader(Curriculum(), 6, sampler=sampler)))
    sampler.indices = [4, 5]
    assert sorted(next(iter(loader)).tolist()) == [4, 5]


def test_timms_switch_turns_mixup_off(photos):
    class Mixing(Mixup):
        def __call__(self, items):
            return super().__call__(*default_collate(items))

    mixing = Mixing(mixup_alpha=5, label_smoothing=0, num_classes=3)
    original = DataLoader(ImageFolder(photos, cropping(40, 8)), 24, collate_fn=mixing)
    loader = ppa.Loader(ppa.from_torch(original))
    assert next(iter(loader))[1].max(dim=1).values.min() < 1
    loader.collate_fn.mixup_enabled = False
    assert next(iter(loader))[1].max(dim=1).values.min() == 1
    original.collate_fn = default_collate
    assert next(iter(loader))[1].dtype == torch.int64


def test_a_stages_new_settings_reach_its_workers(photos):
    settings = {"level": 1}
    stage = ppa.Python(lambda _: np.full(2, settings["level"]))
    loader = ppa.Loader(pipeline_on(photos, [stage]))
    for settings["level"] in (1, 2):
        assert next(iter(loader))["image"].unique().tolist() == [settings["level"]]
