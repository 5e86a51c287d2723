"""Timing a step's operators on this CPU, and keeping their times in the device profile."""

import functools
import json
import multiprocessing
import resource
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from rich.console import Console
from torch import nn

import ppa
from devices import constant_time_profile
from ppa.jobs.forecast import measure
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels import heap, local_device, operator_timer
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.ranks.task import device_name
from ppa.reporting.forecast import print_forecast

CPU, PATH = torch.device("cpu"), Path("ppa-device.json")


def small(size):
    convolutions = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)]
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(), nn.Linear(36, 5))
    labels = torch.zeros(size, dtype=torch.long)
    return network, torch.randn(size, 3, 8, 8), lambda y: nn.functional.cross_entropy(y, labels)


def recurrent(size):
    network = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 4))
    return network, torch.zeros(size, 3, dtype=torch.long), lambda y: y[0].mean()


def of_this_cpu(kernel_us=100, **changes):
    setting = local_device.timing_setting(CPU) | changes
    profile = constant_time_profile(kernel_us, 1, False, device_name(CPU))
    return profile.model_copy(update={"setting": setting})


@pytest.fixture(autouse=True)
def _a_profile_of_this_cpu_as_if_it_were_idle(monkeypatch, _in_a_folder_of_its_own):
    monkeypatch.setattr(local_device, "_waited_for_cores_s", lambda: 0)
    monkeypatch.setattr(operator_timer, "_MOST_PASSES", 3)
    monkeypatch.setattr(heap, "_HOLES", 0)
    of_this_cpu().write(PATH)


forecast = functools.partial(ppa.forecast, batch_size=2, quiet=True)


def test_every_call_is_timed_once_and_then_serves_any_machine(monkeypatch):
    state, made = torch.get_rng_state(), forecast(small)
    assert torch.equal(state, torch.get_rng_state())
    kept, calls = DeviceProfile.read(PATH), capture_step(small, 2)
    assert kept.measured_us.keys() == {it.key for it in calls}
    assert kept.model_copy(update={"measured_us": {}}) == of_this_cpu()
    assert made.active_ms == pytest.approx(sum(kept.measured_us[it.key] for it in calls) / 1000)
    assert ppa.sql("SELECT measured_share AS it FROM forecasts").to_pylist() == [{"it": 1}]
    print_forecast(out := Console(record=True, width=200), made)
    assert "100% is measured and 0% predicted" in out.export_text()

    again = forecast(small)
    assert (again.step_ms, again.timing_note) == (made.step_ms, None)
    assert f"{len(kept.measured_us)} new timings" in forecast(small, measure="all").timing_note
    monkeypatch.setattr(local_device, "device_name", lambda _: "another")
    assert forecast(small).measured_share == 1
    assert 0 < forecast(small, batch_size=3).measured_share < 0.9  # the update is the same


