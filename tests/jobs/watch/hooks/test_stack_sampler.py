"""Naming what a DataLoader's workers spend their time in."""

import functools
import inspect
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from ppa.jobs.watch.hooks.stack_names import frames_below, name_stack
from training_jobs import hooked


class Spin:
    """Pure Python, for less than the time after which Python would hand over the GIL."""

    def __call__(self, value):
        end = time.perf_counter() + 0.002
        while time.perf_counter() < end:
            pass
        return value


class Slow(Dataset):
    transform = transforms.Compose([Spin()])

    def __len__(self):
        return 240

    def __getitem__(self, index):
        time.sleep(0.002)
        return self.transform(index)


SLEEP_LINE = inspect.getsourcelines(Slow.__getitem__)[1] + 1


@pytest.mark.parametrize("workers", [0, 1])
def test_sleeps_and_pure_python_are_seen_and_an_idle_worker_is_not(workers):
    with hooked("_loader_stacks") as rows:
        for number, _ in enumerate(DataLoader(Slow(), 8, num_workers=workers)):
            time.sleep(0.3 * (number == 3))
    stacks = Counter()
    for row in rows:
        stacks[row.stage, row.line == SLEEP_LINE] += row.stacks
    assert {it for it, _ in stacks.most_common(2)} == {("Slow.__getitem__", True), ("Spin", False)}
    assert {row.file for row in rows if row.stage == "Spin"} == {__file__}
    assert not any("multiprocessing" in row.innermost for row in rows if row.file)


def test_the_jobs_signals_timers_and_switch_interval_are_left_alone():
    def state():
        timers = [tuple(map(bool, signal.getitimer(it))) for it in range(3)]
        handlers = [signal.getsignal(it) for it in signal.valid_signals()]
        return timers, handlers, signal.pthread_sigmask(signal.SIG_BLOCK, [])

    before, interval_s = state(), sys.getswitchinterval()
    with hooked():
        assert list(DataLoader([0, 1], collate_fn=lambda _: state())) == [before] * 2
        assert sys.getswitchinterval() == interval_s


def names_while(work, function):
    """The names of the stacks at each call of `function`."""
    top, found = sys._getframe(), set()

    def look(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            found.add(name_stack(frames_below(frame, top, {}))[:2])

    sys.setprofile(look)
    try:
        work()
    finally:
        sys.setprofile(None)
    return found


class TwoViews:
    def __init__(self, view):
        self.view = view

    def __call__(self, image):
        return [self.view(image), self.view(image)]


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (transforms.Compose([transforms.Resize(8)]), ("Resize", None)),
        (v2.Compose([v2.RandomApply([v2.RandomResizedCrop(8)], 1)]), ("RandomResizedCrop", None)),
        (torch.nn.Sequential(v2.Resize(8)), ("Resize", None)),
        (TwoViews(v2.Compose([v2.Resize(8)])), ("Resize", None)),
        (v2.Resize(8), ("Resize", None)),
        (transforms.Compose([lambda it: it.resize((8, 8))]), ("<lambda>", __file__)),
        (v2.Compose([v2.Lambda(lambda it: it.resize((8, 8)))]), ("Lambda", __file__)),
    ],
)
def test_a_transform_is_named_by_its_class(transform, name):
    assert names_while(lambda: transform(Image.new("RGB", (60, 60))), "resize") == {name}


def test_a_librarys_dataset_is_named_by_its_own_function(photos):
    fetcher = iter(DataLoader(datasets.ImageFolder(photos, v2.PILToTensor())))._dataset_fetcher
    work = functools.partial(fetcher.fetch, [0])
    assert names_while(work, "convert") == {("pil_loader", None)}
    assert names_while(work, "collate_tensor_fn") == {("default_collate", None)}


SAMPLED_WHILE_IT_CHANGES = """
import sys, time, torch, types
from ppa.jobs.watch.hooks import stack_sampler

class Value:
    def __del__(self):
        time.sleep(1e-4)  # lets go of the GIL, as a tensor does

class Transform:
    def __call__(self, depth):
        for _ in range(3):
            first, second = Value(), Value()
            time.sleep(1e-5)
        return depth and Transform.__call__(self, depth - 1)

class KeepsItsArguments:
    def __call__(self, size):
        arguments = locals()
        del arguments["self"]
        time.sleep(1e-3)
        assert arguments == {"size": size}

def below(depth):
    return below(depth - 1) if depth else (Transform()(2), KeepsItsArguments()(depth))

stack_sampler._MEAN_GAP_S = 1e-5
settings = {"origin": time.monotonic(), "folder": "."}
sampler = stack_sampler.StackSampler(torch, settings, lambda work, *given: work(*given))
for number in range(900):
    sampler.fetch(lambda *_: below(number % 300), types.SimpleNamespace(dataset=None), [])
sampler.close()
"""


def test_sampling_neither_crashes_a_transform_nor_changes_its_locals():
    subprocess.run([sys.executable, "-c", SAMPLED_WHILE_IT_CHANGES], check=True)
    (log,) = Path().glob("_loader_stacks.*")
    assert '"stage": "Transform"' in log.read_text()
