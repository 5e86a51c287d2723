"""The costs that are fitted to trials whose true causes are known."""

import dataclasses
import itertools

import numpy as np
import pytest

import ppa
from planted import DISK, SPLITS, plant
from ppa.results.records import ProbeRecord, SplitRecord, TrialRecord

approx = pytest.approx
SMALL = {"none": SPLITS["none"], "resize": (2, 2_000, 4, 1900)}
"""A split whose samples are so small that asking for each is most of the work."""
_BLANK = TrialRecord(*[0] * len(dataclasses.fields(TrialRecord)))


def trials(split, *timings):
    """Three trials for each of (cache, workers, core µs, CPU µs, storage µs, strategy options)."""
    made = []
    for round_, timing in itertools.product(range(3), timings):
        cache, workers, core_us, cpu_us, storage_us, options = timing
        strategy = ppa.Strategy.at(split, workers=workers, executor="threads", **options)
        settings = {key: value for key, value in strategy.to_dict().items() if key != "shares"}
        figures = {"samples_per_s": workers * 1e6 / core_us, "cpu_us": cpu_us}
        figures |= {"storage_us": storage_us, "strategy_id": strategy.strategy_id}
        figures |= {"cache": cache, "cache_verified": True, "disturbed": False}
        figures |= {"cpus_limit": None, "disk_limit": None, "trial": 1000 + len(made)}
        made.append(dataclasses.replace(_BLANK, split=split, round=round_, **settings, **figures))
    return made


def candidate(run, split, codec="none", **machine):
    found = ppa.recommend(run, **{"disk": "1000GB/s"} | machine).candidates
    return next(it for it in found if (it.split, it.codec) == (split, codec))


def test_splits_with_the_same_online_stages_keep_their_own_times(tmp_path):
    run = plant(tmp_path / "db", SPLITS | {"packed": (0, 100_000, 1600, 50)}, noise=0)
    rates = [candidate(run, split, cpus=1).samples_per_s for split in ("none", "packed")]
    assert rates == approx([500, 625])


@pytest.mark.parametrize(
    ("core_us", "rate"),
    [(1500, 2e6 / 1500), (600, 2e6 / 400)],
    ids=["cores idle beside a disk with time to spare", "a disk at its limit"],
)
def test_a_cold_trials_idle_time_counts_unless_the_disk_caused_it(tmp_path, core_us, rate):
    cpu_us = core_us * 2 / 3  # 600 kB in 300 µs is all that the planted disk gives
    timings = [("warm", 2, 300, 300, 10, {}), ("cold", 2, core_us, cpu_us, 20, {})]
    run = plant(tmp_path / "db", untimed=["decode_image"], more=trials("decode_image", *timings))
    assert candidate(run, "decode_image", cpus=2).samples_per_s == approx(rate)


def test_a_store_that_was_not_timed_cold_pays_the_probes_cpu_time_for_each_read(tmp_path):
    crowded = ProbeRecord("store", "random", 16, 2e8, 5e4, True, cpu_us=39)
    warm = trials("resize", *[("warm", workers, 4, 4, 3, {}) for workers in (1, 2)])
    run = plant(tmp_path / "db", SMALL, untimed=["resize"], more=warm, store=(*DISK, crowded))
    cold = candidate(run, "resize", cpus=1)
    assert cold.samples_per_s == approx(1e6 / 40)
    assert cold.low < cold.samples_per_s / 2
    assert candidate(run, "resize", cpus=1, ram="1TB").samples_per_s == approx(1e6 / 4)
    assert run.disks[0]["request_cpu_us"] is None  # which would make the disk a server


def test_cold_reads_that_do_not_scale_have_a_curve_of_their_own(tmp_path):
    warm = [("warm", workers, 4, 4, 3, {}) for workers in (1, 2)]
    cold = [("cold", 1, 30, 30, 26, {}), ("cold", 2, 60, 40, 36, {})]
    run = plant(tmp_path / "db", SMALL, untimed=["resize"], more=trials("resize", *warm, *cold))
    assert candidate(run, "resize", cpus=1).samples_per_s == approx(1e6 / 30)
    assert candidate(run, "resize", cpus=1, ram="1TB").samples_per_s == approx(1e6 / 4)


def test_blocks_are_advised_where_single_reads_cost_most_of_the_cpu_time(tmp_path):
    timings = [("warm", 2, 4, 4, 3, {}), ("cold", 2, 40, 40, 36, {})]
    timings.append(("cold", 2, 5, 5, 4, {"shuffle": "block"}))
    run = plant(tmp_path / "db", SMALL, untimed=["resize"], more=trials("resize", *timings))
    best = candidate(run, "resize", cpus=2)
    assert (best.shuffle, best.samples_per_s) == ("block", approx(2e6 / 5))


def test_decompressing_is_no_faster_on_one_core_though_the_stages_are(tmp_path):
    compressed = SplitRecord("resize", "zstd", 3, 2, True, None, 250_000 / 2, 250_000, 0, 0, 400, 1)
    run = plant(tmp_path / "db", noise=0, efficiency=0.5, more=[compressed])
    # Uncompressed, a sample takes 100 µs on one core and 200 on each of two. Reading it takes 10.
    assert 1e6 / candidate(run, "resize", "zstd", cpus=1).samples_per_s == approx(400 + 195 / 2)


def test_a_noisier_machine_gets_wider_intervals_and_one_wild_trial_does_not(tmp_path):
    def reach(name, **options):
        predicted = candidate(plant(tmp_path / name, **options), "none", cpus=2)
        return np.log(predicted.high / predicted.low) / 2

    wild = trials("resize", ("warm", 1, 900, 900, 10, {}))[:1]
    quiet, noisy = reach("quiet", noise=0.01), reach("noisy", noise=0.1)
    assert quiet < 0.06 < 0.15 < noisy < 0.3
    assert reach("wild", noise=0.01, more=wild) == approx(quiet, rel=0.02)
