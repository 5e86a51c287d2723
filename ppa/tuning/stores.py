"""The stores in the folder of `tune`: which are in use, how much room is left, and building one."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ppa.building import input_table, store_folder
from ppa.building.clean import SCRATCH_PREFIX, clean
from ppa.building.store_folder import ExistingStore
from ppa.building.update import BuildOptions
from ppa.errors import Error, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import Strategy
from ppa.progress import Progress
from ppa.sources.catalog import iter_strings
from ppa.sources.listing import SourceListing
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage.local import LocalPath
from ppa.store.manifest import MANIFEST_NAME, Manifest
from ppa.tuning.decisions import RESULTS_FILE

_READERS_FILE = ".ppa-readers"
"""It marks a store as made by `tune`. Whoever loads from that holds a shared lock on it."""
_MARKERS = (STORE_MARKER, _READERS_FILE)
_DISK_SHARE = 0.8
"""A store takes at most this share of the free space, which leaves room for checkpoints."""

_readers = weakref.WeakKeyDictionary[object, tuple[Path, IO[bytes]]]()
"""The store and the locked file of each loader in this process."""


@dataclass(frozen=True)
class TunedStore:
    """One of the stores that `tune` keeps, finished or not."""

    path: Path

    @classmethod
    def all_in(cls, folder: Path) -> list["TunedStore"]:
        marked = (it.parent for it in sorted(folder.glob(f"*/{_READERS_FILE}")))
        return [cls(path) for path in marked if not path.is_symlink()]

    @classmethod
    def create_in(cls, folder: Path, dataset_name: str) -> "TunedStore":
        stem = re.sub(r"\W", "_", dataset_name)
        paths = (folder / f"{stem}-{number}" for number in itertools.count(1))
        (path := next(it for it in paths if not os.path.lexists(it))).mkdir()
        for name in _MARKERS:
            (path / name).touch()
        return cls(path)

    @property
    def total_bytes(self) -> int:
        return LocalPath(self.path).total_bytes()

    def manifest(self) -> Manifest | None:
        """None unless the store is finished, and this release can read it."""
        with contextlib.suppress(StoreError):
            return store_folder.read_manifest(self.path)
        return None

    def _open_readers_file(self) -> IO[bytes]:
        path = self.path / _READERS_FILE
        return path.open("a+b" if os.access(path, os.W_OK) else "rb")

    def hold_for(self, loader: object) -> None:
        """Keep the store from being rebuilt for as long as the loader lives."""
        _readers[loader] = self.path, (file := self._open_readers_file())
        weakref.finalize(loader, file.close)
        with contextlib.suppress(OSError):  # without `flock`, only this process will know
            fcntl.flock(file, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def without_readers(self) -> Iterator[bool]:
        """Keep new loaders waiting for a `with` block, which is told whether there are none."""
        is_idle = all(path != self.path for path, _ in _readers.values())
        with self._open_readers_file() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                is_idle &= not isinstance(error, BlockingIOError)
            yield is_idle

    @property
    def is_idle(self) -> bool:
        with self.without_readers() as is_idle:
            return is_idle

    def can_be_made_again(self, listing: SourceListing | None) -> bool:
        """Whether the source still has every sample that it holds. A stream has no `listing`."""
        with contextlib.suppress(Error, OSError, ValueError):  # what can't be judged is kept
            manifest = store_folder.read_manifest(self.path)
            return manifest is None or self._has_source(manifest, listing)
        return False

    def _has_source(self, manifest: Manifest, listing: SourceListing | None) -> bool:
        inputs = input_table.iter_files(input_table.of_store(self.path, manifest, None))
        paths = [it.state.path for it in inputs if it.state.exists]
        if listing is None:
            return bool(paths) and all(map(os.path.exists, paths))
        if listing.spans:
            keys = set(iter_strings(ExistingStore(self.path, manifest).source_keys()))
            keys.difference_update(iter_strings(listing.catalog.keys))
            paths += [os.path.join(listing.root, key) for key in keys]
        elif len(listing) < manifest.source_samples:
            return False
        return all(map(os.path.exists, paths))

    def _clear(self) -> None:
        (self.path / MANIFEST_NAME).unlink(missing_ok=True)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        for path in store_folder.unlisted_files(self.path):
            path.unlink()

    def remove(self) -> None:
        """Remove what ppa has written, unless a loader reads it; and the folder, if that is all."""
        with self.without_readers() as is_idle:
            if is_idle:
                self._clear()
        if is_idle and {*os.listdir(self.path)} == {*_MARKERS}:
            shutil.rmtree(self.path, ignore_errors=True)

    def build(
        self, pipeline: Pipeline, strategy: Strategy, options: BuildOptions, progress: Progress
    ) -> None:
        """Build what the store lacks. One that can't be brought up to date is cleared first."""
        from ppa.building.build import StrategyRequest, build  # which loads DuckDB

        request = StrategyRequest(strategy, None, None, None, None, None, self.path / RESULTS_FILE)
        if self.manifest():
            with contextlib.suppress(StoreError):
                build(pipeline, self.path, request, options, progress)
                return
            self._clear()  # `overwrite` would need room for both, and start anew if it were killed
        build(pipeline, self.path, request, options, progress)


def remove_scratch_in(folder: Path) -> None:
    """Remove the scratch stores of any profile that was killed."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        if scratch.is_dir() and not scratch.is_symlink():
            clean(scratch, remove=True)


def room_in(folder: Path, limit: float | None, replaced: TunedStore | None = None) -> float:
    """The most that a new store may take, by the free space and a `limit` on all of the stores."""
    freed = replaced.total_bytes if replaced else 0
    room = _DISK_SHARE * (shutil.disk_usage(folder).free + freed)
    if limit is None:
        return room
    return max(
        0, min(room, limit + freed - sum(it.total_bytes for it in TunedStore.all_in(folder)))
    )
