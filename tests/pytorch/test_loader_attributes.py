"""What scripts and frameworks ask of a DataLoader, a `Loader` has too."""

import pickle

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import ppa
from conftest import same

NUMBERS = list(range(100, 123))
SETTINGS = {
    "in order": lambda: {"batch_size": 4, "drop_last": True},
    "one rank's": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(NUMBERS, 3, 1)},
    "a subset": lambda: {"batch_size": 2, "sampler": data.SubsetRandomSampler([20, 3, 9])},
    "batches": lambda: {"batch_sampler": [[1, 2], [17]]},
}


def loader_of(original):
    return ppa.Loader(ppa.from_torch(original, quiet=True), workers=0)


def rebuilt(loader):
    return DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn
    )


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_attributes_are_the_dataloaders_and_give_the_loaders_batches(settings):
    loader = loader_of(original := DataLoader(NUMBERS, **SETTINGS[settings]()))
    assert loader.dataset is original.dataset
    assert loader.collate_fn is original.collate_fn
    for name in ("sampler", "batch_sampler"):
        ours, theirs = getattr(loader, name), getattr(original, name)
        assert isinstance(ours, type(theirs))
        assert len(ours) == len(theirs) == len(list(ours))
    loader.batch_sampler.sampler.set_epoch(2)
    assert same(list(rebuilt(loader)), list(loader))


def test_a_pipeline_of_its_own_has_them_too(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=5, rank=1, world_size=2)
    assert (len(loader.dataset), len(loader.sampler), len(loader.batch_sampler)) == (24, 12, 3)
    assert (loader.batch_sampler.batch_size, loader.dataset.classes) == (5, loader.classes)
    assert same(list(rebuilt(loader)), list(loader))


def test_what_is_set_on_a_sampler_reaches_the_original():
    loader = loader_of(DataLoader(NUMBERS, 4, sampler=data.WeightedRandomSampler([1] * 23, 4)))
    loader.sampler.weights = torch.eye(23)[7]
    assert [batch.tolist() for batch in loader] == [[107] * 4]


def test_a_pickled_loader_goes_on_from_its_state(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=5, seed=3)
    next(batches := iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert same(list(pickle.loads(pickle.dumps(loader))), list(batches))
