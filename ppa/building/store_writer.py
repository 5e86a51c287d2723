"""Writing a store's shards, index and manifest into a folder that the caller has locked."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppa import machine
from ppa.building import input_table
from ppa.building.offline import EncodedChunk, OfflineRun
from ppa.building.ray_tasks import RayShardScheduler
from ppa.building.record_sizes import record_sizes
from ppa.building.shard_reuse import ReusableShards, SampleStamps, shard_metadata
from ppa.building.sharding import PILOT_SAMPLES, BuildTally, ShardBuilder, plan_shards
from ppa.building.staleness import offline_library_versions
from ppa.engine.draws import hash_ids
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sampler import block_shuffle
from ppa.engine.spooling import summary_of
from ppa.errors import Error, InputError
from ppa.ops.image_decoding import seekable_fields
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, splits_of
from ppa.pipeline.strategy import NONE, Strategy
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, storage_path
from ppa.store.index import IN_SOURCE, index_schema, write_index
from ppa.store.manifest import Manifest, RejectedSample, StoreFile, StorePart
from ppa.store.shard_rows import (
    fields_of,
    fields_with_seek_tables,
    map_files,
    read_shard_metadata,
    read_value_ranges,
)
from ppa.store.writer import ID_COLUMN, KEY_COLUMN, MAX_SHARD_ROWS, STAMP_COLUMN, check_fields
from ppa.units import format_size


def write_order(listing: SourceListing) -> Positions:
    """The fixed random order in which samples are stored, so that any run of them mixes classes."""
    grouped = listing.records and listing.records.groups()
    if not grouped:
        return np.argsort(hash_ids(0, 0, "/store", listing.catalog.ids))
    groups, open_at_once = grouped  # a full permutation would read a whole group for each row
    random = np.random.default_rng(0)
    return block_shuffle(random.permutation(groups.max() + 1)[groups], open_at_once, random)


def splits_in_use(pipeline: Pipeline, strategy: Strategy) -> list[Split]:
    """The split of each of the strategy's shares, in a pipeline that has its rewrites."""
    known = {split.name: split for split in splits_of(pipeline)}
    return [known[name] for name, _ in strategy.shares]


def _manifest_entry(path: Location) -> StoreFile:
    return StoreFile(name=path.name, bytes=path.stat().st_size)


def write_final_inputs(folder: Location, tables: Sequence[pa.Table]) -> StoreFile | None:
    """Write a store's table of inputs, unless it is empty."""
    if not any(map(len, tables)):
        return None
    return _manifest_entry(input_table.write(folder, input_table.merge(tables), finished=True))


