"""Confidence intervals of timings."""

import numpy as np
import pytest

from ppa import stats


@pytest.mark.parametrize("count", [2, 3, 8])
def test_intervals_hold_the_truth_nine_times_in_ten(count):
    runs = 100 * np.random.default_rng(count).lognormal(0, 0.2, (2000, count))
    held = [low <= 100 <= high for _, low, high in map(stats.median_with_interval, runs.tolist())]
    assert np.mean(held) == pytest.approx(0.9, abs=0.025)
