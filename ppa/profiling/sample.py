"""Choosing the seeded random sample of the source that a profile works on."""

import contextlib
import os

import numpy as np

from ppa.sources.catalog import Positions
from ppa.sources.listing import FileField, SourceListing
from ppa.stats import STRATIFIED_POOL


def _size(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_size
    return 0


def _sizes(spans: FileField, positions: Positions) -> Positions:
    if spans.ranges is not None:
        return np.asarray(spans.ranges[positions, 1])
    if spans.statuses is not None:
        return np.asarray(spans.statuses[positions, 0])
    return np.array(list(map(_size, spans.paths(positions))))


def choose_sample(listing: SourceListing, count: int, seed: int) -> SourceListing:
    """Draw `count` samples, each as likely as any other, spread evenly over the files' sizes.

    Costs follow file sizes, whose long tail a plain random sample often gets wrong.
    """
    if count >= len(listing):
        return listing.take(np.arange(len(listing)))
    random = np.random.default_rng(seed)
    pool = random.choice(len(listing), min(len(listing), STRATIFIED_POOL * count), replace=False)
    if listing.spans:
        pool = pool[np.argsort(_sizes(listing.spans[0], pool), kind="stable")]
    evenly = ((np.arange(count) + random.random()) * len(pool) / count).astype(np.int64)
    return listing.take(np.sort(pool[evenly]))
