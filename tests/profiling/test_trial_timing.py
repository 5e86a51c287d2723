import contextlib
import itertools
import math
import time
import tracemalloc
import types
from dataclasses import replace

import pytest

import ppa
from conftest import STAGES, pipeline_on
from ppa.engine.readers.base import ReadRequest
from ppa.flags import DiskRating
from ppa.profiling import slow_disk
from ppa.profiling.scratch import replicate_store
from ppa.profiling.timing import time_tasks
from ppa.profiling.trial import Trial, TrialConfig, run_trial, trial_length
from ppa.sources.dispatch import list_source

SAMPLE_BYTES, COPIES = 64 * 64 * 3, 20
STORE_BYTES = 24 * COPIES * SAMPLE_BYTES


@pytest.fixture(scope="module")
def trial_of(photos, tmp_path_factory):
    """Makes trials on a store of `STORE_BYTES`, in batches of 4."""
    pipeline = pipeline_on(photos, ["decode_image", {"resize": {"size": [64, 64]}}])
    folder = tmp_path_factory.mktemp("trials")
    ppa.build(pipeline, folder / "store", split="resize", db=folder / "ppa.duckdb")
    for count in (2, COPIES):  # as a profile does, when a later trial needs more
        replicate_store(folder / "store", copies := folder / "copies", count)

    def trial_of(cache, executor="threads", disk=None, seconds=0.05):
        strategy = ppa.Strategy.at("resize", workers=2, executor=executor)
        config = TrialConfig(strategy, cache, disk=disk)
        return Trial(pipeline, list_source(pipeline), copies, config, 4, seconds, 0, 0)

    return trial_of


def test_a_batch_of_4_every_10_ms_is_400_samples_a_second(trial_of, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=lambda: now, process_time=time.process_time)
    now = 0.0

    def paced(made, *arguments):
        def tasks():
            nonlocal now
            with contextlib.closing(made):
                for count, task in enumerate(made):
                    now += 0.01 if count else 3  # a slow start, which is no part of the rate
                    yield task

        return time_tasks(tasks(), *arguments)

    monkeypatch.setattr("ppa.profiling.timing.time", clock)
    monkeypatch.setattr("ppa.profiling.trial.time_tasks", paced)
    timed = run_trial(trial_of("warm"))
    assert (timed.samples_per_s, timed.first_batch_s) == pytest.approx((400, 3))


@pytest.mark.parametrize(
    ("fetched", "verified"),
    [(STORE_BYTES, True), (STORE_BYTES // 2, False), (0, False), (None, False)],
    ids=["all", "half", "nothing", "not counted"],
)
def test_a_pass_over_a_store_is_cold_only_if_the_kernel_fetched_it(
    trial_of, monkeypatch, fetched, verified
):
    counts = iter([None, None] if fetched is None else [1000, 1000 + fetched])
    monkeypatch.setattr("ppa.machine.disk_bytes_read", lambda: next(counts))
    assert run_trial(trial_of("cold", seconds=math.inf)).cache_verified is verified


@pytest.mark.parametrize(("fetched", "verified"), [(0, True), (100 * STORE_BYTES, False)])
def test_a_trial_is_warm_only_if_the_kernel_did_not_fetch_its_bytes(
    trial_of, monkeypatch, fetched, verified
):
    monkeypatch.setattr("ppa.machine.disk_bytes_read", itertools.count(0, fetched).__next__)
    assert run_trial(trial_of("warm")).cache_verified is verified


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_trial_skips_the_checksums_as_the_epochs_after_the_first_do(trial_of, monkeypatch, cache):
    monkeypatch.setattr("ppa.store.store.xxhash", None)
    assert run_trial(trial_of(cache)).samples


def test_a_slow_disk_serves_in_turn_and_saves_up_no_idle_time(monkeypatch):
    now = 0.0
    monkeypatch.setattr(slow_disk.time, "perf_counter", lambda: now)
    disk = slow_disk.SlowDisk(DiskRating(1000, iops=10))
    assert disk.queue(ReadRequest(None, 500, 1)) == 0.5
    assert disk.queue(ReadRequest(None, 10, 20)) == 2.5
    now = 100.0
    assert disk.queue(ReadRequest(None, 500, 1)) == 100.5


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("limit", ["bytes", "reads"])
def test_reads_made_during_a_stall_in_the_warm_up_do_not_beat_the_disk(
    trial_of, monkeypatch, executor, limit
):
    def stalled(made, length, *arguments):
        def tasks():
            with contextlib.closing(made):
                for count, task in enumerate(made, start=1):
                    time.sleep(0.5 * (count == length.warmup))
                    yield task

        return time_tasks(tasks(), replace(length, settling=length.warmup), *arguments)

    monkeypatch.setattr("ppa.profiling.trial.time_tasks", stalled)
    disk = DiskRating(400 * SAMPLE_BYTES) if limit == "bytes" else DiskRating(1e12, iops=400)
    timed = run_trial(trial_of("cold", executor, disk))
    assert 0 < timed.samples_per_s < 401


def test_a_trial_pays_for_no_batch_buffer_while_it_is_timed(photos, monkeypatch):
    pipeline = pipeline_on(photos, ["decode_image", {"resize": {"size": [256, 256]}}, STAGES[2]])
    store, peaks = ppa.build(pipeline, "store", split="decode_image"), []

    def traced(*arguments):
        tracemalloc.start()
        timing = time_tasks(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return timing

    config = TrialConfig(ppa.Strategy.at("decode_image", workers=2), "warm")
    timed = Trial(pipeline, list_source(pipeline), store.path, config, 16, 0.05, 0, 0)
    run_trial(timed)  # which loads the kernels
    monkeypatch.setattr("ppa.profiling.trial.time_tasks", traced)
    run_trial(timed)
    assert 0 < max(peaks) < 16 * 3 * 256 * 256 * 4


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("batch_size", [1, 2, 16])
def test_a_store_of_the_trials_length_is_enough_to_time_its_reads_alone(
    trial_of, executor, batch_size, tmp_path
):
    trial = replace(trial_of("cold", executor), batch_size=batch_size, time_storage=True)
    copies = math.ceil(trial_length(trial, at_url=False).rows() / 24)
    replicate_store(trial.store.with_name("store"), tmp_path / "copies", copies)
    assert run_trial(replace(trial, store=tmp_path / "copies")).storage_per_s > 0
