"""`ppa.recommend` on profiles whose true costs are known."""

import collections
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from planted import SAMPLES, SPLITS, plant
from ppa.advice.cost_model import lru_hit_rate
from ppa.advice.query import AdviceQuery
from ppa.reporting.summary import summarize_advice
from ppa.results.records import ProbeRecord, SplitRecord

approx = pytest.approx


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("planted") / "ppa.duckdb")


def by_split(advice):
    return {candidate.split: candidate for candidate in advice.candidates}


def fired(advice):
    return {f.rule: f.message for f in advice.findings if f.status == "fired"}


def test_with_no_flags_the_advice_is_what_was_measured(run):
    advice = ppa.recommend(run)
    best = advice.best
    assert (best.strategy_id, best.basis, best.cache) == ("resize/w2", "measured", "warm")
    assert (advice.verdict, best.bytes_total) == ("clear", 250_000 * SAMPLES)
    assert best.low < 20_000 < best.high


@pytest.mark.parametrize(
    ("machine", "rates", "bottlenecks"),
    [
        ((4, "8GB/s", 1e5), [2000, 2000, 8000, 32_000], "cpu cpu cpu bandwidth"),
        ((32, "100MB/s", 1e5), [1000, 1000, 167, 400], "bandwidth bandwidth bandwidth bandwidth"),
        # A block of 4 MiB holds 7 decoded samples, and 16.8 resized ones.
        ((1, "1GB/s", 50), [50, 500, 350, 839], "iops cpu iops iops"),
    ],
)
def test_a_rate_is_the_lowest_bound_and_names_it(run, machine, rates, bottlenecks):
    cpus, disk, iops = machine
    candidates = ppa.recommend(run, cpus=cpus, disk=disk, iops=iops).candidates
    assert [it.samples_per_s for it in candidates] == approx(rates, rel=0.02)
    assert [it.bottleneck for it in candidates] == bottlenecks.split()


@settings(max_examples=25)
@given(st.integers(1, 32), st.floats(1e6, 1e10), st.floats(50, 1e5))
def test_on_another_disk_every_rate_is_predicted_and_lies_in_its_interval(run, cpus, disk, iops):
    for candidate in ppa.recommend(run, cpus=cpus, disk=disk, iops=iops).candidates:
        assert candidate.low < candidate.samples_per_s < candidate.high
        assert candidate.basis == "predicted"


def test_the_sql_macro_predicts_what_recommend_does(tmp_path):
    run = plant(tmp_path / "ppa.duckdb", efficiency=0.8, gil_us=40, rounds=2)
    for cpus, disk in [(1, 2e7), (2, 1e9), (64, 1e9), (64, 1e12)]:
        ours = ppa.recommend(run, cpus=cpus, disk=disk).candidates
        rows = ppa.sql(f"FROM predict('{run.run_id}', {cpus}, {disk})").to_pylist()
        theirs = {row["split"]: (approx(row["samples_per_s"]), row["bottleneck"]) for row in rows}
        assert theirs == {c.split: (c.samples_per_s, c.bottleneck) for c in ours}


def test_parallel_efficiency_and_the_gil_limit_more_cores(tmp_path):
    run = plant(tmp_path / "ppa.duckdb", efficiency=0.8, gil_us=100)
    rates = {cpus: by_split(ppa.recommend(run, cpus=cpus))["none"] for cpus in (1, 8, 64)}
    assert [c.samples_per_s for c in rates.values()] == approx([500, 3200, 10_000], rel=0.02)
    assert [c.bottleneck for c in rates.values()] == ["cpu", "cpu", "serial"]
    assert "extrapolated from the 2" in fired(ppa.recommend(run, cpus=8))["beyond_cores"]


def test_the_full_dataset_decides_what_is_cached(run):
    states = by_split(ppa.recommend(run, disk="100MB/s", ram="30GB"))
    assert [c.cache for c in states.values()] == ["warm", "warm", "partial", "warm"]
    assert states["decode_image"].cached_share == approx(0.45)  # half fits, less the loader's slack
    larger = ppa.recommend(run, disk="100MB/s", ram="30GB", dataset_size=10**8)
    assert {candidate.cache for candidate in larger.candidates} == {"cold"}


