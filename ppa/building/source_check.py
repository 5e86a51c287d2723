"""The check, when a store is opened, that it still is what its pipeline makes of the source.

A difference in the samples, their labels or a recomputed value refuses the store. What only may
have changed values, such as a file's time or a library's version, is a doubt: the samples in doubt
are recomputed, and a warning says if there was no time for all.
"""

import contextlib
import os
import time
import warnings
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building import input_table
from ppa.building.file_states import FOLDER, FileChange, compare_with_disk
from ppa.building.recompute import SPOT_CHECK_SAMPLES, SampleRecomputer, call_isolated
from ppa.building.shard_reuse import SampleStamps, with_store_stamps
from ppa.building.staleness import check_code, dataset_state_change
from ppa.engine.workers.process_pool import WorkerDiedError, WorkerTimeoutError
from ppa.errors import InputError, ReadError, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import FileList, Files, PythonSource
from ppa.sources.catalog import Positions, SampleCatalog, string_array
from ppa.sources.dispatch import list_source
from ppa.sources.listing import FileField, SourceListing
from ppa.sources.paths.held_out import is_only_purpose, purpose_of
from ppa.sources.paths.search import root_of
from ppa.sources.python import ItemIndexReader
from ppa.storage import durable
from ppa.storage.locations import is_url
from ppa.store.store import Store
from ppa.store.writer import KEY_COLUMN, STAMP_COLUMN
from ppa.units import format_count

_ROUTINE_S = 0.25
"""After so long, no further sample is recomputed and no further file is read."""
_DOUBT_S = 5.0
"""All samples in doubt are recomputed if that seems to take no longer."""
_WORKER_TIMEOUT_S = 20.0
"""For all that a worker does: starting, making a `python` source, and its slowest sample."""
_FEWEST_FILES, _MOST_FILES = 1_000, 20_000
"""How many of the files that the code opened are looked at."""
_MOST_AT_ONCE, _SPOT_SAMPLES = 64, 1_000


@dataclass
class _SourceFindings:
    change: str | None = None
    """Proof that the store is not the pipeline's."""
    doubts: list[str] = field(default_factory=list)
    """Reasons to think so, which recomputing has not settled."""


def _purpose(path: str) -> str | None:
    """`train`, `val` or `test`, if a path's name says so, or its folder's says nothing else."""
    folder, name = os.path.split(path.rstrip("/"))
    folder = os.path.basename(folder)
    return purpose_of(name) or (purpose_of(folder) if is_only_purpose(folder) else None)


def _class_list_change(pipeline: Pipeline, store: Store) -> str | None:
    """What shows without the source."""
    built, classes = store.manifest.pipeline["source"], store.manifest.classes
    wanted = list(getattr(pipeline.source, "classes", None) or ())
    if wanted and wanted != built.get("classes") and wanted != classes:
        return f"its classes are {classes!r:.200}, and the pipeline's are {wanted!r:.200}"
    return None


def _change_without_source(pipeline: Pipeline, store: Store) -> str | None:
    """What can be told of a source that is not at hand."""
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
    return any(built.get(name) != now.get(name) for name in ("path", "root", "classes"))


