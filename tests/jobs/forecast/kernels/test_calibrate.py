"""`ppa calibrate`, on tables of timings and on this machine."""

import contextlib
import gzip
import itertools
import sys
from unittest import mock

import pytest
import torch

import ppa
from conftest import ok, real
from ppa.jobs.forecast.kernels import microbenchmarks
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.kernels.kernel_model import group_by
from ppa.jobs.forecast.kernels.local_device import timing_setting
from ppa.jobs.forecast.kernels.timing_tables import read_timing_table

approx = pytest.approx


def test_one_table_may_hold_several_operators_and_devices(tmp_path):
    rows = ["1;A 1;add;8;8;;;", "0,5;A\xa01;BMM;2;;3;4;5", "2;B 1;add;8;8;;;"]
    text = "\r\n".join(["Latency_ms;Device;Operator;b;h;m;n;k", *rows])
    (table := tmp_path / "kernels.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert [(it.work.flops, it.us) for it in read_timing_table(table)["A 1"]] == [
        (64, 1000),
        (240, 500),
    ]
    with pytest.raises(ppa.InputError, match=r"A 1 and B 1\. Choose one with `device`"):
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


def test_the_recorded_v100_has_nearly_its_published_bandwidth():
    profile = ppa.calibrate(real("kernels") / "add.csv.gz", device="V100", quiet=True).profile
    assert profile.operators["add"].roofline.bytes_per_s == approx(0.92 * 900e9, rel=0.08)


@pytest.mark.parametrize(("waiting", "kept"), [([0, 0.5, 0], [1, 3]), ([0.5] * 3, [1, 2, 3])])
def test_chains_that_waited_for_a_core_are_left_out_unless_all_did(monkeypatch, waiting, kept):
    bench = mock.Mock(time_chains=lambda chains, number, longest_s: [number])
    replaced = {
        "KernelBenchmark": lambda *_: bench,
        "resident_heap": contextlib.nullcontext,
        "refault_us_per_byte": float,
        "watch_waiting_for_cores": lambda shares=iter(waiting): shares.__next__,  # noqa: B008
        "time": mock.Mock(monotonic=itertools.count().__next__),
    }
    for name, it in replaced.items():
        monkeypatch.setattr(microbenchmarks, name, it)
    assert microbenchmarks.time_kernels(torch.device("cpu"), 3)[0] == kept


@pytest.mark.slow
def test_a_new_user_calibrates_this_machine_and_forecasts_the_model_that_the_output_names():
    printed = ok("calibrate", "--budget", "4s", "--device", "cpu")
    assert printed.splitlines()[-1] == "Next: ppa forecast resnet50"
    found = ppa.forecast("resnet50", measure="none").to_dict()
    # An operator has a row for each estimator, and which were fitted in time is up to the machine.
    operators = group_by(found["operators"], lambda it: it["operator"])
    assert sum(it["calls"] for it in operators["aten::convolution_backward"]) == 53
    assert sum(it["ms"] for it in found["operators"]) == approx(found["active_ms"])
    assert found["low_ms"] < found["step_ms"] < found["high_ms"]
    assert "page faults" in operators or sys.platform != "linux"
    assert DeviceProfile.find(None).setting == timing_setting(torch.device("cpu"))
