import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
import types
from dataclasses import replace

import psutil
import pytest

import ppa
from conftest import SPLITS, STAGES, pipeline_on, run_ppa, write_photos
from ppa.engine.readers.base import ReadRequest
from ppa.flags import DiskRating
from ppa.profiling import slow_disk
from ppa.profiling.local_probes import probe_store
from ppa.profiling.process import MeasuringProcess
from ppa.profiling.sample import choose_sample
from ppa.profiling.scratch import replicate_store
from ppa.profiling.timing import time_tasks
from ppa.profiling.trial import Trial, TrialConfig, run_trial
from ppa.sources.dispatch import list_source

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
    options = {"budget": "20s", "samples": 500, "scratch": folder, "db": folder / "ppa.duckdb"}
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
    assert [stage.kind for stage in run.stages] == [
        "storage", "decode", "transform", "transform", "augment", "augment",
    ]  # fmt: skip
    assert run.stages[-1].bytes_out == 3 * 32 * 32 * 4
    for trial in run.trials:
        assert (trial.decode_us > 0) == (trial.split in ("none", "packed"))
        assert min(trial.storage_us, trial.augment_us, trial.first_batch_s) > 0
        assert trial.samples_per_s == pytest.approx(trial.samples / trial.seconds)


def test_a_trial_is_called_cold_only_if_its_bytes_came_from_storage(run):
    for trial in run.trials:
        if trial.cache == "cold":
            assert trial.cache_verified == ((trial.disk_bytes or 0) >= 0.9 * trial.bytes_read)


def test_a_file_that_will_not_decode_is_named_and_counted(run):
    assert (run.about.sampled, run.about.bad_samples) == (200, 1)
    assert "cat/broken.jpg: decode_image failed" in findings(run)["bad_samples"].message


def test_both_disks_are_probed_at_several_concurrencies(run):
    probed = {(probe.medium, probe.pattern, probe.concurrency) for probe in run.probes}
    patterns = [("store", "sequential"), ("store", "random"), ("source", "small_files")]
    assert probed >= {(*pattern, threads) for pattern in patterns for threads in (1, 4, 16)}


def test_the_probe_sees_past_the_burst_that_a_rate_limit_allows(tmp_path, monkeypatch):
    rate, burst, reads, ticks = 1e8, 2**26, [], itertools.count()

    def clock():
        return next(ticks) * 1e-6 + max(sum(reads) - burst, 0) / rate

    monkeypatch.setattr("ppa.profiling.local_probes.supports_direct_io", lambda path: True)
    monkeypatch.setattr(os, "O_DIRECT", 0, raising=False)
    monkeypatch.setattr(os, "preadv", lambda _, into, at: reads.append(len(into[0])) or reads[-1])
    monkeypatch.setattr(
        "ppa.profiling.local_probes.time", types.SimpleNamespace(perf_counter=clock)
    )
    found = [it for it in probe_store(tmp_path, 0.5, 2**25) if it.pattern == "sequential"]
    assert max(it.bytes_per_s for it in found) == pytest.approx(rate, rel=0.05)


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
def test_every_value_of_an_axis_that_is_listed_is_timed(folder):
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
    with pytest.raises(ppa.InputError, match="ppa recommend --cpus 4096"):
        ppa.profile(folder / "small.yaml", cpus=4096)


def test_a_slow_disk_serves_in_turn_and_saves_up_no_idle_time(monkeypatch):
    now = 0.0
    monkeypatch.setattr(slow_disk.time, "perf_counter", lambda: now)
    disk = slow_disk.SlowDisk(DiskRating(1000, iops=10))
    assert [disk.queue(ReadRequest(None, 500, 1)), disk.queue(ReadRequest(None, 10, 20))] == [
        0.5,
        2.5,
    ]
    now = 100.0
    assert disk.queue(ReadRequest(None, 500, 1)) == 100.5


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("limit", ["bytes", "reads"])
def test_reads_made_during_a_stall_in_the_warm_up_do_not_beat_the_disk(
    photos, monkeypatch, executor, limit
):
    pipeline = pipeline_on(photos, ["decode_image", {"resize": {"size": [64, 64]}}])
    store = ppa.build(pipeline, "store", split="resize")
    replicate_store(store.path, copies := store.path.with_name("copies"), 20)

    def stalled(made, shape, *arguments):
        def jobs():
            with contextlib.closing(made):
                for count, job in enumerate(made, start=1):
                    time.sleep(0.5 * (count == shape.warmup))
                    yield job

        return time_tasks(jobs(), replace(shape, settling=shape.warmup), *arguments)

    monkeypatch.setattr("ppa.profiling.trial.time_tasks", stalled)
    disk = DiskRating(400 * 64 * 64 * 3) if limit == "bytes" else DiskRating(1e12, iops=400)
    strategy = ppa.Strategy.at("resize", workers=2, executor=executor)
    cell = TrialConfig(strategy, "cold", disk=disk)
    timed = run_trial(Trial(pipeline, list_source(pipeline), copies, cell, 4, 0.05, 0, 0))
    assert 0 < timed.samples_per_s < 401


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_where_cold_cannot_be_had_the_result_says_so(folder):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        options = {"budget": "3s", "splits": "resize", "cache": "cold", "scratch": scratch}
        run = ppa.profile(folder / "small.yaml", **options, **QUICK)
    assert not any(trial.cache_verified for trial in run.trials)
    assert findings(run)["cold_cache"].status == "fired"
    assert ppa.recommend(run).best.basis == "predicted"


def test_trials_run_in_another_process_without_torch_or_thread_pools(pipeline):
    with contextlib.closing(MeasuringProcess(pipeline)) as process:
        process.call(exec, "import ppa.profiling.trial")
        assert process.call(os.getpid) != os.getpid()
        assert process.call(os.getenv, "OMP_NUM_THREADS") == "1"
        assert not process.call(eval, "'torch' in __import__('sys').modules")


def test_a_trial_pays_for_no_batch_buffer_while_it_is_timed(photos, monkeypatch):
    pipeline = pipeline_on(photos, ["decode_image", {"resize": {"size": [256, 256]}}, STAGES[2]])
    store, peaks = ppa.build(pipeline, "store", split="decode_image"), []

    def traced(*arguments):
        tracemalloc.start()
        timing = time_tasks(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return timing

    cell = TrialConfig(ppa.Strategy.at("decode_image", workers=2), "warm")
    timed = Trial(pipeline, list_source(pipeline), store.path, cell, 16, 0.05, 0, 0)
    run_trial(timed)  # which loads the kernels
    monkeypatch.setattr("ppa.profiling.trial.time_tasks", traced)
    run_trial(timed)
    assert 0 < max(peaks) < 16 * 3 * 256 * 256 * 4


def test_the_sample_is_seeded_and_has_large_files_in_proportion(tmp_path):
    for number in range(100):
        (tmp_path / str(number)).write_bytes(b"x" * (1000 if number < 10 else number))
    listing = list_source(ppa.Pipeline(source={"path": tmp_path}, stages=[]))
    samples = [choose_sample(listing, 20, seed).catalog.keys.to_pylist() for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert [sum(int(key) < 10 for key in sample) for sample in samples] == [2, 2, 2]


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
    assert not any(child.is_running() for child in children)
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
