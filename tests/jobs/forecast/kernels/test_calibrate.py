"""Device profiles: from tables, from traces and from this machine."""

import gzip
import json
import random

import numpy as np
import pytest
import torch

import ppa
from conftest import ok, real
from devices import CALL_US, constant_time_profile, linear_rows, linear_us, write_table
from ppa.jobs import models
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.kernels.kernel_model import KernelModel, KernelTiming
from ppa.jobs.forecast.kernels.timing_tables import read_timing_table
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.work import TensorSpec
from ppa.jobs.ranks.trainers import RankTrainer

approx = pytest.approx
HEADER = "latency_ms,B,M,N,K"


def product(rows, inner, columns, itemsize=4):
    return operator_work(
        "mm", [TensorSpec((rows, inner), itemsize), TensorSpec((inner, columns), itemsize)]
    )


@pytest.fixture(scope="module")
def from_a_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    table = write_table(folder / "linear.csv", HEADER, linear_rows(900))
    ppa.calibrate(table, out=folder / "device.json", db=folder / "db", quiet=True)
    return DeviceProfile.read(folder / "device.json")


def test_a_learned_model_finds_the_tiles_that_the_roofline_misses(from_a_table, tmp_path):
    (unseen,) = read_timing_table(
        write_table(tmp_path / "linear.csv", HEADER, linear_rows(300, 1))
    ).values()
    model, works = from_a_table.operators["linear"], [it.work for it in unseen]
    learned, plain = (
        np.abs(us / [it.us for it in unseen] - 1).mean()
        for us in (model.timed_us(works), model.roofline.us(works))
    )
    assert learned < min(0.03, 0.7 * plain)
    assert model.error == approx(learned, abs=0.015)
    assert model.call_us == approx(CALL_US - 2, abs=1.5)


def test_far_beyond_the_shapes_seen_the_roofline_holds_and_it_says_so(from_a_table):
    near, far = from_a_table.costs([product(*[1024] * 3), product(*[65_536] * 3)])
    assert far.us == approx(linear_us(*[65_536] * 3), rel=0.15)
    assert (near.extrapolated, far.extrapolated, far.estimator) == (False, True, "learned")


def test_what_was_never_timed_gets_a_stated_fallback(from_a_table):
    works = [product(64, 64, 64, itemsize=2), *(it.work for it in capture_step("lenet", 2)[:2])]
    assert [it.estimator for it in from_a_table.costs(works)] == ["fallback: linear"] * 3


def test_look_ups_are_dearer_once_the_table_outgrows_the_cache():
    def lookup(rows, count):
        return operator_work("embedding", [TensorSpec((rows, 16)), TensorSpec((count,), 8)])

    def us(rows, count):
        return 5 + count * (0.01 + 0.1 * max(1 - 4e6 / (64 * rows), 0))

    draws = random.Random(0)
    shapes = [(int(10 ** draws.uniform(3, 7)), int(10 ** draws.uniform(2, 4))) for _ in range(80)]
    model = KernelModel.fit([KernelTiming(lookup(*it), us(*it)) for it in shapes])
    asked = [(2000, 5000), (125_000, 5000), (10**8, 5000)]
    assert model.us([lookup(*it) for it in asked]) == approx([us(*it) for it in asked], rel=0.1)
    assert (model.estimator, model.roofline.cache_bytes) == ("cache", approx(4e6, rel=0.2))


def test_calls_that_grow_slower_down_a_table_are_not_taken_for_the_kernels(tmp_path):
    sizes = [int(2 ** random.Random(n).uniform(8, 14)) for n in range(600)]
    rows = [((30 + n / 3 + 12 * it**2 / 5e5) / 1000, it, it) for n, it in enumerate(sizes)]
    (timings,) = read_timing_table(
        write_table(tmp_path / "add.csv", "latency_ms,B,H", rows)
    ).values()
    model = KernelModel.fit(timings, with_call=True)
    assert model.drift_us == approx(200, rel=0.1)
    assert model.us([operator_work("add", [TensorSpec((2048, 2048))] * 2)]) == approx(
        [100], rel=0.15
    )


