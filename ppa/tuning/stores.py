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

from ppa import machine
from ppa.building import input_table, store_folder
from ppa.building.staleness import stage_change
from ppa.building.store_folder import ExistingStore
from ppa.building.update import BuildOptions, StoreUpdate
from ppa.engine.document_groups import list_samples
from ppa.errors import Error, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import Strategy
from ppa.progress import Progress
from ppa.sources.catalog import iter_strings
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage.local import LocalPath
from ppa.store.manifest import MANIFEST_NAME, Manifest

_READERS_FILE = ".ppa-readers"
"""It marks a store as made by `tune`. Whoever loads from that holds a shared lock on it."""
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
        for name in (STORE_MARKER, _READERS_FILE):
            (path / name).touch()
        return cls(path)

    @property
    def bytes(self) -> int:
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

    def is_replaceable(self, pipeline: Pipeline) -> bool:
        """Whether no loader reads it, and the source still has every sample that it holds."""
        with self.without_readers() as is_idle:
            if not is_idle:
                return False
        with contextlib.suppress(Error, OSError, ValueError):  # what can't be judged is kept
            manifest = store_folder.read_manifest(self.path)
            return manifest is None or self._can_be_made_again(manifest, pipeline)
        return False

    def _can_be_made_again(self, manifest: Manifest, pipeline: Pipeline) -> bool:
        inputs = input_table.iter_files(input_table.of_store(self.path, manifest, None))
        if not all(os.path.exists(it.state.path) for it in inputs if it.state.exists):
            return False
        if not pipeline.source.plain:
            return len(list_samples(pipeline)) >= manifest.source_samples
        root, keys = manifest.pipeline["source"]["path"], set[str]()
        keys.update(iter_strings(ExistingStore(self.path, manifest).source_keys()))
        keys.difference_update(iter_strings(list_samples(pipeline).catalog.keys))
        return all(os.path.exists(os.path.join(root, key)) for key in keys)

    def clear(self) -> None:
        """Remove what builds have written, and nothing else."""
        (self.path / MANIFEST_NAME).unlink(missing_ok=True)
        for path in store_folder.files_except(self.path, ()):
            path.unlink()

    def build(
        self, pipeline: Pipeline, strategy: Strategy, options: BuildOptions, progress: Progress
    ) -> None:
        """Build what the store lacks. One that can't be brought up to date is cleared first."""
        progress.begin("Listing the source")
        listing = list_samples(pipeline).stamped_for(None)
        update = StoreUpdate(pipeline, listing, self.path, strategy, options, progress)
        if (old := self.manifest()) and not stage_change(pipeline, old):
            with contextlib.suppress(StoreError):
                update.run()
                return
        if old:  # `overwrite` would need room for both, and start anew if it were killed
            self.clear()
        StoreUpdate(pipeline, listing, self.path, strategy, options, progress).run()


def build_options(skip_bad: bool, max_rejects: str | float | None) -> BuildOptions:
    """Samples may leave a store, since `is_replaceable` has found that none would be lost."""
    return BuildOptions(machine.usable_cpus(), skip_bad, max_rejects, allow_drop=True)


def room_in(folder: Path, limit: float | None, replaced: TunedStore | None = None) -> float:
    """The most that a new store may take, by the free space and a `limit` on all of the stores."""
    freed = replaced.bytes if replaced else 0
    room = _DISK_SHARE * (shutil.disk_usage(folder).free + freed)
    if limit is None:
        return room
    return max(0, min(room, limit + freed - sum(it.bytes for it in TunedStore.all_in(folder))))
