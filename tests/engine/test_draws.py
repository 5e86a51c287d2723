import hashlib

import numpy as np
import scipy.stats

from ppa.engine.draws import uniform

IDS = np.arange(4000, dtype=np.uint64)


def test_draws_are_the_documented_function():
    def mix(word):
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # SplitMix64's first output from 0
    key = int.from_bytes(hashlib.blake2b(b"7/3/flip", digest_size=8).digest(), "little")
    state = mix(42 ^ key)
    expected = [(mix((state + n * 0x9E3779B97F4A7C15) % 2**64) >> 11) / 2**53 for n in (1, 2)]
    assert uniform(7, 3, "flip", IDS, 2)[42].tolist() == expected


def test_draws_are_uniform_and_unrelated_across_every_key():
    keys = [(0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (0, 0, "b")]
    columns = np.hstack([uniform(*key, IDS, 2) for key in keys] + [uniform(0, 0, "a", IDS + 1, 1)])
    assert min(scipy.stats.kstest(column, "uniform").pvalue for column in columns.T) > 0.001
    assert np.abs(np.corrcoef(columns.T) - np.eye(9)).max() < 0.06
