"""`ppa compare`: what differs between two runs, and the gate for CI."""

import itertools
import json

import pytest

import ppa
from conftest import ok, run_ppa, write_photos
from planted import SPLITS, plant


@pytest.fixture
def db(tmp_path):
    return tmp_path / "ppa.duckdb"


def slowed(split, factor):
    done, size, core_us, build_us = SPLITS[split]
    return SPLITS | {split: (done, size, core_us * factor, build_us)}


def change(comparison, name, cache):
    wanted = ("stage" if cache is None else "strategy", name, cache)
    return next(it for it in comparison.changes if (it.kind, it.name, it.cache) == wanted)


def test_it_names_what_changed_in_the_spec_the_machine_and_the_versions(db):
    a = plant(db, rounds=1, versions='{"pillow": "12"}')
    b = plant(db, rounds=1, size=16, cpu_model="[red]Z80", versions='{"pillow": "13"}')
    found = {(it.section, it.key): (it.a, it.b) for it in ppa.compare(a, b).differences}
    assert found.keys() == {("spec", "stage resize"), ("machine", "CPU"), ("versions", "pillow")}
    assert found["versions", "pillow"] == ("12", "13")
    assert "[red]Z80" in ok("compare", a.run_id[:6], b.run_id)


def test_each_change_has_an_interval_that_holds_the_truth(db):
    comparison = ppa.compare(plant(db), plant(db, slowed("decode_image", 2), seed=1))
    slower, same = (change(comparison, f"{it}/w2", "warm") for it in ("decode_image", "resize"))
    assert slower.low < 0.5 < slower.high < 1
    assert same.low < 1 < same.high
    assert (slower.verdict, same.verdict, comparison.ok) == ("slower", "unclear", True)


@pytest.mark.slow
def test_the_gate_fails_on_a_slow_down_and_names_it(db):
    plant(db)
    plant(db, slowed("resize", 1.5), seed=1)
    done = run_ppa("compare", "--fail-below", "0.9")
    assert done.returncode == 1
    assert "resize/w2, warm" in done.stdout.partition("Failed:")[2]
    assert json.loads(ok("compare", "--fail-below", "0.6", "--json"))["ok"]


@pytest.mark.slow
def test_the_gate_is_as_tight_as_the_noise_allows_and_says_how_tight(db):
    def limit(noise):
        runs = [plant(db, noise=noise, seed=seed) for seed in (0, 1)]
        return change(ppa.compare(*runs, fail_below=0.9), "resize/w2", "warm").fails_under

    assert limit(0.2) < 0.65 < 0.78 < limit(0.01) < 0.9
    assert "fails only when it is timed under about 0.8" in ok("compare", "--fail-below", "0.9")


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "threshold"), [(0.02, 0.99), (0.3, 0.9)])
def test_noise_does_not_trip_the_gate(db, noise, threshold):
    runs = [plant(db, noise=noise, rounds=3, seed=seed) for seed in range(6)]
    pairs = itertools.permutations(runs, 2)
    comparisons = [ppa.compare(*pair, fail_below=threshold) for pair in pairs]
    assert any(it.ratio < threshold for it in comparisons[0].changes)
    assert all(it.ok for it in comparisons)


def test_a_gate_with_nothing_to_check_does_not_pass(db):
    a, b = plant(db, rounds=1), plant(db, rounds=0)
    assert {it.verdict for it in ppa.compare(a, b).changes if it.kind != "stage"} == {"unmatched"}
    with pytest.raises(ppa.InputError, match="nothing to check"):
        ppa.compare(a, b, fail_below=0.9)
    with pytest.raises(ppa.InputError, match="both are run"):
        ppa.compare(a, a)


@pytest.mark.slow
def test_an_edit_to_the_users_code_is_seen_and_traced_to_its_stage(tmp_path):
    write_photos(tmp_path / "photos", 40)
    (tmp_path / "spec.yaml").write_text(
        "source: {path: photos}\n"
        "stages: [decode_image, center_crop: {size: 32}, python: {call: 'mine.py:work'}]"
    )
    for count in (10, 500_000):
        (tmp_path / "mine.py").write_text(f"def work(x):\n    sum(range({count}))\n    return x\n")
        limits = ["--splits", "none", "--cache", "warm", "--workers", 1, "--executors", "threads"]
        ok("profile", "spec.yaml", "--budget", "3s", "--batch-size", 4, *limits)
    comparison = ppa.compare()
    assert [it.key for it in comparison.differences if it.section == "spec"] == ["code"]
    stages = [it for it in comparison.changes if it.kind == "stage"]
    assert min(stages, key=lambda it: it.ratio).name == "work"
