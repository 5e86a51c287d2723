"""Device profiles: their kernel models, fitted to known times, and their file."""

import json
import random

import numpy as np
import pytest

import ppa
from devices import CALL_US, constant_time_profile, linear_rows, linear_us, matmul_work, write_table
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.kernels.kernel_model import KernelModel, KernelTiming
from ppa.jobs.forecast.kernels.timing_tables import read_timing_table
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.work import TensorSpec

approx = pytest.approx
HEADER = "latency_ms,B,M,N,K"
ABOUT = {"name": "A", "is_gpu": False, "threads": 1, "sources": [], "overheads": {"host_us": {}}}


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
    near, far = from_a_table.costs([matmul_work(*[1024] * 3), matmul_work(*[65_536] * 3)])
    assert far.us == approx(linear_us(*[65_536] * 3), rel=0.15)
    assert (near.extrapolated, far.extrapolated, far.estimator) == (False, True, "learned")


def test_what_was_never_timed_gets_a_stated_fallback(from_a_table):
    works = [matmul_work(64, 64, 64, itemsize=2), *(it.work for it in capture_step("lenet", 2)[:2])]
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


def convolution(channels, groups, strides=()):
    x = TensorSpec((8, channels, 14, 14), strides=strides)
    weight = TensorSpec((channels, channels // groups, 3, 3))
    return operator_work("convolution", [x, weight, None, [1], [1], [1], False, [0], groups])


def test_depthwise_and_grouped_convolutions_have_models_of_their_own():
    flops_per_us = {"conv": 1e5, "grouped conv": 2e4, "depthwise conv": 3e3}

    def families(channels):
        return [convolution(channels, groups) for groups in (1, channels // 8, channels)]

    seen = [it for channels in range(32, 200, 24) for it in families(channels)]
    timings = [KernelTiming(it, it.flops / flops_per_us[it.model_name]) for it in seen]
    profile = DeviceProfile.fit(timings, [], **ABOUT)
    expected = [
        it.flops / rate for it, rate in zip(families(96), flops_per_us.values(), strict=True)
    ]
    assert [it.us for it in profile.costs(families(96))] == approx(expected, rel=0.15)


def test_a_convolution_model_of_format_1_serves_every_family_and_layout():
    seen = [convolution(it, groups) for it in range(8, 200, 8) for groups in (1, it)]
    as_then = [it._replace(family="", layout=()) for it in seen]
    profile = DeviceProfile.fit([KernelTiming(it, it.flops**0.5) for it in as_then], [], **ABOUT)
    assert profile.costs(seen) == profile.costs(as_then)
    assert {it.estimator for it in profile.costs(seen)} == {"learned"}
    last = convolution(8, 8, (1568, 1, 112, 8))
    assert last.layout != seen[1].layout
    assert profile.costs([last]) == profile.costs([seen[1]])


def test_only_a_profile_is_replaced_and_only_a_whole_one_is_read(tmp_path, from_a_table):
    (other := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(ppa.InputError, match="so it stays"):
        ppa.calibrate(out=other)
    assert other.read_text() == "{}"
    from_a_table.write(path := tmp_path / "device.json")
    text = path.read_text()
    for broken, message in [
        (text[:999], "damaged"),
        (text.replace('"version":2', '"version":3'), "Upgrade ppa"),
        (text.replace('"lowest":[', '"lowest":[1,'), "damaged"),
        (text.replace('"latency_us":', '"latency_us":-'), "damaged"),
        (json.dumps(json.loads(text) | {"kinds": {}}), "Make one with `ppa.calibrate`"),
    ]:
        path.write_text(broken)
        with pytest.raises(ppa.InputError, match=message):
            DeviceProfile.read(path)
    constant_time_profile(1, 1).write(path)
    DeviceProfile.check_writable(path)
