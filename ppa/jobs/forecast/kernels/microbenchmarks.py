"""Timing the micro-benchmarks on this machine, under the profiler, and reading its traces."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import nnls
from torch.profiler import ProfilerActivity

from ppa.errors import Error
from ppa.jobs import models, networks
from ppa.jobs.forecast.kernels.device_profile import HostOverheads
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming
from ppa.jobs.forecast.kernels.layer_chains import LayerChainGenerator
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings

StepFunction = Callable[[], object]
_SHORTEST_S, _LONGEST_S, _GROUP_S, _MAX_CHAINS = 15e-6, 0.06, 0.06, 16
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Multiples of it spread evenly, however few the budget allows."""


class KernelBenchmark:
    def __init__(self, device: torch.device, trace: Path) -> None:
        self._device, self._trace, self._on_gpu = device, trace, device.type == "cuda"
        self._gaps: list[tuple[int, float, float]] = []
        """For each trace: its operators, the bytes that they made, and the time outside them."""

    def _seconds(self, step: StepFunction, times: int) -> float:
        found = []
        for _ in range(times):
            started = time.perf_counter()
            step()
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            found.append(time.perf_counter() - started)
        return statistics.median(found)

    def _traced(self, step: StepFunction, times: int) -> TraceTimings:
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            outside_us = 1e6 * self._seconds(step, times) * times
        profiler.export_chrome_trace(str(self._trace))
        timings = (traced := TraceTimings.read(self._trace)).timings
        if self._on_gpu and not traced.is_gpu:
            raise Error(
                "torch's profiler recorded no kernels, as when CUPTI is missing or not permitted. "
                "Mend that, or give `ppa calibrate` a table of timings."
            )
        outside_us -= sum(it.us for it in timings)
        self._gaps.append((len(timings), sum(it.work.made_bytes for it in timings), outside_us))
        return traced

    def release_us_per_byte(self) -> float:
        gaps = np.array(self._gaps)
        gaps /= np.sqrt(gaps[:, :1] + gaps[:, 1:2] / 1e6)  # since longer gaps vary more
        return 0 if self._on_gpu else float(nnls(gaps[:, :2], gaps[:, 2])[0][1])

    def blocks(self) -> LayerChainGenerator:
        """Sized by a first look at the device's rates."""
        side = 4096 if self._on_gpu else 512
        a, b = (torch.ones(it, device=self._device) for it in ((side, side), 2**24))
        flops_per_s = 2 * side**3 / self._seconds(lambda: a @ a, 5)
        return LayerChainGenerator(
            self._device, flops_per_s, 2 * b.nbytes / self._seconds(lambda: b.mul_(1), 5)
        )

    def group(
        self, blocks: LayerChainGenerator, number: int, longest_s: float
    ) -> list[KernelTiming]:
        """Blocks of about one size, as a network's layers are, trained as one."""
        seconds = _SHORTEST_S * (longest_s / _SHORTEST_S) ** math.sqrt(number * _GOLDEN_RATIO % 1)
        blocks.weights, blocks.inputs = [], []
        count = min(math.ceil(_GROUP_S / seconds), _MAX_CHAINS)
        drawn = list(filter(None, (blocks.draw(seconds * 0.8 ** (n % 4)) for n in range(count))))
        if not blocks.weights:
            return []
        updates = models.make_optimizer("adam" if number % 5 == 1 else "sgd", blocks.weights, 0.0)

        def step() -> None:
            for it in (*blocks.weights, *blocks.inputs):
                it.grad = None
            torch.autograd.backward([block().mean() for block in drawn])
            updates.step()

        # The first step picks algorithms and makes the optimiser's state.
        if self._seconds(step, 1) < 0.1:
            self._seconds(step, 1)
        return self._traced(step, 1).timings

    def overheads(self) -> HostOverheads:
        """From a network so small that the host sets its pace, and without the profiler's cost."""
        network = networks.mlp(*[16] * 9).to(self._device)
        x = torch.ones(4, 16, device=self._device)
        updates = models.make_optimizer("sgd", [*network.parameters()], 0.0)

        def step() -> None:
            updates.zero_grad()
            network(x).mean().backward()
            updates.step()

        step_us, traced = 1e6 * self._seconds(step, 60), self._traced(step, times := 10)
        seen, work_us = traced.overheads(), sum(it.us for it in traced.timings)
        each_us = (step_us * times - work_us * (not self._on_gpu)) / len(traced.timings)
        factor = max(each_us, 0) / sum(seen.host_us.values())
        return seen.model_copy(
            update={"host_us": {k: us * factor for k, us in seen.host_us.items()}}
        )


def time_kernels(device: torch.device, seconds: float) -> tuple[list[KernelTiming], HostOverheads]:
    deadline, timings = time.monotonic() + seconds, list[KernelTiming]()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    # A GPU's memory would not hold what it can work through in the longest time.
    longest_s = min(_LONGEST_S, seconds / 400) / (20 if device.type == "cuda" else 1)
    with (
        tempfile.TemporaryDirectory(prefix="ppa-") as scratch,
        torch.cuda.device(device if device.type == "cuda" else -1),  # -1 selects none
        torch.random.fork_rng([device] * (device.type == "cuda")),
        torch.enable_grad(),
    ):
        bench = KernelBenchmark(device, Path(scratch, "trace.json"))
        overheads, blocks, number = bench.overheads(), bench.blocks(), 0
        while not timings or time.monotonic() < deadline:
            timings += bench.group(blocks, number := number + 1, max(longest_s, 1e-4))
    release = {"release_us_per_byte": bench.release_us_per_byte()}
    return timings, overheads.model_copy(update=release)
