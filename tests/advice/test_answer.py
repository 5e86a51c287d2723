"""What is slow, whether a store is worth it, and what each remedy gives, on known costs."""

import itertools
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

import ppa
from planted import SPLITS, plant
from ppa.advice.query import format_disk_flag
from ppa.advice.winner_map import build_winner_map
from ppa.results.records import BatchStageRecord, OriginalStageRecord
from ppa.tuning.choice import choose

approx = pytest.approx
DB = Path("ppa.duckdb")
ORIGINAL = {"original": (-2, 100_000, 4000, 0)}
OWN_STAGES = [
    OriginalStageRecord(0, "decode_image", "decode", 1600, 0.05),
    OriginalStageRecord(1, "RandomResizedCrop", "augment", 1000, 0.05),
    OriginalStageRecord(2, "RandAugment", "augment", 1200, 0.05),
    OriginalStageRecord(3, "default_collate", "collate", 200, 0.05),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    db = tmp_path_factory.mktemp("planted") / "ppa.duckdb"
    return plant(db, ORIGINAL | SPLITS, more=OWN_STAGES, own_workers=2)


@pytest.fixture(scope="module", params=range(6))
def close_run(request, tmp_path_factory):
    """A profile whose splits are from a little slower to half as fast again, timed with noise."""
    draw = random.Random(request.param)
    splits = {"original": (-2, 100_000, draw.choice([2000, 2100, 3000]), 0)} | {
        name: (done, size, us if done == 0 else 2000 / draw.uniform(0.95, 1.5), build_us)
        for name, (done, size, us, build_us) in SPLITS.items()
    }
    timing = {"noise": draw.choice([0.01, 0.05, 0.2]), "rounds": draw.randint(2, 5)}
    db = tmp_path_factory.mktemp("close") / "ppa.duckdb"
    return plant(db, splits, seed=request.param, **timing)


def lead(advice):
    return str(advice).splitlines()[:3]


def gains(advice):
    return {(it.kind, it.name): it.gain for it in advice.remedies}


def test_the_lead_names_the_users_own_transforms_then_the_action_and_its_gain(run):
    slow, action, gain = lead(run)
    assert slow == (
        "Slow: augmentation, 55% of the CPU time (RandAugment 30%, RandomResizedCrop 25%); "
        "decode_image 40%."
    )
    assert action == "Do: store the output of resize, and load it with ppa."
    assert "40× (" in gain
    assert "as fast as your DataLoader, for 25 GB and about" in gain


def test_a_slow_disk_leads_with_the_share_of_time_spent_waiting_for_it(run):
    advice = ppa.recommend(run, disk="10MB/s")  # 100 of the 500 samples/s that the cores allow
    assert lead(advice)[0] == "Slow: the disk (10 MB/s), for which the cores wait 80% of the time."
    assert lead(advice)[1] == "Do: store nothing, and keep your DataLoader."
    assert (advice.verdict, advice.remedies[0].kind) == ("tie", "disk")
    assert {it.break_even_epochs for it in advice.candidates} == {None}
    assert "MB/s, your DataLoader, none and packed tie; up to" in advice.describe(verbose=True)


def test_remedies_are_ranked_by_what_each_would_give(run):
    advice = ppa.recommend(run)
    assert gains(advice) == {
        ("split", "resize/w2"): approx(40, rel=0.03),
        ("split", "none/w2"): approx(2, rel=0.03),
        ("cores", "4"): approx(2, rel=0.03),
        ("stage", "decode_image"): approx(1 / 0.6, rel=0.02),
        ("stage", "RandAugment"): approx(1 / 0.7, rel=0.02),
        ("stage", "RandomResizedCrop"): approx(1 / 0.75, rel=0.02),
        ("disk", "2x"): 1,
    }
    rows = json.loads(json.dumps(advice.to_dict(), allow_nan=False))["remedies"]
    assert [it["gain"] for it in rows] == sorted(gains(advice).values(), reverse=True)


@pytest.mark.parametrize("rate", [20e6, 40e6, 60e6, 90e6, 1e9])
def test_a_remedy_gives_what_recommend_says_of_that_machine(run, rate):
    def today(**machine):
        return ppa.recommend(run, **{"cpus": 2, "disk": rate} | machine).baseline.samples_per_s

    advice = ppa.recommend(run, disk=rate)
    assert gains(advice)["cores", "4"] == approx(today(cpus=4) / today())
    assert gains(advice)["disk", "2x"] == approx(today(disk=2 * rate) / today())
    freed = min(500 / 0.6, rate / 100_000) / today()
    assert gains(advice)["stage", "decode_image"] == approx(freed, rel=0.02)
    assert all(it.low <= it.gain <= it.high for it in advice.remedies)


def test_shares_of_ppas_loader_are_those_of_its_trials_and_count_batch_stages(run):
    """Fused, decoding is cut to a third and resizing to a quarter. MixUp stays as it is."""
    spent = {"storage_us": 0, "decode_us": 500, "augment_us": 400, "cpu_us": 1000}
    fused = replace(
        run,
        costs=[it for it in run.costs if it["split"] != "original"],
        trials=[replace(it, **spent) for it in run.trials],
        batch_stages=[BatchStageRecord(0, "mixup", "augment", 300, 0.01)],
    )
    slow = ppa.recommend(fused).slow
    assert slow.basis == "trials"
    shares = {it.stage: it.share for it in slow.stages}
    assert shares == approx({"decode_image": 0.5, "mixup": 0.3, "resize": 0.1})


def test_no_share_of_ppas_ops_is_passed_off_as_the_dataloaders(run):
    advice = ppa.recommend(replace(run, original_stages=[]))
    assert "of ppa's stages' time" in lead(advice)[0]
    assert "stage" not in {it.kind for it in advice.remedies}


@pytest.mark.parametrize(
    ("speedup", "noise", "split", "verdict"),
    [
        (1.07, 0.002, "none", "tie"),
        (1.13, 0.002, "resize", "clear"),
        (1.2, 0.4, "none", "undecided"),
    ],
)
def test_a_store_needs_a_gain_over_a_tenth_that_is_no_noise(
    speedup, noise, split, verdict, pipeline
):
    splits = {"none": SPLITS["none"], "resize": (2, 250_000, 2000 / speedup, 1900)}
    run = plant(DB, splits, noise=noise, rounds=3, seed=1, fingerprint=pipeline.fingerprint())
    advice = ppa.recommend(run)
    assert advice.candidates[1].samples_per_s > advice.candidates[0].samples_per_s
    assert (advice.best.split, advice.verdict) == (split, verdict)
    assert ("profile longer" in lead(advice)[2]) == (verdict == "undecided")
    assert choose(run, math.inf, []).best.split == split
    assert ppa.build(pipeline, "store", quiet=True).manifest.chosen_strategy().split == split


def test_a_store_that_looks_faster_than_the_advised_loader_is_said_to_be_unsure():
    splits = {"original": (-2, 100_000, 20_000, 0), "none": SPLITS["none"]}
    run = plant(DB, splits | {"resize": (2, 250_000, 1600, 1900)}, noise=0.4, rounds=3, seed=1)
    action = lead(ppa.recommend(run))[1]
    assert action.startswith("Do: store nothing, and use ppa's loader. A store's gain over it is")


def test_a_store_is_held_against_ppas_loader_and_not_only_the_dataloader():
    run = plant(DB, ORIGINAL | {"none": SPLITS["none"], "resize": (2, 250_000, 1900, 1900)})
    advice = ppa.recommend(run)
    assert lead(advice)[1] == "Do: store nothing, and use ppa's loader."
    assert advice.candidates[-1].break_even_epochs is None


def test_a_dataloader_that_a_store_surely_beats_is_not_kept_for_a_noisy_loader(run):
    def noisy(trial):
        factor = [0.1, 1, 1, 1, 10][trial.round] if trial.split == "none" else 1
        return replace(trial, samples_per_s=factor * trial.samples_per_s)

    costs = [it for it in run.costs if it["split"] in ("original", "none", "packed")]
    advice = ppa.recommend(replace(run, costs=costs, trials=list(map(noisy, run.trials))))
    assert advice.best.gain_over(advice.baseline).low < 1
    assert (advice.best.split, advice.verdict) == ("none", "undecided")


def test_a_store_that_adds_a_hair_to_reach_a_target_is_not_advised(run):
    near, far = (ppa.recommend(run, target=it) for it in (1040, 1300))
    assert (near.best.split, far.best.split) == ("none", "resize")
    assert "would reach the target" in str(near)


def test_no_store_is_ever_advised_for_a_gain_within_the_noise(close_run):
    machines = [{}, {"cpus": 16}, {"disk": 3e7}, {"disk": 2.5e8}, {"cpus": 16, "disk": "nvme"}]
    goals = [{}, {"mix": True}, {"weights": "0,0,1"}, {"objective": "time"}, {"target": 1150}]
    for machine, goal in itertools.product(machines, goals):
        advice = ppa.recommend(close_run, **machine, **goal)
        plain = [it for it in advice.candidates if not it.bytes_total]
        fastest = max(plain, key=lambda it: it.samples_per_s)
        paying = [it for it in advice.candidates if it.break_even_epochs]
        for it in [advice.best, *paying, *filter(None, [advice.mix])]:
            if it.bytes_total:
                assert it.samples_per_s > 1.1 * fastest.samples_per_s
                assert (it.uncapped or it).ratio_to(fastest).low > 1
        if not (goal or advice.best.bytes_total):  # and none that is worth it is passed over
            sure = (it for it in advice.candidates if it.ratio_to(fastest).low > 1.1)
            assert [it for it in sure if it.ratio_to(advice.baseline).low > 1.1] == []


def test_the_bands_agree_with_recommend_and_call_a_tie_a_tie(close_run):
    bands = ppa.recommend(close_run).flips
    assert (bands[0].split, bands[0].ties[:2]) == ("original", ("none", "packed"))
    for band, following in itertools.pairwise(bands):
        assert band.split != following.split
        assert band.to_bytes_per_s > 1.1 * (band.from_bytes_per_s or 0)
    for band in bands:
        middle = math.sqrt((band.from_bytes_per_s or 1e6) * (band.to_bytes_per_s or 1e11))
        advice = ppa.recommend(close_run, disk=middle)
        assert advice.best.split == band.split
        assert band.verdict in (advice.verdict, "undecided")
        assert {it.split for it in advice.rivals} - {band.split} == set(band.ties)


def test_the_map_agrees_with_recommend_on_picks_and_ties(close_run, monkeypatch):
    monkeypatch.setattr("ppa.advice.winner_map.CORES", (16,))
    monkeypatch.setattr("ppa.advice.winner_map.DISK_RATES", (2e7, 2e8))
    grid = build_winner_map(ppa.recommend(close_run))
    cells = zip(
        itertools.product(grid.cpus, grid.disk, grid.ram, grid.storage), grid.picks, strict=True
    )
    for (cpus, disk, ram, storage), choice in random.Random(0).sample(list(cells), 12):
        flag = disk and format_disk_flag(disk)
        advice = ppa.recommend(close_run, cpus=cpus, disk=flag, ram=ram, storage=storage)
        assert (choice.best.strategy_id, choice.verdict) == (
            advice.best.strategy_id,
            advice.verdict,
        )
        assert {it.split for it in choice.ties} == {it.split for it in advice.rivals}