class _SourceComparison:
    """One store against the source that is at hand."""

    def __init__(self, pipeline: Pipeline, store: Store, doubts: list[str]) -> None:
        self._pipeline, self._store, self._manifest = pipeline, store, store.manifest
        self._moved, self._doubts = _has_moved(pipeline, store), list(doubts)
        self._all_in_doubt, self._openers = bool(doubts), list[int]()

    def findings(self) -> _SourceFindings | None:
        """If the source is not at hand, this gives None, or raises `InputError` or `ReadError`."""
        found = self._compare()
        if found and found.change and self._doubts:
            return _SourceFindings(f"{found.change} ({'; '.join(self._doubts)})")
        return found

    def _compare(self) -> _SourceFindings | None:
        table = input_table.recorded_inputs(self._store.path, self._manifest, self._pipeline)
        change, absent = self._compare_inputs(table)
        if change:
            return _SourceFindings(change)
        if path := input_table.newly_held_file(table, self._pipeline, self._manifest):
            self._doubts.append(f"your code now holds {path} open")
            self._all_in_doubt = True
        large = self._manifest.source_samples > input_table.LARGE_SOURCE_SAMPLES
        if large and not self._moved and input_table.landmarks_unchanged(table):
            return None if absent else self._spot_check()
        return self._full_check(list_source(self._pipeline), absent)

    def _compare_inputs(self, table: pa.Table) -> tuple[str | None, bool]:
        """A change among the files that were opened, and whether most of them are absent."""
        order = np.random.default_rng(0).permutation(len(table))[:_MOST_FILES]
        deadline, files, missing, unsure = time.monotonic() + _ROUTINE_S, 0, [], []
        for number, recorded in enumerate(input_table.iter_inputs(table.take(order))):
            if number > _FEWEST_FILES and time.monotonic() > deadline:
                break
            verdict, state = compare_with_disk(recorded.state, by_contents=False)
            files += recorded.state.exists
            if verdict is FileChange.CHANGED and state.size != FOLDER:
                return f"{state.path}, which your code opens, has changed", False
            if verdict is FileChange.MISSING:
                missing.append(recorded)
            elif verdict is not FileChange.SAME:
                unsure.append(recorded)
        absent = 2 * len(missing) > files
        doubted, deadline = [] if absent else missing, time.monotonic() + _DOUBT_S
        for recorded in unsure:
            in_time = time.monotonic() < deadline
            verdict, state = compare_with_disk(recorded.state, by_contents=in_time)
            if verdict is FileChange.CHANGED and state.size != FOLDER:
                return f"{state.path}, which your code opens, has changed", False
            if verdict is not FileChange.SAME:
                doubted.append(recorded)
        if doubted:
            self._doubts.append(f"{doubted[0].state.path}, which your code opens, is not as it was")
            self._all_in_doubt, self._openers = True, [it.sample for it in doubted]
        return None, absent

    def _full_check(self, listing: SourceListing, inputs_absent: bool) -> _SourceFindings | None:
        listing, index = with_store_stamps(listing, self._manifest), self._store.rows
        suspects, places = np.arange(0), np.asarray(index["position"])
        if not listing.has_digest(self._manifest.listing):
            keys = (it.cast("large_binary") for it in (index[KEY_COLUMN], listing.catalog.keys))
            places = np.asarray(pc.index_in(*keys).fill_null(-1), np.int64)
            if change := self._compare_catalog(listing.catalog, places):
                return _SourceFindings(change)
            stamps = SampleStamps.of(self._pipeline, listing, self._manifest.offline_stages).words
            same = (stamps[places] == np.asarray(index[STAMP_COLUMN])) | (
                np.asarray(index["shard"]) < 0
            )
            if len(suspects := np.setdiff1d(np.arange(len(listing)), places[same])):
                self._doubts.append(f"{format_count(len(suspects), 'sample')} may have changed")
        return None if inputs_absent else self._recompute(listing, places, suspects)

    def _compare_catalog(self, catalog: SampleCatalog, places: Positions) -> str | None:
        index, manifest = self._store.rows, self._manifest
        if len(gone := np.flatnonzero(places < 0)):
            return f"the source lacks {os.fsdecode(index[KEY_COLUMN][gone[0]].as_py())}"
        if len(catalog) != manifest.source_samples:
            return f"the source has {len(catalog):,} samples, and had {manifest.source_samples:,}"
        if list(catalog.classes) != manifest.classes:
            now = list(catalog.classes)
            return f"its classes are {manifest.classes!r:.200}, and the source's are {now!r:.200}"
        if catalog.labels is not None and "label" in index.column_names:
            labels = np.asarray(index["label"])
            for place in places[catalog.labels[places] != labels]:
                return f"{catalog.key(place)} has another label"
        if manifest.version > 1 and (places != np.asarray(index["position"])).any():
            return "the source's samples are in another order"
        return None

    def _spot_check(self) -> _SourceFindings:
        """Of a large source whose landmarks stand, list only some samples, if its type allows."""
        source, index = self._pipeline.source, self._store.index
        if not isinstance(source, Files | FileList | PythonSource):
            return _SourceFindings(doubts=self._doubts)
        count = min(_SPOT_SAMPLES if self._all_in_doubt else SPOT_CHECK_SAMPLES, len(self._store))
        rows = np.random.default_rng(0).choice(len(self._store), count, replace=False)
        positions, firsts = np.unique(index.positions[rows].astype(np.int64), return_index=True)
        rows = rows[firsts]
        keys = [os.fsdecode(self._store.keys[row].as_py()) for row in rows.tolist()]
        labels = None if index.labels is None else index.labels[rows]
        catalog = SampleCatalog.of(keys, labels, self._manifest.classes)
        if isinstance(source, PythonSource):
            if (now := len(source.items)) != (was := self._manifest.source_samples):
                return _SourceFindings(f"the source has {now:,} samples, and had {was:,}")
            listing = SourceListing(
                catalog, "", records=ItemIndexReader(positions, source.fetch.code)
            )
            listing = with_store_stamps(listing, self._manifest)
            if listing.stamps[0] != self._store.rows[STAMP_COLUMN][int(rows[0])].as_py():
                self._doubts.append("what the source holds has changed")
        else:
            names = (
                [source.samples[n][0] for n in positions] if isinstance(source, FileList) else keys
            )
            root = str(root_of(source.path))
            listing = SourceListing(
                catalog, root, (FileField(source.field, root, string_array(names)),)
            )
        places = np.searchsorted(positions, index.positions).clip(max=len(positions) - 1)
        places = np.where(positions[places] == index.positions, places, -1)
        found = self._recompute(listing, places, np.arange(0))
        return found if found.change or found.doubts else _SourceFindings(doubts=self._doubts)

    def _recompute(
        self, listing: SourceListing, places: Positions, suspects: Positions
    ) -> _SourceFindings:
        store, random = self._store, np.random.default_rng(0)
        recomputer = SampleRecomputer(
            self._pipeline, listing, store.path, self._manifest, store.rows, places
        )
        groups = [random.permutation(suspects)]
        if self._all_in_doubt:
            openers = np.isin(listing.catalog.ids, np.array(self._openers, np.uint64))
            groups += [np.flatnonzero(openers), random.permutation(len(listing))]
        in_doubt = len(np.unique(np.concatenate(groups)))
        order = np.concatenate([*groups, recomputer.chosen()])
        order = order[np.sort(np.unique(order, return_index=True)[1])]
        done, started, warm = 0, time.monotonic(), 0.0
        while done < len(order):
            some = order[done : done + min(done + 1, _MOST_AT_ONCE)]
            for place, error in recomputer.differing(some).items():
                if error and place not in suspects:  # this machine may lack what the stage needs
                    failure = f"{error.stage} fails here: {error.reason}"
                    return _SourceFindings(doubts=[*self._doubts, failure])
                return _SourceFindings(f"{listing.catalog.key(place)} now comes out otherwise")
            done, now = done + len(some), time.monotonic()
            warm = warm or now  # the first sample also pays for imports
            needed_s = (now - warm) / max(done - 1, 1) * in_doubt
            if now - started > _ROUTINE_S and (done >= in_doubt or needed_s > _DOUBT_S):
                break
        return _SourceFindings(doubts=self._doubts if done < in_doubt else [])


