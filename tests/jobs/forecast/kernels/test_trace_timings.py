"""Kernel timings and host overheads from profiler traces."""

import json

import numpy as np
import pytest
import torch

import ppa
from conftest import real
from devices import matmul_work
from ppa.jobs import models
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings
from ppa.jobs.ranks.trainers import RankTrainer

approx = pytest.approx


def put_on_a_steady_clock(path, tick_us=10):
    """A tick for each start and end, so that the events keep their order but not their noise."""
    trace = json.loads(path.read_text())
    events = [it for it in trace["traceEvents"] if it["ph"] == "X"]
    spans = [(it["ts"], it["ts"] + it["dur"]) for it in events]
    ticks = np.unique(spans, return_inverse=True)[1].reshape(-1, 2)
    for event, (start, end) in zip(events, (tick_us * ticks).tolist(), strict=True):
        event.update(ts=start, dur=end - start)
    path.write_text(json.dumps(trace | {"traceEvents": events}))


@pytest.mark.parametrize("name", ["lenet", "dlrm"])
def test_a_real_steps_trace_has_the_work_that_its_capture_has(tmp_path, name):
    (trainer := RankTrainer(models.make_workload(name, 8), torch.device("cpu"))).step()
    with torch.profiler.profile(record_shapes=True) as profiler:
        trainer.step()
    profiler.export_chrome_trace("trace.json")
    put_on_a_steady_clock(tmp_path / "trace.json")
    traced = TraceTimings.read(tmp_path / "trace.json")
    kinds = ("conv", "linear", "bmm", "pool", "lookup")
    wanted = [it.work for it in capture_step(name, 8) if it.work.kind in kinds]
    assert sorted(it.work for it in traced.timings if it.work.kind in kinds) == sorted(wanted)
    (tmp_path / "add.csv").write_text("device,latency_ms,B,H\nT4,1,2,3")
    with pytest.raises(ppa.InputError, match="some of a CPU"):
        ppa.calibrate("trace.json", "add.csv", quiet=True)
    ppa.calibrate("trace.json", quiet=True)
    made = ppa.forecast(name, batch_size=8)
    assert made.fallback_share < 0.2
    assert made.active_ms == approx(sum(it.us for it in traced.timings) / 1000, rel=0.05)


def test_on_a_gpu_an_operator_has_its_kernels_time_and_none_of_the_bus(tmp_path):
    def event(kind, name, at, us, **args):
        return {
            "ph": "X",
            "cat": kind,
            "name": name,
            "ts": at,
            "dur": us,
            "tid": kind == "kernel",
            "args": args,
        }

    def shapes(*dims):
        return {"Input Dims": dims, "Input type": ["float"] * len(dims)}

    events = [
        event("cpu_op", "aten::linear", 0, 50, **shapes([2, 3], [4, 3])),
        event("cpu_op", "aten::mm", 10, 30, **shapes([2, 3], [3, 4])),
        event("cpu_op", "aten::copy_", 11, 9, **shapes([2, 3], [2, 3])),
        *(event("cuda_runtime", "cudaLaunchKernel", at, 5, correlation=at) for at in (12, 30)),
        *(event("kernel", "gemm", 200 + 10 * at, 70, correlation=at) for at in (12, 30)),
        event("cpu_op", "aten::_to_copy", 60, 20, **shapes([2, 3])),
        event("cuda_runtime", "cudaMemcpyAsync", 62, 5, correlation=62),
        event("gpu_memcpy", "Memcpy HtoD", 600, 900, correlation=62),
    ]
    trace = {"deviceProperties": [{"name": "G1"}], "traceEvents": events}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    traced = TraceTimings.read(tmp_path / "trace.json")
    assert (traced.device, traced.timings) == ("G1", [KernelTiming(matmul_work(2, 3, 4), 140)])
    assert traced.overheads().host_us["launch"] >= 10


def test_a_recorded_h100_gives_a_profile_of_its_bfloat16_kernels():
    (trace,) = real("traces").glob("qwen-*")
    profile = ppa.calibrate(trace, quiet=True).profile
    assert "H100" in profile.name
    assert profile.operators["linear"].variant == [2]
    assert 2 < sum(profile.overheads.host_us.values()) < 200
