"""Building into a folder that may already hold something, without losing any of it."""

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from ppa.engine.building import folder as folders
from ppa.engine.building.builder import Builder, inputs_file
from ppa.engine.building.cluster import connected
from ppa.engine.building.file_states import state_of
from ppa.engine.building.inputs import (
    Input,
    held_open,
    landmarks_of,
    merged,
    table_of,
    write_inputs,
)
from ppa.engine.building.losses import Loss, stored_keys
from ppa.engine.building.previous import Previous, Usable
from ppa.engine.building.reuse import marks_of, resumable, stamped_like
from ppa.engine.building.source_check import check_against_source
from ppa.engine.building.tasks import Tasks
from ppa.engine.inspection import inspect, remarks
from ppa.engine.staleness import changed_state, what_changed
from ppa.engine.supply import Supply
from ppa.errors import Error, StoreError, reason_for
from ppa.progress import Progress
from ppa.remote.url import Location
from ppa.shards import durable
from ppa.shards import manifest as manifests
from ppa.shards.manifest import DamagedManifestError, Manifest
from ppa.shards.store import Store, plain_faults
from ppa.sources.files import refuse_store_in_empty_class
from ppa.sources.listing import Listing
from ppa.spec.pipeline import Pipeline
from ppa.spec.rewrites import rewritten
from ppa.spec.splits import Split, find_split, splits_of
from ppa.spec.strategy import Strategy


