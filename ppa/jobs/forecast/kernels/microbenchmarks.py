"""Times kernels on this machine, by training random layer chains under torch's profiler."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from ppa.errors import Error
from ppa.jobs import models, networks
from ppa.jobs.forecast.kernels.device_profile import HostOverheads
from ppa.jobs.forecast.kernels.heap import refault_us_per_byte, resident_heap
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming
from ppa.jobs.forecast.kernels.layer_chains import LayerChainGenerator
from ppa.jobs.forecast.kernels.local_device import watch_waiting_for_cores
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings
from ppa.jobs.ranks.trainers import median_seconds

_SHORTEST_S, _LONGEST_S, _GROUP_S, _MAX_CHAINS = 15e-6, 0.06, 0.06, 16
_MOST_WAITING = 0.08
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Multiples of it spread evenly, however few the budget allows."""


class KernelBenchmark:
    """Runs training steps on one device under the profiler, and reads their kernels' times."""

    def __init__(self, device: torch.device, trace: Path) -> None:
        self._device, self._trace, self._on_gpu = device, trace, device.type == "cuda"

    def _profile(self, step: Callable[[], object], times: int) -> TraceTimings:
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            median_seconds(self._device, step, times)
        profiler.export_chrome_trace(str(self._trace))
        traced = TraceTimings.read(self._trace)
        if self._on_gpu and not traced.is_gpu:
            raise Error(
                "torch's profiler recorded no kernels, as when CUPTI is missing or not permitted. "
                "Mend that, or give `ppa calibrate` a table of timings."
            )
        return traced

    def chain_generator(self) -> LayerChainGenerator:
        """A generator of chains, sized by a first look at the device's rates."""
        side = 4096 if self._on_gpu else 512
        a, b = (torch.ones(it, device=self._device) for it in ((side, side), 2**24))
        flops_per_s = 2 * side**3 / median_seconds(self._device, lambda: a @ a, 5)
        bytes_per_s = 2 * b.nbytes / median_seconds(self._device, lambda: b.mul_(1), 5)
        return LayerChainGenerator(self._device, flops_per_s, bytes_per_s)

    def time_chains(
        self, chains: LayerChainGenerator, number: int, longest_s: float
    ) -> list[KernelTiming]:
        """Time one step of several chains of about one size, as a network's layers are."""
        seconds = _SHORTEST_S * (longest_s / _SHORTEST_S) ** math.sqrt(number * _GOLDEN_RATIO % 1)
        chains.weights, chains.inputs = [], []
        count = min(math.ceil(_GROUP_S / seconds), _MAX_CHAINS)
        drawn = list(filter(None, (chains.draw(seconds * 0.8 ** (n % 4)) for n in range(count))))
        if not chains.weights:
            return []
        optimizer = models.make_optimizer("adam" if number % 5 == 1 else "sgd", chains.weights, 0.0)

        def step() -> None:
            for it in (*chains.weights, *chains.inputs):
                it.grad = None
            torch.autograd.backward([chain().mean() for chain in drawn])
            optimizer.step()

        # The first step picks algorithms and makes the optimiser's state.
        median_seconds(self._device, step, 1)
        return self._profile(step, 1).timings

    def overheads(self) -> HostOverheads:
        """Measure a network so small that the host sets its pace, less the profiler's cost."""
        network = networks.mlp(*[16] * 9).to(self._device)
        x = torch.ones(4, 16, device=self._device)
        optimizer = models.make_optimizer("sgd", [*network.parameters()], 0.0)

        def step() -> None:
            optimizer.zero_grad()
            network(x).mean().backward()
            optimizer.step()

        step_us = 1e6 * median_seconds(self._device, step, 60)
        traced = self._profile(step, times := 10)
        seen, work_us = traced.overheads(), sum(it.us for it in traced.timings)
        each_us = (step_us * times - (0 if self._on_gpu else work_us)) / len(traced.timings)
        factor = max(each_us, 0) / sum(seen.host_us.values())
        host_us = {kind: us * factor for kind, us in seen.host_us.items()}
        return seen.model_copy(update={"host_us": host_us})


def time_kernels(device: torch.device, seconds: float) -> tuple[list[KernelTiming], HostOverheads]:
    """Benchmark the device for about `seconds`."""
    deadline, on_gpu = time.monotonic() + seconds, device.type == "cuda"
    timings: list[KernelTiming] = []
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    # A GPU's memory would not hold what it can work through in the longest time.
    longest_s = min(_LONGEST_S, seconds / 400) / (20 if on_gpu else 1)
    undisturbed: list[KernelTiming] = []
    refaults: list[float] = []
    with (
        resident_heap(device),
        tempfile.TemporaryDirectory(prefix="ppa-") as scratch,
        torch.cuda.device(device if on_gpu else -1),  # -1 selects none
        torch.random.fork_rng([device] if on_gpu else []),
        torch.enable_grad(),
    ):
        bench = KernelBenchmark(device, Path(scratch, "trace.json"))
        overheads, chains, number = bench.overheads(), bench.chain_generator(), 0
        while not timings or time.monotonic() < deadline:
            waiting_share = watch_waiting_for_cores()
            group = bench.time_chains(chains, number := number + 1, max(longest_s, 1e-4))
            timings += group
            undisturbed += group if on_gpu or waiting_share() < _MOST_WAITING else []
            if not on_gpu and number % 16 == 1:  # now and then, since its cost drifts
                refaults.append(refault_us_per_byte())
    refault = {"refault_us_per_byte": statistics.median(refaults or [0])}
    # On a machine that is always busy, that is the speed to expect.
    kept = undisturbed if 4 * len(undisturbed) > len(timings) else timings
    return kept, overheads.model_copy(update=refault)
