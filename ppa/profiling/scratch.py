"""The stores that trials read, and the folder that holds them until the profile ends."""

import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppa import machine
from ppa.building.clean import SCRATCH_MARKER, SCRATCH_PREFIX
from ppa.building.store_writer import StoreWriter
from ppa.errors import Error, InputError, os_error_text
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import Strategy
from ppa.sources.listing import SourceListing
from ppa.storage import durable
from ppa.storage.lease import ObjectLease
from ppa.storage.locations import Location, Url
from ppa.storage.locks import file_lock
from ppa.store.index import IN_SOURCE, read_index_batches, write_index
from ppa.store.manifest import Manifest, StoreFile


@contextlib.contextmanager
def scratch_folder(parent: str) -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    except OSError as error:
        raise InputError(
            f"no scratch folder can be made in {parent}: {error.strerror}. "
            "Pass --scratch with a folder on the disk that the store would use."
        ) from None
    try:
        with file_lock(folder / SCRATCH_MARKER, wait=True):
            yield folder
    except OSError as error:
        reason = os_error_text(error)
        raise Error(
            f"profiling failed on {error.filename or folder}: {reason}. If that disk is full, "
            "pass fewer --samples or another --scratch."
        ) from error
    finally:
        try:
            shutil.rmtree(folder)
        except KeyboardInterrupt:  # an impatient second Ctrl-C
            shutil.rmtree(folder, ignore_errors=True)
            raise


@contextlib.contextmanager
def scratch_prefix(parent: Url) -> Iterator[Url]:
    parent.refuse_if_read_only("--scratch")
    prefix = parent / f"{SCRATCH_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        (prefix / SCRATCH_MARKER).write_bytes(b"")
    except OSError:
        raise InputError(
            f"--scratch {parent} lies in no bucket. Make it, or name another."
        ) from None
    try:
        with ObjectLease(prefix).held(wait=True):
            yield prefix
    finally:
        with contextlib.suppress(Error):  # then `ppa clean` finds it
            prefix.remove_all()


@dataclass(frozen=True)
class ScratchStore:
    path: Path
    rows: int
    bytes_total: int
    seconds: float
    cpu_s: float


def _cpu_s() -> float:
    """With that of the workers that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def build_scratch_store(
    pipeline: Pipeline, sample: SourceListing, strategy: Strategy, path: Path, cores: int
) -> ScratchStore:
    path.mkdir()
    started, cpu_started = time.perf_counter(), _cpu_s()
    with machine.pin_to_cpus(cores if cores < machine.usable_cpus() else None):
        manifest = StoreWriter(pipeline, sample, strategy, path, cores).build()
    stored = sum(shard.bytes for shard in manifest.shards)
    return ScratchStore(
        path, manifest.samples, stored, time.perf_counter() - started, _cpu_s() - cpu_started
    )


def _copy_shards(original: Path, path: Path, wanted: list[StoreFile]) -> list[StoreFile]:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    shards: list[StoreFile] = []
    for shard in wanted:
        shards.append(StoreFile(name=f"shard-{len(shards):016x}.arrow", bytes=shard.bytes))
        # Not `copyfile`, which may share the blocks on disk instead of copying them.
        with (
            (original / shard.name).open("rb") as source,
            (path / shards[-1].name).open("wb") as target,
        ):
            shutil.copyfileobj(source, target, 2**20)
    for shard in shards:
        durable.fsync_path(path / shard.name)
    return shards


def _upload_shards(original: Path, path: Url, wanted: list[StoreFile]) -> list[StoreFile]:
    """Each only once, since no cache on this machine would tell the copies apart."""
    for name in {shard.name for shard in wanted} - path.find().keys():
        with (original / name).open("rb") as file:
            (path / name).upload(file)
    return wanted


def replicate_store(original: Path, path: Location, copies: int) -> None:
    """Make a store of `copies` times the samples, every one of which is read from storage."""
    manifest = Manifest.read(original)
    if isinstance(path, Url):
        shards = _upload_shards(original, path, manifest.shards * copies)
    else:
        shards = _copy_shards(original, path, manifest.shards * copies)
    pieces = list(read_index_batches(original / manifest.index.name))

    def moved(piece: pa.RecordBatch, copy: int) -> dict[str, Any]:
        numbers = piece["shard"].to_numpy()
        shifted = np.where(numbers == IN_SOURCE, numbers, numbers + copy * len(manifest.shards))
        return dict(zip(piece.schema.names, piece.columns, strict=True)) | {"shard": shifted}

    index = write_index(
        path, pieces[0].schema, (moved(p, n) for n in range(copies) for p in pieces)
    )
    # Shards are numbered across the parts, so it is enough that one part lists them all.
    parts = [
        p.model_copy(update={"shards": [] if n else shards}) for n, p in enumerate(manifest.parts)
    ]
    listed = StoreFile(name=index.name, bytes=index.stat().st_size)
    changes = {"parts": parts, "samples": copies * manifest.samples, "index": listed}
    manifest.model_copy(update=changes).write(path)
