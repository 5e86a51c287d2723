"""Confidence intervals of timings."""

import numpy as np
import pytest

from ppa import stats


def test_three_timings_get_students_interval_on_their_logarithms():
    # The logarithms deviate by ln 2, and t is 2.92, so the interval reaches 3.217 times each way.
    assert stats.median_with_interval([100, 400, 200]) == pytest.approx(
        (200, 62.2, 643.4), rel=1e-3
    )


@pytest.mark.parametrize("count", [2, 3, 8])
def test_intervals_hold_the_truth_nine_times_in_ten(count):
    runs = 100 * np.random.default_rng(count).lognormal(0, 0.2, (2000, count))
    held = [low <= 100 <= high for _, low, high in map(stats.median_with_interval, runs.tolist())]
    assert np.mean(held) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("source", [200, 5000])
def test_a_stratified_samples_margin_holds_nine_times_in_ten(source):
    random, held, sampled = np.random.default_rng(source), [], 50
    for _ in range(1000):
        sizes = random.uniform(1, 10, source)
        costs = sizes + random.normal(0, 1, source)
        pool = random.permutation(source)[: stats.STRATIFIED_POOL * sampled]
        pool = pool[np.argsort(sizes[pool])]
        chosen = pool[((np.arange(sampled) + random.random()) * len(pool) / sampled).astype(int)]
        spreads = costs.std() / costs.mean(), 1 / costs.mean()
        margin = stats.sampling_margin(*spreads, sampled, source, source)
        held.append(abs(np.log(costs[chosen].mean() / costs.mean())) <= margin)
    assert np.mean(held) == pytest.approx(0.9, abs=0.04)