class StoreWriter:
    """Writes one store: the shards for each of a strategy's splits, then index and manifest."""

    def __init__(
        self,
        pipeline: Pipeline,
        listing: SourceListing,
        strategy: Strategy,
        out: Location,
        cpus: int,
    ) -> None:
        self._pipeline, self._listing = apply_rewrites(pipeline, strategy), listing
        self._strategy, self._folder, self._workers = strategy, out, cpus
        self._splits = splits_in_use(self._pipeline, strategy)
        offline_stages = max(split.offline_stages for split in self._splits)
        self._stamps = SampleStamps(self._pipeline, listing, offline_stages)

    def build(
        self,
        tally: BuildTally | None = None,
        reusable: ReusableShards | None = None,
        scheduler: RayShardScheduler | None = None,
        confirm: Callable[[Manifest], None] = lambda manifest: None,
    ) -> Manifest:
        """Write the store, on this machine or through `scheduler`.

        Without `reusable` it is a scratch store, with no input files recorded and videos cut.
        `confirm` is shown the manifest before that is written, and raises if it must not be.
        """
        self._tally, self._reusable, self._scheduler = tally or BuildTally(), reusable, scheduler
        order, shares = write_order(self._listing), np.cumsum([s for _, s in self._strategy.shares])
        members = np.split(order, np.rint(shares[:-1] / shares[-1] * len(order)).astype(int))
        made = [(self._part(it, own), own) for it, own in zip(self._splits, members, strict=True)]
        if not (made := [(part, positions) for part, positions in made if part.samples]):
            first = next(iter(self._tally.rejects.values()), "The filters dropped them all.")
            raise InputError(f"no sample is left to store. {first}")

        self._tally.progress.begin("Writing the index")
        catalog, parts = self._listing.catalog, [part for part, _ in made]
        fields = sorted({name for part in parts for name in part.columns})
        schema = index_schema(catalog.keys.type, catalog.labels is not None, fields)
        inputs = reusable.inputs + self._tally.inputs if reusable else []
        manifest = Manifest(
            pipeline=self._pipeline.to_dict(),
            listing=self._listing.digest(),
            members=self._pipeline.source.members(),
            stream=summary.state if (summary := summary_of(self._listing)) else None,
            strategy=self._strategy.to_dict(),
            versions=machine.library_versions(),
            source_samples=len(self._listing),
            samples=sum(part.samples for part in parts),
            classes=list(catalog.classes),
            index=_manifest_entry(write_index(self._folder, schema, self._index(made))),
            parts=parts,
            origin=self._pipeline.origin_record(len(self._listing)) if reusable else None,
            inputs=write_final_inputs(self._folder, inputs),
            rejects=[
                RejectedSample(key=key, stage=error.stage, reason=error.reason)
                for (_, key), error in sorted(self._tally.rejects.items())
            ],
        )
        confirm(manifest)
        manifest.write(self._folder)
        return record_sizes(self._pipeline, self._listing, self._folder, manifest, self._workers)

    def _part(self, split: Split, positions: Positions) -> StorePart:
        paths = [] if split.name == NONE else self._shards(split, positions)
        rows, fields, by_first_sample = 0, list[str](), {}
        seek_tables = set[str]()  # a shard that is kept from an earlier build may lack them
        for path, table in zip(paths, map_files(read_shard_metadata, paths), strict=True):
            check_fields(fields or fields_of(table.schema), fields_of(table.schema))
            rows, fields = rows + len(table), fields_of(table.schema)
            seek_tables |= fields_with_seek_tables(table)
            by_first_sample[self._stamps.positions(table[:1])[0]] = path
        # In write order. A shard's name would not do: it hashes the source files' times too.
        paths = [by_first_sample[it] for it in positions[np.isin(positions, [*by_first_sample])]]
        return StorePart(
            split=split.name,
            codec=self._strategy.codec if paths else "none",
            samples=len(positions) if split.name == NONE else rows,
            fingerprint=self._pipeline.fingerprint(split.offline_stages),
            recipe=self._pipeline.recipe(split.offline_stages),
            fields=fields,
            seek_tables=sorted(seek_tables),
            libraries=offline_library_versions(self._pipeline, split.offline_stages),
            shards=list(map_files(_manifest_entry, paths)),
        )

    def _shards(self, split: Split, positions: Positions) -> list[Location]:
        """The shards that hold these samples: those that can be kept, and new ones for the rest."""
        metadata, kept = shard_metadata(self._pipeline, split, self._strategy.codec), []
        if self._reusable and self._reusable.shards:
            missing = np.zeros(len(self._listing), np.bool_)
            missing[positions] = True
            kept = list(self._reusable.keep(metadata, self._stamps, missing))
            positions = positions[missing[positions]]
        if not len(positions):
            return kept
        self._tally.progress.begin(f"Building {split.name}", len(positions))
        shard_bytes, codec = self._strategy.shard_bytes, self._strategy.codec
        offline = OfflineRun(
            self._pipeline,
            self._listing,
            split,
            codec,
            self._workers,
            records_inputs=self._reusable is not None,
            seekable=seekable_fields(self._pipeline, split.offline_stages),
            spool=self._folder.absolute() if isinstance(self._folder, Path) else None,
            excerpts=self._reusable is None,
        )
        folder = self._folder.absolute()
        builder = ShardBuilder(offline, self._stamps.values, folder, metadata, shard_bytes)
        pilot = list(offline.map(positions[:PILOT_SAMPLES, None], offline.runs_users_code))
        self._check_room(pilot, len(positions))
        plans = plan_shards(positions, pilot, shard_bytes)
        if self._scheduler:
            return kept + self._scheduler.write(builder, plans, self._tally)
        in_processes = offline.wants_processes(pilot, len(positions))
        return kept + builder.write(plans, self._tally, pilot, in_processes)

    def _check_room(self, pilot: list[EncodedChunk], samples: int) -> None:
        sizes = np.array([chunk.bytes_stored for chunk in pilot])
        at_least = samples * (sizes.mean() - 2 * sizes.std() / np.sqrt(len(sizes)))
        if at_least > (free := storage_path(self._folder).free_bytes()):
            raise Error(
                f"the store needs about {format_size(samples * sizes.mean())} more, and "
                f"{self._folder} has {format_size(free)} free. Make room, or ask "
                "`ppa recommend --storage SIZE` for a smaller store."
            )

    def _index(self, made: list[tuple[StorePart, Positions]]) -> Iterator[dict[str, Any]]:
        """The index's columns, a shard's worth at a time."""

        def columns(positions: Positions, part: int, shard: int) -> dict[str, Any]:
            rows, stamps = self._listing.catalog.take(positions), self._stamps.values[positions]
            numbers = {"part": np.full(len(rows), part), "shard": np.full(len(rows), shard)}
            identity = {KEY_COLUMN: rows.keys, ID_COLUMN: rows.ids, STAMP_COLUMN: stamps}
            return identity | numbers | {"position": positions, "label": rows.labels}

        shard_numbers = itertools.count()
        for number, (part, positions) in enumerate(made):
            for first in range(0, len(positions) if part.split == NONE else 0, MAX_SHARD_ROWS):
                yield columns(positions[first : first + MAX_SHARD_ROWS], number, IN_SOURCE)
            paths = [self._folder / shard.name for shard in part.shards]
            for ranges in map_files(read_value_ranges, paths):
                stored = {name: ranges[name] for name in ranges.column_names if name != KEY_COLUMN}
                yield columns(self._stamps.positions(ranges), number, next(shard_numbers)) | stored
