"""Checking a store against its checksums, its source and its stages, and mending it."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from ppa import machine
from ppa.building.dropped_samples import DroppedSamples, stored_keys
from ppa.building.input_table import InputChanges, newly_held_file, recorded_inputs
from ppa.building.recompute import SampleRecomputer, call_isolated
from ppa.building.shard_reuse import SampleStamps, with_store_stamps
from ppa.building.source_check import check_against_source
from ppa.building.staleness import (
    check_code,
    dataset_state_change,
    library_changes,
    with_store_rewrites,
)
from ppa.building.update import StoreUpdate
from ppa.errors import InputError, ReadError, SpecError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import PythonSource
from ppa.progress import Progress
from ppa.sources.dispatch import list_source
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, Url, is_url
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file
from ppa.store.store import Store, file_fault
from ppa.store.writer import KEY_COLUMN, STAMP_COLUMN
from ppa.units import format_count

_AT_ONCE = 64


@dataclass
class Verification:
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
        mended = self.rebuilt is not None
        return not self.differing and (mended or not (self.damaged or self.source))


def _recorded_pipeline(manifest: Manifest, folder: Location) -> Pipeline | None:
    """The manifest's own pipeline. A store never runs code, and never leads to another server."""
    with contextlib.suppress(SpecError):
        pipeline = Pipeline(**manifest.pipeline)
        own = {folder.server} if isinstance(folder, Url) else set()
        servers = {Url(it).server for it in pipeline.source.options().values() if is_url(it)}
        return None if pipeline.runs_users_code() or manifest.members or servers - own else pipeline
    return None


def verify(
    folder: Location, given: Pipeline | None, samples: int, repair: bool, progress: Progress
) -> Verification:
    manifest = Manifest.read(folder)
    pipeline, listing = given or _recorded_pipeline(manifest, folder), None
    pipeline = pipeline and with_store_rewrites(pipeline, manifest, folder)
    compared = False
    if given and pipeline:
        check_code(pipeline, manifest, folder)
        if compared := bool(
            dataset_state_change(pipeline, manifest)
        ):  # which the listing would show too
            check_against_source(pipeline, Store(folder))
        if isinstance(pipeline.source, PythonSource):  # what it is made from may have changed
            pipeline.source.forget("items", "fetch")
    elif repair and not pipeline:
        raise InputError(
            f"{folder} was built with your own code, or from another server. Pass --spec to "
            "repair it."
        )
    if pipeline and (given or repair):
        listing = list_source(pipeline)
    elif pipeline:
        with contextlib.suppress(InputError, ReadError):  # a store may be used without its source
            listing = list_source(pipeline)

    found = Verification(
        str(folder), len(manifest.files), _damaged_files(folder, manifest, progress)
    )
    changes = [library_changes(manifest)]
    if not (manifest.inputs and manifest.inputs.name in found.damaged):
        progress.begin("Checking the files that your code opens")
        opened = InputChanges.of(table := recorded_inputs(folder, manifest, given))
        if given or len(opened.missing) < opened.files:  # a store may be used without them
            changes.append(str(opened))
        if given and pipeline and (path := newly_held_file(table, pipeline, manifest)):
            changes.append(f"your code now holds {path} open")
    if pipeline and listing:
        found.source_checked, listing = True, with_store_stamps(listing, manifest)
        if not (compared or listing.has_digest(manifest.listing)):
            indexed = manifest.index.name not in found.damaged
            said = (
                _describe_source_changes(folder, manifest, pipeline, listing)
                if indexed
                else "it has changed"
            )
            changes.insert(0, said)
    found.source = "; ".join(filter(None, changes)) or None
    if not (pipeline and listing):
        return found
    if repair and (found.damaged or found.source):
        _refuse_losses(folder, manifest, listing, manifest.index.name not in found.damaged)
        found.rebuilt = StoreUpdate(
            pipeline, listing, folder, manifest.chosen_strategy(), machine.usable_cpus(), progress,
            len(manifest.rejects) or None, allow_frozen=True, damaged=found.damaged,
        ).publish()  # fmt: skip
        manifest = Manifest.read(folder)
    if given and found.ok:
        progress.begin("Recomputing some samples")
        recompute = functools.partial(_recompute, folder, manifest, pipeline, listing, samples)
        found.recomputed, found.differing = call_isolated(recompute, pipeline, manifest)
    return found


def _refuse_losses(
    folder: Location, manifest: Manifest, listing: SourceListing, indexed: bool
) -> None:
    """The store may be the only copy of a sample that the source has lost."""
    lost = len(listing) < manifest.source_samples
    if indexed and not lost:
        lost = DroppedSamples.between(stored_keys(folder, manifest), listing.catalog.keys).count > 0
    if lost:
        raise InputError(
            f"the source lacks samples that {folder} holds, and a repair would drop them. Restore "
            "them, or if they are meant to go, delete the damaged shards and run `ppa build "
            "--allow-drop`."
        )


def _damaged_files(folder: Location, manifest: Manifest, progress: Progress) -> dict[str, str]:
    progress.begin("Checking checksums", sum(file.bytes for file in manifest.files))
    damaged, pool = dict[str, str](), ThreadPoolExecutor(max(4, machine.usable_cpus()))
    try:
        faults = pool.map(lambda file: file_fault(folder, file, thorough=True), manifest.files)
        for file, fault in zip(manifest.files, faults, strict=True):
            progress.advance(file.bytes)
            damaged |= {file.name: fault} if fault else {}
    finally:
        pool.shutdown(cancel_futures=True)
    return damaged


def _describe_source_changes(
    folder: Location, manifest: Manifest, pipeline: Pipeline, listing: SourceListing
) -> str:
    index, _ = map_arrow_file(folder / manifest.index.name)
    stamps = SampleStamps.of(pipeline, listing, manifest.offline_stages)
    stale = pc.unique(index[KEY_COLUMN].filter(stamps.positions(index[STAMP_COLUMN]) < 0))
    listed = np.asarray(
        pc.is_in(stale.cast("large_binary"), listing.catalog.keys.cast("large_binary"))
    )
    said = [
        f"{format_count(len(keys), 'sample')} {what}, such as {os.fsdecode(keys[0].as_py())}"
        for what, keys in (("changed", stale.filter(listed)), ("removed", stale.filter(~listed)))
        if len(keys)
    ]
    if (added := len(listing) - manifest.source_samples + int((~listed).sum())) > 0:
        said.append(f"{format_count(added, 'sample')} added")
    return "; ".join(said) or "its order, its labels or a sample that is not stored has changed"


def _recompute(
    folder: Location, manifest: Manifest, pipeline: Pipeline, listing: SourceListing, samples: int
) -> tuple[int, list[str]]:
    """How many samples were recomputed, and the keys of those that differ."""
    index = map_arrow_file(folder / manifest.index.name)[0]
    places = np.asarray(index["position"])
    recomputer = SampleRecomputer(pipeline, listing, folder, manifest, index, places)
    chosen = recomputer.chosen(samples)
    pieces = np.split(chosen, range(_AT_ONCE, len(chosen), _AT_ONCE))
    differing = (place for piece in pieces for place in recomputer.differing(piece))
    return len(chosen), list(map(listing.catalog.key, differing))
