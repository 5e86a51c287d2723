"""`ppa.Dataset` inside torch's own DataLoader."""

import pytest
from torch.utils.data import DataLoader, WeightedRandomSampler

import ppa
from conftest import same


def theirs(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=1000, **options)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_gives_torchs_dataloader_the_loaders_epochs(pipeline, store, workers):
    dataset, loader = (
        ppa.Dataset(pipeline, store, seed=2),
        ppa.Loader(pipeline, shuffle=False, seed=2),
    )
    epochs = [next(iter(loader)) for _ in range(2)]
    assert same([theirs(dataset, num_workers=workers) for _ in range(2)], epochs)
    dataset.set_epoch(0)
    sampler = WeightedRandomSampler([0] * 23 + [1], 2)
    first, repeat = theirs(dataset, num_workers=workers, sampler=sampler)["image"]
    assert (same(first, epochs[0]["image"][23]), same(first, repeat)) == (True, False)
