"""The scratch stores that trials read, and the folder that holds them until the profile ends."""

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
from ppa.storage.locations import Location, storage_path
from ppa.store.index import IN_SOURCE, read_index_batches, write_index
from ppa.store.manifest import Manifest, StoreFile
from ppa.store.store import Store


def _make_folder(parent: str) -> Location:
    (place := storage_path(parent)).refuse_if_read_only("--scratch")
    try:
        if not place.is_remote:  # only its owner may read a folder in a shared directory
            return Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
        prefix = place / f"{SCRATCH_PREFIX}{uuid.uuid4().hex[:8]}"
        (prefix / SCRATCH_MARKER).write_bytes(b"")
        return prefix
    except OSError as error:
        raise InputError(
            f"--scratch {parent} lies in no bucket. Make it, or name another."
            if place.is_remote
            else f"no scratch folder can be made in {parent}: {error.strerror}. "
            "Pass --scratch with a folder on the disk that the store would use."
        ) from None


@contextlib.contextmanager
def scratch_folder(parent: str) -> Iterator[Location]:
    """A new folder in `parent`, which is locked while it is in use and then removed."""
    folder = _make_folder(parent)
    try:
        with storage_path(folder / SCRATCH_MARKER).lock().held(wait=True):
            yield folder
    except OSError as error:
        raise Error(
            f"profiling failed on {error.filename or folder}: {os_error_text(error)}. "
            "If that disk is full, pass fewer --samples or another --scratch."
        ) from error
    finally:
        try:
            with contextlib.suppress(Error):  # a server that is down; `ppa clean` finds the rest
                storage_path(folder).remove_all()
        except KeyboardInterrupt:  # an impatient second Ctrl-C, after which no server is asked
            shutil.rmtree(str(folder), ignore_errors=True)
            raise


@dataclass(frozen=True)
class ScratchStore:
    """A store that was built from the profile's sample, with its size and what building it took."""

    path: Path
    rows: int
    bytes_total: int
    seconds: float
    cpu_s: float


def _cpu_s() -> float:
    """The CPU time of this process and of its workers that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def build_scratch_store(
    pipeline: Pipeline, sample: SourceListing, strategy: Strategy, path: Path, cores: int
) -> ScratchStore:
    path.mkdir()
    started, cpu_started = time.perf_counter(), _cpu_s()
    with machine.pin_to_cpus(cores if cores < machine.usable_cpus() else None):
        manifest = StoreWriter(pipeline, sample, strategy, path, cores).build()
    seconds, cpu_s = time.perf_counter() - started, _cpu_s() - cpu_started
    stored = sum(shard.bytes for shard in manifest.shards)
    return ScratchStore(path, manifest.samples, stored, seconds, cpu_s)


def has_paged_values(path: Path) -> bool:
    store = Store(path)
    return any(map(store.paged_fields, store.manifest.parts))


def replicate_store(original: Path, path: Location, copies: int) -> None:
    """Make a store of `copies` times the samples, every one of which is read from storage."""
    manifest, folder, shards = Manifest.read(original), storage_path(path), list[StoreFile]()
    shared = folder.is_remote or has_paged_values(original)
    folder.mkdir(exist_ok=True)
    for number, shard in enumerate(manifest.shards * copies):
        # With no page cache to tell copies apart, one upload serves for them all. Videos are
        # read past that cache, and copies of them would fill the disk.
        name = shard.name if shared else f"shard-{number:016x}.arrow"
        shards.append(StoreFile(name=name, bytes=shard.bytes))
        if (shared and number >= len(manifest.shards)) or (folder / name).exists():
            continue
        with (original / shard.name).open("rb") as source, folder.staging_file("copy") as staged:
            shutil.copyfileobj(source, staged, 2**20)  # `copyfile` may share the blocks on disk
            (folder / name).commit(staged)
    pieces = list(read_index_batches(original / manifest.index.name))

    def moved(piece: pa.RecordBatch, copy: int) -> dict[str, Any]:
        numbers = piece["shard"].to_numpy()
        shifted = np.where(numbers == IN_SOURCE, numbers, numbers + copy * len(manifest.shards))
        return dict(zip(piece.schema.names, piece.columns, strict=True)) | {"shard": shifted}

    repeated = (moved(piece, copy) for copy in range(copies) for piece in pieces)
    index = write_index(path, pieces[0].schema, repeated)
    # Shards are numbered across the parts, so it is enough that one part lists them all.
    parts = [
        p.model_copy(update={"shards": [] if n else shards}) for n, p in enumerate(manifest.parts)
    ]
    listed = StoreFile(name=index.name, bytes=index.stat().st_size)
    changes = {"parts": parts, "samples": copies * manifest.samples, "index": listed}
    manifest.model_copy(update=changes).write(path)
