"""Deciding which shards of earlier builds are still right, where the source's listing can't say."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ppa.building import input_table
from ppa.building.dropped_samples import is_large_loss
from ppa.building.input_table import SHARED, InputChanges
from ppa.building.offline import OfflineRun
from ppa.building.recompute import SampleRecomputer, call_isolated
from ppa.building.shard_reuse import ReusableShards, SampleStamps, ShardMetadata, resumable_shards
from ppa.building.staleness import library_changes
from ppa.building.store_folder import ExistingStore, finished_files
from ppa.engine.sample_index import find_ids
from ppa.errors import StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.file_hashes import FileChange
from ppa.sources.listing import SourceListing
from ppa.storage.durable import matches_checksum
from ppa.storage.locations import Location


@dataclass(frozen=True)
class ReuseCheck:
    """Finds the earlier shards that a build may keep, by input files, libraries and recomputing."""

    pipeline: Pipeline
    """With its strategy's rewrites."""
    listing: SourceListing
    folder: Location
    split: Split
    """The strategy's split with the most offline stages."""

    def of_store(self, store: ExistingStore, allow_drop: bool) -> ReusableShards:
        """Check the shards of a finished store."""
        old = store.manifest
        if change := library_changes(old):
            return ReusableShards(change=change)
        shards = [self.folder / it.name for it in old.shards if not store.is_damaged(it)]
        reusable = ReusableShards(shards)
        if self.pipeline.runs_users_code(stop=self.split.offline_stages):
            if store.is_damaged(old.inputs):
                return ReusableShards(change="its table of inputs is damaged")
            table = input_table.of_store(self.folder, old, self.pipeline)
            if change := input_table.held_file_change(table, self.pipeline, old):
                return ReusableShards(change=change, may_resume=False)
            reusable = self._check_inputs(shards, changes := InputChanges(table))
            # Code that passes over a missing file would put blanks where the store has samples.
            if is_large_loss(len(gone := changes.missing), changes.files) and not allow_drop:
                raise StoreError(
                    f"{self.folder} was built from {changes.files:,} files that your code opens, "
                    f"and {len(gone):,} are gone, such as {gone[0]}. Restore them, or if they are "
                    "meant to go, pass --allow-drop."
                )
        if reusable.shards and not store.is_damaged(old.index):
            spot_check = functools.partial(self._differing_sample, store, reusable.outdated)
            if key := call_isolated(spot_check, self.pipeline, old):
                return ReusableShards(change=f"{key} now comes out otherwise", may_resume=False)
        return reusable

    def of_unfinished_build(
        self, metadata: Sequence[ShardMetadata], listed: Collection[str]
    ) -> ReusableShards:
        """Check the shards that are not `listed` in a manifest, by the input tables that aren't."""
        shards, tables = (
            [path for path in finished_files(self.folder, kind) if path.name not in listed]
            for kind in ("shard", "inputs")
        )
        shards = resumable_shards(shards, metadata)
        if not (shards and all(map(matches_checksum, tables))):
            return ReusableShards()
        table = input_table.merge([input_table.read(path) for path in tables])
        return self._check_inputs(shards, InputChanges(table))

    def _check_inputs(self, shards: list[Location], changes: InputChanges) -> ReusableShards:
        """Also takes out of `changes` the files that have gone together with their samples."""
        ids = self.listing.catalog.ids
        openers = np.array([file.sample for file, _ in changes.changed], np.uint64)
        positions = find_ids(openers, ids, np.argsort(ids))
        is_missing = np.array([how is FileChange.MISSING for _, how in changes.changed], np.bool_)
        matters = (positions >= 0) | (openers == SHARED) | ~is_missing
        changes.changed = list(itertools.compress(changes.changed, matters))
        if not changes.changed:
            return ReusableShards(shards, changes.unchanged)
        positions = np.unique(positions[matters])
        are_few = 2 * len(positions) <= len(self.listing)  # or running them twice costs more
        if positions.min() >= 0 and are_few and self._reopen_their_files(positions, changes):
            return ReusableShards(shards, changes.unchanged, positions, str(changes))
        return ReusableShards(change=str(changes))

    def _reopen_their_files(self, positions: Positions, changes: InputChanges) -> bool:
        """Whether these samples open their changed files again when they run a second time.

        If not, the code keeps what it read, and may have used that for any other sample.
        """
        offline = OfflineRun(
            self.pipeline, self.listing, self.split, records_inputs=True, refuses_draws=False
        )
        with contextlib.closing(offline.map(positions.repeat(2)[:, None], processes=True)) as runs:
            again = {it.state.path for n, chunk in enumerate(runs) if n % 2 for it in chunk.inputs}
        return all(file.state.path in again for file, _ in changes.changed)

    def _differing_sample(self, store: ExistingStore, outdated: Positions) -> str | None:
        """The key of a sample that differs from its stored self although its files do not."""
        stamps = SampleStamps(self.pipeline, self.listing, store.manifest.offline_stages)
        positions = stamps.positions(store.rows)
        damaged = [n for n, shard in enumerate(store.manifest.shards) if store.is_damaged(shard)]
        unusable = positions[np.isin(store.rows["shard"], damaged)]
        positions[np.isin(positions, np.union1d(outdated, unusable))] = -1
        recomputer = SampleRecomputer(self.pipeline, self.listing, store, positions)
        return next(map(self.listing.catalog.key, recomputer.differing(recomputer.choose())), None)