def _compare_with_source(
    pipeline: Pipeline, store: Store, doubts: list[str], start_method: str | None
) -> _SourceFindings:
    moved, found = _has_moved(pipeline, store), None
    # Listing a URL is slow and may cost money, so the one that was built is taken on trust.
    if moved or not is_url(pipeline.source.path):
        look = _SourceComparison(pipeline, store, doubts).findings
        try:
            with contextlib.suppress(InputError, ReadError):
                found = call_isolated(
                    look, pipeline, store.manifest, start_method, _WORKER_TIMEOUT_S
                )
        except WorkerDiedError:
            doubts = [*doubts, "the worker that ran your code has crashed"]
        except WorkerTimeoutError:
            doubts = [*doubts, f"your code gave no sample to compare in {_WORKER_TIMEOUT_S:g} s"]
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
        if manifest.inputs and not durable.matches_checksum(
            table := store.path / manifest.inputs.name
        ):
            raise StoreError(f"{table} is damaged. Restore it, or run `ppa verify --repair`.")
        found = _compare_with_source(pipeline, store, doubts, start_method)
    if state and found.doubts and manifest.version > 1:
        raise StoreError(f"{store.path} is stale: {state}. Undo that, or build with --overwrite.")
    if found.change:
        built = manifest.pipeline["source"].get("path", "")
        if built != pipeline.source.path:
            raise StoreError(
                f"{store.path} is the store of {built}, not of {pipeline.source.path}: "
                f"{found.change}. Name the right store, or build one for this source."
            )
        if state:
            raise StoreError(
                f"{store.path} is stale: {found.change}. Undo that, or build with --overwrite."
            )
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
            "sample could be compared. `ppa build` brings it up to date.",
            stacklevel=4,
        )
