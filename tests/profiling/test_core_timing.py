"""The fixed work that a profile times for `ppa compare`, and the clocks that time it."""

import subprocess
import sys
import time

import pytest

import ppa
from conftest import write_photos
from ppa import machine
from ppa.profiling import core_timing, reference
from ppa.profiling.reference import ThreadStopwatch


def pause(image, seconds):
    time.sleep(seconds)
    return image


def test_the_reference_loads_no_library_that_a_pipeline_uses():
    code = (
        f"import sys, {reference.__name__} as it; assert it.ReferenceWorkload().cpu_ns();"
        "print(*{'numpy', 'numba', 'PIL', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_a_sleep_is_a_wait_and_work_is_cpu_time():
    watch, until = ThreadStopwatch(), time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    time.sleep(0.05)
    cpu_ns, wait_ns = watch.read()
    assert 9e6 < cpu_ns < 45e6 < wait_ns


@pytest.mark.skipif(not machine.can_pin(), reason="needs two processes on one core")
def test_another_program_on_the_same_core_is_crowding():
    code = (
        f"import time, {reference.__name__} as it; meter = it.CrowdingMeter();"
        "time.sleep(0.5); print(meter.share())"
    )
    with machine.pin_to_cpus(1):
        metering = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        while metering.poll() is None:
            pass
    assert float(metering.communicate()[0]) > 0.7


@pytest.mark.slow
def test_profiles_time_the_same_samples_and_a_new_wait_is_traced(tmp_path, monkeypatch):
    monkeypatch.setattr(core_timing, "SHORTEST_BUDGET_S", 0)
    write_photos(tmp_path / "photos", 12)

    def profile(seconds, samples):
        stages = ["decode_image", ppa.Python(pause, seconds=seconds), {"center_crop": {"size": 8}}]
        pipeline = ppa.Pipeline(source={"path": tmp_path / "photos"}, stages=stages)
        limits = {"splits": "none,pause", "cache": "warm", "workers": 1, "executors": "threads"}
        return ppa.profile(pipeline, budget="3s", samples=samples, batch_size=4, **limits)

    comparison = ppa.compare(profile(0, 8), profile(0.01, 10), fail_below=0.9)
    splits = {it.name: it for it in comparison.changes if it.kind == "split"}
    assert splits.keys() == {"none", "pause"}
    assert splits["none"].fails
    assert splits["none"].added_wait_us > 9000 > splits["pause"].added_wait_us
    assert comparison.slowed_stages[0].name == "pause"