@pytest.mark.parametrize("fits", [0.2, 0.5, 0.9])
def test_the_share_of_hits_is_that_of_a_simulated_lru_cache(fits):
    random, cache, hits = np.random.default_rng(0), collections.OrderedDict(), []
    for sample in np.concatenate([random.permutation(4000) for _ in range(6)]).tolist():
        hits.append(cache.pop(sample, False))
        cache[sample] = True
        if len(cache) > fits * 4000:
            cache.popitem(last=False)
    assert np.mean(hits[4000:]) == approx(lru_hit_rate(fits), abs=0.01)


def test_a_disk_with_few_reads_a_second_gets_block_shuffling(run):
    advice = ppa.recommend(run, disk="hdd")
    assert (advice.best.split, advice.best.shuffle) == ("packed", "block")
    assert (advice.baseline.samples_per_s, advice.baseline.bottleneck) == (150, "iops")


def test_the_source_may_have_a_disk_of_its_own(run):
    found = by_split(ppa.recommend(run, disk="1GB/s", source_disk="10MB/s"))
    assert (found["none"].samples_per_s, found["resize"].samples_per_s) == approx((100, 4000))


def test_the_answer_flips_where_it_says(run):
    bands = ppa.recommend(run).flips
    assert [band.split for band in bands] == ["none", "resize"]
    assert bands[0].to_bytes_per_s == approx(250_000 * 1000, rel=0.12)
    picks = [
        ppa.recommend(run, disk=bands[0].to_bytes_per_s * by).best.split for by in (0.95, 1.05)
    ]
    assert picks == ["none", "resize"]


def test_a_tie_goes_to_the_smaller_store_and_noise_leaves_it_undecided(tmp_path):
    splits = {
        "none": SPLITS["none"],
        "decode_image": (1, 6e5, 100, 1),
        "resize": (2, 2e5, 102, 1),
    }
    quiet = ppa.recommend(plant(tmp_path / "a.duckdb", splits, noise=0.02))
    assert (quiet.verdict, quiet.best.split) == ("tie", "resize")
    noisy = ppa.recommend(plant(tmp_path / "b.duckdb", splits, noise=0.3, rounds=3))
    assert noisy.verdict == "undecided"
    assert noisy.best.samples_per_s == max(c.samples_per_s for c in noisy.candidates)
    assert "can't be told from" in fired(noisy)["undecided"]


def test_a_codec_is_picked_only_if_it_leaves_the_cpu_room_to_spare(tmp_path):
    zstd = SplitRecord("resize", "zstd", 3, 2, True, None, 200_000, 250_000, 0, 0, 500, 2500)
    run = plant(tmp_path / "a.duckdb", more=[zstd])
    assert ppa.recommend(run, disk="400MB/s").best.codec == "zstd"
    tight = ppa.recommend(run, disk="640MB/s")
    assert (tight.best.codec, "resize/zstd" in fired(tight)["risky_codec"]) == ("none", True)


def test_a_lighter_codec_beats_one_that_may_run_out_of_cores(tmp_path):
    zstd = SplitRecord("resize", "zstd", 3, 2, True, None, 200_000, 250_000, 0, 0, 400, 2500)
    lz4 = SplitRecord("resize", "lz4", 3, 2, True, None, 220_000, 250_000, 0, 0, 50, 2500)
    assert ppa.recommend(plant(tmp_path / "a.duckdb", more=[zstd]), disk=640e6).best.codec == "zstd"
    both = plant(tmp_path / "b.duckdb", more=[zstd, lz4])
    assert [ppa.recommend(both, disk=rate).best.codec for rate in (400e6, 640e6)] == ["zstd", "lz4"]


