"""Writing a store into a folder that the caller has claimed."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppa import machine
from ppa.building.input_table import merge_input_tables, write_inputs
from ppa.building.offline import EncodedChunk
from ppa.building.ray_tasks import RayShardScheduler
from ppa.building.shard_reuse import (
    SampleStamps,
    offline_library_versions,
    reuse_shards,
    shard_metadata,
)
from ppa.building.sharding import PILOT_SAMPLES, BuildTally, ShardBuilder, plan_shards
from ppa.engine.draws import hash_ids
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sampler import block_shuffle
from ppa.errors import Error, InputError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, splits_of
from ppa.pipeline.strategy import NONE, Strategy
from ppa.progress import Progress
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.index import IN_SOURCE, index_schema, write_index
from ppa.store.manifest import Manifest, RejectedSample, StoreFile, StorePart
from ppa.store.shard_rows import fields_of, map_files, read_shard_metadata, read_value_ranges
from ppa.store.writer import ID_COLUMN, KEY_COLUMN, MAX_SHARD_ROWS, STAMP_COLUMN, check_fields
from ppa.units import format_size


def write_order(listing: SourceListing) -> Positions:
    """Fixed and random, so that any run of a shard is a fair sample of the classes."""
    grouped = listing.records and listing.records.groups()
    if not grouped:
        return np.argsort(hash_ids(0, 0, "/store", listing.catalog.ids))
    groups, open_at_once = grouped  # a full permutation would read a whole group for each row
    random = np.random.default_rng(0)
    return block_shuffle(random.permutation(groups.max() + 1)[groups], open_at_once, random)


def _manifest_entry(path: Location) -> StoreFile:
    return StoreFile(name=path.name, bytes=path.stat().st_size)


def write_final_inputs(folder: Location, tables: Sequence[pa.Table]) -> StoreFile | None:
    """Write a store's table of inputs, unless it is empty."""
    table = merge_input_tables(tables) if any(map(len, tables)) else None
    return None if table is None else _manifest_entry(write_inputs(folder, table, finished=True))


