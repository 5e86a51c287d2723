import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

import ppa
from conftest import SPLITS, pipeline_on, run_ppa, write_photos

QUICK = {"batch_size": 4, "quiet": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    write_photos(folder / "photos", 200)
    (folder / "photos/cat/broken.jpg").write_bytes(b"not a photo")
    (folder / "small.yaml").write_text(json.dumps(pipeline_on(folder / "photos").to_dict()))
    return folder


@pytest.fixture(scope="module")
def run(folder):
    options = {"budget": "10s", "samples": 500, "scratch": folder, "db": folder / "ppa.duckdb"}
    with pytest.MonkeyPatch.context() as patch:  # so that a busy machine ends the first round too
        patch.setattr("ppa.profiling.profile.GRACE_S", 600)
        return ppa.profile(folder / "small.yaml", **options, **QUICK)


def findings(run):
    return {finding.rule: finding for finding in run.findings}


def test_every_eligible_split_is_timed_cold_and_warm(run):
    timed = {(trial.split, trial.cache) for trial in run.trials}
    assert timed >= {(split, cache) for split in SPLITS for cache in ("cold", "warm")}
    assert {split for split, _ in timed} == set(SPLITS)
    frozen = [c for c in ppa.recommend(run).candidates if not c.eligible]
    assert [c.split for c in frozen] == ["random_crop", "random_flip"]
    assert all("freeze random_crop" in candidate.reason for candidate in frozen)


def test_each_kind_of_work_is_counted_apart(run):
    kinds = ["storage", "decode", "transform", "transform", "augment", "augment"]
    assert [stage.kind for stage in run.stages] == kinds
    assert run.stages[-1].bytes_out == 3 * 32 * 32 * 4
    outputs = [run.stages[number].output for number in (0, 1, -1)]
    assert outputs == ["encoded bytes", "uint8 ?×?×3", "float32 3×32×32"]
    for trial in run.trials:
        assert (trial.decode_us > 0) == (trial.split in ("none", "packed"))
        assert min(trial.storage_us, trial.augment_us, trial.first_batch_s) > 0


def test_a_file_that_will_not_decode_is_named_and_counted(run):
    assert (run.about.sampled, run.about.bad_samples) == (200, 1)
    assert "cat/broken.jpg: decode_image failed" in findings(run)["bad_samples"].message


def test_both_disks_are_probed_at_several_concurrencies(run):
    probed = {(probe.medium, probe.pattern, probe.concurrency) for probe in run.probes}
    patterns = [("store", "sequential"), ("store", "random"), ("source", "small_files")]
    assert probed >= {(*pattern, threads) for pattern in patterns for threads in (1, 4, 16)}


def test_nothing_is_left_but_the_results(run, folder):
    assert sorted(os.listdir(folder)) == ["photos", "ppa.duckdb", "small.yaml"]
    assert run.about.status == "finished"


def test_build_takes_the_latest_advice(run, folder):
    store = ppa.build(folder / "small.yaml", "store", db=run.db, on_error="skip")
    best, outcome = ppa.recommend(run).best, store.outcome
    assert store.strategy == best.strategy == outcome.predicted.strategy
    assert sum(shard.bytes for shard in store.manifest.shards) == pytest.approx(
        best.bytes_total, rel=0.1
    )
    assert outcome.samples_per_s > 0


def test_build_follows_a_later_recommendation_for_other_limits(run, folder):
    shutil.copy(run.db, "ppa.duckdb")
    assert run_ppa("recommend", "--storage", "1kB").returncode == 0
    assert ppa.build(folder / "small.yaml", "store").strategy.split == "none"


@pytest.mark.slow
def test_the_pick_is_confirmed_under_its_limits_or_the_obstacle_is_named(run):
    advice = ppa.recommend(run, cpus=1, disk="2MB/s", confirm=True, quiet=True)
    query = f"FROM trials WHERE run_id = '{advice.confirmation.run_id}' AND NOT disturbed"
    trials = ppa.sql(query, db=run.db).to_pylist()
    ran = [(trial["strategy_id"], trial["disk_limit"], trial["emulated"]) for trial in trials]
    assert ran == [(advice.best.strategy_id, 2e6, True)] * 5
    assert "4096 cores" in ppa.recommend(run, cpus=4096, confirm=True).confirmation.reason


@pytest.mark.slow
def test_every_value_of_an_axis_that_is_listed_is_timed(folder, monkeypatch):
    monkeypatch.setattr("ppa.profiling.profile.GRACE_S", 600)  # for a busy machine
    axes = {"codecs": "lz4,gzip", "cache": "warm,memory", "shard_sizes": "50kB,1MB", "workers": "2"}
    run = ppa.profile(
        folder / "small.yaml", budget="6s", splits="resize", shuffles="block", **axes, **QUICK
    )
    assert len({(t.codec, t.cache, t.shard_bytes) for t in run.trials}) == 8
    assert {(t.split, t.shuffle, t.workers) for t in run.trials} == {("resize", "block", 2)}


@pytest.mark.slow
def test_limits_are_recorded_as_emulated(folder):
    limits = {"cpus": 1, "disk": "5MB/s"}
    run = ppa.profile(folder / "small.yaml", budget="3s", splits="packed", **limits, **QUICK)
    assert {(t.workers, t.cpus_limit, t.disk_limit) for t in run.trials} == {(1, 1, 5e6)}
    assert "(emulated)" in " ".join(ppa.recommend(run).assumptions)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_where_cold_cannot_be_had_the_result_says_so(folder):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        options = {"budget": "3s", "splits": "resize", "cache": "cold", "scratch": scratch}
        run = ppa.profile(folder / "small.yaml", **options, **QUICK)
    assert not any(trial.cache_verified for trial in run.trials)
    assert findings(run)["cold_cache"].status == "fired"
    assert ppa.recommend(run).best.basis == "predicted"


def start_profile(folder, budget):
    command = [sys.executable, "-m", "ppa", "profile", folder / "small.yaml", "--json"]
    command += ["--budget", budget, "--batch-size", "4", "--splits", "none,resize"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)


def saved_trials():
    with contextlib.suppress(ppa.InputError):
        return len(ppa.sql("FROM trials"))
    return 0


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_trials_and_leaves_nothing_else(folder, tmp_path):
    with start_profile(folder, "60s") as command:
        while (seen := saved_trials()) < 2 and command.poll() is None:
            time.sleep(0.2)
        children = psutil.Process(command.pid).children(recursive=True)
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(60) == 130
    # multiprocessing's resource tracker ends only once it has seen its parent go.
    assert psutil.wait_procs(children, timeout=10)[1] == []
    assert not list(tmp_path.glob(".ppa-*"))
    assert saved_trials() >= seen
    assert ppa.recommend().run.about.status == "interrupted"


@pytest.mark.slow
def test_two_profiles_share_a_results_file(folder):
    commands = [start_profile(folder, "4s") for _ in range(2)]
    printed = [json.loads(command.communicate()[0]) for command in commands]
    for result in printed:
        assert ppa.recommend(result["run"]).best.strategy_id == result["best"]["strategy_id"]
    assert [run["status"] for run in ppa.runs()] == ["finished", "finished"]


FORK_AFTER_A_FAILURE = """
import gc, os, sys, ppa, ppa.profiling.profile

def fail(*_):
    error = ppa.Error("planted")  # this frame and the error now hold each other
    raise error

gc.disable()
ppa.profiling.profile.set_up_profile = fail
try:
    ppa.profile(sys.argv[1], quiet=True)
except ppa.Error as error:
    assert str(error) == "planted"
if not (child := os.fork()):
    gc.collect()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


def test_a_failed_profile_leaves_no_garbage_that_crashes_a_dataloaders_worker(folder):
    command = [sys.executable, "-c", FORK_AFTER_A_FAILURE, folder / "small.yaml"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "0\n"
