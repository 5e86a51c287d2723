"""`ppa compare`: what differs between two runs, and the gate for CI."""

import itertools
import json
import random
from dataclasses import replace

import pytest

import ppa
from conftest import ok, run_ppa, write_photos
from planted import SPLITS, plant
from ppa.results.records import CoreTimingRecord


@pytest.fixture
def db(tmp_path):
    return tmp_path / "ppa.duckdb"


def slowed(split, factor):
    done, size, core_us, build_us = SPLITS[split]
    return SPLITS | {split: (done, size, core_us * factor, build_us)}


def change(comparison, name, cache):
    wanted = ("stage" if cache is None else "strategy", name, cache)
    return next(it for it in comparison.changes if (it.kind, it.name, it.cache) == wanted)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    db = tmp_path_factory.mktemp("runs") / "ppa.duckdb"
    return plant(db, rounds=3), plant(db, rounds=3, seed=1)


def core_timings(seed, speed=1.0, added_us=0, wait_us=0, groups=4, **changes):
    """Visits on a machine whose speed wanders. What is added or waited for is in `resize`."""
    jitter, records = random.Random(seed), []
    times = {
        ("split", "none"): (2000 + added_us, wait_us),
        ("split", "decode_image"): (500 + added_us, wait_us),
        ("split", "resize"): (100, 0),
        ("stage", "decode_image"): (1500, 0),
        ("stage", "resize"): (400 + added_us, wait_us),
    }
    about = {"reference": "r", "crowding": 0.0} | changes
    for visit in range(6):
        slowness = jitter.lognormvariate(0, 0.15) / speed
        for (key, (cpu_us, waited_us)), group in itertools.product(times.items(), range(groups)):
            size = (1.4, 0.6, 1.1, 0.9)[group]
            cpu_us *= slowness * jitter.lognormvariate(0, 0.02) * size
            figures = (cpu_us, waited_us * size, 500 * slowness)
            record = CoreTimingRecord(visit, *key, str(group), *figures, "", 0)
            records.append(replace(record, **about))
    return records


def gate(runs, a, b, wall_speed=1.0):
    trials = [replace(it, samples_per_s=it.samples_per_s * wall_speed) for it in runs[1].trials]
    second = replace(runs[1], core_timings=b, trials=trials)
    return ppa.compare(replace(runs[0], core_timings=a), second, fail_below=0.9)


@pytest.mark.parametrize("slow_down", ["added_us", "wait_us"])
@pytest.mark.parametrize("speed", [0.9, 1, 1.1])
def test_a_fifth_less_speed_fails_and_is_traced_to_its_stage(two_runs, slow_down, speed):
    found = [
        gate(two_runs, core_timings(seed), core_timings(-seed, speed, **{slow_down: 125}))
        for seed in range(1, 21)
    ]
    assert sum(not it.ok for it in found) >= 17
    assert {it.name for each in found for it in each.changes if it.fails} == {"decode_image"}
    assert {it.slowed_stages[0].name for it in found} == {"resize"}


@pytest.mark.parametrize(
    ("machine", "wall_speed"),
    [({"speed": 0.6}, 0.6), ({"crowding": 0.5}, 0.5), ({"groups": 2}, 1)],
)
def test_a_slower_or_shared_machine_is_no_slow_down(two_runs, machine, wall_speed):
    for seed in range(1, 21):
        found = gate(two_runs, core_timings(seed), core_timings(-seed, **machine), wall_speed)
        assert found.ok
        splits = [it.ratio for it in found.changes if it.kind == "split"]
        assert splits == pytest.approx([1, 1, 1], abs=0.06)


def disturbed(timings, visits):
    """In these visits a neighbour slows the reference by 30%, and the pipeline by 75%."""
    slowed = {"cpu_us": 1.75, "reference_us": 1.3}
    return [
        replace(it, **{k: getattr(it, k) * v for k, v in slowed.items()})
        if it.visit in visits
        else it
        for it in timings
    ]


@pytest.mark.parametrize("visits", [1, 3, 5, 6])
def test_a_neighbor_that_slows_the_pipeline_more_than_the_reference_is_no_slow_down(
    two_runs, visits
):
    assert gate(two_runs, core_timings(1), disturbed(core_timings(1), range(visits))).ok


def test_a_slow_down_is_caught_though_most_visits_of_both_runs_were_disturbed(two_runs):
    before, after = (core_timings(1, added_us=it) for it in (0, 125))
    assert not gate(two_runs, disturbed(before, range(4)), disturbed(after, range(4))).ok


@pytest.mark.parametrize(("factor", "ok"), [(1.25, True), (1.7, False)])
def test_a_split_that_no_stage_explains_fails_only_if_much_slower(two_runs, factor, ok):
    slower = [
        replace(it, cpu_us=it.cpu_us * factor) if (it.kind, it.name) == ("split", "resize") else it
        for it in core_timings(1)
    ]
    found = gate(two_runs, core_timings(1), slower)
    assert (found.ok, found.slowed_stages) == (ok, [])


def test_lost_parallelism_fails_by_wall_time(two_runs):
    found = gate(two_runs, core_timings(1), core_timings(1), wall_speed=0.6)
    assert {it.kind for it in found.changes if it.fails} == {"strategy", "fastest"}


def test_another_reference_corrects_nothing(two_runs):
    found = gate(two_runs, core_timings(1), core_timings(1, 0.5, reference="other"), 0.5)
    splits = [it for it in found.changes if it.kind == "split"]
    assert [it.ratio for it in splits] == pytest.approx([0.5] * 3)
    assert not found.ok


@pytest.mark.parametrize("baseline", [[], core_timings(1, digest="other data")])
def test_runs_with_no_fixed_samples_in_common_compare_by_wall_time(two_runs, baseline):
    for wall_speed in (1, 0.6):
        found = gate(two_runs, baseline, core_timings(1), wall_speed)
        assert found.ok == (wall_speed == 1)
        assert "split" not in {it.kind for it in found.changes}


def test_the_output_names_the_stage_and_says_that_it_waits(db):
    plant(db, rounds=1, more=core_timings(1))
    plant(db, rounds=1, more=core_timings(2, wait_us=300))
    done = run_ppa("compare", "--fail-below", "0.9")
    verdict = " ".join(done.stdout.partition("Failed:")[2].split())
    assert done.returncode == 1
    assert "decode_image, on one core" in verdict
    assert "The stage resize went from" in verdict
    assert "mostly by waiting" in verdict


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
