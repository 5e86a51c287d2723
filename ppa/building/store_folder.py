"""A store's folder: locking it for a build, and finding the files that lie in it."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import InputError
from ppa.progress import Progress
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage.durable import FINISHED_NAME, PARTIAL_NAME
from ppa.storage.locations import Location, storage_path
from ppa.store.manifest import MANIFEST_NAME, Manifest, StoreFile
from ppa.store.shard_rows import ROWS_FILE_NAME, map_arrow_file
from ppa.store.writer import KEY_COLUMN


@dataclass(frozen=True)
class ExistingStore:
    """A store as it lies in its folder, perhaps with damaged files, which `Store` would refuse."""

    path: Location
    manifest: Manifest
    damaged: Collection[str] = ()

    def is_damaged(self, file: StoreFile | None) -> bool:
        return file is not None and file.name in self.damaged

    @functools.cached_property
    def rows(self) -> pa.Table:
        """The index with all its columns, memory-mapped."""
        return map_arrow_file(self.path / self.manifest.index.name)[0]

    def source_keys(self) -> pa.Array | None:
        """The distinct keys of the stored samples, as bytes. None if the index is damaged."""
        if self.is_damaged(self.manifest.index):
            return None
        index, _ = map_arrow_file(self.path / self.manifest.index.name)
        return pc.unique(index[KEY_COLUMN].cast("large_binary"))


def read_manifest(folder: Location) -> Manifest | None:
    """The folder's manifest, or None if no build has finished there."""
    return Manifest.read(folder) if (folder / MANIFEST_NAME).exists() else None


def _create_folder(location: Location) -> None:
    """Make the folder, or check that it is empty or ppa's: a marker says so before a manifest."""
    (folder := storage_path(location)).refuse_if_read_only("the store")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()} - {"lost+found"}
        # A copy of a store may have lost its marker, which is a hidden file.
        if names and STORE_MARKER not in names and not read_manifest(folder):
            raise InputError(
                f"{folder} holds files that are not a store's. Name a new or empty folder."
            )
        if STORE_MARKER not in names:
            (folder / STORE_MARKER).write_bytes(b"")
    except OSError as error:
        why = "its bucket does not exist" if folder.is_remote else error.strerror
        raise InputError(f"--out {folder} can't be a folder: {why}. Name another.") from None


@contextlib.contextmanager
def lock_for_build(folder: Location, progress: Progress) -> Iterator[Callable[[], None]]:
    """Lock the folder, after any other builder. Gives a function that raises if it is lost."""
    _create_folder(folder)
    lock = storage_path(folder / STORE_MARKER).lock()
    with lock.held(wait=False) as acquired:
        if acquired:
            yield lock.confirm
            return
    progress.note(f"Waiting for another builder of {folder}.")
    with lock.held(wait=True):
        yield lock.confirm


def _files_matching(folder: Location, pattern: re.Pattern[str]) -> list[Location]:
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def finished_files(folder: Location, kind: str) -> list[Location]:
    """The folder's whole files of one kind: `shard`, `index` or `inputs`."""
    return [path for path in _files_matching(folder, FINISHED_NAME) if path.name.startswith(kind)]


def partial_files(folder: Location) -> list[Location]:
    return _files_matching(folder, PARTIAL_NAME)


def files_except(folder: Location, names: Iterable[str]) -> list[Location]:
    """The folder's whole files other than `names`, in an order in which it is safe to remove them.

    Tables of inputs come last, since without them an outdated shard would pass for a good one.
    """
    kept = {Path(name).stem for name in names}
    whole = _files_matching(folder, FINISHED_NAME) + _files_matching(folder, ROWS_FILE_NAME)
    others = (path for path in whole if Path(path.name).stem not in kept)
    return sorted(others, key=lambda path: path.name.startswith("inputs"))


def unlisted_files(folder: Location) -> list[Location]:
    """The whole files that the manifest does not list: those of replaced or unfinished builds."""
    manifest = read_manifest(folder)
    return files_except(folder, [file.name for file in manifest.files] if manifest else [])
