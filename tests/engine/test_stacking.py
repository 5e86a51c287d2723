import numpy as np
import pytest
import torch

import ppa
from conftest import assert_identical
from ppa.store.packed import PackedValues


def items(count):
    random = np.random.default_rng(0)
    return [
        {
            "image": random.random((2, 3)).astype(">f4"),
            "flags": random.random(5) < 0.5,
            "ids": np.array([n, n * 1000], np.int32),  # only some are stored narrow
            "tensor": torch.full((2,), n, dtype=torch.float16),
            "weight": np.float32(n),
        }
        for n in range(count)
    ]


def mixed_items():
    others = [{"name": f"item {n}", "ragged": np.arange(n % 3), "number": n} for n in range(20)]
    return [it | other for it, other in zip(items(20), others, strict=True)]


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    pipeline = ppa.Pipeline(source=ppa.PythonSource(call=items, count=1100), stages=[])
    return pipeline, ppa.build(pipeline, tmp_path_factory.mktemp("store"), split="packed")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True},
        {"rank": 1, "world_size": 2, "drop_last": True},
        {"cache": "memory"},
        {"cache": "cold"},
        {"executor": "processes", "with_index": True},
    ],
    ids=str,
)
def test_stored_arrays_give_the_batches_that_collating_gives(arrays, options):
    pipeline, store = arrays
    loader = ppa.Loader(pipeline, store, batch_size=48, **options)
    expected = list(ppa.Loader(pipeline, batch_size=48, **options | {"workers": 0}))
    assert_identical(list(loader), expected)
    assert len(loader) == len(expected)


def test_no_sample_is_taken_out_of_its_chunk(arrays, monkeypatch):
    loader = ppa.Loader(*arrays, executor="threads")
    monkeypatch.delattr(PackedValues, "__getitem__")
    assert sum(len(batch["ids"]) for batch in loader) == 1100


def test_resuming_inside_a_task_and_writing_to_a_batch_change_no_other(arrays):
    loader = ppa.Loader(*arrays, batch_size=48)
    expected = list(loader)
    loader.set_epoch(0)
    for number, batch in enumerate(loader):
        assert_identical(batch, expected[number])
        batch["image"].zero_()
        if number == 12:
            break
    resumed = ppa.Loader(*arrays, batch_size=48)
    resumed.load_state_dict(loader.state_dict())
    assert_identical(list(resumed), expected[13:])


def double(array):
    return 2 * array


@pytest.mark.parametrize("split", ["packed", "packed=0.5,double=0.5", "none=0.5,double=0.5"])
def test_other_fields_and_stages_go_on_beside_them(split):
    pipeline = ppa.Pipeline(source=ppa.PythonSource(call=mixed_items), stages=[double])
    store = ppa.build(pipeline, "store", split=split, codec="lz4")
    loaded, expected = (list(ppa.Loader(pipeline, it, batch_size=8)) for it in (store, None))
    assert_identical(loaded, expected)
