"""An export's folder, in which the shards get their names only once all are written."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ppa.errors import InputError
from ppa.progress import Progress
from ppa.storage.lease import CLAIMS_FOLDER
from ppa.storage.locations import Location, storage_path
from ppa.store.manifest import EXPORT_INFO_NAME, read_export_info

EXPORT_MARKER = ".ppa-export"
"""An empty file that marks the folder as ppa's, and that writers lock."""
_SHARD_NAME = re.compile(r"shard-\d{5,}-of-\d{5,}\.(tar|parquet)")
_STAGED_NAME = re.compile(r"\.ppa-(\d+|info)\.partial")
"""Hidden, and with another ending, so that no reader takes one for a shard."""
_STAGED_INFO = ".ppa-info.partial"
_SPOOL_NAME = re.compile(r"\.ppa-spool")


def _files(folder: Location, pattern: re.Pattern[str]) -> list[Location]:
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def _unfinished_shards(folder: Location) -> list[Location]:
    was_renaming = (folder / _STAGED_INFO).exists() and not (folder / EXPORT_INFO_NAME).exists()
    return [*(_files(folder, _SHARD_NAME) if was_renaming else ()), *_files(folder, _STAGED_NAME)]


def unfinished_files(folder: Location) -> list[Location]:
    """What an export that was killed has left, in an order in which it is safe to remove it."""
    return [*_unfinished_shards(folder), *_files(folder, _SPOOL_NAME)]


class ExportFolder:
    """The folder or URL that an export is written to. An older one stays whole until the end."""

    def __init__(self, location: Location, overwrite: bool) -> None:
        self._folder, self._overwrite = storage_path(location), overwrite
        self._lock = storage_path(location / EXPORT_MARKER).lock()

    def _create(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self._folder.iterdir()} - {"lost+found", CLAIMS_FOLDER}
            if names and EXPORT_MARKER not in names and not read_export_info(self._folder):
                raise InputError(
                    f"{self._folder} holds files that are not an export's. "
                    "Name a new or empty folder."
                )
            if EXPORT_MARKER not in names:
                (self._folder / EXPORT_MARKER).write_bytes(b"")
        except OSError as error:
            why = "its bucket does not exist" if self._folder.is_remote else error.strerror
            raise InputError(f"{self._folder} can't be a folder: {why}. Name another.") from None

    @contextlib.contextmanager
    def locked(self, progress: Progress) -> Iterator[None]:
        """Take the folder, after any other writer, and leave nothing unfinished in it."""
        self._create()
        with contextlib.ExitStack() as stack:
            if not stack.enter_context(self._lock.held(wait=False)):
                progress.note(f"Waiting for another builder of {self._folder}.")
                stack.enter_context(self._lock.held(wait=True))
            self._discard(unfinished_files)
            is_taken = (self._folder / EXPORT_INFO_NAME).exists() or self._shards()
            if is_taken and not self._overwrite:
                raise InputError(
                    f"{self._folder} holds an export already. "
                    "Name a new folder, or pass --overwrite."
                )
            stack.callback(self._discard, unfinished_files)
            yield

    def _shards(self) -> list[Location]:
        return _files(self._folder, _SHARD_NAME)

    def _discard(self, find: Callable[[Location], list[Location]]) -> None:
        self._lock.confirm()
        for path in find(self._folder):
            storage_path(path).remove_all()

    def discard_shards(self) -> None:
        """Remove those that have been staged."""
        self._discard(_unfinished_shards)

    def make_spool_folder(self) -> Path | None:
        """A hidden folder for the copy of a source that is read in one pass. None at a URL."""
        if self._folder.is_remote:
            return None
        (path := Path(str(self._folder), ".ppa-spool")).mkdir()
        return path

    def free_bytes(self) -> float:
        return self._folder.free_bytes()

    @contextlib.contextmanager
    def staging(self, name: int | str) -> Iterator[IO[bytes]]:
        """Open the shard of this number to write."""
        path = self._folder / f".ppa-{name}.partial"
        with self._folder.staging_file(path.name) as file:
            yield file
            path.commit(file)

    def publish(self, names: Sequence[str], info: dict[str, Any]) -> None:
        """Give the staged shards these names, in place of any older ones, and describe them."""
        with self.staging("info") as file:
            file.write(f"{json.dumps(info, indent=2)}\n".encode())
        self._lock.confirm()
        if (described := self._folder / EXPORT_INFO_NAME).exists():
            described.unlink()
        for path in self._shards():
            path.unlink()
        moves = ((f".ppa-{number}.partial", name) for number, name in enumerate(names))
        list(self._folder.map_reads(lambda it: self._rename(*it), moves, large=True))
        self._rename(_STAGED_INFO, EXPORT_INFO_NAME)

    def _rename(self, staged: str, name: str) -> None:
        target: Any = self._folder / name
        (self._folder / staged).replace(target)
