"""Building into a folder that may already hold something, without losing any of it."""

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from ppa.building import store_folder as folders
from ppa.building.dropped_samples import DroppedSamples, stored_keys
from ppa.building.file_states import file_state
from ppa.building.input_table import (
    InputFile,
    files_held_open,
    input_table,
    landmark_table,
    merge_input_tables,
    write_inputs,
)
from ppa.building.ray_cluster import connect_to_ray
from ppa.building.ray_tasks import RayShardScheduler
from ppa.building.reuse_check import ReusableShards, ReuseCheck
from ppa.building.shard_reuse import resumable_shards, shard_metadata, with_store_stamps
from ppa.building.source_check import check_against_source
from ppa.building.staleness import dataset_state_change, stage_change
from ppa.building.store_writer import StoreWriter, write_final_inputs
from ppa.engine.inspection import inspect_stages, inspection_warnings
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sample_index import SampleIndex
from ppa.errors import Error, StoreError, os_error_text
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split, find_split, splits_of
from ppa.pipeline.strategy import Strategy
from ppa.progress import Progress
from ppa.sources.files import refuse_store_in_empty_class
from ppa.sources.listing import SourceListing
from ppa.storage import durable
from ppa.storage.locations import Location
from ppa.store import manifest as manifests
from ppa.store.manifest import DamagedManifestError, Manifest
from ppa.store.store import Store, missing_or_resized