@dataclass
class StoreWriter:
    pipeline: Pipeline
    listing: SourceListing
    strategy: Strategy
    folder: Location
    workers: int
    max_rejects: int | None = None
    """None stops at the first bad sample."""
    finished: Sequence[Location] = ()
    """Shards that may be used again."""
    outdated: Positions = field(default_factory=lambda: np.arange(0))
    """The samples whose rows in those shards may not."""
    inputs: list[pa.Table] | None = None
    """What the store's table of inputs starts from. None writes none, and notes no files."""
    progress: Progress = field(default_factory=Progress)
    tasks: RayShardScheduler | None = None
    """None builds on this machine."""
    confirm: Callable[[Manifest], None] = lambda manifest: None
    """Is shown the manifest before that is written, and raises if it must not be."""

    def build(self) -> Manifest:
        self.pipeline = apply_rewrites(self.pipeline, self.strategy)
        known = {split.name: split for split in splits_of(self.pipeline)}
        splits = [known[name] for name, _ in self.strategy.shares]
        self._stamps = SampleStamps.of(
            self.pipeline, self.listing, max(s.offline_stages for s in splits)
        )
        self.tally = BuildTally(self.max_rejects, self.progress)
        order, shares = write_order(self.listing), np.cumsum([s for _, s in self.strategy.shares])
        members = np.split(order, np.rint(shares[:-1] / shares[-1] * len(order)).astype(int))
        made = [(self._part(*pair), pair[1]) for pair in zip(splits, members, strict=True)]
        if not (made := [(part, positions) for part, positions in made if part.samples]):
            first = next(iter(self.tally.rejects.values()), "The filters dropped them all.")
            raise InputError(f"no sample is left to store. {first}")

        self.progress.begin("Writing the index")
        catalog, parts = self.listing.catalog, [part for part, _ in made]
        fields = sorted({name for part in parts for name in part.fields})
        schema = index_schema(catalog.keys.type, catalog.labels is not None, fields)
        manifest = Manifest(
            pipeline=self.pipeline.to_dict(),
            listing=self.listing.digest(),
            members=self.pipeline.source.members(),
            strategy=self.strategy.to_dict(),
            versions=machine.library_versions(),
            source_samples=len(self.listing),
            samples=sum(part.samples for part in parts),
            classes=list(catalog.classes),
            index=_manifest_entry(write_index(self.folder, schema, self._index(made))),
            parts=parts,
            inputs=write_final_inputs(self.folder, [*(self.inputs or ()), *self.tally.inputs]),
            rejects=[
                RejectedSample(key=catalog.key(position), stage=error.stage, reason=error.reason)
                for position, error in sorted(self.tally.rejects.items())
            ],
        )
        self.confirm(manifest)
        manifest.write(self.folder)
        return manifest

    def _part(self, split: Split, positions: Positions) -> StorePart:
        paths = [] if split.name == NONE else self._shards(split, positions)
        rows, fields, by_first_sample = 0, list[str](), {}
        for path, table in zip(paths, map_files(read_shard_metadata, paths), strict=True):
            check_fields(fields or fields_of(table.schema), fields_of(table.schema))
            rows, fields = rows + len(table), fields_of(table.schema)
            by_first_sample[self._stamps.positions(table[STAMP_COLUMN][:1])[0]] = path
        # In write order. A shard's name would not do: it hashes the source files' times too.
        paths = [by_first_sample[it] for it in positions[np.isin(positions, [*by_first_sample])]]
        return StorePart(
            split=split.name,
            codec=self.strategy.codec if paths else "none",
            samples=len(positions) if split.name == NONE else rows,
            fingerprint=self.pipeline.fingerprint(split.offline_stages),
            recipe=self.pipeline.recipe(split.offline_stages),
            fields=fields,
            libraries=offline_library_versions(self.pipeline, split),
            shards=list(map_files(_manifest_entry, paths)),
        )

    def _shards(self, split: Split, positions: Positions) -> list[Location]:
        about = shard_metadata(self.pipeline, split, self.strategy.codec)
        wanted = np.zeros(len(self.listing), np.bool_)
        wanted[positions] = True
        wanted[self.outdated] = False
        if kept := list(reuse_shards(self.finished, about, self._stamps, wanted)):
            wanted[self.outdated] = True
            positions = positions[wanted[positions]]
        if not len(positions):
            return kept
        self.progress.begin(f"Building {split.name}", len(positions))
        sharder = ShardBuilder(
            self.pipeline, self.listing, self._stamps.words, split, self.strategy, about,
            self.folder.absolute(), self.inputs is not None,
        )  # fmt: skip
        offline = sharder.offline(self.workers)
        pilot = offline.one_by_one(positions[:PILOT_SAMPLES])
        self._check_room(pilot, len(positions))
        lots = plan_shards(positions, pilot, self.strategy.shard_bytes)
        if self.tasks:
            return kept + self.tasks.write(sharder, lots, self.tally)
        in_processes = offline.wants_processes(pilot, len(positions))
        return kept + sharder.write(lots, pilot, self.tally, self.workers, in_processes)

    def _check_room(self, pilot: list[EncodedChunk], samples: int) -> None:
        if not isinstance(self.folder, Path):
            return
        sizes = np.array([done.bytes_stored for done in pilot])
        surely = samples * (sizes.mean() - 2 * sizes.std() / np.sqrt(len(sizes)))
        if surely > (free := shutil.disk_usage(self.folder).free):
            raise Error(
                f"the store needs about {format_size(samples * sizes.mean())} more, and "
                f"{self.folder} has {format_size(free)} free. Make room, or ask "
                "`ppa recommend --storage SIZE` for a smaller store."
            )

    def _index(self, made: list[tuple[StorePart, Positions]]) -> Iterator[dict[str, Any]]:
        def piece(positions: Positions, part: int, shard: int) -> dict[str, Any]:
            rows = self.listing.catalog.take(positions)
            numbers = {"part": np.full(len(rows), part), "shard": np.full(len(rows), shard)}
            identity = {
                KEY_COLUMN: rows.keys,
                ID_COLUMN: rows.ids,
                STAMP_COLUMN: self._stamps.words[positions],
            }
            return identity | numbers | {"position": positions, "label": rows.labels}

        shards = 0
        for number, (part, positions) in enumerate(made):
            for first in range(0, len(positions) if part.split == NONE else 0, MAX_SHARD_ROWS):
                yield piece(positions[first : first + MAX_SHARD_ROWS], number, IN_SOURCE)
            for located in map_files(
                read_value_ranges, [self.folder / it.name for it in part.shards]
            ):
                table = located.drop_columns(KEY_COLUMN)
                stored = dict(zip(table.column_names, table.columns, strict=True))
                yield piece(self._stamps.positions(table[STAMP_COLUMN]), number, shards) | stored
                shards += 1
