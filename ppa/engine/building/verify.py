"""Checking a store against its checksums, its source and its stages, and mending it."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from ppa import machine
from ppa.engine.building.losses import Loss, stored_keys
from ppa.engine.building.offline import Offline
from ppa.engine.building.publish import Publication
from ppa.engine.building.reuse import Stamps
from ppa.engine.inspection import inspect
from ppa.engine.staleness import as_stored, refuse_if_stale
from ppa.engine.supply import Supply
from ppa.errors import InputError, ReadError, SpecError
from ppa.progress import Progress
from ppa.remote.url import Location, Url, is_url
from ppa.shards.manifest import Manifest
from ppa.shards.rows import mapped
from ppa.shards.store import fault_of
from ppa.shards.writer import KEY, STAMP
from ppa.sources.kinds import list_source
from ppa.sources.listing import Listing
from ppa.spec.pipeline import Pipeline
from ppa.spec.splits import splits_of
from ppa.units import count_of


@dataclass
class Verification:
    path: str
    files: int
    damaged: dict[str, str]
    """Each damaged file's fault."""
    source: str | None = None
    """How the source has changed since the build."""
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


def _recorded(manifest: Manifest, folder: Location) -> Pipeline | None:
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
    pipeline, listing = given or _recorded(manifest, folder), None
    pipeline = pipeline and as_stored(pipeline, manifest, folder)
    if given and pipeline:
        refuse_if_stale(pipeline, manifest, folder)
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

    found = Verification(str(folder), len(manifest.files), _damaged(folder, manifest, progress))
    if not (pipeline and listing):
        return found
    found.source_checked = True
    if listing.digest() != manifest.listing:
        indexed = manifest.index.name not in found.damaged
        found.source = (
            _changes(folder, manifest, pipeline, listing) if indexed else "it has changed"
        )
    if repair and (found.damaged or found.source):
        _refuse_losses(folder, manifest, listing, manifest.index.name not in found.damaged)
        found.rebuilt = Publication(
            pipeline, listing, folder, manifest.chosen_strategy(), machine.usable_cpus(), progress,
            len(manifest.rejects) or None, allow_frozen=True, damaged=found.damaged,
        ).publish()  # fmt: skip
        manifest = Manifest.read(folder)
    if given and found.ok:
        progress.begin("Recomputing some samples")
        _recompute(folder, manifest, pipeline, listing, samples, found)
    return found


def _refuse_losses(folder: Location, manifest: Manifest, listing: Listing, indexed: bool) -> None:
    """The store may be the only copy of a sample that the source has lost."""
    lost = len(listing) < manifest.source_samples
    if indexed and not lost:
        lost = Loss.between(stored_keys(folder, manifest), listing.catalog.keys).count > 0
    if lost:
        raise InputError(
            f"the source lacks samples that {folder} holds, and a repair would drop them. Restore "
            "them, or if they are meant to go, delete the damaged shards and run `ppa build "
            "--allow-drop`."
        )


def _damaged(folder: Location, manifest: Manifest, progress: Progress) -> dict[str, str]:
    progress.begin("Checking checksums", sum(file.bytes for file in manifest.files))
    damaged, pool = dict[str, str](), ThreadPoolExecutor(max(4, machine.usable_cpus()))
    try:
        faults = pool.map(lambda file: fault_of(folder, file, thorough=True), manifest.files)
        for file, fault in zip(manifest.files, faults, strict=True):
            progress.advance(file.bytes)
            damaged |= {file.name: fault} if fault else {}
    finally:
        pool.shutdown(cancel_futures=True)
    return damaged


def _changes(folder: Location, manifest: Manifest, pipeline: Pipeline, listing: Listing) -> str:
    index, _ = mapped(folder / manifest.index.name)
    stamps = Stamps.of(pipeline, listing, max(len(part.recipe) - 1 for part in manifest.parts))
    stale = pc.unique(index[KEY].filter(stamps.positions(index[STAMP]) < 0))
    listed = np.asarray(
        pc.is_in(stale.cast("large_binary"), listing.catalog.keys.cast("large_binary"))
    )
    said = [
        f"{count_of(len(keys), 'sample')} {what}, such as {os.fsdecode(keys[0].as_py())}"
        for what, keys in (("changed", stale.filter(listed)), ("removed", stale.filter(~listed)))
        if len(keys)
    ]
    if (added := len(listing) - manifest.source_samples + int((~listed).sum())) > 0:
        said.append(f"{count_of(added, 'sample')} added")
    return "; ".join(said) or "its order, its labels or a sample that is not stored has changed"


def _recompute(
    folder: Location, manifest: Manifest, pipeline: Pipeline, listing: Listing, samples: int,
    found: Verification,
) -> None:  # fmt: skip
    supply, index = Supply.from_source(pipeline, listing), mapped(folder / manifest.index.name)[0]
    pipeline = inspect(pipeline, supply, reruns=False)
    for number, part in enumerate(manifest.parts):
        if not part.shards:
            continue
        rows = index.filter(pc.equal(index["part"], number))
        stored = np.unique(rows["position"])
        chosen = np.random.default_rng(0).choice(stored, min(samples, len(stored)), replace=False)
        split = splits_of(pipeline)[len(part.recipe)]  # by place, since a stage may be renamed
        offline = Offline(pipeline, supply, split, part.codec, workers=1)
        for position, done in zip(chosen, offline.one_by_one(chosen), strict=True):
            own = rows.filter(pc.equal(rows["position"], position))
            names = [
                f"{name}.{it}" for name in part.fields for it in ("checksum", "dtype", "shape")
            ]
            made = done.batch.to_pydict() if done.batch is not None else {}
            found.recomputed += 1
            if any(made.get(name) != own[name].to_pylist() for name in names):
                found.differing.append(listing.catalog.key(position))
