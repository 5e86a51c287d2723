"""What a folder holds from earlier builds, and how much of it is still right."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ppa.building import store_folder as folders
from ppa.building.dropped_samples import MAX_DROPPED_SHARE
from ppa.building.file_states import FileChange
from ppa.building.input_table import (
    SHARED,
    InputChanges,
    merge_input_tables,
    newly_held_file,
    read_inputs,
    recorded_inputs,
)
from ppa.building.offline import OfflineRun
from ppa.building.recompute import SampleRecomputer, call_isolated
from ppa.building.shard_reuse import SampleStamps
from ppa.building.staleness import library_changes
from ppa.engine.sample_index import SampleIndex, find_ids
from ppa.errors import StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage import durable
from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file
from ppa.store.writer import STAMP_COLUMN


@dataclass
class ReusableShards:
    """Shards that a build may keep rows of."""

    shards: list[Location] = field(default_factory=list)
    inputs: list[pa.Table] = field(default_factory=list)
    """The unchanged files that were opened for them."""
    outdated: Positions = field(default_factory=lambda: np.arange(0))
    """The source samples whose rows must not be kept, since a file that they opened has changed."""
    change: str | None = None
    """Why some samples or all have to be built again, although the listing doesn't show it."""
    unexplained: bool = False
    """Whether no record would show the change, so that unfinished shards can't be judged."""

    def __add__(self, other: "ReusableShards") -> "ReusableShards":
        outdated = np.union1d(self.outdated, other.outdated)
        return ReusableShards(
            self.shards + other.shards, self.inputs + other.inputs, outdated, self.change
        )


@dataclass(frozen=True)
class ReuseCheck:
    """Judges earlier shards for a pipeline that has its strategy's rewrites."""

    pipeline: Pipeline
    listing: SourceListing
    folder: Location
    split: Split
    """The one with the most offline stages."""

    def of_store(self, old: Manifest, spoilt: Collection[str], allow_drop: bool) -> ReusableShards:
        """`spoilt` names the store's files that are known to be damaged."""
        if change := library_changes(old):
            return ReusableShards(change=change)
        shards = [self.folder / it.name for it in old.shards if it.name not in spoilt]
        usable = ReusableShards(shards)
        if self.pipeline.runs_users_code(stop=self.split.offline_stages):
            if old.inputs and old.inputs.name in spoilt:
                return ReusableShards(change="its table of inputs is damaged")
            table = recorded_inputs(self.folder, old, self.pipeline)
            if path := newly_held_file(table, self.pipeline, old):
                return ReusableShards(change=f"your code now holds {path} open", unexplained=True)
            usable = self._judged(shards, changes := InputChanges.of(table))
            if not allow_drop:
                self._refuse_if_gone(changes)
        if usable.shards and old.index.name not in spoilt:
            stale = functools.partial(self._recomputed, old, spoilt, usable.outdated)
            if key := call_isolated(stale, self.pipeline, old):
                return ReusableShards(change=f"{key} now comes out otherwise", unexplained=True)
        return usable

    def of_unfinished(self, shards: list[Location], listed: Collection[str]) -> ReusableShards:
        """For shards that no manifest lists, by the tables of inputs that none lists."""
        tables = [
            path for path in folders.input_table_files(self.folder) if path.name not in listed
        ]
        if not (shards and all(map(durable.matches_checksum, tables))):
            return ReusableShards()
        return self._judged(
            shards, InputChanges.of(merge_input_tables(list(map(read_inputs, tables))))
        )

    def _places(self, samples: Sequence[int]) -> Positions:
        ids = self.listing.catalog.ids
        return find_ids(np.array(samples, np.uint64), ids, np.argsort(ids))

    def _judged(self, shards: list[Location], changes: InputChanges) -> ReusableShards:
        """It also takes out of `changes` the files that have gone together with their samples."""
        places = self._places([it.sample for it, _ in changes.changed])
        changes.changed = [
            (it, verdict)
            for (it, verdict), place in zip(changes.changed, places, strict=True)
            if place >= 0 or it.sample == SHARED or verdict is not FileChange.MISSING
        ]
        if not changes.changed:
            return ReusableShards(shards, changes.unchanged)
        places = self._places([it.sample for it, _ in changes.changed])
        few = 2 * len(np.unique(places)) <= len(self.listing)  # or the test below costs more
        if (places >= 0).all() and few and self._reopen(places, changes):
            return ReusableShards(shards, changes.unchanged, np.unique(places), str(changes))
        return ReusableShards(change=str(changes))

    def _reopen(self, places: Positions, changes: InputChanges) -> bool:
        """Whether these samples open their changed files again when they run a second time.

        If not, the code keeps what it read, and may have used that for any other sample.
        """
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)
        offline = OfflineRun(self.pipeline, sample_index, self.split, "none", 1, notes_inputs=True)
        twice = np.unique(places).repeat(2)[:, None]
        with contextlib.closing(offline.map(twice, processes=True, refuses_draws=False)) as runs:
            again = {it.state.path for n, done in enumerate(runs) if n % 2 for it in done.inputs}
        return all(it.state.path in again for it, _ in changes.changed)

    def _refuse_if_gone(self, changes: InputChanges) -> None:
        """Code that passes over a missing file would put blanks where the store has samples."""
        if len(gone := changes.missing) > max(MAX_DROPPED_SHARE * changes.files, 1):
            raise StoreError(
                f"{self.folder} was built from {changes.files:,} files that your code opens, and "
                f"{len(gone):,} are gone, such as {gone[0]}. Restore them, or if they are meant "
                "to go, pass --allow-drop."
            )

    def _recomputed(
        self, old: Manifest, spoilt: Collection[str], outdated: Positions
    ) -> str | None:
        """The key of a sample that differs from its stored self although its files do not."""
        index = map_arrow_file(self.folder / old.index.name)[0]
        places = SampleStamps.of(self.pipeline, self.listing, old.offline_stages).positions(
            index[STAMP_COLUMN]
        )
        damaged = [number for number, it in enumerate(old.shards) if it.name in spoilt]
        unusable = places[np.isin(index["shard"], damaged)]
        places[np.isin(places, np.union1d(outdated, unusable))] = -1
        recomputer = SampleRecomputer(self.pipeline, self.listing, self.folder, old, index, places)
        return next(map(self.listing.catalog.key, recomputer.differing(recomputer.chosen())), None)
