"""The order in which a trial takes its samples."""

import itertools

import numpy as np
import pytest

import ppa
from ppa.engine.sample_index import SampleIndex
from ppa.profiling.trial_order import TrialOrder
from ppa.sources.dispatch import list_source


def order_of(pipeline, store, batch_size, seed=0):
    index = SampleIndex.from_store(pipeline, store, list_source(pipeline))
    return TrialOrder(pipeline, index, ppa.Strategy.at("packed"), False, batch_size, seed)


def packed(pipeline, folder):
    return ppa.build(pipeline, folder / "store", split="packed", db=folder / "db", quiet=True)


def test_any_few_batches_have_the_usual_mix_of_sizes(tmp_path):
    (tmp_path / "data").mkdir()
    for number, size in enumerate(np.random.default_rng(0).integers(1, 2000, 300)):
        (tmp_path / f"data/{number}").write_bytes(b"x" * size)
    pipeline = ppa.Pipeline(source={"path": tmp_path / "data"}, stages=[])
    store = packed(pipeline, tmp_path)
    for seed in range(5):
        order = order_of(pipeline, store, 10, seed)
        rows = np.array([task.rows for task in itertools.islice(order.tasks(10), 30)])
        assert sorted(rows.ravel()) == list(range(300))
        sizes = order.sample_index.parts[0].reader.sizes(np.arange(300))
        means = np.convolve(sizes[rows].mean(axis=1), np.ones(5) / 5, "valid")
        assert means == pytest.approx(sizes.mean(), rel=0.06)  # by chance alone, 8% is usual


def test_a_few_samples_are_grouped_into_batches_as_large_as_a_datasets(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(6):
        np.save(tmp_path / f"data/{number}.npy", np.zeros((10 + number, 2), np.float32))
    stages = ["decode_numpy", {"batch_by_length": {"max_total": 1000}}]
    pipeline = ppa.Pipeline(source={"path": tmp_path / "data"}, stages=stages)
    tasks = order_of(pipeline, packed(pipeline, tmp_path), 16).tasks(16)
    assert np.median([len(task.rows) for task in itertools.islice(tasks, 16)]) == 16
