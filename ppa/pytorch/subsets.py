"""Maps a loader's `indices` and `weights` from source positions to rows of the sample index."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.engine.sample_index import SampleIndex
from ppa.errors import InputError
from ppa.sources.catalog import Positions


def rows_for_indices(samples: SampleIndex, indices: Any) -> Positions:
    """The rows at these source positions: none for a sample left out, several if expanded."""
    wanted, size = np.asarray(indices), samples.source_size
    are_integers = wanted.ndim == 1 and len(wanted) and wanted.dtype.kind in "iu"
    if not (are_integers and 0 <= wanted.min() <= wanted.max() < size):
        raise InputError(f"indices must be a list of whole numbers from 0 to {size - 1:,}.")
    order = samples.source_order()
    positions = samples.source_positions(order)
    firsts = np.searchsorted(positions, wanted, "left")
    counts = np.searchsorted(positions, wanted, "right") - firsts
    if not counts.any():
        raise InputError("the store has no sample at any of these indices. Name others.")
    starts = np.repeat(firsts - counts.cumsum() + counts, counts)
    return np.asarray(order[starts + np.arange(counts.sum())])


def sampling_probabilities(samples: SampleIndex, rows: Any, weights: Any) -> NDArray[np.float64]:
    given, size = np.asarray(weights), samples.source_size
    if given.shape != (size,) or given.dtype.kind not in "biuf":
        raise InputError(f"weights must have a number for each of the source's {size:,} samples.")
    own = given[samples.source_positions(rows)].astype(np.float64)
    if not (own.min() >= 0 and 0 < own.sum() < np.inf):
        raise InputError("weights must be finite and not negative, and some must be above zero.")
    return np.asarray(own / own.sum())
