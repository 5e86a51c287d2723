"""Building into a folder that may already hold a store, without losing any of it."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ppa.building import input_table, store_folder
from ppa.building.dropped_samples import DroppedSamples
from ppa.building.ray_cluster import connect_to_ray
from ppa.building.ray_tasks import RayShardScheduler
from ppa.building.record_sizes import record_sizes
from ppa.building.reuse_check import ReuseCheck
from ppa.building.shard_reuse import ReusableShards, shard_metadata, with_store_stamps
from ppa.building.sharding import BuildTally
from ppa.building.source_check import check_against_source
from ppa.building.staleness import dataset_state_change, files_held_open, stage_change
from ppa.building.store_folder import ExistingStore
from ppa.building.store_writer import StoreWriter, splits_in_use, write_final_inputs
from ppa.engine.document_groups import documents_of
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sample_index import SampleIndex
from ppa.errors import Error, StoreError, os_error_text
from ppa.flags import Quantity, parse_reject_limit
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import find_split
from ppa.pipeline.strategy import Strategy
from ppa.progress import Progress
from ppa.sources.file_hashes import file_state
from ppa.sources.files import refuse_store_in_empty_class
from ppa.sources.listing import SourceListing
from ppa.storage.durable import matches_checksum
from ppa.storage.locations import Location
from ppa.store.manifest import MANIFEST_NAME, DamagedManifestError, Manifest
from ppa.store.store import Store, missing_or_resized


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `ppa.build` that say how to build, and not what the store holds."""

    workers: int
    skip_bad: bool = False
    max_rejects: Quantity | None = None
    allow_frozen: bool = False
    overwrite: bool = False
    allow_drop: bool = False
    ray: str | None = None


