"""Collectives on side streams, timed on a stand-in for a GPU whose host is far ahead of it."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ppa.jobs.watch.hooks import cuda_clock, installer, tracer


class Gpu:
    """Each stream knows when its queued work will be over. Waiting is torch's own code."""

    def __init__(self, monkeypatch):
        gpu, real = self, torch.cuda.Stream

        class Event:
            def __init__(self, enable_timing=False):
                self.at_s = None

            def record(self, stream):
                self.at_s = stream.done_s

            def wait(self, stream):
                stream.done_s = max(stream.done_s, self.at_s)

            def query(self):
                return True

            def elapsed_time(self, later):
                return 1000 * (later.at_s - self.at_s)

        class Stream:
            done_s = 0.0
            wait_event, wait_stream = real.wait_event, real.wait_stream

            def record_event(self):
                (event := Event()).record(self)
                return event

        self.Stream = Stream
        self.default = self.current = Stream()
        stand_ins = {
            "Event": Event,
            "Stream": Stream,
            "current_stream": lambda _=None: gpu.current,
            "default_stream": lambda _=None: gpu.default,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "memory_reserved": lambda _: 1,
            "get_device_properties": lambda _: None,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.distributed, "all_gather_into_tensor", self.work)
        monkeypatch.setattr(tracer, "time", SimpleNamespace(monotonic=lambda: 0.0))
        monkeypatch.setattr(cuda_clock, "time", SimpleNamespace(monotonic=lambda: 1e9))

    def work(self, seconds):
        self.current.done_s += seconds

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


def phases(folder, forward, backward=lambda: None):
    """A step's seconds in forward, backward and comm."""

    class Model(torch.nn.Module):
        def forward(self, batch):
            forward()
            return batch.requires_grad_()

    def in_another_thread(_):
        with ThreadPoolExecutor(1) as autograd:
            autograd.submit(backward).result()

    settings = {"folder": str(folder), "origin": time.monotonic(), "operators": 0}
    settings["pause_s"] = 30
    installed = installer.install(json.dumps(settings))
    try:
        for batch in torch.utils.data.DataLoader(torch.ones(1, 1)):
            (loss := Model()(batch).sum()).register_hook(in_another_thread)
            loss.backward()
    finally:
        installed.remove()
    (file,) = folder.glob("_steps.*")
    step = json.loads(file.read_text())
    return pytest.approx([step["forward_s"], step["backward_s"], step["comm_s"]], abs=1e-4)


def sharded_layers(gpu, gather_s, by_event):
    """Four layers of a second each. The next one's weights are gathered meanwhile, as in FSDP."""
    side = gpu.Stream()

    def gather():
        with gpu.on(side):
            torch.distributed.all_gather_into_tensor(gather_s)
            return side.record_event()

    def run():
        side.wait_stream(gpu.current)
        gathered = gather()
        for layer in range(4):
            gpu.current.wait_event(gathered) if by_event else gpu.current.wait_stream(side)
            if layer < 3:
                gathered = gather()
            gpu.work(1)

    return run


@pytest.mark.parametrize("by_event", [True, False], ids=["fully_shard", "FSDP 1"])
@pytest.mark.parametrize(("gather_s", "exposed_s"), [(0.75, 0.75), (1.5, 1.5 + 3 * 0.5)])
@pytest.mark.parametrize("on_default", [True, False])
def test_only_the_wait_for_an_overlapped_all_gather_counts(
    gpu, tmp_path, by_event, gather_s, exposed_s, on_default
):
    layers = sharded_layers(gpu, gather_s, by_event)
    with gpu.on(gpu.default if on_default else gpu.Stream()):
        assert phases(tmp_path, layers, layers) == [4, 4, 2 * exposed_s]


def test_a_collective_on_the_computing_stream_counts_whole(gpu, tmp_path):
    def forward():
        torch.distributed.all_gather_into_tensor(2)
        gpu.work(1)

    assert phases(tmp_path, forward) == [1, 0, 2]


def test_a_wait_for_other_work_on_a_side_stream_is_not_communication(gpu, tmp_path):
    def forward():
        with gpu.on(side := gpu.Stream()):
            gpu.work(2)
        gpu.current.wait_stream(side)

    assert phases(tmp_path, forward) == [2, 0, 0]
