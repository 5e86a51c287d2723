"""The kernel that makes normal noise for random erasing, several times as fast as NumPy."""

import functools
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel

_BITS = 12
"""Each value is one of so many bits' worth of quantiles, which fit in the fastest cache."""
_PER_WORD, _QUANTILES = 64 // _BITS, 2**_BITS


@functools.cache
def _quantiles() -> NDArray[np.float32]:
    """The middles of equally likely parts of the distribution. They reach to ±3.7."""
    normal = NormalDist()
    return np.array([normal.inv_cdf((n + 0.5) / _QUANTILES) for n in range(_QUANTILES)], np.float32)


@kernel
def _look_up(
    words: NDArray[np.uint64], quantiles: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    for number in range(len(words)):
        for part in range(_PER_WORD):
            out[number, part] = quantiles[
                words[number] >> np.uint64(_BITS * part) & np.uint64(_QUANTILES - 1)
            ]


def normal_noise(rng: np.random.Generator, count: int) -> NDArray[np.float32]:
    """So many standard normal numbers."""
    words = rng.bit_generator.random_raw(-(-count // _PER_WORD))
    _look_up(words, _quantiles(), out := np.empty((len(words), _PER_WORD), np.float32))
    return out.reshape(-1)[:count]
