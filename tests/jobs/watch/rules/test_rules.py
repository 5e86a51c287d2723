"""Each rule on a job with its fault planted, and on a healthy one."""

import gc
import hashlib
import mmap
import os
import time
from pathlib import Path

import pytest

import ppa
from ppa import machine
from ppa.jobs.watch.rules.rule_set import BUILT_IN_RULES
from training_jobs import fired, record, statuses, train, until

BRIEF = {"memory_increase.warmup_s": "500ms", "memory_increase.span_s": 2}


def watched(steps, settings=(), readings=True, **job):
    """The diagnosis of a real job. For `readings`, it starts only once the watcher has."""
    with ppa.watch(interval="50ms", settings=settings, quiet=True) as watching:
        spool = Path("ppa.duckdb.spool", watching.run_id)
        until(lambda: not readings or any(spool.glob("_readings.*")))
        train(steps, **job)
    return watching.diagnosis


def judged(**planted):
    return ppa.diagnose(record(Path("ppa.duckdb").absolute(), **planted))


def test_a_healthy_job_fires_nothing_and_a_rule_without_data_does_not_pass():
    found = statuses(watched(50, {"step_outlier.least_s": 2}))
    absent = {"low_gpu_utilization", "batch_size", "load_balancing", "memory_increase"}
    assert found == {it: "not_applicable" if it in absent else "passed" for it in BUILT_IN_RULES}


def test_a_slow_loader_is_found():
    diagnosis = watched(10, readings=False, load=lambda: time.sleep(0.06), step_s=0)
    assert {"input_bound", "dataloader"} <= fired(diagnosis).keys()
    assert diagnosis.pace.samples_per_s < 134 < diagnosis.pace.samples_per_s_without_input_wait


def test_the_rate_that_a_slow_loader_hides_is_the_target():
    """Batches of 32 take 300 ms to come, and 99 ms to train on."""
    diagnosis = judged(steps=20, step=lambda *_: {"data_s": 0.3})
    assert diagnosis.pace.data_share == pytest.approx(0.7519, abs=1e-4)
    assert diagnosis.pace.samples_per_s_without_input_wait == pytest.approx(323.23, abs=0.01)
    assert diagnosis.commands[1] == "ppa recommend --target 324"


@pytest.mark.slow
def test_a_loader_that_fills_a_core_is_found():
    with machine.pin_to_cpus(1):
        diagnosis = watched(
            30, load=lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 400_000), step_s=0
        )
    assert "while the step waited for data" in fired(diagnosis)["cpu_bottleneck"]


def test_too_many_workers_are_found():
    workers = 2 * len(os.sched_getaffinity(0)) + 1
    with pytest.warns(UserWarning, match="worker processes"):
        diagnosis = watched(10, readings=False, num_workers=workers, multiprocessing_context="fork")
    assert "in each other's way" in fired(diagnosis)["dataloader"]


@pytest.mark.slow
def test_a_leak_is_found_but_not_a_mapped_dataset(tmp_path):
    kept, piece = [], 2 * 2**20
    diagnosis = watched(200, BRIEF, step_s=0.02, each=lambda _: kept.append(b"x" * piece))
    assert "Host memory grew steadily" in fired(diagnosis)["memory_increase"]
    kept.clear()
    with (tmp_path / "dataset").open("w+b") as file:
        file.truncate(200 * piece)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            touch = lambda step: data[step * piece : (step + 1) * piece : 4096]  # noqa: E731
            diagnosis = watched(200, BRIEF, step_s=0.02, each=touch)
    assert statuses(diagnosis)["memory_increase"] == "passed"


def test_a_stall_is_found_with_what_coincided_and_so_is_a_slow_start():
    def stall(step):
        end = time.monotonic() + 1
        while step == 20 and time.monotonic() < end:
            gc.collect()

    found = fired(watched(30, {"initialization_time.limit_s": "10ms"}, False, each=stall))
    assert all(it in found["step_outlier"] for it in ("Step 20,", "other phase", "garbage"))
    assert "The first step ended after" in found["initialization_time"]


def test_a_healthy_record_passes_every_rule():
    diagnosis = judged(gpus=2, ranks=(0, 1), step=lambda *_: {"comm_s": 0.01})
    assert set(statuses(diagnosis).values()) == {"passed"}


def stalled(rank, number):
    return {"data_s": 2} if number == 100 else {}


def bursts(at_s):
    return {"gpu": [0 if at_s % 4 == 0 else 99]}


