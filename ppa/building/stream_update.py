"""A build from a source that is read in one pass: a stream, or compressed tar files."""

from collections.abc import Collection

import pyarrow as pa

from ppa.building import input_table, store_folder
from ppa.building.shard_reuse import ReusableShards
from ppa.building.staleness import dataset_state_change, library_changes
from ppa.building.store_folder import ExistingStore
from ppa.building.streams import is_known_unchanged, spool_source, stream_change
from ppa.building.update import BuildOptions, StoreUpdate
from ppa.engine.spooling import summary_of
from ppa.errors import InputError
from ppa.flags import parse_reject_limit
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, Strategy
from ppa.progress import Progress
from ppa.storage.durable import matches_checksum
from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.store.store import missing_or_resized


class StreamUpdate(StoreUpdate):
    """A `StoreUpdate` that gets its listing by spooling the source, once it has the lock.

    So of several ranks only one reads the source, and the others find the store up to date.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: Location,
        strategy: Strategy,
        options: BuildOptions,
        progress: Progress,
    ) -> None:
        self.pipeline, self.folder, self.strategy = pipeline, folder, strategy
        self.options, self.progress = options, progress

    def _prepare(self) -> None:
        if NONE in dict(self.strategy.shares):
            raise InputError(
                f'split "{NONE}" leaves samples in the source, which can be read only from the '
                'start. Split at "packed" or later.'
            )

    def _source_inputs(self) -> pa.Table:
        return self._inputs

    def _has_samples_of(self, old: Manifest) -> bool:
        return old.stream is not None and not stream_change(self.pipeline, self.folder, old)

    def _state_change(self, old: Manifest) -> str | None:
        """None, since a stream of other files is an update, which may not drop many samples."""

    def _reusable(self, store: ExistingStore) -> ReusableShards:
        old, summary = store.manifest, summary_of(self.listing)
        if change := dataset_state_change(self._rewritten, old):
            return ReusableShards(change=change)
        reusable = super()._reusable(store)
        if summary and summary.state != old.stream:
            reusable.change = reusable.change or "its source has changed"
        return reusable

    def _is_up_to_date(self, old: Manifest, is_fresh: bool) -> bool:
        """Whether that shows without a pass. It `is_fresh` if another rank has just built it."""
        limit, samples = self.options.max_rejects, old.source_samples
        most = parse_reject_limit("--max-rejects", limit, samples) if self.options.skip_bad else 0
        tables = (self.folder / it.name for it in (old.index, old.inputs) if it)
        if missing_or_resized(self.folder, old.files) or not all(map(matches_checksum, tables)):
            return False
        if len(old.rejects) > most or library_changes(old):
            return False
        if dataset_state_change(self._rewritten, old):
            return False
        return is_fresh or is_known_unchanged(self.pipeline, self.folder, old)

    def _build(self, damaged: Collection[str], rebuilt_meanwhile: bool) -> None:
        old, overwrite = self._existing(rebuilt_meanwhile)
        if old and not overwrite and self._is_up_to_date(old, rebuilt_meanwhile):
            self._inputs = input_table.of_store(self.folder, old, self.pipeline)
            self._refresh_manifest(old, ReusableShards())
            self.progress.note(f"{self.folder} is up to date.")
            return
        for path in store_folder.partial_files(self.folder):  # a killed build's spool may be large
            path.unlink()
        spooled = spool_source(self.pipeline, self.folder, self.options.allow_frozen, self.progress)
        self.listing, self._inputs = spooled.listing, spooled.inputs
        for note in self.listing.notes:
            self.progress.note(note)
        super()._prepare()
        self._build_over(old, overwrite, damaged)
