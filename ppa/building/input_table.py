"""A store's table of inputs: the files that users' code opened while it was built.

For a large source it also has some of the source's own files and folders, as landmarks. While
those are as they were, opening the store does not list the source.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building.file_states import FileChange, FileState, compare_with_disk, file_status
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import FunctionDefinition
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
_LANDMARKS = 2_000

_STATE = {
    "path": pa.large_binary(),
    "size": pa.int64(),
    "modified_ns": pa.int64(),
    "changed_ns": pa.int64(),
    "inode": pa.uint64(),
    "digest": pa.uint64(),
}
_SCHEMA = pa.schema(_STATE | {"sample": pa.uint64(), "landmark": pa.bool_()})
_WORDS = {FileChange.APPEARED: "appeared", FileChange.MISSING: "gone"}


class InputFile(NamedTuple):
    """A file as it was, and the id of the sample that opened it."""

    state: FileState
    sample: int = SHARED


def input_table(inputs: Iterable[InputFile], landmarks: bool = False) -> pa.Table:
    rows = [(os.fsencode(state.path), *state[1:], sample, landmarks) for state, sample in inputs]
    if not rows:
        return _SCHEMA.empty_table()
    return pa.table([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA)


def iter_inputs(table: pa.Table, landmarks: bool = False) -> Iterator[InputFile]:
    for batch in table.filter(pc.equal(table["landmark"], landmarks)).to_batches(4096):
        for path, *state, sample, _ in zip(*batch.to_pydict().values(), strict=True):
            yield InputFile(FileState(os.fsdecode(path), *state), sample)


def merge_input_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """One row for each state of a file, in a fixed order."""
    keys = [*_STATE, "landmark"]
    whole = pa.concat_tables([input_table(()), *tables])
    groups = whole.group_by(keys, use_threads=False).aggregate(
        [("sample", "min"), ("sample", "max")]
    )
    low, high = groups["sample_min"], groups["sample_max"]
    sample = pc.if_else(pc.equal(low, high), low, pa.scalar(SHARED, pa.uint64()))
    table = groups.append_column("sample", sample).select(_SCHEMA.names)
    return table.sort_by([(key, "ascending") for key in keys]).combine_chunks()


def write_inputs(folder: Location, table: pa.Table, *, finished: bool) -> Location:
    """A build writes unfinished tables ahead of its shards, so that a later one can judge those."""
    schema = _SCHEMA.with_metadata({"finished": str(finished).lower()})
    return write_arrow_file(folder, "inputs", table.to_batches(), schema).commit()


def read_inputs(path: Location) -> pa.Table:
    return map_arrow_file(path)[0].replace_schema_metadata()


def recorded_inputs(folder: Location, manifest: Manifest, pipeline: Pipeline | None) -> pa.Table:
    """A store's table. If the pipeline's source has moved, so have the files in it."""
    if manifest.inputs is None:
        return input_table(())
    table = read_inputs(folder / manifest.inputs.name)
    was, now = manifest.pipeline["source"].get("path"), pipeline and pipeline.source.path
    if not was or not now or was == now:
        return table

    def moved(state: FileState) -> FileState:
        is_inside = f"{state.path}/".startswith(f"{was}/")
        return state._replace(path=now + state.path[len(was) :]) if is_inside else state

    return input_table(InputFile(moved(state), sample) for state, sample in iter_inputs(table))


def files_held_open(pipeline: Pipeline, offline_stages: int) -> list[str]:
    """The files that the user's offline code has open before it runs, so that no build sees it."""
    parts = (pipeline.source, *pipeline.between(pipeline.start, max(offline_stages, 0)))
    users = (part for part in parts if isinstance(part, FunctionDefinition) and offline_stages >= 0)
    return sorted({path for part in users for path in part.dependencies.files})


def newly_held_file(table: pa.Table, pipeline: Pipeline, manifest: Manifest) -> str | None:
    """A file that the code holds open, and that the store was not made from."""
    for path in files_held_open(pipeline, manifest.offline_stages) if manifest.version > 1 else ():
        if pc.index(table["path"], pa.scalar(os.fsencode(path), pa.large_binary())).as_py() < 0:
            return path
    return None


def landmark_table(pipeline: Pipeline, listing: SourceListing) -> pa.Table:
    """Files from all over a large source, and their folders, which any added file changes."""
    if len(listing) <= LARGE_SOURCE_SAMPLES or listing.is_remote:
        return input_table(())
    paths = set(listing.paths(np.linspace(0, len(listing) - 1, _LANDMARKS, dtype=np.int64)))
    root = os.path.join(listing.root, "")
    for path in list(paths):
        while path.startswith(root) and path not in (pipeline.source.path, os.sep):
            paths.add(path := os.path.dirname(path))
    return input_table((InputFile(file_status(path)) for path in sorted(paths)), landmarks=True)


def landmarks_unchanged(table: pa.Table) -> bool:
    """Whether each has its size and its time of change."""
    return all(file_status(it.state.path)[:3] == it.state[:3] for it in iter_inputs(table, True))


@dataclass
class InputChanges:
    """How the files that were opened compare with what is there now."""

    unchanged: list[pa.Table] = field(default_factory=list)
    """With their present statuses, so that a copy is read only once."""
    changed: list[tuple[InputFile, FileChange]] = field(default_factory=list)
    files: int = 0
    """How many of the inputs existed when they were recorded."""

    @classmethod
    def of(cls, table: pa.Table) -> "InputChanges":
        found = cls()
        for batch in table.to_batches(4096):
            same = []
            for recorded in iter_inputs(pa.Table.from_batches([batch])):
                verdict, state = compare_with_disk(recorded.state)
                found.files += recorded.state.exists
                if verdict is FileChange.SAME:
                    same.append(InputFile(state, recorded.sample))
                else:
                    found.changed.append((recorded, verdict))
            found.unchanged.append(input_table(same))
        return found

    @property
    def missing(self) -> list[str]:
        return [it.state.path for it, verdict in self.changed if verdict is FileChange.MISSING]

    def __str__(self) -> str:
        paths: dict[str, list[str]] = {}
        for recorded, verdict in self.changed:
            paths.setdefault(_WORDS.get(verdict, "changed"), []).append(recorded.state.path)
        return "; ".join(
            f"{format_count(len(own), 'file')} that your code opens {what}, such as {own[0]}"
            for what, own in paths.items()
        )
