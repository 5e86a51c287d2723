"""Keeping what earlier builds finished."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ppa.engine.draws import Words, scrambled
from ppa.engine.supply import find_ids
from ppa.remote.url import Location, Url
from ppa.shards import durable
from ppa.shards.manifest import Manifest
from ppa.shards.rows import for_each, keep_rows, mapped, outline
from ppa.shards.writer import STAMP, write_file
from ppa.sources.catalog import Positions
from ppa.sources.listing import Listing
from ppa.sources.python import Numbers
from ppa.spec.libraries import versions_of
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Calling, Dependencies
from ppa.spec.splits import Split
from ppa.spec.strategy import NONE


@dataclass(frozen=True)
class Stamps:
    """A word for each source sample, which changes whenever its stored rows have to."""

    words: Words

    @classmethod
    def of(cls, pipeline: Pipeline, listing: Listing, offline_stages: int) -> "Stamps":
        labels, stages = listing.catalog.labels, pipeline.stages[: max(offline_stages, 0)]
        if labels is None or not any("label" in pipeline.fields_of(stage) for stage in stages):
            return cls(listing.stamps)
        return cls(listing.stamps ^ scrambled(0, 0, "/label", labels.astype(np.uint64)))

    @functools.cached_property
    def _order(self) -> Positions:
        return np.argsort(self.words)

    def positions(self, column: pa.ChunkedArray) -> Positions:
        """−1 for a sample that has changed or is gone."""
        return find_ids(np.asarray(column), self.words, self._order)


def stamped_like(listing: Listing, manifest: Manifest) -> Listing:
    """The listing with the kind of stamps that this store has."""
    listing = listing.stamped_for(manifest.listing)
    if isinstance(listing.records, Numbers) and not listing.by_content:
        return replace(listing, records=replace(listing.records, is_sorted=False))
    return listing


def dependencies_of(pipeline: Pipeline, split: Split) -> list[Dependencies]:
    """Those of the user's code that runs offline."""
    if split.name == NONE:
        return []
    parts = (pipeline.source, *pipeline.between(pipeline.start, split.offline_stages))
    return [part.dependencies for part in parts if isinstance(part, Calling)]


def libraries_of(pipeline: Pipeline, split: Split) -> dict[str, str]:
    return versions_of(name for it in dependencies_of(pipeline, split) for name in it.libraries)


def marks_of(pipeline: Pipeline, split: Split, codec: str) -> dict[str, str]:
    """A shard's metadata, which says what made it. Only a shard with the same is used again."""
    marks = {"codec": codec, "fingerprint": pipeline.fingerprint(split.offline_stages)}
    if dependencies_of(pipeline, split):
        marks["libraries"] = json.dumps(libraries_of(pipeline, split))
    return marks


def _outline(path: Location) -> pa.Table | None:
    with contextlib.suppress(OSError, pa.ArrowException):
        return outline(path)
    return None


def _has_marks(table: pa.Table, about: Mapping[str, str]) -> bool:
    marks = table.schema.metadata or {}
    return all(marks.get(key.encode()) == value.encode() for key, value in about.items())


def resumable(paths: Sequence[Location], parts: Sequence[Mapping[str, str]]) -> list[Location]:
    """Those shards of an unfinished build that are undamaged, and marked as one of `parts` is."""
    return [
        path
        for path, table in zip(paths, for_each(_outline, paths), strict=True)
        if table is not None
        and any(_has_marks(table, about) for about in parts)
        and (isinstance(path, Url) or durable.is_intact(path))
    ]


def reusable(
    paths: Sequence[Location], about: Mapping[str, str], stamps: Stamps, wanted: NDArray[np.bool_]
) -> Iterator[Location]:
    """Shards with only rows that are wanted, which are then wanted no more.

    One that also has other rows is copied without them, so nothing stale or removed stays stored.
    """
    for path, table in zip(paths, for_each(_outline, paths), strict=True):
        if table is None or not _has_marks(table, about):
            continue
        positions = stamps.positions(table[STAMP])
        good = (positions >= 0) & wanted[positions]
        if good.all():
            yield path
        elif good.any() and durable.is_intact(path):
            whole, _ = mapped(path)
            batches = (batch for batch in whole.filter(good).to_batches() if len(batch))
            yield write_file(path.parent, "shard", batches, whole.schema).commit(keep_rows)
        else:
            continue
        wanted[positions[good]] = False