@pytest.mark.parametrize(("name", "on_gpu"), [("lenet", True), ("transformer", False)])
def test_a_call_made_again_has_the_arguments_that_it_was_captured_with(name, on_gpu):
    pool = operator_timer.ArgumentPool(CPU, 2**22)
    specs = {it.key: it.spec for it in capture_step(name, 2, "adam", on_gpu) if it.work.bytes < 1e6}
    seen = []

    class Seen(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(measure.CallSpec.of(func, args, kwargs or {}, lambda _: False).key)
            return func(*args, **(kwargs or {}))

    for spec in specs.values():
        call = pool.call(spec)
        with Seen():
            call()
    assert seen == list(specs)


def test_calls_that_depend_on_indices_or_hidden_state_are_predicted():
    made = forecast(recurrent)
    predicted = {it["operator"][6:] for it in made.operators if it["estimator"] != "measured"}
    assert predicted == {"embedding", "embedding_dense_backward", "mkldnn_rnn_layer_backward"}


def test_on_a_gpu_calls_for_which_cuda_has_other_kernels_are_predicted():
    calls = capture_step(small, 2, on_gpu=True)
    left = {it.operator[6:] for it in calls if not measure._can_time(it, on_gpu=True)}
    assert left == {"native_batch_norm", "native_batch_norm_backward", "bernoulli_"}


@pytest.mark.parametrize(
    ("profile", "options", "note"),
    [
        (lambda: of_this_cpu(threads="99"), {}, "is for threads = 99"),
        (lambda: of_this_cpu(torch="1.0"), {}, "is for torch = 1.0"),
        (lambda: of_this_cpu().model_copy(update={"setting": None}), {}, "does not say"),
        (lambda: of_this_cpu().model_copy(update={"name": "another"}), {}, "None"),
        (of_this_cpu, {"measure": "none"}, "None"),
        (lambda: of_this_cpu(kernel_us=1e9), {}, "did not fit"),
    ],
)
def test_nothing_is_timed_for_another_setting_or_beyond_the_budget(profile, options, note):
    profile().write(PATH)
    before, made = PATH.read_bytes(), forecast(small, **options)
    assert (made.measured_share, PATH.read_bytes()) == (0, before)
    assert note in str(made.timing_note)


def test_a_gpus_setting_includes_what_picks_its_kernels(monkeypatch):
    monkeypatch.setattr(local_device, "device_name", lambda _: "G1")
    setting = local_device.timing_setting(gpu := torch.device("cuda"))
    assert local_device.setting_difference(setting, gpu) is None
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert local_device.setting_difference(setting, gpu).startswith("TF32")


def test_a_call_too_large_for_the_memory_is_predicted():
    made = forecast(lambda n: (nn.Linear(10**6, 10**6), torch.randn(n, 10**6), torch.sum))
    estimators = {it["operator"]: it["estimator"] for it in made.operators}
    assert (estimators["aten::sum"], estimators["aten::mm"]) == (
        "measured",
        "fallback: elementwise",
    )


def test_timings_on_a_busy_machine_are_dropped(monkeypatch):
    monkeypatch.setattr(local_device, "_waited_for_cores_s", iter([0, 1e6]).__next__)
    made = forecast(small)
    assert (made.measured_share, DeviceProfile.read(PATH).measured_us) == (0, {})
    assert "other work" in made.timing_note


@pytest.mark.parametrize(
    ("meanwhile", "reason"),
    [
        (lambda: of_this_cpu(threads="99").write(PATH), "another setting"),
        (lambda: PATH.write_text("notes"), "no longer a device profile"),
        (lambda: PATH.chmod(0o444), "read-only"),
    ],
)
def test_a_file_that_must_not_take_the_timings_stays_as_it_is(monkeypatch, meanwhile, reason):
    after = []

    def timed(specs, *_):
        meanwhile()
        after.append(PATH.read_bytes())
        return {it.key: 5 for it in specs}

    monkeypatch.setattr(measure, "time_operators", timed)
    made = forecast(small)
    assert (made.measured_share, [PATH.read_bytes()]) == (1, after)
    assert reason in made.timing_note


def test_a_failed_write_loses_neither_the_profile_nor_the_forecast(monkeypatch):
    def fill_the_disk(path, text):
        path.write_bytes(text[:99].encode())
        raise OSError(28, "full")

    before = PATH.read_bytes()
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert "No space left" in forecast(small).timing_note
    assert (PATH.read_bytes(), list(Path().glob("*.partial"))) == (before, [])


def test_writers_at_once_keep_each_others_timings_and_the_files_link_mode_and_notes():
    PATH.write_text(json.dumps(json.loads(PATH.read_text()) | {"note": "rack 4"}))
    PATH.chmod(0o640)
    (link := Path("link.json")).symlink_to(PATH)
    profile, timings = DeviceProfile.read(link), [{f"call {n}": n} for n in range(1, 17)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(functools.partial(profile.add_to_file, link), timings))
    assert len(DeviceProfile.read(PATH).measured_us) == 16
    assert json.loads(PATH.read_text())["note"] == "rack 4"
    assert (link.is_symlink(), stat.S_IMODE(PATH.stat().st_mode)) == (True, 0o640)


def faults_of_a_step(found):
    def faults(*sizes):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [torch.ones(it // 4) for it in sizes]
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with heap.resident_heap(CPU):
        found.put((faults(*[2**23] * 16), faults(2**26)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc's allocator")
def test_on_a_resident_heap_only_mapped_tensors_fault():
    context = multiprocessing.get_context("spawn")
    context.Process(target=faults_of_a_step, args=(found := context.Queue(),)).start()
    from_the_heap, mapped = found.get(timeout=120)
    assert from_the_heap < 2**27 / 4096 / 20  # a twentieth of its pages
    assert mapped >= 2**26 / 2**21  # also with huge pages