PLANTED = {
    "a core pegged": ({"cpu_bottleneck", "low_gpu_utilization"}, {"gpu": [4]}),
    "a disk waited for": (
        {"io_bottleneck", "low_gpu_utilization"},
        {"gpu": [4], "busiest_core": 20, "core_io_wait": 80},
    ),
    "a disk waited for in good time": (set(), {"core_io_wait": 80}),
    "half use": ({"low_gpu_utilization"}, {"gpu": [50]}),
    "a small batch": (
        {"low_gpu_utilization", "batch_size"},
        {"gpu": [50], "gpu_memory_share": [9]},
    ),
    "uneven GPUs": ({"load_balancing"}, {"gpu": [99, 72]}),
}


@pytest.mark.parametrize("name", PLANTED)
def test_planted_readings_fire_their_rules_and_no_others(name):
    rules, reading = PLANTED[name]
    assert (
        fired(judged(gpus=len(reading.get("gpu", [0])), reading=lambda _: reading)).keys() == rules
    )


@pytest.mark.parametrize(
    ("rule", "evidence", "planted"),
    [
        ("low_gpu_utilization", "from 0% to 99%", {"reading": bursts}),
        ("memory_increase", "GPU 0 grew", {"reading": lambda at_s: {"gpu_memory": [1e8 * at_s]}}),
        ("dataloader", "pinned", {"step": lambda *_: {"pinned": False}}),
        ("initialization_time", "3.3 min before it", {"start_s": 200}),
        (
            "step_outlier",
            "more in the data phase. It coincided with disk_write at 500 MB/s",
            {"step": stalled, "reading": lambda at_s: {"disk_write": 5e8 * (11 <= at_s < 14)}},
        ),
    ],
)
def test_a_planted_record_fires_one_rule_with_its_evidence(rule, evidence, planted):
    found = fired(judged(**planted))
    assert list(found) == [rule]
    assert evidence in found[rule]


def test_without_a_gpu_a_step_that_waits_for_the_disk_counts_as_idle():
    planted = {"gpus": 0, "reading": lambda _: {"busiest_core": 20, "core_io_wait": 80}}
    assert "io_bottleneck" in fired(judged(step=lambda *_: {"data_s": 0.3}, **planted))
    assert statuses(judged(**planted))["io_bottleneck"] == "passed"


def test_one_jump_in_memory_is_no_leak_and_a_gpu_that_hides_its_use_passes_nothing():
    found = statuses(
        judged(reading=lambda at_s: {"memory": 9e9 * (1 + (at_s > 18)), "gpu": [None]})
    )
    assert found["memory_increase"] == "passed"
    unknown = ("low_gpu_utilization", "batch_size", "cpu_bottleneck", "io_bottleneck")
    assert {found[rule] for rule in unknown} == {"not_applicable"}


def test_one_ranks_wait_for_data_is_the_whole_jobs():
    def step(rank, _):
        return {"data_s": 0.051, "comm_s": 0.01} if rank == 5 else {"comm_s": 0.06}

    diagnosis = judged(ranks=range(8), steps=50, step=step)
    assert "Rank 5 keeps the others waiting for 50 ms" in fired(diagnosis)["load_balancing"]
    assert fired(diagnosis)["input_bound"].startswith("32% of step time")
    assert diagnosis.pace.data_share == pytest.approx(0.31875)
    assert diagnosis.pace.target == pytest.approx(2348.6, abs=0.1)  # 256 samples in 109 ms


def test_thresholds_and_rules_of_ones_own_apply_afterwards(tmp_path):
    def slow(job, limit_s=1.0):
        return job.steps.wall_s.mean() > limit_s, "Steps are slow.", "Hurry."

    (tmp_path / "mine.py").write_text("def lacks(job): pass\ndef breaks(job): 1 / 0\n")
    judged()
    settings = ["slow.limit_s=50ms", "input_bound.percent=0.5%"]
    diagnosis = ppa.diagnose(rules=[slow, "mine.py:lacks", "mine.py:breaks"], settings=settings)
    assert list(fired(diagnosis)) == ["input_bound", "slow"]
    assert [it.status for it in diagnosis.findings[-2:]] == ["not_applicable"] * 2
    assert "ZeroDivisionError" in diagnosis.findings[-1].message
    for setting, message in [
        ("input_bond.percent=5", 'Did you mean "input_bound.percent"'),
        ("input_bound.percent=much", "takes a number"),
        ("input_bound.percent=nan", "takes a number"),
        ("input_bound", "takes the form"),
    ]:
        with pytest.raises(ppa.InputError, match=message):
            ppa.diagnose(settings=[setting])
