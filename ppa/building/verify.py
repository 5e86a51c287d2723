"""`ppa verify`: checking a store against its checksums, source and stages, and repairing it."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from ppa import machine
from ppa.building import input_table, staleness
from ppa.building.dropped_samples import DroppedSamples
from ppa.building.recompute import MAX_AT_ONCE, SampleRecomputer, call_isolated
from ppa.building.shard_reuse import SampleStamps, with_store_stamps
from ppa.building.source_check import check_against_source
from ppa.building.store_folder import ExistingStore
from ppa.building.streams import stream_change
from ppa.building.update import BuildOptions, StoreUpdate
from ppa.engine.document_groups import list_samples
from ppa.errors import InputError, ReadError, SpecError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import PythonSource
from ppa.printable import Printable
from ppa.progress import Progress
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, storage_path
from ppa.storage.read_pool import threaded_map
from ppa.store.manifest import Manifest
from ppa.store.store import Store, file_fault
from ppa.store.writer import KEY_COLUMN
from ppa.units import format_count


@dataclass
class Verification(Printable):
    """What `ppa.verify` found wrong with a store, and what it repaired. `ok` sums it up."""

    path: str
    files: int
    damaged: dict[str, str]
    """Each damaged file's fault."""
    source: str | None = None
    """How the source has changed since the build, or a file or library that a stage uses."""
    source_checked: bool = False
    recomputed: int = 0
    differing: list[str] = field(default_factory=list)
    """The recomputed samples that are not what is stored."""
    rebuilt: int | None = None
    """For how many source samples a repair ran the stages."""

    @property
    def ok(self) -> bool:
        repaired = self.rebuilt is not None
        return not self.differing and (repaired or not (self.damaged or self.source))


def _recorded_pipeline(manifest: Manifest, folder: Location) -> Pipeline | None:
    """The manifest's own pipeline. A store never runs code, and never leads to another server."""
    with contextlib.suppress(SpecError):
        pipeline = Pipeline(**manifest.pipeline)
        servers = {storage_path(str(it)).server for it in pipeline.source.options().values()}
        elsewhere = servers - {"", storage_path(folder).server}
        return None if pipeline.runs_users_code() or manifest.members or elsewhere else pipeline
    return None


def verify(
    folder: Location, given: Pipeline | None, samples: int, repair: bool, progress: Progress
) -> Verification:
    """Check the store in `folder`, against the `given` pipeline or else the one that it records."""
    manifest, state_change, moved_on = Manifest.read(folder), None, None
    pipeline, listing = given or _recorded_pipeline(manifest, folder), None
    pipeline = pipeline and staleness.with_store_rewrites(pipeline, manifest, folder)
    if given and pipeline:
        staleness.check_code(pipeline, manifest, folder)
        if state_change := staleness.dataset_state_change(pipeline, manifest):
            check_against_source(pipeline, Store(folder))  # the digest would differ in any case
        if isinstance(pipeline.source, PythonSource):  # what it is made from may have changed
            pipeline.source.forget("items", "fetch")
    elif repair and not pipeline:
        raise InputError(
            f"{folder} was built with your own code, or from another server. Pass --spec to "
            "repair it."
        )
    if repair and manifest.stream is not None:
        raise InputError(f"{folder} was read in one pass. To repair it, build with --overwrite.")
    try:
        if pipeline and manifest.stream is not None:
            moved_on = stream_change(pipeline, folder, manifest) or ""
        elif pipeline:
            listing = list_samples(pipeline)
    except (InputError, ReadError):  # a store may be used without its source
        if given or repair:
            raise

    damaged = _damaged_files(folder, manifest, progress)
    store = ExistingStore(folder, manifest, damaged)
    found = Verification(str(folder), len(manifest.files), damaged)
    found.source_checked = moved_on is not None
    changes = [moved_on, staleness.library_changes(manifest)]
    if not store.is_damaged(manifest.inputs):
        progress.begin("Checking the files that your code opens")
        inputs = input_table.InputChanges(table := input_table.of_store(folder, manifest, given))
        if given or len(inputs.missing) < inputs.files:  # a store may be used without them
            changes.append(str(inputs))
        if given and pipeline:
            changes.append(input_table.held_file_change(table, pipeline, manifest))
    if pipeline and listing:
        found.source_checked, listing = True, with_store_stamps(listing, manifest)
        if not (state_change or listing.has_digest(manifest.listing)):
            changes.insert(0, _describe_source_changes(store, pipeline, listing))
    found.source = "; ".join(filter(None, changes)) or None
    if not (pipeline and listing):
        return found
    if repair and (damaged or found.source):
        found.rebuilt = _repair(store, pipeline, listing, progress)
        store = ExistingStore(folder, Manifest.read(folder))
    if given and found.ok:
        progress.begin("Recomputing some samples")
        recompute = functools.partial(_recompute, store, pipeline, listing, samples)
        found.recomputed, found.differing = call_isolated(recompute, pipeline, store.manifest)
    return found