def test_time_counts_the_build_and_gives_the_break_even(tmp_path):
    run = plant(tmp_path / "a.duckdb", {"none": SPLITS["none"], "resize": (2, 250_000, 100, 9500)})
    assert by_split(ppa.recommend(run))["resize"].break_even_epochs == approx(5, rel=0.02)
    picks = [ppa.recommend(run, objective="time", epochs=n).best.split for n in (3, 8)]
    assert picks == ["none", "resize"]


def test_cost_weighs_core_hours_against_storage(run):
    advice = ppa.recommend(run, objective="cost", epochs=90, cpu_price=1, storage_price=0.1)
    assert advice.baseline.score == approx(5, rel=0.02)  # 200 core-seconds an epoch
    assert advice.best.split == "resize"
    assert ppa.recommend(run, objective="cost", epochs=90, storage_price=1).best.split == "none"


@pytest.mark.parametrize(
    ("weights", "split"), [("1,0,0", "none"), ("0,1,0", "none"), ("0,1,2", "resize")]
)
def test_weights_score_less_time_and_less_storage_higher(run, weights, split):
    advice = ppa.recommend(run, weights=weights)
    assert advice.best.split == split
    assert advice.best.score == approx(1 if split == "none" else 2.583, abs=0.001)


def test_a_target_gets_the_cheapest_strategy_and_the_fewest_cores(run):
    easy = ppa.recommend(run, target=400)
    assert (easy.best.split, easy.best.workers, easy.best.bottleneck) == ("none", 1, "target")
    assert summarize_advice(easy).lead.action.startswith("Do: store nothing, and keep")
    hard = ppa.recommend(run, target=25_000, cpus=16).best
    assert (hard.split, hard.workers) == ("resize", 3)


def test_a_target_out_of_reach_says_what_it_would_need(run):
    message = fired(ppa.recommend(run, target=35_000, disk="1GB/s"))["target"]
    assert "4 cores (`cpus`) and 8.75 GB/s (`disk`)" in message


def test_storage_is_a_hard_limit(run, tmp_path):
    advice = ppa.recommend(run, storage="20GB")
    assert advice.best.split == "none"
    assert by_split(advice)["resize"].reason == "it needs 25 GB, over storage=20 GB"
    stored_only = plant(tmp_path / "a.duckdb", {k: SPLITS[k] for k in ("packed", "resize")})
    with pytest.raises(ppa.InputError, match=r"nearest is packed, but it needs 10 GB, over stor"):
        ppa.recommend(stored_only, storage="1GB")


@settings(max_examples=20)
@given(st.integers(1, 2), st.floats(3e7, 1e9), st.floats(1e9, 4e10))
def test_no_mix_on_a_grid_beats_the_one_found(run, cpus, disk, storage):
    steps = np.array([s for s in itertools.product(range(51), repeat=2) if sum(s) <= 50]) / 50
    shares = np.column_stack([1 - steps.sum(axis=1), steps])
    _, sizes, core_us, _ = np.array([SPLITS[s] for s in ("none", "decode_image", "resize")]).T
    rates = np.minimum(cpus * 1e6 / (shares @ core_us), disk / (shares @ sizes))
    rates[SAMPLES * shares[:, 1:] @ sizes[1:] > storage] = 0
    best = ppa.recommend(run, cpus=cpus, disk=disk, storage=storage, mix=True).best
    assert best.samples_per_s > 0.9 * rates.max()  # a tie may go to a smaller store
    assert best.bytes_total <= storage


def test_a_mix_uses_up_cpu_and_disk_together_and_is_picked_only_on_request(run):
    advice = ppa.recommend(run, disk="250MB/s")
    assert len(advice.best.shares) == 1
    assert "mix=True considers it" in summarize_advice(advice).asides[0]
    best = ppa.recommend(run, disk="250MB/s", mix=True).best
    assert best.shares["resize"] == approx(3 / 7.75, abs=0.005)  # where the two bounds meet
    assert best.samples_per_s == approx(1582, rel=0.02)


