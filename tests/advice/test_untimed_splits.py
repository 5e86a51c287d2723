"""Advice rests on trials, and compares the user's DataLoader with ppa on equal terms."""

import json
import math
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ppa
from conftest import SPLITS as ELIGIBLE
from conftest import ok, run_ppa
from planted import SPLITS, plant
from ppa import machine
from ppa.profiling.run_log import ProfileRunLog
from ppa.reporting.summary import summarize_advice
from ppa.results.records import Finding

DB = Path("ppa.duckdb")
WITH_DATALOADER = {"original": (-2, 100_000, 2000, 0), **SPLITS}


def test_a_run_that_timed_only_the_dataloader_gives_no_advice():
    plant(DB, WITH_DATALOADER, untimed=SPLITS)
    done = run_ppa("recommend")
    assert (done.returncode, done.stdout) == (2, "")
    assert "holds no trial of ppa's loader" in done.stderr
    report = ppa.report()
    assert report.advice is None
    assert "<h1>This run gives no advice.</h1>" in report.path.read_text()


def test_an_untimed_split_has_no_rate_and_keeps_the_verdict_open():
    run = plant(DB, untimed=["resize"])
    advice = ppa.recommend(run)
    assert (advice.best.split, advice.verdict) == ("decode_image", "undecided")
    assert [rival.split for rival in advice.rivals] == ["resize"]
    assert advice.flips == []
    assert summarize_advice(advice).asides == []
    row = json.loads(ok("recommend", "--json"))["candidates"][-1]
    assert (row["split"], row["basis"], row["eligible"]) == ("resize", "untimed", False)
    assert row["samples_per_s"] is row["low"] is row["high"] is None
    assert row["bytes_total"] == 25 * 10**9
    assert "nan" not in ok("recommend").split()
    assert "nan" not in advice._repr_html_().split()
    predicted = ppa.sql(f"FROM predict('{run.run_id}', 2, 1e9)").to_pylist()
    assert {row["split"] for row in predicted} == SPLITS.keys() - {"resize"}
    assert "no trial timed" in ppa.report(run, "report.html").path.read_text()


def test_an_untimed_split_that_could_not_be_picked_leaves_the_verdict_clear():
    run = plant(DB, untimed=["decode_image"])
    assert ppa.recommend(run).verdict == "undecided"
    assert ppa.recommend(run, storage="30GB").verdict == "clear"
    assert ppa.recommend(run, target=10).verdict == "clear"


def test_no_gain_is_claimed_over_a_dataloader_that_was_not_timed():
    lack = Finding("shared_memory", "fired", "It is too small.", "Enlarge it.")
    advice = ppa.recommend(plant(DB, WITH_DATALOADER, untimed=["original"], more=[lack]))
    assert (advice.baseline.split, advice.verdict) == ("none", "clear")
    assert "DataLoader" not in summarize_advice(advice).headline


@pytest.mark.parametrize("seed", range(6))
def test_whichever_trials_are_missing_every_figure_rests_on_one(seed):
    draw = random.Random(seed)
    untimed = draw.sample(sorted(WITH_DATALOADER), draw.randint(1, 3))
    run = plant(DB, WITH_DATALOADER, untimed=untimed, own_workers=draw.randint(0, 4))
    timed_work = {WITH_DATALOADER[trial.split][0] for trial in run.trials}
    for question in ({}, {"cpus": 16, "disk": "gp3"}, {"disk": "nvme", "mix": True}):
        advice = ppa.recommend(run, **question)
        for candidate in [*advice.candidates, *filter(None, [advice.mix])]:
            has_a_trial = all(WITH_DATALOADER[it][0] in timed_work for it in candidate.shares)
            assert math.isfinite(candidate.samples_per_s) == has_a_trial == candidate.eligible
        assert advice.verdict == "undecided" or len(timed_work) == 4


@pytest.mark.parametrize("own_workers", [None, 0, 1, 2])
@pytest.mark.parametrize("question", [{}, {"cpus": 16}, {"cpus": 16, "disk": "nvme"}, {"cpus": 1}])
def test_equal_work_gives_the_dataloader_the_rate_and_the_workers_of_ppa(own_workers, question):
    splits = {name: WITH_DATALOADER[name] for name in ("original", "none")}
    advice = ppa.recommend(plant(DB, splits, own_workers=own_workers), **question)
    theirs, ours = advice.candidates
    assert theirs.workers == ours.workers == question.get("cpus", 2)
    assert theirs.samples_per_s == pytest.approx(ours.samples_per_s, rel=0.03)