def _repair(
    store: ExistingStore, pipeline: Pipeline, listing: SourceListing, progress: Progress
) -> int:
    """Rebuild what is damaged or changed, unless the store is the only copy of some sample."""
    keys, rejects = store.source_keys(), len(store.manifest.rejects)
    lost = keys is not None and DroppedSamples.not_in(listing, keys).count
    may_regroup = keys is not None and pipeline.packing
    if lost or (len(listing) < store.manifest.source_samples and not may_regroup):
        raise InputError(
            f"the source lacks samples that {store.path} holds, and a repair would drop them. "
            "Restore them, or if they are meant to go, delete the damaged shards and run `ppa "
            "build --allow-drop`."
        )
    options = BuildOptions(machine.usable_cpus(), rejects > 0, rejects, allow_frozen=True)
    strategy = store.manifest.chosen_strategy()
    update = StoreUpdate(pipeline, listing, store.path, strategy, options, progress)
    return update.run(store.damaged)


def _damaged_files(folder: Location, manifest: Manifest, progress: Progress) -> dict[str, str]:
    progress.begin("Checking checksums", sum(file.bytes for file in manifest.files))
    damaged, check = dict[str, str](), functools.partial(file_fault, folder, thorough=True)
    faults = threaded_map(check, manifest.files, max(4, machine.usable_cpus()))
    for file, fault in zip(manifest.files, faults, strict=True):
        progress.advance(file.bytes)
        if fault:
            damaged[file.name] = fault
    return damaged


def _describe_source_changes(
    store: ExistingStore, pipeline: Pipeline, listing: SourceListing
) -> str:
    if store.is_damaged(store.manifest.index):
        return "it has changed"
    if pipeline.packing:
        return "documents have been added, removed or changed"
    positions = SampleStamps(pipeline, listing, store.manifest.offline_stages).positions(store.rows)
    stale = pc.unique(store.rows[KEY_COLUMN].filter(positions < 0)).cast("large_binary")
    listed = np.asarray(pc.is_in(stale, listing.catalog.keys.cast("large_binary")))
    said = [
        f"{format_count(len(keys), 'sample')} {what}, such as {os.fsdecode(keys[0].as_py())}"
        for what, keys in (("changed", stale.filter(listed)), ("removed", stale.filter(~listed)))
        if len(keys)
    ]
    if (added := len(listing) - store.manifest.source_samples + int((~listed).sum())) > 0:
        said.append(f"{format_count(added, 'sample')} added")
    return "; ".join(said) or "its order, its labels or a sample that is not stored has changed"


def _recompute(
    store: ExistingStore, pipeline: Pipeline, listing: SourceListing, samples: int
) -> tuple[int, list[str]]:
    """How many samples were recomputed, and the keys of those that differ."""
    recomputer = SampleRecomputer(pipeline, listing, store, np.asarray(store.rows["position"]))
    chosen = recomputer.choose(samples)
    chunks = np.split(chosen, range(MAX_AT_ONCE, len(chosen), MAX_AT_ONCE))
    differing = (position for chunk in chunks for position in recomputer.differing(chunk))
    return len(chosen), list(map(listing.catalog.key, differing))