@dataclass
class StoreUpdate:
    """One build into a folder: of a new store, the rest of an unfinished one, or what has changed.

    An older store stays whole until the new one is.
    """

    pipeline: Pipeline
    listing: SourceListing
    folder: Location
    strategy: Strategy
    options: BuildOptions
    progress: Progress

    def run(self, damaged: Collection[str] = ()) -> int:
        """Build what the folder lacks, and return for how many source samples that was.

        `damaged` names files that must not be reused, although their sizes are right.
        """
        self._tally = BuildTally(progress=self.progress)
        self._rewritten = self._with_rewrites(self.pipeline)
        self.pipeline.fingerprint()
        self._prepare()
        try:
            before = self._manifest_time()
            with store_folder.lock_for_build(self.folder, self.progress) as self._confirm_lock:
                try:
                    self._build(damaged, rebuilt_meanwhile=self._manifest_time() != before)
                finally:
                    for path in store_folder.partial_files(self.folder):
                        path.unlink()
        except OSError as error:
            raise Error(
                f"writing to {self.folder} failed: {os_error_text(error)}. Fix that, and build "
                "again, which keeps the shards that are finished."
            ) from error
        return self._tally.built

    def _prepare(self) -> None:
        """The checks that need the listing, and no lock."""
        if self.options.skip_bad:
            limit, records = self.options.max_rejects, len(documents_of(self.listing))
            self._tally.max_rejects = parse_reject_limit("--max-rejects", limit, records)
        refuse_store_in_empty_class(documents_of(self.listing), self.folder)
        self.listing.digest()  # a source that can't be read is then no failure to write

    def _source_inputs(self) -> pa.Table:
        """The source's own rows in the store's table of inputs."""
        return input_table.landmarks(self.pipeline, self.listing)

    def _with_rewrites(self, pipeline: Pipeline) -> Pipeline:
        """Apply the strategy's rewrites, having checked that its splits are allowed."""
        for name, _ in self.strategy.shares:
            find_split(pipeline, name, allow_frozen=self.options.allow_frozen)
        return apply_rewrites(pipeline, self.strategy)

    def _manifest_time(self) -> int | None:
        path = self.folder / MANIFEST_NAME
        return path.stat().st_mtime_ns if path.exists() else None

    def _build(self, damaged: Collection[str], rebuilt_meanwhile: bool) -> None:
        self._build_over(*self._existing(rebuilt_meanwhile), damaged)

    def _existing(self, rebuilt_meanwhile: bool) -> tuple[Manifest | None, bool]:
        """The folder's manifest, and whether to overwrite its store. Raises if that is another."""
        old, overwrite = None, self.options.overwrite
        try:
            old = store_folder.read_manifest(self.folder)
        except DamagedManifestError:
            if not overwrite:
                raise
        mismatch = old and self._mismatch(old)
        if mismatch and not overwrite:
            raise StoreError(
                f"{self.folder} holds a store {mismatch}. Name a new folder, or pass --overwrite."
            )
        # When several ranks overwrite one store, only the first to get the lock does.
        return old, overwrite and bool(mismatch or not rebuilt_meanwhile)

    def _build_over(self, old: Manifest | None, overwrite: bool, damaged: Collection[str]) -> None:
        if overwrite or old is None:
            self._write(ReusableShards(may_resume=not overwrite), old)
        else:
            self.listing = with_store_stamps(self.listing, old)
            self._update(old, damaged)

    def _mismatch(self, old: Manifest) -> str | None:
        """Why the store in the folder is not an earlier version of this one, if it is not."""
        built, path = old.chosen_strategy(), old.pipeline["source"].get("path", "")
        if built.stored_as != self.strategy.stored_as:
            return f"of another strategy ({built.strategy_id})"
        if path != self.pipeline.source.path and not self._has_samples_of(old):
            return f"of another source ({path})"
        change = stage_change(self._rewritten, old) or self._state_change(old)
        return change and f"that is stale: {change}"

    def _has_samples_of(self, old: Manifest) -> bool:
        return self.listing.has_digest(old.listing)

    def _state_change(self, old: Manifest) -> str | None:
        """A change in a torch dataset's attributes that changes its samples."""
        if change := dataset_state_change(self._rewritten, old):
            with contextlib.suppress(StoreError):
                check_against_source(self._rewritten, Store(self.folder))
                return None  # a loader would accept it
        return change

    def _update(self, old: Manifest, damaged: Collection[str]) -> None:
        """Bring a store of this pipeline and strategy up to date."""
        damaged = {*damaged, *missing_or_resized(self.folder, old.files)}
        tables = {file.name for file in (old.index, old.inputs) if file} - damaged
        damaged |= {name for name in tables if not matches_checksum(self.folder / name)}
        store = ExistingStore(self.folder, old, damaged)
        same_source, old_keys = self.listing.has_digest(old.listing), store.source_keys()
        if not (same_source or self.options.allow_drop):
            dropped = DroppedSamples(old.source_samples - len(self.listing), old.source_samples)
            if old_keys is not None:
                dropped = DroppedSamples.not_in(self.listing, old_keys)
            dropped.refuse_if_large(self.folder, "the source no longer has them")

        self.progress.begin("Checking the store")
        reusable = self._reusable(store)
        del store  # which would keep the old index mapped while that is replaced
        rejects_allowed = len(old.rejects) <= (self._tally.max_rejects or 0)
        if same_source and rejects_allowed and not (damaged or reusable.change):
            workers = self.options.workers
            old = record_sizes(self._rewritten, self.listing, self.folder, old, workers)
            self._refresh_manifest(old, reusable)
            self.progress.note(f"{self.folder} is up to date.")
            return
        if reusable.change:
            self.progress.note(f"{self.folder} is out of date: {reusable.change}.")
        self._write(reusable, old, old_keys)

    def _reusable(self, store: ExistingStore) -> ReusableShards:
        return self._reuse_check().of_store(store, self.options.allow_drop)

    def _reuse_check(self) -> ReuseCheck:
        split = max(splits_in_use(self._rewritten, self.strategy), key=lambda it: it.offline_stages)
        return ReuseCheck(self._rewritten, self.listing, self.folder, split)

    def _refresh_manifest(self, old: Manifest, reusable: ReusableShards) -> None:
        """Record what has changed around a store that is right, so that opening it stays quick."""
        changes: dict[str, object] = {"strategy": self.strategy.to_dict()}
        if old.version > 1:
            tables = [*reusable.inputs, self._source_inputs()]
            changes["pipeline"] = self.pipeline.to_dict()
            changes["origin"] = self.pipeline.origin_record(old.source_samples)
            changes["inputs"] = write_final_inputs(self.folder, tables)
        if (new := old.model_copy(update=changes)) != old:
            new.write(self.folder)
        if old.inputs and old.inputs != new.inputs:
            (self.folder / old.inputs.name).unlink()

    def _write(
        self, reusable: ReusableShards, old: Manifest | None, old_keys: pa.Array | None = None
    ) -> None:
        """Build what `reusable` lacks, beside the files of the `old` store."""
        self.listing.digest()  # as the source is before it is read
        landmarks, pipeline = self._source_inputs(), self._inspect()
        resumed = self._resume(pipeline, old, reusable.may_resume)
        if any(map(len, reusable.inputs)):  # for the copies that are made of the old store's shards
            input_table.write(self.folder, input_table.merge(reusable.inputs), finished=False)
        paths = files_held_open(self._rewritten, self._reuse_check().split.offline_stages)
        held = input_table.from_files(input_table.InputFile(file_state(it)) for it in paths)
        if paths:
            input_table.write(self.folder, held, finished=False)
        reusable = ReusableShards(
            reusable.shards + resumed.shards,
            [*reusable.inputs, *resumed.inputs, landmarks, held],
            np.union1d(reusable.outdated, resumed.outdated),
        )
        with contextlib.ExitStack() as stack:
            scheduler, workers = None, self.options.workers
            if self.options.ray is not None:
                self.progress.begin("Connecting to Ray")
                ray = stack.enter_context(connect_to_ray(self.options.ray, workers))
                scheduler = RayShardScheduler(ray)
            writer = StoreWriter(pipeline, self.listing, self.strategy, self.folder, workers)
            writer.build(self._tally, reusable, scheduler, lambda new: self._confirm(new, old_keys))
        for path in store_folder.unlisted_files(self.folder):
            path.unlink()

    def _inspect(self) -> Pipeline:
        """The pipeline with what running a few samples shows of its stages."""
        self.progress.begin("Inspecting the stages")
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)
        pipeline = inspect_stages(self.pipeline, sample_index, reruns=True)
        self._with_rewrites(pipeline)  # a stage may have turned out to be random
        if unproven := inspection_warnings(pipeline).get("unproven"):
            self.progress.note(" ".join(unproven))
        return pipeline

    def _resume(self, pipeline: Pipeline, old: Manifest | None, may_resume: bool) -> ReusableShards:
        """What can be kept of an unfinished build. The rest is removed: it may fill the disk."""
        listed, resumed = {file.name for file in old.files} if old else set(), ReusableShards()
        if may_resume:
            pipeline = apply_rewrites(pipeline, self.strategy)
            splits = splits_in_use(pipeline, self.strategy)
            metadata = [shard_metadata(pipeline, it, self.strategy.codec) for it in splits]
            resumed = self._reuse_check().of_unfinished_build(metadata, listed)
        if resumed.shards:
            tables = store_folder.finished_files(self.folder, "inputs")
            listed |= {path.name for path in resumed.shards + tables}
        for path in store_folder.files_except(self.folder, listed):
            path.unlink()
        return resumed

    def _confirm(self, new: Manifest, old_keys: pa.Array | None) -> None:
        """The last check before the manifest: of the lock, and of samples lost but not rejected."""
        self._confirm_lock()
        if old_keys is None:
            return
        rejected = pa.array([os.fsencode(it.key) for it in new.rejects], pa.large_binary())
        new_keys = pa.concat_arrays([ExistingStore(self.folder, new).source_keys(), rejected])
        compare = DroppedSamples.between_groups if self.pipeline.packing else DroppedSamples.between
        dropped = compare(old_keys, new_keys)
        if not self.options.allow_drop:
            dropped.refuse_if_large(self.folder, "the stages now leave them out")
        if dropped.count:
            self.progress.note(f"{self.folder} drops {dropped}.")
