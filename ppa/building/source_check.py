"""The check, when a store is opened, that it still is what its pipeline makes of the source.

A difference in the samples, their labels or a recomputed value refuses the store. What only may
have changed values, such as a file's time or a library's version, is a doubt: the samples in doubt
are recomputed, and a warning says if there was no time for all.
"""

import contextlib
import os
import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building import input_table
from ppa.building.page_checksums import SPOT_CHECK_PAGES
from ppa.building.recompute import MAX_AT_ONCE, SPOT_CHECK_SAMPLES, SampleRecomputer, call_isolated
from ppa.building.shard_reuse import SampleStamps, with_store_stamps
from ppa.building.staleness import check_code, dataset_state_change, stale_store_error
from ppa.building.stream_folders import folder_change
from ppa.building.streams import stream_change
from ppa.engine.document_groups import list_samples
from ppa.engine.workers.process_pool import WorkerDiedError, WorkerTimeoutError
from ppa.errors import InputError, ReadError, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import DatasetFiles, FileList, Files, PythonSource
from ppa.sources.catalog import Positions, SampleCatalog, string_array
from ppa.sources.dataset_files import list_dataset_files
from ppa.sources.file_hashes import FOLDER, FileChange, compare_with_disk
from ppa.sources.listing import FileField, SourceListing
from ppa.sources.paths.held_out import is_only_purpose, purpose_of
from ppa.sources.paths.search import root_of
from ppa.sources.python import ItemIndexReader
from ppa.storage.durable import matches_checksum
from ppa.storage.locations import is_url
from ppa.store.store import Store
from ppa.store.writer import KEY_COLUMN, STAMP_COLUMN
from ppa.units import format_count
from ppa.wording import spell

_ROUTINE_S = 0.25
"""After so long, no further sample is recomputed and no further file is read."""
_DOUBT_S = 5.0
"""All samples in doubt are recomputed if that seems to take no longer."""
_WORKER_TIMEOUT_S = 20.0
"""For all that a worker does: starting, making a `python` source, and its slowest sample."""
_MIN_FILES, _MAX_FILES = 1_000, 20_000
"""How many of the files that the code opened are looked at."""
_LARGE_SOURCE_DOUBT_SAMPLES = 1_000


class _SourceFindings(NamedTuple):
    """The result of comparing a store with its source: a proven change, or unsettled doubts."""

    change: str | None
    doubts: list[str]


def _purpose(path: str) -> str | None:
    """`train`, `val` or `test`, if a path's name says so, or its folder's says nothing else."""
    folder, name = os.path.split(path.rstrip("/"))
    folder = os.path.basename(folder)
    return purpose_of(name) or (purpose_of(folder) if is_only_purpose(folder) else None)


def _class_list_change(pipeline: Pipeline, store: Store) -> str | None:
    """A difference between the classes that the spec lists and the store's."""
    built, classes = store.manifest.pipeline["source"], store.manifest.classes
    wanted = list(getattr(pipeline.source, "classes", None) or ())
    if wanted and wanted != built.get("classes") and wanted != classes:
        return f"its classes are {classes!r:.200}, and the pipeline's are {wanted!r:.200}"
    return None


def _change_without_source(pipeline: Pipeline, store: Store) -> str | None:
    """A difference that the path's name or the spec shows, for a source that is not at hand."""
    built, classes = store.manifest.pipeline["source"], store.manifest.classes
    was, now = _purpose(built.get("path", "")), _purpose(pipeline.source.path)
    if was and now and was != now:
        return f"it holds {was} data, and the pipeline names {now} data"
    if built.get("classes") and not getattr(pipeline.source, "classes", None):
        return f"its labels follow the classes {classes!r:.200}, which the pipeline no longer lists"
    return None


def _has_moved(pipeline: Pipeline, store: Store) -> bool:
    """Whether an option has changed that the fingerprint leaves out, such as the path."""
    built, now = store.manifest.pipeline["source"], pipeline.source.options()
    return any(built.get(name) != now.get(name) for name in ("path", "root", "classes", "state"))


