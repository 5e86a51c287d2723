"""Forecasts on devices whose kernels take a known time."""

import functools
import json

import pytest
import torch

import ppa
from conftest import ok, run_ppa
from devices import constant_time_profile
from planted import plant
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.resources.predictor import BUNDLED_PREDICTOR, ResourcePredictor

approx = pytest.approx
captured = functools.cache(capture_step)


@pytest.fixture(autouse=True)
def _capture_each_step_once(monkeypatch):
    monkeypatch.setattr("ppa.jobs.forecast.forecast.capture_step", captured)


def on(tmp_path, profile, model="lenet", **options):
    profile.write(tmp_path / "ppa-device.json")
    return ppa.forecast(model, **options)


@pytest.mark.parametrize(
    ("kernel_us", "host_us", "is_gpu", "expected"),
    [
        (100, 10, True, (100, 0, 80_000)),
        (10, 100, True, (100, 90, 80_000)),
        (150, 10, False, (160, 10, 50_000)),
    ],
)
def test_a_gpu_overlaps_its_host_and_a_cpu_does_not(tmp_path, kernel_us, host_us, is_gpu, expected):
    each_us, idle_us, rate_of_one_call = expected
    made = on(tmp_path, constant_time_profile(kernel_us, host_us, is_gpu), batch_size=8)
    calls = len(captured("lenet", 8, "sgd", is_gpu))
    assert made.step_ms == approx(calls * each_us / 1000)
    assert made.active_ms == approx(calls * kernel_us / 1000)
    assert made.idle_ms == approx(calls * idle_us / 1000, abs=1e-9)
    assert made.samples_per_s == made.target == approx(rate_of_one_call / calls)
    assert sum(it["calls"] for it in made.operators) == calls


def test_the_share_that_rests_on_fallbacks_is_given_and_widens_the_interval(tmp_path):
    made = on(tmp_path, constant_time_profile(100, 1))
    kinds = [it.work.kind for it in captured("lenet", 32, "sgd", True)]
    assert made.fallback_share == approx(1 - kinds.count("elementwise") / len(kinds))
    assert made.high_ms / made.step_ms > 1.24  # with no fallback, it would be under 1.2
    assert {it["estimator"] for it in made.operators} == {"roofline", "fallback: elementwise"}


def test_a_cpu_faults_in_half_of_the_heap_that_a_step_grows(tmp_path):
    def wide(size):
        """Of its gradients, that of 64 MB is mapped, and its faults are its kernel's own."""
        sizes = (4096, 4096), (4096, 1024)
        network = torch.nn.Sequential(*(torch.nn.Linear(*it, bias=False) for it in sizes))
        return network, torch.randn(size, 4096), torch.mean

    profile = constant_time_profile(1, 1, False)
    overheads = profile.overheads.model_copy(update={"refault_us_per_byte": 1e-3})
    made = on(tmp_path, profile.model_copy(update={"overheads": overheads}), wide, batch_size=256)
    assert made.operators[0]["operator"] == "page faults"
    assert made.operators[0]["ms"] == approx(1e-6 * 4 * 4096 * (1024 + 256) / 2, rel=1e-3)


def layers(size):
    """Eight weights of 26 MB, each of which fills a bucket."""
    network = torch.nn.Sequential(*(torch.nn.Linear(2560, 2560, bias=False) for _ in range(8)))
    return network, torch.randn(size, 2560), torch.mean


@pytest.mark.parametrize("is_gpu", [True, False])
def test_all_reduce_hides_behind_the_backward_pass_as_far_as_the_link_allows(tmp_path, is_gpu):
    def exposed(link, method="allreduce"):
        options = {"ranks": 4, "method": method, "link": link, "latency": 1e-9}
        return on(
            tmp_path, constant_time_profile(10_000, 1, is_gpu), layers, **options
        ).exposed_comm_ms

    bucket_ms = 3.932  # a ring of four sends 39.32 MB of a 26.21 MB bucket, at 10 GB/s
    assert exposed("10GB/s") == approx(bucket_ms, rel=0.01)
    assert exposed("100MB/s") == approx(8 * 100 * bucket_ms, rel=0.1)
    assert exposed("10GB/s", "p2p") == approx(8 * 4 * bucket_ms, rel=0.01)


