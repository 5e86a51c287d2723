"""Every rate in the advice rests on a trial. A split without one is never picked."""

import json
import math
import random
from pathlib import Path

import pytest

import ppa
from conftest import ok, run_ppa
from planted import SPLITS, plant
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
    row = json.loads(json.dumps(advice.to_dict(), allow_nan=False))["candidates"][-1]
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
    assert "DataLoader" not in " ".join(summarize_advice(advice).lead)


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