class _SourceComparison:
    """Compares a store with its source, in limited time. Each step returns the change it proves."""

    def __init__(self, pipeline: Pipeline, store: Store, doubts: list[str]) -> None:
        self._pipeline, self._store, self._manifest = pipeline, store, store.manifest
        self._doubts, self._all_in_doubt = list(doubts), bool(doubts)
        self._inputs_absent, self._ids_in_doubt = False, list[int]()

    def findings(self) -> _SourceFindings | None:
        """If the source is not at hand, this gives None, or raises `InputError` or `ReadError`."""
        table = input_table.of_store(self._store.path, self._manifest, self._pipeline)
        if change := self._compare_inputs(table) or self._compare_source(table):
            signs = f" ({'; '.join(self._doubts)})" if self._doubts else ""
            return _SourceFindings(change + signs, [])
        return None if self._inputs_absent else _SourceFindings(None, self._doubts)

    def _compare_inputs(self, table: pa.Table) -> str | None:
        """Check the files that the code opened: by their status, and then by their contents."""
        order = np.random.default_rng(0).permutation(len(table))[:_MAX_FILES]
        deadline, files, missing, unsure = time.monotonic() + _ROUTINE_S, 0, [], []
        for number, recorded in enumerate(input_table.iter_files(table.take(order))):
            if number > _MIN_FILES and time.monotonic() > deadline:
                break
            change, state = compare_with_disk(recorded.state, by_contents=False)
            files += recorded.state.exists
            if change is FileChange.CHANGED and state.size != FOLDER:
                return f"{state.path}, which your code opens, has changed"
            if change is FileChange.MISSING:
                missing.append(recorded)
            elif change is not FileChange.SAME:
                unsure.append(recorded)
        self._inputs_absent = 2 * len(missing) > files
        doubted, deadline = [] if self._inputs_absent else missing, time.monotonic() + _DOUBT_S
        if doubted and self._manifest.stream is not None:  # of which nothing can be recomputed
            return f"{doubted[0].state.path}, which your code opens, is gone"
        for recorded in unsure:
            in_time = time.monotonic() < deadline
            change, state = compare_with_disk(recorded.state, by_contents=in_time)
            if change is FileChange.CHANGED and state.size != FOLDER:
                return f"{state.path}, which your code opens, has changed"
            if change is not FileChange.SAME:
                doubted.append(recorded)
        if doubted:
            self._doubts.append(f"{doubted[0].state.path}, which your code opens, is not as it was")
            self._all_in_doubt, self._ids_in_doubt = True, [it.sample for it in doubted]
        return None

    def _compare_source(self, table: pa.Table) -> str | None:
        if doubt := input_table.held_file_change(table, self._pipeline, self._manifest):
            self._doubts.append(doubt)
            self._all_in_doubt = True
        if self._manifest.stream is not None:
            if self._inputs_absent:
                return None
            stream = self._pipeline, self._store.path, self._manifest
            return folder_change(table) or stream_change(*stream)
        large = self._manifest.source_samples > input_table.LARGE_SOURCE_SAMPLES
        if self._pipeline.packing:  # its samples are groups, and only many documents get landmarks
            large = bool(pc.any(table["landmark"]).as_py())
        in_place = not _has_moved(self._pipeline, self._store)
        if large and in_place and input_table.landmarks_unchanged(table):
            return None if self._inputs_absent else self._spot_check()
        listing = with_store_stamps(list_samples(self._pipeline), self._manifest)
        index, suspects = self._store.rows, np.arange(0)
        positions = np.asarray(index["position"])
        if not listing.has_digest(self._manifest.listing):
            keys = (it.cast("large_binary") for it in (index[KEY_COLUMN], listing.catalog.keys))
            positions = np.asarray(pc.index_in(*keys).fill_null(-1), np.int64)
            if change := self._compare_catalog(listing.catalog, positions):
                return change
            stamps = SampleStamps(self._pipeline, listing, self._manifest.offline_stages).values
            same = stamps[positions] == np.asarray(index[STAMP_COLUMN])
            same |= np.asarray(index["shard"]) < 0  # these are read from the source anyway
            if len(suspects := np.setdiff1d(np.arange(len(listing)), positions[same])):
                self._doubts.append(f"{format_count(len(suspects), 'sample')} may have changed")
        return None if self._inputs_absent else self._recompute(listing, positions, suspects)

    def _compare_catalog(self, catalog: SampleCatalog, positions: Positions) -> str | None:
        index, manifest = self._store.rows, self._manifest
        if self._pipeline.packing and (
            positions.min() < 0 or len(catalog) != manifest.source_samples
        ):
            return "documents have been added, removed or changed"
        if len(gone := np.flatnonzero(positions < 0)):
            return f"the source lacks {os.fsdecode(index[KEY_COLUMN][gone[0]].as_py())}"
        if len(catalog) != manifest.source_samples:
            return f"the source has {len(catalog):,} samples, and had {manifest.source_samples:,}"
        if list(catalog.classes) != manifest.classes:
            now = list(catalog.classes)
            return f"its classes are {manifest.classes!r:.200}, and the source's are {now!r:.200}"
        if catalog.labels is not None and "label" in index.column_names:
            labels = np.asarray(index["label"])
            for position in positions[catalog.labels[positions] != labels]:
                return f"{catalog.key(position)} has another label"
        if manifest.version > 1 and (positions != np.asarray(index["position"])).any():
            return "the source's samples are in another order"
        return None

    def _spot_check(self) -> str | None:
        """Recompute some samples of a large source without listing it, if its type allows that."""
        source, store, index = self._pipeline.source, self._store, self._store.index
        in_any_order = isinstance(source, Files | FileList | DatasetFiles | PythonSource)
        if self._pipeline.packing or not in_any_order:
            return None
        count = _LARGE_SOURCE_DOUBT_SAMPLES if self._all_in_doubt else SPOT_CHECK_SAMPLES
        rows = np.random.default_rng(0).choice(len(store), min(count, len(store)), replace=False)
        chosen, firsts = np.unique(index.positions[rows].astype(np.int64), return_index=True)
        rows = rows[firsts]
        keys = [os.fsdecode(store.keys[row].as_py()) for row in rows.tolist()]
        labels = None if index.labels is None else index.labels[rows]
        catalog = SampleCatalog.of(keys, labels, self._manifest.classes)
        if isinstance(source, PythonSource):
            if (now := len(source.items)) != (was := self._manifest.source_samples):
                return f"the source has {now:,} samples, and had {was:,}"
            listing = SourceListing(catalog, "", records=ItemIndexReader(chosen, source.fetch.code))
            listing = with_store_stamps(listing, self._manifest)
            if listing.stamps[0] != store.rows[STAMP_COLUMN][int(rows[0])].as_py():
                self._doubts.append("what the source holds has changed")
        elif isinstance(source, DatasetFiles):
            listing = list_dataset_files(source, chosen.tolist())
            if labels is not None and (labels != listing.catalog.labels).any():
                return "a sample has another label"
            listing = replace(listing, catalog=catalog)
        else:
            names = [source.samples[n][0] for n in chosen] if isinstance(source, FileList) else keys
            files = FileField(source.field, root := str(root_of(source.path)), string_array(names))
            listing = SourceListing(catalog, root, (files,))
        positions = np.searchsorted(chosen, index.positions).clip(max=len(chosen) - 1)
        positions = np.where(chosen[positions] == index.positions, positions, -1)
        return self._recompute(listing, positions, np.arange(0), whole=False)

    def _recompute(
        self, listing: SourceListing, positions: Positions, suspects: Positions, whole: bool = True
    ) -> str | None:
        """Recompute the samples in doubt and a few more. Only a whole listing can settle doubts."""
        recomputer = SampleRecomputer(self._pipeline, listing, self._store, positions)
        random = np.random.default_rng(0)
        groups = [random.permutation(suspects)]
        if self._all_in_doubt:
            go_first = np.isin(listing.catalog.ids, np.array(self._ids_in_doubt, np.uint64))
            groups += [np.flatnonzero(go_first), random.permutation(len(listing))]
        in_doubt = len(np.unique(np.concatenate(groups)))
        order = np.concatenate([*groups, recomputer.choose()])
        order = order[np.sort(np.unique(order, return_index=True)[1])]
        done, started, warm = 0, time.monotonic(), 0.0
        while done < len(order):
            chunk = order[done : done + min(done + 1, MAX_AT_ONCE)]
            most_pages = None if done < in_doubt else SPOT_CHECK_PAGES
            for position, error in recomputer.differing(chunk, most_pages).items():
                if error and position not in suspects:  # this machine may lack what the stage needs
                    self._doubts.append(f"{error.stage} fails here: {error.reason}")
                    return None
                return f"{listing.catalog.key(position)} now comes out otherwise"
            done, now = done + len(chunk), time.monotonic()
            warm = warm or now  # the first sample also pays for imports
            needed_s = (now - warm) / max(done - 1, 1) * in_doubt
            if now - started > _ROUTINE_S and (done >= in_doubt or needed_s > _DOUBT_S):
                break
        if whole and done >= in_doubt:
            self._doubts.clear()
        return None


