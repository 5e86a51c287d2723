"""Subsets and weights. Both go by positions in the source, so they mean the same on any store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.engine.sample_index import SampleIndex
from ppa.errors import InputError
from ppa.sources.catalog import Positions


def source_size(sample_index: SampleIndex) -> int:
    return (
        len(sample_index)
        if sample_index.store is None
        else sample_index.store.manifest.source_samples
    )


def rows_for_indices(sample_index: SampleIndex, indices: Any) -> Positions:
    """A position has no row if its sample was left out, and several if it was expanded."""
    wanted, size = np.asarray(indices), source_size(sample_index)
    if (
        wanted.ndim != 1
        or not len(wanted)
        or wanted.dtype.kind not in "iu"
        or not 0 <= wanted.min() <= wanted.max() < size
    ):
        raise InputError(f"indices must be a list of whole numbers from 0 to {size - 1:,}.")
    order = sample_index.source_order()
    positions = sample_index.source_positions(order)
    firsts = np.searchsorted(positions, wanted, "left")
    counts = np.searchsorted(positions, wanted, "right") - firsts
    if not counts.any():
        raise InputError("the store has no sample at any of these indices. Name others.")
    starts = np.repeat(firsts - counts.cumsum() + counts, counts)
    return np.asarray(order[starts + np.arange(counts.sum())])


def sampling_probabilities(
    sample_index: SampleIndex, rows: Any, weights: Any
) -> NDArray[np.float64]:
    given, size = np.asarray(weights), source_size(sample_index)
    if given.shape != (size,) or given.dtype.kind not in "biuf":
        raise InputError(f"weights must have a number for each of the source's {size:,} samples.")
    own = given[sample_index.source_positions(rows)].astype(np.float64)
    if not (own.min() >= 0 and 0 < own.sum() < np.inf):
        raise InputError("weights must be finite and not negative, and some must be above zero.")
    return np.asarray(own / own.sum())
