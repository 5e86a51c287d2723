"""Where a store keeps the seek tables of a field's JPEG files, which speed up decoding a crop.

They are stored as a field is, under a name of ppa's own, and no sample shows them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.storage.local_ranges import Extents

_PREFIX = "ppa.seek."


def seek_column(field: str) -> str:
    return _PREFIX + field


def is_seek_column(name: str) -> bool:
    return name.startswith(_PREFIX)


@dataclass(frozen=True)
class SeekTableRuns:
    """The runs of seek tables that lie end to end in a shard: one for each record batch.

    A table is far smaller than its file, and lies apart from it. Fetching a whole run into the page
    cache saves a disk the second read for all the run's samples but one.
    """

    run_of: NDArray[np.int32]
    """By row of the index."""
    extents: Extents

    @classmethod
    def among(cls, extents: NDArray[Any]) -> "SeekTableRuns":
        shards, offsets, lengths = extents.astype(np.int64).T
        leads = np.ones(len(extents), np.bool_)
        leads[1:] = (shards[1:] != shards[:-1]) | (offsets[1:] != (offsets + lengths)[:-1])
        firsts = np.flatnonzero(leads)
        runs = np.stack([shards[firsts], offsets[firsts], np.add.reduceat(lengths, firsts)], axis=1)
        return cls(leads.cumsum(dtype=np.int32) - 1, runs)
