"""A loader's state resumes an epoch with another world size or batch size."""

import itertools
import json
import random
from collections import Counter

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import ppa
from conftest import pipeline_on

COUNT = 24
NUMBERS = list(range(COUNT))


class Pairs:
    """A batch sampler whose order depends on the epoch, which it counts by itself."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return COUNT // 2

    def __iter__(self):
        order, self.epoch = random.Random(self.epoch).sample(NUMBERS, COUNT), self.epoch + 1
        return (order[first : first + 2] for first in range(0, COUNT, 2))


class Halves(data.DistributedSampler):
    def __iter__(self):
        return iter(NUMBERS[self.rank * len(self) :][: len(self)])


def seeded():
    return torch.Generator().manual_seed(5)


SAMPLING = {
    "distributed": lambda rank, ranks: {"sampler": data.DistributedSampler(NUMBERS, ranks, rank)},
    "distributed if several": lambda rank, ranks: (
        {"sampler": data.DistributedSampler(NUMBERS, ranks, rank)}
        if ranks > 1
        else {"shuffle": True}
    ),
    "seeded": lambda *_: {"shuffle": True, "generator": seeded()},
    "weighted": lambda *_: {
        "sampler": data.WeightedRandomSampler([1] * COUNT, COUNT, False, seeded())
    },
    "batch sampler": lambda *_: {"batch_sampler": Pairs()},
    "own shares": lambda rank, ranks: {"sampler": Halves(NUMBERS, ranks, rank)},
}


def torch_loader(kind, rank, ranks, size):
    options = SAMPLING[kind](rank, ranks)
    original = DataLoader(NUMBERS, 1 if "batch_sampler" in options else size, **options)
    pipeline = ppa.from_torch(original, quiet=True)
    return ppa.Loader(pipeline, rank=rank, world_size=ranks, workers=0, with_index=True)


def indices(batches):
    return [
        it for batch in batches for it in batch["index" if isinstance(batch, dict) else -1].tolist()
    ]


def run_parts(make, parts):
    """The samples of epoch 1 in parts of (ranks, batch size, batches), and the last loaders."""
    state, seen = None, []
    for ranks, size, taken in parts:
        loaders = [make(rank, ranks, size) for rank in range(ranks)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
                loader.load_state_dict(loader.state_dict())
            loader.set_epoch(1)
        shares = [list(itertools.islice(loader, taken)) for loader in loaders]
        assert len(set(map(len, shares))) == 1
        seen += indices(itertools.chain(*shares))
        state = json.loads(json.dumps(loaders[0].state_dict()))
    return seen, loaders


def random_parts(seed):
    draw = random.Random(seed)
    parts = [(draw.randint(1, 3), draw.randint(1, 3), draw.randint(0, 2) or 1) for _ in range(3)]
    return [*parts, (draw.randint(1, 3), draw.randint(1, 5), None)]


def assert_once(seen, expected, parts):
    assert not Counter(expected) - Counter(seen)
    assert len(seen) - len(expected) <= sum(ranks - 1 for ranks, *_ in parts)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", list(SAMPLING)[:5])
def test_what_a_dataloaders_sampler_has_left_is_given_once(kind, seed):
    parts = random_parts(seed)
    seen, loaders = run_parts(lambda *given: torch_loader(kind, *given), parts)
    assert len(seen) - COUNT <= (parts[-1][0] - 1) * (2 if kind == "batch sampler" else 1)
    assert set(seen) == set(NUMBERS)
    assert {it for loader in loaders for it in indices(loader)} == set(NUMBERS)


@pytest.fixture(scope="module")
def stores(photos, tmp_path_factory):
    pipeline = pipeline_on(photos, [])
    folders = [tmp_path_factory.mktemp("store") for _ in "ab"]
    return pipeline, [
        ppa.build(pipeline, it, split="packed", shard_size="8kB").path for it in folders
    ]


@pytest.mark.parametrize("seed", range(2, 4))
@pytest.mark.parametrize("kind", [True, False, "block", "weights", "mixture"])
def test_what_the_loaders_own_order_has_left_is_given_once(stores, kind, seed):
    pipeline, (first, second) = stores
    options = {"weights": {"weights": NUMBERS}, "mixture": {"store": {first: 3, second: 1}}}
    options = {"store": first, "workers": 0} | options.get(kind, {"shuffle": kind})

    def make(rank, ranks, size):
        sharing = {"rank": rank, "world_size": ranks, "batch_size": size}
        return ppa.Loader(pipeline, with_index=True, **sharing, **options)

    parts = random_parts(seed)
    assert_once(run_parts(make, parts)[0], run_parts(make, [(1, 5, None)])[0], parts)


def test_batches_by_aspect_ratio_are_grouped_anew(photos):
    pipeline = pipeline_on(photos, ["decode_image", "batch_by_aspect_ratio"])

    def make(rank, ranks, size):
        sharing = {"rank": rank, "world_size": ranks, "batch_size": size}
        return ppa.Loader(pipeline, with_index=True, workers=0, **sharing)

    assert sorted(run_parts(make, [(2, 2, 2), (1, 3, 1), (3, 4, None)])[0]) == NUMBERS


def test_a_sampler_with_shares_of_its_own_takes_other_ranks_only_between_epochs():
    def make(*given):
        return torch_loader("own shares", *given)

    assert sorted(run_parts(make, [(2, 2, 2), (2, 3, 1), (2, 5, None)])[0]) == NUMBERS
    seen, (loader,) = run_parts(make, [(2, 4, 3), (1, 5, None)])
    assert sorted(seen) == indices(loader) == NUMBERS
    with pytest.raises(ppa.InputError, match="Halves takes each rank's share in a way of its own"):
        run_parts(make, [(2, 4, 1), (3, 4, None)])


def test_a_sampler_that_now_gives_another_order_is_not_shared_out():
    def make(rank, ranks, size):
        original = DataLoader(NUMBERS, size, sampler=NUMBERS[:: 1 if ranks == 1 else -1])
        return ppa.Loader(ppa.from_torch(original), rank=rank, world_size=ranks, with_index=True)

    with pytest.raises(ppa.InputError, match="does not give the order"):
        run_parts(make, [(1, 4, 1), (2, 4, None)])


def test_an_online_filter_allows_another_batch_size_but_not_other_ranks(photos):
    pipeline = pipeline_on(photos, [ppa.Python(lambda it: len(it) % 2 == 0, kind="filter")])

    def make(rank, ranks, size):
        sharing = {"rank": rank, "world_size": ranks, "batch_size": size}
        return ppa.Loader(pipeline, with_index=True, workers=0, even=False, **sharing)

    assert run_parts(make, [(1, 2, 2), (1, 5, None)])[0] == run_parts(make, [(1, 9, None)])[0]
    with pytest.raises(ppa.InputError, match="only each rank knows how far it had got"):
        run_parts(make, [(1, 2, 2), (2, 2, None)])


RELEASED = {"epoch": 1, "batches": 1, "rows": 2, "outputs": 0, "samples": 12, "seed": 0}
RELEASED |= {"batch_size": 2, "shuffle": True, "weighted": False, "world_size": 2, "rank": None}
RELEASED |= {"even": True, "drop_last": False}
"""Saved by 0.1, whose two ranks then had [7, 11, 5, 2] and [0, 6, 4, 3] left."""


def test_a_state_of_the_first_release_resumes_with_any_ranks(tmp_path):
    for number in range(12):
        (tmp_path / f"{number:02d}.bin").write_bytes(b"x")
    pipeline = ppa.Pipeline(source={"path": tmp_path, "endings": ["bin"]}, stages=[])

    def rest(**options):
        (loader := ppa.Loader(pipeline, with_index=True, **options)).load_state_dict(RELEASED)
        return indices(loader)

    assert rest(batch_size=2, rank=1, world_size=2) == [0, 6, 4, 3]
    assert rest(batch_size=3) == [7, 0, 11, 6, 5, 4, 2, 3]