def test_a_copied_results_file_is_all_that_recommend_needs(run):
    shutil.copy(run.db, "copied.duckdb")
    copied = ppa.recommend(run.run_id[:4], db="copied.duckdb", disk="gp3")
    assert copied.to_dict() == ppa.recommend(run, disk="gp3").to_dict()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("cpus", 0),
        ("cpus", "1.5"),
        ("disk", "200"),
        ("disk", "nvmee"),
        ("source_disk", "-1MB/s"),
        ("iops", "0"),
        ("ram", "80"),
        ("storage", "0GB"),
        ("dataset_size", -5),
        ("target", "fast"),
        ("target", "inf"),
        ("objective", "sped"),
        ("weights", "1,2"),
        ("weights", "0,0,0"),
        ("epochs", 0),
        ("cpu_price", "nan"),
    ],
)
def test_nonsense_names_its_argument(run, option, value):
    with pytest.raises(ppa.InputError, match=f"^`{option}` "):
        ppa.recommend(run, **{option: value})


def test_requests_to_object_storage_are_counted_priced_and_never_cached(run):
    asked = {"disk": "s3", "iops": 10**6, "ram": "1TB", "objective": "cost", "epochs": 1000}
    free = by_split(ppa.recommend(run, **asked, request_price=0))
    paid = by_split(ppa.recommend(run, **asked, request_price=1))
    assert {candidate.cached_share for candidate in paid.values()} == {0}
    assert (free["resize"].shuffle, free["resize"].requests_per_epoch) == ("full", SAMPLES)
    assert (paid["resize"].shuffle, paid["resize"].requests_per_epoch) == ("block", 5960)  # 25 GB
    assert paid["none"].score - free["none"].score == approx(100_000)
    assert {c.requests_per_epoch for c in ppa.recommend(run, disk="nvme").candidates} == {0}


def test_a_probed_servers_latency_and_its_clients_cpu_time_count(tmp_path):
    server = [
        ProbeRecord("store", "random", 1, 1e5, 30, True, 1000),
        ProbeRecord("store", "random", 32, 4e6, 1000, True, 1000),
        ProbeRecord("store", "sequential", 8, 4e9, 1000, True, 1000 + 4000),
    ]
    run = plant(tmp_path / "ppa.duckdb", store=server)
    assert ppa.sql(
        "SELECT store_latency_s, request_cpu_us, byte_cpu_us FROM disks"
    ).to_pylist() == [
        {"store_latency_s": approx(1 / 30), "request_cpu_us": 1000, "byte_cpu_us": approx(0.001)}
    ]
    resize = by_split(ppa.recommend(run, cpus=4))["resize"]
    assert (resize.shuffle, resize.bottleneck) == ("block", "cpu")
    # A sample takes 100 µs of work, 250 µs for its bytes, and 60 µs of its block's request.
    assert resize.samples_per_s == approx(9760, rel=0.02)
    few = by_split(ppa.recommend(run, cpus=4, dataset_size=1000))["resize"]
    assert few.samples_per_s == approx(8690, rel=0.02)  # an epoch also waits 12.6 ms for blocks


def test_an_unknown_option_is_refused(run):
    with pytest.raises(TypeError, match="'cores'"):
        ppa.report(run, cores=4)


@pytest.mark.parametrize(
    "flags",
    [
        "--cpus 3 --disk gp3 --source-disk 1234567B/s --iops 900 --ram 30GB --storage 1.5TB --mix",
        "--ram 0 --dataset-size 1300000 --target 2500.5 --weights 1,0,2.5 --exact",
        "--objective cost --epochs 7 --cpu-price 1 --storage-price 0.1 --request-price 0",
    ],
)
def test_a_query_gives_back_the_flags_that_it_was_made_from(flags):
    pairs = (flag.strip().partition(" ") for flag in flags.split("--")[1:])
    query = AdviceQuery.of(**{name.replace("-", "_"): value or True for name, _, value in pairs})
    assert " ".join(query.as_flags()) == flags
