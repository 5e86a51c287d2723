"""Recognising the shards and rows of earlier builds, so that a new build can keep them."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ppa.building.staleness import offline_dependencies, offline_library_versions
from ppa.engine.draws import hash_ids
from ppa.engine.sample_index import find_ids
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.sources.python import ItemIndexReader
from ppa.storage.durable import matches_checksum
from ppa.storage.locations import Location, is_url
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file, map_files, read_shard_metadata, write_rows_file
from ppa.store.writer import KEY_COLUMN, STAMP_COLUMN, write_arrow_file

ShardMetadata = Mapping[str, str]

INCOMPLETE = " (less its bad documents)"
"""In a shard, it ends the key of such a group, so that each build tries and reports those again."""


class SampleStamps:
    """A 64-bit hash of each source sample's inputs, which shows whether it must be built again."""

    def __init__(self, pipeline: Pipeline, listing: SourceListing, offline_stages: int) -> None:
        self.values = listing.stamps
        labels, stages = listing.catalog.labels, pipeline.stages[: max(offline_stages, 0)]
        if labels is not None and any("label" in pipeline.fields_of(stage) for stage in stages):
            self.values = self.values ^ hash_ids(0, 0, "/label", labels.astype(np.uint64))

    @functools.cached_property
    def _order(self) -> Positions:
        return np.argsort(self.values)

    def positions(self, rows: pa.Table) -> Positions:
        """Each stored row's position in the source, or −1 if its sample has changed or is gone."""
        return find_ids(np.asarray(rows[STAMP_COLUMN]), self.values, self._order)


def with_store_stamps(listing: SourceListing, manifest: Manifest) -> SourceListing:
    """The listing, stamped the way that the release which built this store stamped it."""
    listing = listing.stamped_for(manifest.listing)
    if isinstance(listing.records, ItemIndexReader) and not listing.by_content:
        return replace(listing, records=replace(listing.records, is_sorted=False))
    return listing


def shard_metadata(pipeline: Pipeline, split: Split, codec: str) -> ShardMetadata:
    """The schema metadata that says what made a shard. Only a shard with the same is reused."""
    metadata = {"codec": codec, "fingerprint": pipeline.fingerprint(split.offline_stages)}
    if offline_dependencies(pipeline, split.offline_stages):
        metadata["libraries"] = json.dumps(offline_library_versions(pipeline, split.offline_stages))
    return metadata


def _shards_with(
    allowed: Sequence[ShardMetadata], paths: Sequence[Location]
) -> Iterator[tuple[Location, pa.Table]]:
    """The readable shards that have one of the `allowed` metadata, each with its rows."""

    def read(path: Location) -> pa.Table | None:
        with contextlib.suppress(OSError, pa.ArrowException):
            return read_shard_metadata(path)
        return None

    for path, rows in zip(paths, map_files(read, paths), strict=True):
        found = {} if rows is None else rows.schema.metadata or {}
        if any(all(found.get(k.encode()) == v.encode() for k, v in it.items()) for it in allowed):
            yield path, rows


def resumable_shards(paths: Sequence[Location], allowed: Sequence[ShardMetadata]) -> list[Location]:
    """The undamaged shards of an unfinished build that have one of the `allowed` metadata."""
    # An upload appears whole or not at all, and checking it would mean fetching it.
    return [it for it, _ in _shards_with(allowed, paths) if is_url(it) or matches_checksum(it)]


@dataclass
class ReusableShards:
    """The earlier builds' shards that a new build may reuse, and the samples it must redo."""

    shards: list[Location] = field(default_factory=list)
    inputs: list[pa.Table] = field(default_factory=list)
    """The unchanged files that were opened for them."""
    outdated: Positions = field(default_factory=lambda: np.arange(0))
    """The source samples whose rows must not be kept, since a file that they opened has changed."""
    change: str | None = None
    """Why some samples or all have to be built again, although the listing doesn't show it."""
    may_resume: bool = True
    """False if the shards of an unfinished build can't be trusted either."""

    def keep(
        self, metadata: ShardMetadata, stamps: SampleStamps, missing: NDArray[np.bool_]
    ) -> Iterator[Location]:
        """Yield shards that hold only source samples that are `missing`, and clear their flags.

        One with other rows too is copied without them, so nothing stale or removed stays stored.
        """
        for path, rows in _shards_with([metadata], self.shards):
            positions = stamps.positions(rows)
            good = (positions >= 0) & missing[positions] & ~np.isin(positions, self.outdated)
            good &= ~np.asarray(pc.ends_with(rows[KEY_COLUMN], INCOMPLETE))
            if good.all():
                yield path
            elif good.any() and matches_checksum(path):
                whole, _ = map_arrow_file(path)
                batches = (batch for batch in whole.filter(good).to_batches() if len(batch))
                copy = write_arrow_file(path.parent, "shard", batches, whole.schema)
                yield copy.commit(write_rows_file)
            else:
                continue
            missing[positions[good]] = False