def _compare_with_source(
    pipeline: Pipeline, store: Store, doubts: list[str], start_method: str | None
) -> _SourceFindings:
    manifest, found = store.manifest, None
    if manifest.inputs and not matches_checksum(table := store.path / manifest.inputs.name):
        raise StoreError(f"{table} is damaged. Restore it, or run `ppa verify --repair`.")
    # Listing a URL is slow and may cost money, so the one that was built is taken on trust.
    if _has_moved(pipeline, store) or not is_url(pipeline.source.path):
        compare = _SourceComparison(pipeline, store, doubts).findings
        try:
            with contextlib.suppress(InputError, ReadError):
                found = call_isolated(compare, pipeline, manifest, start_method, _WORKER_TIMEOUT_S)
        except WorkerDiedError:
            doubts = [*doubts, "the worker that ran your code has crashed"]
        except WorkerTimeoutError:
            doubts = [*doubts, f"your code gave no sample to compare in {_WORKER_TIMEOUT_S:g} s"]
    if not found and manifest.pipeline["source"].get("state") != getattr(
        pipeline.source, "state", None
    ):
        doubts = [*doubts, "the dataset holds other values than at the build"]
    return found or _SourceFindings(_change_without_source(pipeline, store), doubts)


def check_against_source(
    pipeline: Pipeline, store: Store, verify: bool = True, start_method: str | None = None
) -> None:
    """Raise `StoreError` if the store is stale, or is of another source.

    Without `verify`, a source at the path that was built is not looked at.
    """
    manifest, moved = store.manifest, _has_moved(pipeline, store)
    doubts = check_code(pipeline, manifest, store.path)
    if state := dataset_state_change(pipeline, manifest):
        doubts.insert(0, state)
    found = _SourceFindings(_class_list_change(pipeline, store), doubts)
    if not found.change and (verify or moved or state):
        found = _compare_with_source(pipeline, store, doubts, start_method)
    if state and found.doubts and manifest.version > 1:
        raise stale_store_error(store.path, state)
    if found.change:
        built = manifest.pipeline["source"].get("path", "")
        if built != pipeline.source.path:
            raise StoreError(
                f"{store.path} is the store of {built}, not of {pipeline.source.path}: "
                f"{found.change}. Name the right store, or build one for this source."
            )
        if state:
            raise stale_store_error(store.path, found.change)
        if moved or manifest.version > 1:
            usable = not moved and manifest.members == pipeline.source.members()
            remedy = ", or pass verify=False to use it as it is" if usable else ""
            raise StoreError(f"{store.path} is stale: {found.change}. Build it again{remedy}.")
        # The release that wrote format 1 listed and decoded some files otherwise.
        message = f"{store.path} differs from its source: {found.change}. Build it again."
        warnings.warn(message, stacklevel=4)
    elif found.doubts and verify:
        warnings.warn(
            f"{store.path} may differ from its source: {'; '.join(found.doubts)}, and not every "
            "sample could be compared. " + spell("`ppa build` brings it up to date."),
            stacklevel=4,
        )
