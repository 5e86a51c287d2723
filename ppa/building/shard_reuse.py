"""Keeping what earlier builds finished."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ppa.engine.draws import UInt64s, hash_ids
from ppa.engine.sample_index import find_ids
from ppa.pipeline.library_versions import installed_versions
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import CodeDependencies, FunctionDefinition
from ppa.pipeline.splits import Split
from ppa.pipeline.strategy import NONE
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.sources.python import ItemIndexReader
from ppa.storage import durable
from ppa.storage.locations import Location, Url
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file, map_files, read_shard_metadata, write_rows_file
from ppa.store.writer import STAMP_COLUMN, write_arrow_file


@dataclass(frozen=True)
class SampleStamps:
    """A word for each source sample, which changes whenever its stored rows have to."""

    words: UInt64s

    @classmethod
    def of(cls, pipeline: Pipeline, listing: SourceListing, offline_stages: int) -> "SampleStamps":
        labels, stages = listing.catalog.labels, pipeline.stages[: max(offline_stages, 0)]
        if labels is None or not any("label" in pipeline.fields_of(stage) for stage in stages):
            return cls(listing.stamps)
        return cls(listing.stamps ^ hash_ids(0, 0, "/label", labels.astype(np.uint64)))

    @functools.cached_property
    def _order(self) -> Positions:
        return np.argsort(self.words)

    def positions(self, column: pa.ChunkedArray) -> Positions:
        """−1 for a sample that has changed or is gone."""
        return find_ids(np.asarray(column), self.words, self._order)


def with_store_stamps(listing: SourceListing, manifest: Manifest) -> SourceListing:
    """The listing with the kind of stamps that this store has."""
    listing = listing.stamped_for(manifest.listing)
    if isinstance(listing.records, ItemIndexReader) and not listing.by_content:
        return replace(listing, records=replace(listing.records, is_sorted=False))
    return listing


def offline_dependencies(pipeline: Pipeline, split: Split) -> list[CodeDependencies]:
    """Those of the user's code that runs offline."""
    if split.name == NONE:
        return []
    parts = (pipeline.source, *pipeline.between(pipeline.start, split.offline_stages))
    return [part.dependencies for part in parts if isinstance(part, FunctionDefinition)]


def offline_library_versions(pipeline: Pipeline, split: Split) -> dict[str, str]:
    return installed_versions(
        name for it in offline_dependencies(pipeline, split) for name in it.libraries
    )


def shard_metadata(pipeline: Pipeline, split: Split, codec: str) -> dict[str, str]:
    """A shard's metadata, which says what made it. Only a shard with the same is used again."""
    marks = {"codec": codec, "fingerprint": pipeline.fingerprint(split.offline_stages)}
    if offline_dependencies(pipeline, split):
        marks["libraries"] = json.dumps(offline_library_versions(pipeline, split))
    return marks


def _readable_outline(path: Location) -> pa.Table | None:
    with contextlib.suppress(OSError, pa.ArrowException):
        return read_shard_metadata(path)
    return None


def _has_metadata(table: pa.Table, about: Mapping[str, str]) -> bool:
    marks = table.schema.metadata or {}
    return all(marks.get(key.encode()) == value.encode() for key, value in about.items())


def resumable_shards(
    paths: Sequence[Location], parts: Sequence[Mapping[str, str]]
) -> list[Location]:
    """Those shards of an unfinished build that are undamaged, and marked as one of `parts` is."""
    return [
        path
        for path, table in zip(paths, map_files(_readable_outline, paths), strict=True)
        if table is not None
        and any(_has_metadata(table, about) for about in parts)
        and (isinstance(path, Url) or durable.matches_checksum(path))
    ]


def reuse_shards(
    paths: Sequence[Location],
    about: Mapping[str, str],
    stamps: SampleStamps,
    wanted: NDArray[np.bool_],
) -> Iterator[Location]:
    """Shards with only rows that are wanted, which are then wanted no more.

    One that also has other rows is copied without them, so nothing stale or removed stays stored.
    """
    for path, table in zip(paths, map_files(_readable_outline, paths), strict=True):
        if table is None or not _has_metadata(table, about):
            continue
        positions = stamps.positions(table[STAMP_COLUMN])
        good = (positions >= 0) & wanted[positions]
        if good.all():
            yield path
        elif good.any() and durable.matches_checksum(path):
            whole, _ = map_arrow_file(path)
            batches = (batch for batch in whole.filter(good).to_batches() if len(batch))
            yield write_arrow_file(path.parent, "shard", batches, whole.schema).commit(
                write_rows_file
            )
        else:
            continue
        wanted[positions[good]] = False
