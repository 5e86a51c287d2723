"""`ppa scale`: what it measures on real ranks, and what it predicts."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import ppa
from conftest import ok, run_ppa
from ppa import machine
from ppa.jobs.ranks.trainers import StepTiming
from ppa.jobs.scaling.communication import BUCKET_BYTES, NetworkLink, predict_step
from ppa.jobs.scaling.interference import Interference
from ppa.jobs.scaling.measurements import ScalingMeasurements
from ppa.jobs.scaling.options import ScalingOptions
from training_jobs import rows, run_torchrun

approx = pytest.approx
two_cores = pytest.mark.skipif(machine.usable_cpus() < 2, reason="needs two cores")
QUICK = ["--rounds", "1", "--duration", "10ms"]
MODELS = """
import os, time, torch

def small(batch_size):
    torch.empty(2**42 * (batch_size > 8), dtype=torch.uint8)
    return torch.nn.Linear(8, 8), (torch.randn(batch_size, 8),), torch.sum

def uneven(batch_size):
    delay_s = 0.1 if os.environ["RANK"] == "1" else 0.02
    return *small(batch_size)[:2], lambda scores: time.sleep(delay_s) or scores.sum()

def dying(batch_size):
    open(f"pid{os.getpid()}", "w").close()
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), 9)
    return small(batch_size)

def wrong(batch_size):
    return torch.nn.Linear(8, 8)
