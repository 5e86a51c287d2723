"""Writing a store into a folder that the caller has claimed."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppa import machine
from ppa.engine.building.inputs import merged, write_inputs
from ppa.engine.building.offline import Encoded
from ppa.engine.building.reuse import Stamps, libraries_of, marks_of, reusable
from ppa.engine.building.sharding import PILOT_SAMPLES, Sharder, Tally, divide
from ppa.engine.building.tasks import Tasks
from ppa.engine.draws import scrambled
from ppa.engine.order import in_blocks
from ppa.errors import Error, InputError
from ppa.progress import Progress
from ppa.remote.url import Location
from ppa.shards.index import IN_SOURCE, index_schema, write_index
from ppa.shards.manifest import File, Manifest, Part, Reject
from ppa.shards.rows import fields_of, for_each, locate, outline
from ppa.shards.writer import ID, KEY, MAX_ROWS, STAMP, check_fields
from ppa.sources.catalog import Positions
from ppa.sources.listing import Listing
from ppa.spec.pipeline import Pipeline
from ppa.spec.rewrites import rewritten
from ppa.spec.splits import Split, splits_of
from ppa.spec.strategy import NONE, Strategy
from ppa.units import format_size


def write_order(listing: Listing) -> Positions:
    """Fixed and random, so that any run of a shard is a fair sample of the classes."""
    grouped = listing.records and listing.records.groups()
    if not grouped:
        return np.argsort(scrambled(0, 0, "/store", listing.catalog.ids))
    groups, open_at_once = grouped  # a full permutation would read a whole group for each row
    random = np.random.default_rng(0)
    return in_blocks(random.permutation(groups.max() + 1)[groups], open_at_once, random)


def _file(path: Location) -> File:
    return File(name=path.name, bytes=path.stat().st_size)


def inputs_file(folder: Location, tables: Sequence[pa.Table]) -> File | None:
    """Write a store's table of inputs, unless it is empty."""
    table = merged(tables) if any(map(len, tables)) else None
    return None if table is None else _file(write_inputs(folder, table, finished=True))


@dataclass
class Builder:
    pipeline: Pipeline
    listing: Listing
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
    tasks: Tasks | None = None
    """None builds on this machine."""
    confirm: Callable[[Manifest], None] = lambda manifest: None
    """Is shown the manifest before that is written, and raises if it must not be."""

    def build(self) -> Manifest:
        self.pipeline = rewritten(self.pipeline, self.strategy)
        known = {split.name: split for split in splits_of(self.pipeline)}
        splits = [known[name] for name, _ in self.strategy.shares]
        self._stamps = Stamps.of(self.pipeline, self.listing, max(s.offline_stages for s in splits))
        self.tally = Tally(self.max_rejects, self.progress)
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
            versions=machine.versions(),
            source_samples=len(self.listing),
            samples=sum(part.samples for part in parts),
            classes=list(catalog.classes),
            index=_file(write_index(self.folder, schema, self._index(made))),
            parts=parts,
            inputs=inputs_file(self.folder, [*(self.inputs or ()), *self.tally.inputs]),
            rejects=[
                Reject(key=catalog.key(position), stage=error.stage, reason=error.reason)
                for position, error in sorted(self.tally.rejects.items())
            ],
        )
        self.confirm(manifest)
        manifest.write(self.folder)
        return manifest

    def _part(self, split: Split, positions: Positions) -> Part:
        paths = [] if split.name == NONE else sorted(self._shards(split, positions))
        rows, fields = 0, list[str]()
        for table in for_each(outline, paths):
            check_fields(fields or fields_of(table.schema), fields_of(table.schema))
            rows, fields = rows + len(table), fields_of(table.schema)
        return Part(
            split=split.name,
            codec=self.strategy.codec if paths else "none",
            samples=len(positions) if split.name == NONE else rows,
            fingerprint=self.pipeline.fingerprint(split.offline_stages),
            recipe=self.pipeline.recipe(split.offline_stages),
            fields=fields,
            libraries=libraries_of(self.pipeline, split),
            shards=list(for_each(_file, paths)),
        )

    def _shards(self, split: Split, positions: Positions) -> list[Location]:
        about = marks_of(self.pipeline, split, self.strategy.codec)
        wanted = np.zeros(len(self.listing), np.bool_)
        wanted[positions] = True
        wanted[self.outdated] = False
        if kept := list(reusable(self.finished, about, self._stamps, wanted)):
            wanted[self.outdated] = True
            positions = positions[wanted[positions]]
        if not len(positions):
            return kept
        self.progress.begin(f"Building {split.name}", len(positions))
        sharder = Sharder(
            self.pipeline, self.listing, self._stamps.words, split, self.strategy, about,
            self.folder.absolute(), self.inputs is not None,
        )  # fmt: skip
        offline = sharder.offline(self.workers)
        pilot = offline.one_by_one(positions[:PILOT_SAMPLES])
        self._check_room(pilot, len(positions))
        lots = divide(positions, pilot, self.strategy.shard_bytes)
        if self.tasks:
            return kept + self.tasks.write(sharder, lots, self.tally)
        in_processes = offline.wants_processes(pilot, len(positions))
        return kept + sharder.write(lots, pilot, self.tally, self.workers, in_processes)

    def _check_room(self, pilot: list[Encoded], samples: int) -> None:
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

    def _index(self, made: list[tuple[Part, Positions]]) -> Iterator[dict[str, Any]]:
        def piece(positions: Positions, part: int, shard: int) -> dict[str, Any]:
            rows = self.listing.catalog.take(positions)
            numbers = {"part": np.full(len(rows), part), "shard": np.full(len(rows), shard)}
            identity = {KEY: rows.keys, ID: rows.ids, STAMP: self._stamps.words[positions]}
            return identity | numbers | {"position": positions, "label": rows.labels}

        shards = 0
        for number, (part, positions) in enumerate(made):
            for first in range(0, len(positions) if part.split == NONE else 0, MAX_ROWS):
                yield piece(positions[first : first + MAX_ROWS], number, IN_SOURCE)
            for located in for_each(locate, [self.folder / it.name for it in part.shards]):
                table = located.drop_columns(KEY)
                stored = dict(zip(table.column_names, table.columns, strict=True))
                yield piece(self._stamps.positions(table[STAMP]), number, shards) | stored
                shards += 1