def test_the_summary_and_the_report_say_how_many_workers_the_dataloader_got():
    run = plant(DB, WITH_DATALOADER, own_workers=2)
    wording = "as fast as your DataLoader with 16 workers."
    assert summarize_advice(ppa.recommend(run, cpus=16)).headline.endswith(wording)
    assert wording in ppa.report(run, "report.html", cpus=16).path.read_text()
    assert summarize_advice(ppa.recommend(run)).headline.endswith("as fast as your DataLoader.")


def test_a_dataloader_that_lacks_only_workers_is_told_to_take_more():
    splits = {"original": (-2, 100_000, 1000, 0), "none": SPLITS["none"]}
    summary = summarize_advice(ppa.recommend(plant(DB, splits, own_workers=1)))
    assert summary.headline.startswith("Keep your DataLoader, with num_workers=2")
    assert summary.next_steps == ["Give your DataLoader num_workers=2."]


def test_each_split_is_timed_although_the_groundwork_took_the_whole_budget(pipeline, monkeypatch):
    monkeypatch.setattr(ProfileRunLog, "elapsed_s", 1000.0)
    run = ppa.profile(pipeline, budget="1s", batch_size=4, quiet=True)
    assert sorted(trial.split for trial in run.trials if not trial.round) == sorted(ELIGIBLE)
    assert all(rival.basis != "untimed" for rival in ppa.recommend(run).rivals)


class Witness(torch.utils.data.Dataset):
    """It notes how many workers torch's DataLoader reads it with."""

    owner = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        assert self.owner in (None, os.getpid())
        info = torch.utils.data.get_worker_info()
        if info and isinstance(info.dataset, torch.utils.data.Subset):
            open(f"workers-{info.num_workers}", "w").close()
        return torch.full([3], index), index


@pytest.mark.skipif(machine.usable_cpus() < 2, reason="needs two cores")
def test_the_dataloader_is_timed_with_the_workers_that_ppa_gets(monkeypatch):
    monkeypatch.setattr(ProfileRunLog, "elapsed_s", 1000.0)
    pipeline = ppa.from_torch(torch.utils.data.DataLoader(Witness(), num_workers=1), quiet=True)
    run = ppa.profile(pipeline, budget="1s", workers=2, splits="none", quiet=True)
    assert {(it.split, it.workers) for it in run.trials} == {("original", 2), ("none", 2)}
    assert [name for name in os.listdir() if name.startswith("workers-")] == ["workers-2"]


class Opened(Witness):
    """In a worker, it works only once the DataLoader's `worker_init_fn` has opened it."""

    opened = False

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            assert self.opened
        return super().__getitem__(index)


def open_dataset(_):
    torch.utils.data.get_worker_info().dataset.opened = True


def test_the_dataloader_is_timed_with_its_worker_init_fn(monkeypatch):
    monkeypatch.setattr(ProfileRunLog, "elapsed_s", 1000.0)
    loader = torch.utils.data.DataLoader(Opened(), num_workers=1, worker_init_fn=open_dataset)
    run = ppa.profile(ppa.from_torch(loader, quiet=True), budget="1s", workers=1, quiet=True)
    executors = {trial.split: trial.executor for trial in run.trials}
    assert executors == {"original": "dataloader", "none": "processes", "packed": "processes"}


@pytest.mark.parametrize("method", ["inline", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_dataset_that_works_in_no_fork_is_profiled(method, monkeypatch):
    monkeypatch.setattr(ProfileRunLog, "elapsed_s", 1000.0)
    pipeline = ppa.from_torch(dataset := Witness(), quiet=True)
    object.__setattr__(pipeline, "origin", replace(pipeline.origin, start_method=method))
    dataset.owner = os.getpid() if method == "inline" else None
    splits = "none,packed" if method == "inline" else "none"
    run = ppa.profile(pipeline, budget="1s", workers=1, splits=splits, quiet=True)
    workers = {it.split: it.workers for it in ppa.recommend(run, cpus=8).candidates}
    if method == "inline":
        assert workers == {"original": 1, "none": 1, "packed": 8}
    else:
        assert workers == {"original": 8, "none": 8}
