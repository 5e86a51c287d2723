"""Advice compares the user's DataLoader with ppa on equal terms."""

from pathlib import Path

import pytest

import ppa
from planted import SPLITS, plant
from ppa.reporting.summary import summarize_advice

DB = Path("ppa.duckdb")
WITH_DATALOADER = {"original": (-2, 100_000, 2000, 0), **SPLITS}


@pytest.mark.parametrize("own_workers", [None, 0, 1, 2])
def test_equal_work_gives_the_dataloader_the_rate_and_the_workers_of_ppa(own_workers):
    splits = {name: WITH_DATALOADER[name] for name in ("original", "none")}
    run = plant(DB, splits, own_workers=own_workers)
    for question in [{}, {"cpus": 16}, {"cpus": 16, "disk": "nvme"}, {"cpus": 1}]:
        theirs, ours = ppa.recommend(run, **question).candidates
        assert theirs.workers == ours.workers == question.get("cpus", 2)
        assert theirs.samples_per_s == pytest.approx(ours.samples_per_s, rel=0.03)


def test_the_summary_and_the_report_say_how_many_workers_the_dataloader_got():
    run = plant(DB, WITH_DATALOADER, own_workers=2)
    wording = "Your DataLoader has num_workers=2. These figures give it 16, like ppa."
    assert wording in str(ppa.recommend(run, cpus=16))
    assert wording in ppa.report(run, "report.html", cpus=16).path.read_text()
    assert "as fast as your DataLoader" in str(run)
    assert "num_workers" not in str(run)


def test_a_dataloader_that_lacks_only_workers_is_told_to_take_more():
    splits = {"original": (-2, 100_000, 1000, 0), "none": SPLITS["none"]}
    summary = summarize_advice(ppa.recommend(plant(DB, splits, own_workers=1)))
    assert summary.lead.action == "Do: store nothing, and give your DataLoader num_workers=2."
    assert summary.next_steps == ["Give your DataLoader num_workers=2."]