def test_one_table_may_hold_several_operators_and_devices(tmp_path):
    rows = ["1;A 1;add;8;8;;;", "0,5;A\xa01;BMM;2;;3;4;5", "2;B 1;add;8;8;;;"]
    text = "\r\n".join(["Latency_ms;Device;Operator;b;h;m;n;k", *rows])
    (table := tmp_path / "kernels.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert [(it.work.flops, it.us) for it in read_timing_table(table)["A 1"]] == [
        (64, 1000),
        (240, 500),
    ]
    with pytest.raises(ppa.InputError, match=r"A 1 and B 1\. Choose one with --device"):
        ppa.calibrate(table, quiet=True)
    made = ppa.calibrate(table, device="b", quiet=True)
    assert made.operators == ppa.sql("SELECT * EXCLUDE (run_id) FROM calibrations").to_pylist()
    assert [(it["device"], it["operator"]) for it in made.operators] == [("B 1", "add")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("times.csv", "latency_ms,B,H\n1,2,3", "does not say what it times"),
        ("add.csv", "latency_ms,B\n1,2", 'column "H" is not known'),
        ("add.csv", "latency_ms,B,H\n1,2,3\n-1,2,3", "row 2: latency_ms must be"),
        ("add.csv", "latency_ms,B,H\n1,2,3\n1,,3", "row 2: B must be"),
        ("add.csv", "latency_ms,B,H\n1,2.5,3", "not the sizes"),
        ("add.csv", "latency_ms,B,H\n", "has no rows"),
        ("add.csv", "device,latency_ms,B,H\nT4,1,2,3\n,1,2,3", "row 2: its device is blank"),
        ("add.csv.gz", "plain", "is damaged"),
        ("a.csv", "operator,latency_ms\nliner,1", 'Did you mean "linear"'),
        (
            "trace.json",
            '[{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1}]',
            "record_shapes",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ppa.InputError, match=message):
        ppa.calibrate(name, quiet=True)
    assert not (tmp_path / "ppa-device.json").exists()


def test_only_a_profile_is_replaced_and_only_a_whole_one_is_read(tmp_path, from_a_table):
    (other := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(ppa.InputError, match="so it stays"):
        ppa.calibrate(out=other)
    assert other.read_text() == "{}"
    from_a_table.write(path := tmp_path / "device.json")
    text = path.read_text()
    for broken, message in [
        (text[:999], "damaged"),
        (text.replace('"version":1', '"version":2'), "Upgrade ppa"),
        (text.replace('"lowest":[', '"lowest":[1,'), "damaged"),
        (text.replace('"latency_us":', '"latency_us":-'), "damaged"),
        (json.dumps(json.loads(text) | {"kinds": {}}), "Make one with: ppa calibrate"),
    ]:
        path.write_text(broken)
        with pytest.raises(ppa.InputError, match=message):
            DeviceProfile.read(path)
    constant_time_profile(1, 1).write(path)
    DeviceProfile.claim(path)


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
    traced, kinds = (
        TraceTimings.read(tmp_path / "trace.json"),
        ("conv", "linear", "bmm", "pool", "lookup"),
    )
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
    assert (traced.device, traced.timings) == ("G1", [KernelTiming(product(2, 3, 4), 140)])
    assert traced.overheads().host_us["launch"] >= 10


def test_a_recorded_h100_gives_a_profile_of_its_bfloat16_kernels():
    (trace,) = real("traces").glob("qwen-*")
    profile = ppa.calibrate(trace, quiet=True).profile
    assert "H100" in profile.name
    assert profile.operators["linear"].variant == [2]
    assert 2 < sum(profile.overheads.host_us.values()) < 200


def test_the_recorded_v100_has_nearly_its_published_bandwidth():
    profile = ppa.calibrate(real("kernels") / "add.csv.gz", device="V100", quiet=True).profile
    assert profile.operators["add"].roofline.bytes_per_s == approx(0.92 * 900e9, rel=0.08)


@pytest.mark.slow
def test_a_new_user_calibrates_this_machine_and_forecasts_by_following_the_output():
    printed = ok("calibrate", "--budget", "4s", "--device", "cpu")
    assert printed.splitlines()[-1] == "Next: ppa forecast resnet50"
    found = json.loads(ok("forecast", "resnet50", "--json"))
    # Which of them takes longest is up to the machine.
    operators = {it["operator"]: it for it in found["operators"]}
    assert operators["aten::convolution_backward"]["calls"] == 53
    assert sum(it["ms"] for it in operators.values()) == approx(found["active_ms"])
    assert found["low_ms"] < found["step_ms"] == approx(32_000 / found["samples_per_s"])
