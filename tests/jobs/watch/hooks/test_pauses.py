"""Pauses change nothing in a job on torch's own DataLoader, and rest its workers."""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from ppa.jobs.watch.hooks import headroom, pauses
from training_jobs import hooked

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def _however_busy_the_machine(monkeypatch):
    monkeypatch.setattr(pauses, "_LEAST_WAIT_SHARE", 0)


class Noisy(Dataset):
    """Samples that draw on all three global generators."""

    def __init__(self, bad=()):
        self.bad, self.made = bad, multiprocessing.Value("i", 0)

    def __len__(self):
        return 45

    def __getitem__(self, index):
        time.sleep(0.002)
        with self.made.get_lock():
            self.made.value += 1
        if index in self.bad:
            raise KeyError(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())]).float()  # noqa: NPY002


class Uneven(IterableDataset):
    """A stream whose first worker ends early."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return map(Noisy().__getitem__, range(44 if worker else 16))


class Drawing:
    """A sampler that draws each index from the training process's generator when it is asked."""

    def __iter__(self):
        return (int(torch.randint(45, ())) for _ in range(45))


def job(make_loader, most=None, each=lambda loader: None):
    """Everything that two epochs saw: batches, errors, losses, and the generators' next draws."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer, loader, seen = torch.optim.SGD(model.parameters(), 1e-4), make_loader(), []
    for _ in range(2):
        batches = iter(loader)
        for _ in itertools.islice(itertools.count(), most):
            try:
                batch = next(batches)
            except StopIteration:
                break
            except KeyError:
                seen.append("error")
                continue
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            seen.append((batch.tolist(), loss.item(), each(loader)))
    return seen, torch.rand(()).item(), random.random(), np.random.rand()  # noqa: NPY002


def loader(dataset=Noisy, kind=DataLoader, **options):
    return lambda: kind(dataset(), 2, **{"num_workers": 2} | options)


def evaluate(_):
    return len(list(DataLoader(range(2)))) if torch.rand(()) < 0.3 else 0


JOBS = {
    "shuffled": (loader(shuffle=True), {}),
    "a sampler that draws as it goes": (loader(sampler=Drawing()), {}),
    "left while tasks are held": (loader(), {"most": 11}),
    "persistent, and left so": (loader(persistent_workers=True), {"most": 11}),
    "a pass over other data while they are held": (loader(), {"each": evaluate}),
    "errors among the held batches": (loader(lambda: Noisy(bad={20, 25})), {}),
    "a stream that ends unevenly": (loader(Uneven), {}),
    "checkpoints of the loader": (
        loader(kind=StatefulDataLoader, shuffle=True),
        {"each": lambda it: repr(it.state_dict())},
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_paused_job_is_the_same_to_the_bit(name):
    make, options = JOBS[name]
    others, expected = multiprocessing.active_children(), job(make, **options)
    with hooked() as steps:
        assert job(make, **options) == expected
        assert set(multiprocessing.active_children()) <= set(others)
    assert any(it.pause for it in steps)


@pytest.mark.parametrize("seed", range(4))
def test_so_is_one_with_any_settings(seed):
    choose = random.Random(seed).choice
    options = {"num_workers": choose([1, 2, 3]), "prefetch_factor": choose([1, 2, 3])}
    make = loader(sampler=Drawing(), persistent_workers=choose([False, True]), **options)
    expected = job(make, most := choose([None, 17, 19]))
    with hooked() as steps:
        assert job(make, most) == expected
    assert any(it.pause == "timed" for it in steps)


def test_workers_rest_in_the_timed_steps_and_the_pause_is_in_no_step():
    with hooked() as steps:
        seen, *_ = job(loader(), each=lambda it: it.dataset.made.value)
    assert [it.pause for it in steps[7:16]] == [
        *(None, "untimed"),
        *["timed"] * 4,
        *("untimed", "untimed", None),
    ]
    assert [made for *_, made in seen[8:13]] == [2 * (9 + 4)] * 5
    assert (steps[8].data_s, steps[8].samples) == (0, 2)
    assert steps[8].started_s > steps[7].started_s + steps[7].wall_s + 1e-5


class IntoOneBuffer:
    def __init__(self):
        self.buffer = None

    def __call__(self, samples):
        self.buffer = torch.empty(2, 4).share_memory_() if self.buffer is None else self.buffer
        return self.buffer[: len(samples)].copy_(torch.stack(samples))


@pytest.mark.parametrize(
    ("options", "pause_s", "reason"),
    [
        ({"num_workers": 0}, 30, "random numbers"),
        ({"in_order": False}, 30, "in_order=False"),
        ({"timeout": 60}, 30, "timeout"),
        ({"collate_fn": IntoOneBuffer()}, 30, "reuse"),
        ({"prefetch_factor": 12}, 30, "too short"),
        ({}, 1e-4, "too long"),
        ({}, 0, "turned off"),
    ],
)
def test_where_a_pause_is_not_safe_none_is_made_and_the_reason_is_kept(options, pause_s, reason):
    with hooked("_[rs]*", pause_s) as rows:
        job(loader(**options))
    assert not any(getattr(it, "pause", None) for it in rows)
    ranks = [it for it in rows if hasattr(it, "rank")]
    assert reason in max(ranks, key=lambda it: it.step).no_pause_reason


def test_a_job_that_is_short_of_file_descriptors_or_shared_memory_is_not_paused(monkeypatch):
    batch = [torch.zeros(1000) for _ in range(10)]
    assert headroom.has_room(torch, batch, 6, 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        assert [headroom.has_room(torch, batch, it, 1) for it in (4, 6)] == [True, False]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    monkeypatch.setattr(headroom.shutil, "disk_usage", lambda _: SimpleNamespace(free=300))
    with hooked() as steps:
        job(loader())
    assert not any(it.pause for it in steps)


class Unreadable:
    def __reduce__(self):
        return {}.__getitem__, ("missing",)


def test_a_batch_that_cant_be_unpickled_raises_in_its_turn():
    def collate(samples):
        return Unreadable() if samples[0][0] == 12 else torch.stack(samples)

    model, taken = torch.nn.Linear(4, 1), []

    def train():
        for batch in loader(num_workers=1, collate_fn=collate)():
            model(batch).sum().backward()
            taken.append(batch)

    with hooked() as steps, pytest.raises(KeyError, match="missing"):
        train()
    assert (len(taken), steps[-1].pause) == (6, "timed")


def test_without_workers_the_job_is_the_same_too():
    expected = job(make := loader(num_workers=0, shuffle=True))
    with hooked():
        assert job(make) == expected


def test_what_the_jobs_signal_handler_raises_in_a_pause_reaches_the_job(monkeypatch):
    def interrupt(*_):
        raise TimeoutError

    def send(_):
        signal.raise_signal(signal.SIGUSR1)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=send)
    monkeypatch.setattr(pauses, "time", clock)
    monkeypatch.setattr(pauses, "_is_loading", lambda _: True)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with hooked(), pytest.raises(TimeoutError):
            job(loader())
    finally:
        signal.signal(signal.SIGUSR1, before)
