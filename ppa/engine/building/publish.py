"""Building into a folder that may already hold something, without losing any of it."""

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass

import pyarrow as pa

from ppa.engine.building import folder as folders
from ppa.engine.building.builder import Builder
from ppa.engine.building.cluster import connected
from ppa.engine.building.losses import Loss, stored_keys
from ppa.engine.building.reuse import marks_of, resumable
from ppa.engine.building.tasks import Tasks
from ppa.engine.inspection import inspect, remarks
from ppa.engine.staleness import what_changed
from ppa.engine.supply import Supply
from ppa.errors import Error, StoreError, reason_for
from ppa.progress import Progress
from ppa.remote.url import Location
from ppa.shards import durable
from ppa.shards import manifest as manifests
from ppa.shards.manifest import DamagedManifestError, Manifest
from ppa.shards.store import plain_faults
from ppa.sources.listing import Listing
from ppa.spec.pipeline import Pipeline
from ppa.spec.rewrites import rewritten
from ppa.spec.splits import find_split, splits_of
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
        folder, old, spoilt = self.folder, self._old_store(), set(self.damaged)
        other = old and self._otherness(old)
        if other and not self.overwrite:
            raise StoreError(
                f"{folder} holds a store {other}. Name a new folder, or pass --overwrite."
            )
        anew = self.overwrite and bool(other or not rebuilt_meanwhile)  # or each rank would
        listed, old_keys = {file.name for file in old.files} if old else set(), None
        if old and not anew:
            spoilt |= set(plain_faults(folder, old.files))
            if old.index.name not in spoilt and not durable.is_intact(folder / old.index.name):
                spoilt.add(old.index.name)
            tolerated = len(old.rejects) <= (self.max_rejects or 0)
            if not spoilt and tolerated and old.listing == self.listing.digest():
                if old.strategy != self.strategy.to_dict():
                    old.model_copy(update={"strategy": self.strategy.to_dict()}).write(folder)
                self.progress.note(f"{folder} is up to date.")
                return 0
            if old.index.name in spoilt:
                loss = Loss(old.source_samples - len(self.listing), old.source_samples)
            else:
                old_keys = stored_keys(folder, old)
                loss = Loss.between(old_keys, self.listing.catalog.keys)
            if not self.allow_drop:
                loss.refuse_if_large(folder, "the source no longer has them")

        pipeline = self._inspected()
        finished = [] if anew else [p for p in folders.shards_in(folder) if p.name not in spoilt]
        unfinished = [path for path in finished if path.name not in listed]
        kept = listed | {path.name for path in resumable(unfinished, self._marks(pipeline))}
        for path in folders.all_but(folder, kept):  # they may be what fills the disk
            path.unlink()

        def before_manifest(new: Manifest) -> None:
            confirm()
            if old_keys is not None:
                self._account_for(old_keys, new)

        finished = [path for path in finished if path.name in kept]
        built = self._run_builder(pipeline, finished, before_manifest)
        for path in folders.unlisted(folder):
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

    def _marks(self, pipeline: Pipeline) -> list[dict[str, str]]:
        pipeline, shares = rewritten(pipeline, self.strategy), dict(self.strategy.shares)
        splits = [split for split in splits_of(pipeline) if split.name in shares]
        return [marks_of(pipeline, split, self.strategy.codec) for split in splits]

    def _run_builder(
        self, pipeline: Pipeline, finished: list[Location], confirm: Callable[[Manifest], None]
    ) -> int:
        with contextlib.ExitStack() as stack:
            builder = Builder(pipeline, self.listing, self.strategy, self.folder, self.workers)
            builder.max_rejects, builder.progress = self.max_rejects, self.progress
            builder.finished, builder.confirm = finished, confirm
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

    def _otherness(self, old: Manifest) -> str | None:
        """A store may be the only copy of its data, so only its newer self replaces it unasked."""
        built, new = old.chosen_strategy(), self.strategy
        path = old.pipeline["source"].get("path", "")
        if built.stored_as != new.stored_as:
            other = f"of another strategy ({built.strategy_id})"
        elif path != self.pipeline.source.path and old.listing != self.listing.digest():
            other = f"of another source ({path})"
        elif change := what_changed(rewritten(self.pipeline, new), old):
            other = f"that is stale: {change}"
        else:
            return None
        return other