@dataclass(frozen=True)
class Publication:
    pipeline: Pipeline
    listing: Listing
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
            with folders.claimed(self.folder, self.progress) as confirm:
                try:
                    return self._build(confirm, rebuilt_meanwhile=self._written_at() != before)
                finally:
                    for path in folders.half_written(self.folder):
                        path.unlink()
        except OSError as error:
            reason = reason_for(error)
            raise Error(
                f"writing to {self.folder} failed: {reason}. Fix that, and build again, which "
                "keeps the shards that are finished."
            ) from error

    def _check_splits(self, pipeline: Pipeline) -> None:
        for name, _ in self.strategy.shares:
            find_split(pipeline, name, allow_frozen=self.allow_frozen)
        rewritten(pipeline, self.strategy)

    def _written_at(self) -> int | None:
        manifest = self.folder / manifests.NAME
        return manifest.stat().st_mtime_ns if manifest.exists() else None

    def _old_store(self) -> Manifest | None:
        try:
            return Manifest.read(self.folder) if (self.folder / manifests.NAME).exists() else None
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
            return self._write(Usable(), listed, lambda _: confirm(), resumes=False)
        if old is None:
            return self._write(Usable(), listed, lambda _: confirm())
        return replace(self, listing=stamped_like(self.listing, old))._update(old, confirm)

    def _update(self, old: Manifest, confirm: Callable[[], None]) -> int:
        """Bring a store of this pipeline and strategy up to date."""
        spoilt = {*self.damaged, *plain_faults(self.folder, old.files)}
        for file in filter(None, (old.index, old.inputs)):
            if file.name not in spoilt and not durable.is_intact(self.folder / file.name):
                spoilt.add(file.name)
        same_source = self.listing.has_digest(old.listing)
        old_keys = None if old.index.name in spoilt else stored_keys(self.folder, old)
        if not (same_source or self.allow_drop):
            loss = Loss(old.source_samples - len(self.listing), old.source_samples)
            loss = loss if old_keys is None else Loss.between(old_keys, self.listing.catalog.keys)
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

    def _previous(self) -> Previous:
        pipeline = rewritten(self.pipeline, self.strategy)
        return Previous(pipeline, self.listing, self.folder, self._splits(pipeline)[-1])

    def _refresh(self, old: Manifest, usable: Usable) -> None:
        """Record what has changed around a store that is right, so that opening it stays quick."""
        changes: dict[str, object] = {"strategy": self.strategy.to_dict()}
        if old.version > 1:
            source = self.pipeline.to_dict()["source"]
            tables = [*usable.inputs, landmarks_of(self.pipeline, self.listing)]
            changes["pipeline"] = old.pipeline | {"source": source}
            changes["inputs"] = inputs_file(self.folder, tables)
        if (new := old.model_copy(update=changes)) != old:
            new.write(self.folder)
        if old.inputs and old.inputs != new.inputs:
            (self.folder / old.inputs.name).unlink()

    def _write(
        self,
        usable: Usable,
        listed: Collection[str],
        before_manifest: Callable[[Manifest], None],
        resumes: bool = True,
    ) -> int:
        """Build what `usable` lacks, beside the `listed` files of any store that is there."""
        self.listing.digest()  # as the source is before it is read
        landmarks, pipeline = landmarks_of(self.pipeline, self.listing), self._inspected()
        unfinished = [it for it in folders.shards_in(self.folder) if it.name not in listed]
        unfinished = resumable(unfinished, self._marks(pipeline)) if resumes else []
        previous = self._previous()
        resumed = previous.of_unfinished(unfinished, listed)
        needed = resumed.shards and resumed.shards + folders.inputs_in(self.folder)
        for path in folders.all_but(self.folder, [*listed, *(it.name for it in needed)]):
            path.unlink()  # it may be what fills the disk
        if any(map(len, usable.inputs)):  # for the copies that are made of the old store's shards
            write_inputs(self.folder, merged(usable.inputs), finished=False)
        usable += resumed
        paths = held_open(previous.pipeline, previous.split.offline_stages)
        usable.inputs += [landmarks, held := table_of(Input(state_of(it)) for it in paths)]
        if paths:
            write_inputs(self.folder, held, finished=False)
        built = self._run_builder(pipeline, usable, before_manifest)
        for path in folders.unlisted(self.folder):
            path.unlink()
        return built

    def _inspected(self) -> Pipeline:
        self.progress.begin("Inspecting the stages")
        supply = Supply.from_source(self.pipeline, self.listing)
        pipeline = inspect(self.pipeline, supply, reruns=True)
        self._check_splits(pipeline)
        if unproven := remarks(pipeline).get("unproven"):
            self.progress.note(" ".join(unproven))
        return pipeline

    def _splits(self, pipeline: Pipeline) -> list[Split]:
        """Those in use, of a pipeline that has the strategy's rewrites."""
        return [split for split in splits_of(pipeline) if split.name in dict(self.strategy.shares)]

    def _marks(self, pipeline: Pipeline) -> list[dict[str, str]]:
        pipeline = rewritten(pipeline, self.strategy)
        return [marks_of(pipeline, it, self.strategy.codec) for it in self._splits(pipeline)]

    def _run_builder(
        self, pipeline: Pipeline, usable: Usable, confirm: Callable[[Manifest], None]
    ) -> int:
        with contextlib.ExitStack() as stack:
            builder = Builder(pipeline, self.listing, self.strategy, self.folder, self.workers)
            builder.max_rejects, builder.progress = self.max_rejects, self.progress
            builder.finished, builder.outdated = usable.shards, usable.outdated
            builder.inputs, builder.confirm = usable.inputs, confirm
            if self.ray is not None:
                self.progress.begin("Connecting to Ray")
                ray = stack.enter_context(connected(self.ray, self.workers))
                builder.tasks = Tasks(ray, self.progress)
            builder.build()
        return builder.tally.built

    def _account_for(self, old_keys: pa.Array, new: Manifest) -> None:
        """Refuse or report what the new store lacks of the old, other than its listed rejects."""
        rejected = pa.array([os.fsencode(it.key) for it in new.rejects], pa.large_binary())
        loss = Loss.between(old_keys, pa.concat_arrays([stored_keys(self.folder, new), rejected]))
        if not self.allow_drop:
            loss.refuse_if_large(self.folder, "the stages now leave them out")
        if loss.count:
            self.progress.note(f"{self.folder} drops {loss}.")

    def _opens(self) -> bool:
        """Whether a loader would take the store that is there."""
        with contextlib.suppress(StoreError):
            check_against_source(rewritten(self.pipeline, self.strategy), Store(self.folder))
            return True
        return False

    def _otherness(self, old: Manifest) -> str | None:
        """A store may be the only copy of its data, so only its newer self replaces it unasked."""
        built, path = old.chosen_strategy(), old.pipeline["source"].get("path", "")
        if built.stored_as != self.strategy.stored_as:
            return f"of another strategy ({built.strategy_id})"
        if path != self.pipeline.source.path and not self.listing.has_digest(old.listing):
            return f"of another source ({path})"
        pipeline = rewritten(self.pipeline, self.strategy)
        if change := what_changed(pipeline, old):
            return f"that is stale: {change}"
        if (change := changed_state(pipeline, old)) and not self._opens():
            return f"that is stale: {change}"
        return None
