"""A DataLoader's batch size, order, samplers and hooks are the defaults of ppa's loader."""

import itertools
import json
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import ppa
from conftest import same, write_photos


class Numbers(data.Dataset):
    def __init__(self, count=20, bad=()):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("a bad item")
        return index % self.count, torch.rand(())


class Buckets:
    """Batches of several sizes, in an order that depends on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5

    def __iter__(self):
        batches = [[0, 1, 2], [19], [5, 6, 7, 8, 9, 10, 11], [3, 4, 4], [12, 13]]
        return iter(random.Random(self.epoch).sample(batches, 5))


def loader_of(original, store=None, **options):
    return ppa.Loader(ppa.from_torch(original, quiet=True), store, **options)


def numbers(loader):
    return [batch[0].tolist() for batch in loader]


def flat(loader):
    return [number for batch in numbers(loader) for number in batch]


def generator(seed=3):
    return torch.Generator().manual_seed(seed)


SETTINGS = {
    "defaults": dict,
    "drop_last": lambda: {"batch_size": 6, "drop_last": True},
    "a list": lambda: {"batch_size": 2, "sampler": [7, 3, 3, -1, np.int64(5)]},
    "a shorter range": lambda: {"batch_size": 4, "sampler": data.SequentialSampler(range(6))},
    "a seeded shuffle": lambda: {"batch_size": 3, "shuffle": True, "generator": generator()},
    "a seeded subset": lambda: {
        "batch_size": 3,
        "sampler": data.SubsetRandomSampler([4, 9, 11, 18], generator()),
    },
    "weights": lambda: {
        "batch_size": 4,
        "sampler": data.WeightedRandomSampler([1] * 5 + [0] * 15, 11, generator=generator()),
    },
    "one rank's": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(20), 3, 2)},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "lists": lambda: {"batch_sampler": [[1, 2], [17]]},
    "single items": lambda: {"batch_size": None, "sampler": [3, 1]},
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_batches_are_the_dataloaders(settings):
    def epochs(loader):
        return [[torch.as_tensor(batch[0]).tolist() for batch in loader] for _ in range(2)]

    original = DataLoader(Numbers(), **SETTINGS[settings]())
    loader = loader_of(DataLoader(Numbers(), **SETTINGS[settings]()))
    assert (len(loader), loader.batch_size) == (len(original), original.batch_size)
    assert epochs(loader) == epochs(original)


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"shuffle": False}, {"shuffle": True}])
@pytest.mark.parametrize("inner", [data.SubsetRandomSampler(range(8)), list(range(8))])
def test_no_sample_outside_a_batch_samplers_is_given(inner, options):
    original = DataLoader(Numbers(), batch_sampler=data.BatchSampler(inner, 4, False))
    loader = loader_of(original, **options)
    assert sorted(flat(loader)) == list(range(8))
    assert (len(loader), len(numbers(loader)[0])) == (2, options.get("batch_size", 4))


def test_arguments_overrule_the_dataloader():
    pipeline = ppa.from_torch(DataLoader(Numbers(), batch_sampler=Buckets()), quiet=True)
    rebatched = ppa.Loader(pipeline, batch_size=6, drop_last=True, shuffle=False)
    assert (numbers(rebatched), len(rebatched)) == ([[0, 1, 2, 3, 4, 4], [5, 6, 7, 8, 9, 10]], 2)
    assert numbers(ppa.Loader(pipeline, indices=[15, 2], shuffle=False)) == [[15, 2]]


@pytest.mark.parametrize("through", ["sampler", "loader", "loader.sampler"])
def test_an_epoch_is_set_on_the_sampler_or_on_the_loader(through):
    theirs, ours = (data.DistributedSampler(range(20), 2, 1) for _ in range(2))
    loader = loader_of(DataLoader(Numbers(), 4, sampler=ours))
    setter = {"sampler": ours, "loader": loader, "loader.sampler": loader.sampler}[through]
    for epoch in (4, 1):
        theirs.set_epoch(epoch)
        setter.set_epoch(epoch)
        assert flat(loader) == list(theirs)
        assert loader.state_dict()["epoch"] == epoch + 1


def test_a_samplers_and_a_collate_functions_draws_follow_the_seed_alone():
    def collate(items):
        return (
            [index for index, _ in items],
            random.random(),
            np.random.rand(),  # noqa: NPY002
            float(torch.rand(())),
        )

    sampler = data.WeightedRandomSampler([1] * 20, 12)
    pipeline = ppa.from_torch(DataLoader(Numbers(), 4, sampler=sampler, collate_fn=collate))
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (ppa.Loader(pipeline, seed=seed) for seed in (1, 1, 2))
    epochs = [list(first), list(first), list(other)]
    assert same(before, (torch.get_rng_state(), random.getstate()))
    torch.manual_seed(99)
    assert list(again) == epochs[0]
    for part in range(4):
        assert len({str(batch[part]) for epoch in epochs for batch in epoch}) == 9


def test_a_repeated_index_gets_draws_of_its_own():
    loader = loader_of(DataLoader(Numbers(), 4, sampler=[5] * 10))
    draws = torch.cat([batch[1] for batch in loader])
    assert len(set(draws.tolist())) == 10
    assert draws[0] == next(iter(loader_of(Numbers(), shuffle=False)))[1][5]


def test_ranks_that_a_sampler_gives_one_index_draw_apart():
    class Repeated(data.DistributedSampler):
        def __iter__(self):
            return iter([1, 1])

    loaders = [loader_of(DataLoader(Numbers(), 2, sampler=Repeated([0], 2, n))) for n in (0, 1)]
    assert len({draw for it in loaders for draw in next(iter(it))[1].tolist()}) == 4


@pytest.mark.parametrize("settings", ["a seeded shuffle", "weights", "buckets"])
def test_ranks_share_what_a_sampler_for_one_process_gives(settings):
    loaders = [
        loader_of(DataLoader(Numbers(), **SETTINGS[settings]()), rank=rank, world_size=2, even=even)
        for even in (False, True)
        for rank in (0, 1)
    ]
    shares = [numbers(loader) for loader in loaders]
    assert [len(loader) for loader in loaders] == list(map(len, shares))
    expected = sorted(flat(DataLoader(Numbers(), **SETTINGS[settings]())))
    assert sorted(itertools.chain(*shares[0], *shares[1])) == expected
    assert len(shares[2]) == len(shares[3])


def test_a_sampler_that_may_be_one_ranks_share_is_not_shared_again(monkeypatch):
    pipeline = ppa.from_torch(DataLoader(Numbers(), 4, sampler=range(1, 20, 2)), quiet=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ppa.InputError, match="can't tell whether"):
        ppa.Loader(pipeline)
    assert flat(ppa.Loader(pipeline, world_size=1)) == list(range(1, 20, 2))


def test_an_endless_sampler_is_read_as_far_as_needed():
    class Endless:
        def __iter__(self):
            return itertools.cycle([2, 4, 6])

    loader = loader_of(DataLoader(Numbers(), 2, sampler=Endless()))
    assert numbers(itertools.islice(loader, 3)) == [[2, 4], [6, 2], [4, 6]]


@pytest.mark.parametrize("key", [(1, 224), "a", 20, 1.0])
def test_a_key_that_is_no_index_is_refused(key):
    with pytest.raises(ppa.InputError, match="takes only whole numbers"):
        list(loader_of(DataLoader(Numbers(), sampler=[key])))


def test_a_bad_samples_substitute_is_one_of_the_samplers():
    original = DataLoader(Numbers(bad=[2]), sampler=[2, 3, 4])
    loader = loader_of(original, on_error="skip")
    assert {number for _ in range(8) for number in flat(loader)} == {3, 4}


@pytest.mark.parametrize("settings", ["a seeded shuffle", "weights", "one rank's", "buckets"])
@pytest.mark.parametrize("taken", [1, None])
def test_a_state_resumes_a_samplers_epoch_and_those_after_it(settings, taken):
    def make():
        return loader_of(DataLoader(Numbers(), **SETTINGS[settings]()))

    def rest(loader, epochs):
        return [(loader.set_epoch(epoch), list(loader))[1] for epoch in epochs]

    expected = rest(make(), range(3))
    stopped, resumed = make(), make()
    rest(stopped, [0])
    stopped.set_epoch(1)
    done = list(itertools.islice(stopped, taken or len(stopped)))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    if taken:
        assert same(done + list(resumed), expected[1])
    assert same(rest(resumed, [2]), expected[2:])


def test_a_sampler_that_does_not_repeat_itself_is_not_resumed():
    seeds = itertools.count()  # a state that ppa can't save

    class Unseeded(list):
        def __iter__(self):
            return iter(random.Random(next(seeds)).sample(range(20), 20))

    stopped, resumed = (loader_of(DataLoader(Numbers(), 8, sampler=Unseeded([0]))) for _ in "ab")
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    with pytest.raises(ppa.InputError, match="does not give the order"):
        list(resumed)


class Prepared(data.Dataset):
    """It can be read only after `prepare`."""

    def __init__(self):
        self.transform, self.calls = abs, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(-index * self.scale), str(self.calls)


def prepare(number):
    info = data.get_worker_info()
    info.dataset.scale = 10
    info.dataset.calls.append((number, info.id, info.num_workers))


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_worker_init_fn_is_called_once_in_each_worker_on_the_dataset_that_is_read(start_method):
    original = DataLoader(dataset := Prepared(), 4, num_workers=2, worker_init_fn=prepare)
    loader = loader_of(original, workers=2, start_method=start_method)
    assert same([list(loader), list(loader)], [list(original)] * 2)
    assert dataset.calls == []


def test_worker_init_fn_is_called_where_no_code_of_the_users_runs(tmp_path):
    def note(number):
        (tmp_path / f"{number} {os.getpid()}.called").touch()

    folder = ImageFolder(
        write_photos(tmp_path / "photos", 6), v1.Compose([v1.CenterCrop(8), v1.ToTensor()])
    )
    loader = loader_of(DataLoader(folder, 2, worker_init_fn=note), workers=2)
    assert len(list(loader)) == 3
    assert {path.name[0] for path in tmp_path.glob("*.called")} == {"0", "1"}


def test_a_dataloader_that_iterates_in_its_own_way_is_refused():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(ppa.InputError, match="Doubling has an __iter__ of its own"):
        ppa.from_torch(Doubling(range(4)))
