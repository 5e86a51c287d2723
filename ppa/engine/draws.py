"""Random numbers as a pure function of seed, epoch, sample and stage.

Changing anything here changes every user's augmentation; a test pins the values.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

UInt64s = NDArray[np.uint64]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SampleDraws:
    """The random numbers for a group of samples: a table per stage, a row per sample."""

    seed: int
    epoch: int
    ids: UInt64s
    tables: Mapping[str, NDArray[np.float64]]
    """By stage name, with a row for each sample."""
    repeats: UInt64s | None = None
    """For each sample, how often it has come before in the epoch. None if none has."""

    def take(self, rows: slice) -> "SampleDraws":
        tables = {name: table[rows] for name, table in self.tables.items()}
        repeats = None if self.repeats is None else self.repeats[rows]
        return replace(self, ids=self.ids[rows], tables=tables, repeats=repeats)


def _mix(words: UInt64s) -> UInt64s:
    """SplitMix64's output function, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def derive_seed(seed: int, epoch: int, purpose: str) -> int:
    """A seed of 64 bits for one purpose in one epoch, such as a stage's draws."""
    digest = hashlib.blake2b(f"{seed}/{epoch}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def hash_ids(seed: int, epoch: int, purpose: str, ids: UInt64s) -> UInt64s:
    """A seeded hash of each id. Different ids get different hashes."""
    return _mix(ids ^ np.uint64(derive_seed(seed, epoch, purpose)))


def child_ids(parent: UInt64s, count: int) -> UInt64s:
    """The ids of the samples that an expansion makes of the one in `parent`."""
    return _mix(parent + np.arange(1, count + 1, dtype=np.uint64) * _GAMMA)


def repeated_ids(ids: UInt64s, repeats: UInt64s | None) -> UInt64s:
    """What seeds the draws of each repeat of a sample. The first time, that is its id."""
    return ids if repeats is None else ids ^ _mix(repeats * _GAMMA)


def uniform(seed: int, epoch: int, stage: str, ids: UInt64s, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each id: the start of a SplitMix64 stream of its own."""
    states = hash_ids(seed, epoch, stage, ids)
    steps = np.arange(1, count + 1, dtype=np.uint64) * _GAMMA
    return (_mix(states[:, None] + steps) >> np.uint64(11)) * 2.0**-53