def test_a_bucket_pays_the_latency_once(tmp_path):
    options = {"ranks": 2, "link": "1000TB/s", "latency": "1ms"}
    assert on(
        tmp_path, constant_time_profile(10_000, 1), layers, **options
    ).exposed_comm_ms == approx(2, rel=0.01)


def test_a_target_is_for_one_node(tmp_path):
    made = on(tmp_path, constant_time_profile(100, 1), ranks=32, ranks_per_node=4)
    assert made.samples_per_s == approx(8 * made.target)
    assert made.target * made.step_ms == approx(128_000)  # four batches of 32 in each step


def as_learnt():
    learnt = ResourcePredictor.read(BUNDLED_PREDICTOR).setting
    return constant_time_profile(1, 1, False, learnt.device).model_copy(
        update={"threads": learnt.cpus}
    )


def test_resources_name_their_setting_and_warn_outside_it(tmp_path):
    inside = on(tmp_path, as_learnt(), "dlrm", batch_size=512, ranks=2).resources
    assert inside["setting"] == ResourcePredictor.read(BUNDLED_PREDICTOR).setting.model_dump()
    assert [it for it in inside["warnings"] if "gradients" not in it] == []
    steps = [
        inside[it]["burst_ms"] + inside[it]["idle_ms"]
        for it in ("compute", "memory", "sent", "received")
    ]
    assert steps == approx([steps[0]] * 4)
    outside = " ".join(
        on(tmp_path, constant_time_profile(1, 1), "alexnet", batch_size=4096, ranks=16).resources[
            "warnings"
        ]
    )
    assert all(it in outside for it in ("on steady", "ranks=16", "its arithmetic", "ppa.learn"))


def test_the_loader_is_told_whether_the_bursts_leave_it_its_cores(tmp_path):
    def loader(**options):
        return on(tmp_path, as_learnt(), layers, **{"ranks": 2} | options).resources["loader"]

    free = loader()
    assert free["verdict"] == "unknown"
    least, most = free["cores_free_in_bursts"], free["cores_free_on_average"]
    verdicts = [
        loader(loader_cores=it)["verdict"] for it in (least / 2, (least + most) / 2, most * 2)
    ]
    assert verdicts == ["enough", "between_bursts", "short"]
    assert (free["same_setting"], loader(ranks=8)["same_setting"]) == (True, False)
    a_core = ppa.recommend(plant(tmp_path / "ppa.duckdb"), cpus=1).best.samples_per_s
    assert loader()["cores_needed"] == approx(free["samples_per_s"] / a_core)


@pytest.mark.slow
def test_the_command_gives_the_answer_first_and_saves_it(tmp_path):
    done = run_ppa("forecast", "lenet")
    assert (done.returncode, done.stderr.split(" with ")[-1]) == (2, "`ppa calibrate`.\n")
    constant_time_profile(100, 1, name="[red]G").write(tmp_path / "g.json")
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def make(n):\n    print('hello')\n"
        "    return torch.nn.Linear(4, 2), (torch.randn(n, 4),), torch.mean"
    )
    found = json.loads(ok("forecast", "own.py:make", "--device-profile", "g.json", "--json"))
    assert found.keys() >= {"step_ms", "samples_per_s", "resources"}
    assert ppa.sql("SELECT step_ms FROM forecasts").to_pylist() == [{"step_ms": found["step_ms"]}]
    flags = ["--device-profile", "g.json", "--ranks", "2", "--db", "b.db"]
    printed = ok("forecast", "own.py:make", *flags)
    assert printed.startswith("make should take")
    assert "[red]G" in printed
    assert printed.splitlines()[-1].startswith("Next: ppa recommend --target ")
    assert printed.endswith(" --db b.db\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"optimizer": "adma"}, 'Did you mean "adam"'),
        ({"measure": "al"}, 'Did you mean "all"'),
        ({"link": "100"}, "`link` takes"),
        ({"model": "resnet"}, 'Did you mean "resnet50"'),
        ({"predictor": "ppa-device.json"}, "not a resource predictor"),
        ({"device_profile": "nowhere.json"}, "Make one with `ppa.calibrate`"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, options, message):
    with pytest.raises(ppa.InputError, match=message):
        on(tmp_path, constant_time_profile(1, 1), **options)
