"""However small the budget, each split and the user's own DataLoader get a fair trial."""

import os
from dataclasses import replace

import pytest
import torch

import ppa
from conftest import SPLITS as ELIGIBLE
from ppa import machine
from ppa.profiling.run_log import ProfileRunLog


@pytest.fixture(autouse=True)
def _budget_is_spent(monkeypatch):
    monkeypatch.setattr(ProfileRunLog, "elapsed_s", 1000.0)


def test_each_split_is_timed_although_the_setup_took_the_whole_budget(pipeline):
    run = ppa.profile(pipeline, budget="1s", batch_size=4, quiet=True)
    trials = [it for it in run.trials if not it.disturbed]
    warm, cold = ([it for it in trials if it.cache == cache] for cache in ("warm", "cold"))
    assert sorted(it.split for it in warm) == sorted(ELIGIBLE)
    fastest_store = max((it for it in warm if it.split != "none"), key=lambda it: it.samples_per_s)
    assert [it.split for it in cold] == [fastest_store.split]
    assert all(rival.basis != "untimed" for rival in ppa.recommend(run).rivals)


class WorkerCountingDataset(torch.utils.data.Dataset):
    """It notes how many workers torch's DataLoader reads it with."""

    owner = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        assert self.owner in (None, os.getpid())
        info = torch.utils.data.get_worker_info()
        if info and isinstance(info.dataset, torch.utils.data.Subset):
            open(f"workers-{info.num_workers}", "w").close()
        return torch.full([3], index), index


@pytest.mark.skipif(machine.usable_cpus() < 2, reason="needs two cores")
def test_the_dataloader_is_timed_with_the_workers_that_ppa_gets():
    pipeline = ppa.from_torch(
        torch.utils.data.DataLoader(WorkerCountingDataset(), num_workers=1), quiet=True
    )
    run = ppa.profile(pipeline, budget="1s", workers=2, splits="none", quiet=True)
    assert {(it.split, it.workers) for it in run.trials} == {("original", 2), ("none", 2)}
    assert [name for name in os.listdir() if name.startswith("workers-")] == ["workers-2"]


class NeedsWorkerInit(WorkerCountingDataset):
    """In a worker, it works only once the DataLoader's `worker_init_fn` has opened it."""

    opened = False

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            assert self.opened
        return super().__getitem__(index)


def open_dataset(_):
    torch.utils.data.get_worker_info().dataset.opened = True


def test_the_dataloader_is_timed_with_its_worker_init_fn():
    loader = torch.utils.data.DataLoader(
        NeedsWorkerInit(), num_workers=1, worker_init_fn=open_dataset
    )
    run = ppa.profile(ppa.from_torch(loader, quiet=True), budget="1s", workers=1, quiet=True)
    executors = {trial.split: trial.executor for trial in run.trials}
    assert executors == {"original": "dataloader", "none": "processes", "packed": "processes"}


@pytest.mark.parametrize("method", ["inline", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_dataset_that_works_in_no_fork_is_profiled(method):
    pipeline = ppa.from_torch(dataset := WorkerCountingDataset(), quiet=True)
    object.__setattr__(pipeline, "origin", replace(pipeline.origin, start_method=method))
    dataset.owner = os.getpid() if method == "inline" else None
    splits = "none,packed" if method == "inline" else "none"
    run = ppa.profile(pipeline, budget="1s", workers=1, splits=splits, quiet=True)
    workers = {it.split: it.workers for it in ppa.recommend(run, cpus=8).candidates}
    if method == "inline":
        assert workers == {"original": 1, "none": 1, "packed": 8}
    else:
        assert workers == {"original": 8, "none": 8}