"""


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "m.py").write_text(MODELS)


@pytest.mark.slow
@two_cores
def test_ranks_that_fit_are_measured_and_a_batch_that_does_not_is_a_row():
    with machine.pin_to_cpus(2):
        found = json.loads(ok("scale", "m.py:small", "--batch-sizes", "8,64", *QUICK, "--json"))
    weak = [it for it in found["rows"] if (it["scaling"], it["method"]) == ("weak", "p2p")]
    assert [(it["ranks"], it["basis"]) for it in weak[:5]] == [
        (1, "measured"),
        (2, "measured"),
        (4, "predicted"),
        (8, "predicted"),
        (64, "predicted"),
    ]
    assert all(it["samples_per_s"] and it["target"] and it["efficiency"] for it in weak[:5])
    assert [(it["bottleneck"], it["step_ms"]) for it in weak[5:]] == [("memory", None)] * 5
    assert found["gradient_bytes"] == 4 * 72
    assert rows("SELECT max(ranks), max(len(peak_bytes)) FROM scale_trials") == [(2, 2)]
    assert rows("SELECT count(*) FROM scale_rows") == [(len(found["rows"]),)]


@pytest.mark.slow
@two_cores
def test_a_prediction_waits_for_the_slowest_rank():
    options = {"methods": "p2p", "scaling": "weak", "rounds": 1, "duration": "10ms"}
    with machine.pin_to_cpus(2):
        found = ppa.scale("m.py:uneven", ranks=4, batch_sizes=4, quiet=True, **options)
    one, four = found.rows
    assert (one["basis"], four["basis"]) == ("measured", "predicted")
    assert four["compute_ms"] > 100  # as rank 1 sleeps, though rank 0 alone does not
    assert rows("SELECT ranks, spread > 0 FROM scale_trials") == [(1, True)]


@pytest.mark.slow
def test_one_core_measures_one_rank_and_predicts_over_a_given_link():
    with machine.pin_to_cpus(1):
        said = ok(
            "scale", "LeNet", "--ranks", "2", "--scaling", "weak", "--link", "1Gbit/s", *QUICK
        )
    assert "125 MB/s and 20 µs (--link)" in said
    assert "Next: ppa recommend --target" in said
    assert rows("SELECT DISTINCT ranks, basis FROM scale_rows ORDER BY 1") == [
        (1, "measured"),
        (2, "predicted"),
    ]


@pytest.mark.slow
@two_cores
def test_under_torchrun_rank_0_reports_and_shared_cores_are_refused():
    command = ["-m", "ppa", "scale", "m.py:small", "--batch-sizes", "4", *QUICK, "--json"]
    found = json.loads(run_torchrun(2, *command).stdout)
    assert {it["ranks"] for it in found["rows"] if it["basis"] == "measured"} == {1, 2}
    crowded = {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": "4096"}
    assert "says nothing of scaling" in run_ppa("scale", "lenet", env=os.environ | crowded).stderr
    assert len(ppa.runs()) == 1


@pytest.mark.slow
@two_cores
def test_a_dead_rank_ends_the_others():
    with pytest.raises(ppa.Error, match=f"rank 1 died .{signal.SIGKILL.name}"):
        ppa.scale("m.py:dying", ranks=2, batch_sizes=4, quiet=True)
    assert {psutil.pid_exists(int(it.name[3:])) for it in Path().glob("pid*")} == {False}
    assert rows("SELECT status FROM runs") == [("failed",)]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet5", {}, 'Did you mean "resnet50"'),
        ("lenet", {"methods": "ring"}, "allreduce, p2p"),
        ("lenet", {"latency": "5us"}, "describes a `link`"),
        ("m.py:wrong", {"ranks": 1}, r"must return \(model, inputs, loss\)"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.scale(model, **options, quiet=True)


@pytest.mark.parametrize(
    ("method", "ranks", "bytes_per_s", "overlaps", "added_ms"),
    [
        ("p2p", 4, 1e9, True, 629.7456),
        ("allreduce", 4, 1e9, False, 159.6864),
        ("allreduce", 4, 1e9, True, 114.6864),  # the link sets the pace
        ("allreduce", 4, 1e11, True, 0.993216),  # only the last bucket shows
        ("allreduce", 1, 1e9, True, 0),
    ],
)
def test_communication_adds_its_exposed_time_to_a_step(
    method, ranks, bytes_per_s, overlaps, added_ms
):
    alone, link = StepTiming(100, 90, 60, 8), NetworkLink(1e-4, bytes_per_s, overlaps)
    assert predict_step(alone, method, ranks, 4 * BUCKET_BYTES, link).step_ms == approx(
        100 + added_ms
    )


def test_strong_scaling_is_limited_by_its_small_batches_down_to_one_sample():
    plan = ScalingOptions(
        "m", (1, 2, 8), (8,), ("p2p",), ("strong",), 1, 1, 1e12, 1e-9, 8, 1, False
    )
    timed = [
        cell._asdict()
        | {"step_ms": 10 + cell.batch_size, "compute_ms": 10 + cell.batch_size}
        | {"backward_ms": 1, "optimizer_ms": 0, "peak_bytes": [1], "contention": 0, "spread": 0}
        for cell in plan.timed_configs()
    ]
    found = ScalingMeasurements(plan, timed, gradient_bytes=4).rows()
    assert [it["step_ms"] for it in found] == approx([18, 14, 11], abs=0.01)
    assert [it["bottleneck"] for it in found] == ["compute", "small_batch", "small_batch"]


def test_a_row_gives_the_rate_of_all_ranks_and_the_target_of_one_node():
    options = ScalingOptions(
        "m", (1, 16), (8,), ("p2p",), ("weak",), 1, 1, None, None, 8, 16, False
    )
    parts = {"compute_ms": 30, "backward_ms": 20, "optimizer_ms": 1, "peak_bytes": [1]}
    timed = [
        config._asdict() | parts | {"step_ms": step_ms}
        for config, step_ms in zip(options.timed_configs(), (40, 50), strict=True)
    ]
    rows = ScalingMeasurements(options, timed).rows()
    found = [(it["samples_per_s"], it["target"], it["efficiency"]) for it in rows]
    assert found == [approx((200, 200, 1)), approx((2560, 1280, 0.8))]


@pytest.mark.parametrize("timed", [1, 2, 8])
@pytest.mark.parametrize("ranks", [2, 64])
def test_the_slowest_of_many_ranks_is_predicted_from_a_few(timed, ranks):
    random = np.random.default_rng(timed)
    interference = Interference.of(100, random.normal(110, 5, (timed, 4000)))
    slowest = interference.slowest_of(ranks, StepTiming(100, 90, 60, 8))
    truth = random.normal(110, 5, (ranks, 4000)).max(axis=0).mean()
    assert slowest == approx((truth, truth - 10, 60, 8), abs=0.6)


def test_a_drift_that_all_ranks_share_makes_none_a_straggler():
    assert Interference.of(100, [[80, 120, 130]] * 4) == approx((0.1, 0))