@dataclass(frozen=True)
class StoreUpdate:
    pipeline: Pipeline
    listing: SourceListing
    folder: Location
    strategy: Strategy
    workers: int
    progress: Progress
    max_rejects: int | None = None
    allow_frozen: bool = False
    overwrite: bool = False
    allow_drop: bool = False
    damaged: Collection[str] = ()
    """Files that must not be used again, although their sizes are right."""
    ray: str | None = None
    """The address of a cluster to build on."""

    def publish(self) -> int:
        """Build what the folder lacks, and return for how many source samples that was.

        An older store stays whole until the new one is.
        """
        self._check_splits(self.pipeline)
        refuse_store_in_empty_class(self.listing, self.folder)
        self.pipeline.fingerprint()
        self.listing.digest()  # a source that can't be read is then no failure to write
        try:
            before = self._written_at()
            with folders.lock_for_build(self.folder, self.progress) as confirm:
                try:
                    return self._build(confirm, rebuilt_meanwhile=self._written_at() != before)
                finally:
                    for path in folders.partial_files(self.folder):
                        path.unlink()
        except OSError as error:
            reason = os_error_text(error)
            raise Error(
                f"writing to {self.folder} failed: {reason}. Fix that, and build again, which "
                "keeps the shards that are finished."
            ) from error

    def _check_splits(self, pipeline: Pipeline) -> None:
        for name, _ in self.strategy.shares:
            find_split(pipeline, name, allow_frozen=self.allow_frozen)
        apply_rewrites(pipeline, self.strategy)

    def _written_at(self) -> int | None:
        manifest = self.folder / manifests.MANIFEST_NAME
        return manifest.stat().st_mtime_ns if manifest.exists() else None

    def _old_store(self) -> Manifest | None:
        try:
            return (
                Manifest.read(self.folder)
                if (self.folder / manifests.MANIFEST_NAME).exists()
                else None
            )
        except DamagedManifestError:
            if not self.overwrite:
                raise
        return None

    def _build(self, confirm: Callable[[], None], rebuilt_meanwhile: bool) -> int:
        old = self._old_store()
        other = old and self._otherness(old)
        if other and not self.overwrite:
            raise StoreError(
                f"{self.folder} holds a store {other}. Name a new folder, or pass --overwrite."
            )
        listed = {file.name for file in old.files} if old else set()
        if self.overwrite and (other or not rebuilt_meanwhile):  # or each rank would
            return self._write(ReusableShards(), listed, lambda _: confirm(), resumes=False)
        if old is None:
            return self._write(ReusableShards(), listed, lambda _: confirm())
        return replace(self, listing=with_store_stamps(self.listing, old))._update(old, confirm)

    def _update(self, old: Manifest, confirm: Callable[[], None]) -> int:
        """Bring a store of this pipeline and strategy up to date."""
        spoilt = {*self.damaged, *missing_or_resized(self.folder, old.files)}
        for file in filter(None, (old.index, old.inputs)):
            if file.name not in spoilt and not durable.matches_checksum(self.folder / file.name):
                spoilt.add(file.name)
        same_source = self.listing.has_digest(old.listing)
        old_keys = None if old.index.name in spoilt else stored_keys(self.folder, old)
        if not (same_source or self.allow_drop):
            loss = DroppedSamples(old.source_samples - len(self.listing), old.source_samples)
            loss = (
                loss
                if old_keys is None
                else DroppedSamples.between(old_keys, self.listing.catalog.keys)
            )
            loss.refuse_if_large(self.folder, "the source no longer has them")

        self.progress.begin("Checking the store")
        usable = self._previous().of_store(old, spoilt, self.allow_drop)
        tolerated = len(old.rejects) <= (self.max_rejects or 0)
        if same_source and tolerated and not (spoilt or usable.change):
            self._refresh(old, usable)
            self.progress.note(f"{self.folder} is up to date.")
            return 0
        if usable.change:
            self.progress.note(f"{self.folder} is out of date: {usable.change}.")

        def before_manifest(new: Manifest) -> None:
            confirm()
            if old_keys is not None:
                self._account_for(old_keys, new)

        listed = {file.name for file in old.files}
        return self._write(usable, listed, before_manifest, resumes=not usable.unexplained)

    def _previous(self) -> ReuseCheck:
        pipeline = apply_rewrites(self.pipeline, self.strategy)
        return ReuseCheck(pipeline, self.listing, self.folder, self._splits(pipeline)[-1])

    def _refresh(self, old: Manifest, usable: ReusableShards) -> None:
        """Record what has changed around a store that is right, so that opening it stays quick."""
        changes: dict[str, object] = {"strategy": self.strategy.to_dict()}
        if old.version > 1:
            source = self.pipeline.to_dict()["source"]
            tables = [*usable.inputs, landmark_table(self.pipeline, self.listing)]
            changes["pipeline"] = old.pipeline | {"source": source}
            changes["inputs"] = write_final_inputs(self.folder, tables)
        if (new := old.model_copy(update=changes)) != old:
            new.write(self.folder)
        if old.inputs and old.inputs != new.inputs:
            (self.folder / old.inputs.name).unlink()

    def _write(
        self,
        usable: ReusableShards,
        listed: Collection[str],
        before_manifest: Callable[[Manifest], None],
        resumes: bool = True,
    ) -> int:
        """Build what `usable` lacks, beside the `listed` files of any store that is there."""
        self.listing.digest()  # as the source is before it is read
        landmarks, pipeline = landmark_table(self.pipeline, self.listing), self._inspected()
        unfinished = [it for it in folders.shard_files(self.folder) if it.name not in listed]
        unfinished = resumable_shards(unfinished, self._marks(pipeline)) if resumes else []
        previous = self._previous()
        resumed = previous.of_unfinished(unfinished, listed)
        needed = resumed.shards and resumed.shards + folders.input_table_files(self.folder)
        for path in folders.files_except(self.folder, [*listed, *(it.name for it in needed)]):
            path.unlink()  # it may be what fills the disk
        if any(map(len, usable.inputs)):  # for the copies that are made of the old store's shards
            write_inputs(self.folder, merge_input_tables(usable.inputs), finished=False)
        usable += resumed
        paths = files_held_open(previous.pipeline, previous.split.offline_stages)
        usable.inputs += [landmarks, held := input_table(InputFile(file_state(it)) for it in paths)]
        if paths:
            write_inputs(self.folder, held, finished=False)
        built = self._run_builder(pipeline, usable, before_manifest)
        for path in folders.unlisted_files(self.folder):
            path.unlink()
        return built

    def _inspected(self) -> Pipeline:
        self.progress.begin("Inspecting the stages")
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)
        pipeline = inspect_stages(self.pipeline, sample_index, reruns=True)
        self._check_splits(pipeline)
        if unproven := inspection_warnings(pipeline).get("unproven"):
            self.progress.note(" ".join(unproven))
        return pipeline

    def _splits(self, pipeline: Pipeline) -> list[Split]:
        """Those in use, of a pipeline that has the strategy's rewrites."""
        return [split for split in splits_of(pipeline) if split.name in dict(self.strategy.shares)]

    def _marks(self, pipeline: Pipeline) -> list[dict[str, str]]:
        pipeline = apply_rewrites(pipeline, self.strategy)
        return [shard_metadata(pipeline, it, self.strategy.codec) for it in self._splits(pipeline)]

    def _run_builder(
        self, pipeline: Pipeline, usable: ReusableShards, confirm: Callable[[Manifest], None]
    ) -> int:
        with contextlib.ExitStack() as stack:
            builder = StoreWriter(pipeline, self.listing, self.strategy, self.folder, self.workers)
            builder.max_rejects, builder.progress = self.max_rejects, self.progress
            builder.finished, builder.outdated = usable.shards, usable.outdated
            builder.inputs, builder.confirm = usable.inputs, confirm
            if self.ray is not None:
                self.progress.begin("Connecting to Ray")
                ray = stack.enter_context(connect_to_ray(self.ray, self.workers))
                builder.tasks = RayShardScheduler(ray, self.progress)
            builder.build()
        return builder.tally.built

    def _account_for(self, old_keys: pa.Array, new: Manifest) -> None:
        """Refuse or report what the new store lacks of the old, other than its listed rejects."""
        rejected = pa.array([os.fsencode(it.key) for it in new.rejects], pa.large_binary())
        loss = DroppedSamples.between(
            old_keys, pa.concat_arrays([stored_keys(self.folder, new), rejected])
        )
        if not self.allow_drop:
            loss.refuse_if_large(self.folder, "the stages now leave them out")
        if loss.count:
            self.progress.note(f"{self.folder} drops {loss}.")

    def _opens(self) -> bool:
        """Whether a loader would take the store that is there."""
        with contextlib.suppress(StoreError):
            check_against_source(apply_rewrites(self.pipeline, self.strategy), Store(self.folder))
            return True
        return False

    def _otherness(self, old: Manifest) -> str | None:
        """A store may be the only copy of its data, so only its newer self replaces it unasked."""
        built, path = old.chosen_strategy(), old.pipeline["source"].get("path", "")
        if built.stored_as != self.strategy.stored_as:
            return f"of another strategy ({built.strategy_id})"
        if path != self.pipeline.source.path and not self.listing.has_digest(old.listing):
            return f"of another source ({path})"
        pipeline = apply_rewrites(self.pipeline, self.strategy)
        if change := stage_change(pipeline, old):
            return f"that is stale: {change}"
        if (change := dataset_state_change(pipeline, old)) and not self._opens():
            return f"that is stale: {change}"
        return None
