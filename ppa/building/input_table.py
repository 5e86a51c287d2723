"""A store's table of inputs: the files that users' code opened while it was built.

For a large source it also has some of the source's own files and folders, as landmarks. While
those are as they were, opening the store does not list the source.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building.staleness import files_held_open
from ppa.engine.document_groups import documents_of
from ppa.pipeline.pipeline import Pipeline
from ppa.sources.file_hashes import FileChange, FileState, compare_with_disk, file_status
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file
from ppa.store.writer import write_arrow_file
from ppa.units import format_count

SHARED = 0
"""In place of a sample's id, for a file that several samples opened or that the code holds open."""
LARGE_SOURCE_SAMPLES = 10_000
"""A source with more samples takes too long to list whenever its store is opened."""
_LANDMARK_SAMPLES = 2_000

_STATE_COLUMNS = {
    "path": pa.large_binary(),
    "size": pa.int64(),
    "modified_ns": pa.int64(),
    "changed_ns": pa.int64(),
    "inode": pa.uint64(),
    "digest": pa.uint64(),
}
_SCHEMA = pa.schema(_STATE_COLUMNS | {"sample": pa.uint64(), "landmark": pa.bool_()})
_CHANGE_NAMES = {FileChange.APPEARED: "appeared", FileChange.MISSING: "gone"}


class InputFile(NamedTuple):
    """A file that users' code opened during a build: its state then, and the sample's id."""

    state: FileState
    sample: int = SHARED


def from_files(inputs: Iterable[InputFile], landmarks: bool = False) -> pa.Table:
    rows = [(os.fsencode(state.path), *state[1:], sample, landmarks) for state, sample in inputs]
    columns = [list(column) for column in zip(*rows, strict=True)]
    return pa.table(columns, schema=_SCHEMA) if rows else _SCHEMA.empty_table()


def iter_files(table: pa.Table, landmarks: bool = False) -> Iterator[InputFile]:
    for batch in table.filter(pc.equal(table["landmark"], landmarks)).to_batches(4096):
        for path, *state, sample, _ in zip(*batch.to_pydict().values(), strict=True):
            yield InputFile(FileState(os.fsdecode(path), *state), sample)


def merge(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables into one with a row for each state of a file, in a fixed order."""
    keys = [*_STATE_COLUMNS, "landmark"]
    by_state = pa.concat_tables([from_files(()), *tables]).group_by(keys, use_threads=False)
    groups = by_state.aggregate([("sample", "min"), ("sample", "max")])
    low, high = groups["sample_min"], groups["sample_max"]
    sample = pc.if_else(pc.equal(low, high), low, pa.scalar(SHARED, pa.uint64()))
    table = groups.append_column("sample", sample).select(_SCHEMA.names)
    return table.sort_by([(key, "ascending") for key in keys]).combine_chunks()


def write(folder: Location, table: pa.Table, *, finished: bool) -> Location:
    """Write a table. Unfinished ones go ahead of shards, so that a later build can check those."""
    schema = _SCHEMA.with_metadata({"finished": str(finished).lower()})
    return write_arrow_file(folder, "inputs", table.to_batches(), schema).commit()


def read(path: Location) -> pa.Table:
    return map_arrow_file(path)[0].replace_schema_metadata()


def of_store(folder: Location, manifest: Manifest, pipeline: Pipeline | None) -> pa.Table:
    """A store's table. If the pipeline's source has moved, so have the files in it."""
    if manifest.inputs is None:
        return from_files(())
    table = read(folder / manifest.inputs.name)
    was, now = manifest.pipeline["source"].get("path"), pipeline and pipeline.source.path
    if not was or not now or was == now:
        return table

    def moved(state: FileState) -> FileState:
        is_inside = f"{state.path}/".startswith(f"{was}/")
        return state._replace(path=now + state.path[len(was) :]) if is_inside else state

    return from_files(InputFile(moved(state), sample) for state, sample in iter_files(table))


def held_file_change(table: pa.Table, pipeline: Pipeline, manifest: Manifest) -> str | None:
    """Says so if the code holds a file open that the store was not made from."""
    for path in files_held_open(pipeline, manifest.offline_stages) if manifest.version > 1 else ():
        if pc.index(table["path"], pa.scalar(os.fsencode(path), pa.large_binary())).as_py() < 0:
            return f"your code now holds {path} open"
    return None


def landmarks(pipeline: Pipeline, listing: SourceListing) -> pa.Table:
    """Some files from all over a large source, and their folders, which show additions."""
    listing = documents_of(listing)
    if len(listing) <= LARGE_SOURCE_SAMPLES or listing.is_remote:
        return from_files(())
    paths = set(listing.paths(np.linspace(0, len(listing) - 1, _LANDMARK_SAMPLES, dtype=np.int64)))
    paths.update(listing.annotation_paths())
    root = os.path.join(listing.root, "")
    for path in list(paths):
        while path.startswith(root) and path not in (pipeline.source.path, os.sep):
            paths.add(path := os.path.dirname(path))
    return from_files((InputFile(file_status(path)) for path in sorted(paths)), landmarks=True)


def landmarks_unchanged(table: pa.Table) -> bool:
    """Whether every landmark still has its size and its modification time."""
    return all(file_status(it.state.path)[:3] == it.state[:3] for it in iter_files(table, True))


class InputChanges:
    """The comparison of a table of inputs with the files as they are now.

    `unchanged` has their present statuses, so that a copy is read only once. `files` counts the
    inputs that existed when they were recorded.
    """

    def __init__(self, table: pa.Table) -> None:
        self.unchanged, self.files = list[pa.Table](), 0
        self.changed: list[tuple[InputFile, FileChange]] = []
        for batch in table.to_batches(4096):
            same = []
            for recorded in iter_files(pa.Table.from_batches([batch])):
                change, state = compare_with_disk(recorded.state)
                self.files += recorded.state.exists
                if change is FileChange.SAME:
                    same.append(InputFile(state, recorded.sample))
                else:
                    self.changed.append((recorded, change))
            self.unchanged.append(from_files(same))

    @property
    def missing(self) -> list[str]:
        return [it.state.path for it, change in self.changed if change is FileChange.MISSING]

    def __str__(self) -> str:
        paths: dict[str, list[str]] = {}
        for recorded, change in self.changed:
            paths.setdefault(_CHANGE_NAMES.get(change, "changed"), []).append(recorded.state.path)
        return "; ".join(
            f"{format_count(len(own), 'file')} that your code opens {what}, such as {own[0]}"
            for what, own in paths.items()
        )
