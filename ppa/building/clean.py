"""ppa's own leftovers: what commands that were killed left behind."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ppa.building import store_folder as folders
from ppa.errors import Error, InputError, StoreError
from ppa.storage.lease import ObjectLease
from ppa.storage.locations import Location, Url, storage_path
from ppa.storage.locks import file_lock

SCRATCH_PREFIX = ".ppa-scratch-"
SCRATCH_MARKER = ".ppa-scratch"
"""In a scratch folder, and locked for as long as it is in use."""

_NEW_RESULTS_FILE = re.compile(r"\.ppa-[0-9a-f]{32}\.duckdb(\.wal)?")
_STALE_S = 60


@dataclass(frozen=True)
class Leftover:
    path: str
    bytes: int
    what: str


def _leftover(path: Location, what: str) -> Leftover:
    if isinstance(path, Url):
        statuses = path.find().values() or [path.stat()]
        return Leftover(str(path), sum(status.st_size for status in statuses), what)
    files = path.rglob("*") if path.is_dir() else [path]
    return Leftover(str(path), sum(file.lstat().st_size for file in files), what)


def _turn(marker: Location) -> contextlib.AbstractContextManager[bool]:
    if isinstance(marker, Url):
        return ObjectLease(marker.parent).held(wait=False)
    return file_lock(marker, wait=False)


def _leftovers_in(place: Location) -> Iterator[Leftover]:
    """Each is yielded while its folder's lock is held, so no command can start to use it."""
    if place.name.startswith(SCRATCH_PREFIX) and (place / SCRATCH_MARKER).is_file():
        with _turn(place / SCRATCH_MARKER) as idle:
            yield from [_leftover(place, "a profile's scratch folder")] * idle
    elif (place / folders.MARKER).is_file():
        with _turn(place / folders.MARKER) as idle:
            for path in folders.partial_files(place) if idle else ():
                yield _leftover(path, "half written")
            with contextlib.suppress(StoreError):  # without its manifest, nothing can be judged
                for path in folders.unlisted_files(place) if idle else ():
                    yield _leftover(path, "of an unfinished build, which would resume from it")
    elif isinstance(place, Path) and _NEW_RESULTS_FILE.fullmatch(place.name):
        stale = place.stat().st_mtime < time.time() - _STALE_S
        yield from [_leftover(place, "a results file that was being made")] * stale


def _candidate_paths(folder: Location) -> list[Location]:
    if isinstance(folder, Url):
        folder.refuse_if_read_only("the URL")
        keys = (key for key in folder.find() if key.count("/") <= 2)
        markers = (folder / key for key in keys if key.endswith((SCRATCH_MARKER, folders.MARKER)))
        return sorted({marker.parent for marker in markers})
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that ppa worked in.")
    inner = (path for path in folder.glob("*") if not path.is_symlink())
    nested = (p for p in folder.glob(f"*/{SCRATCH_PREFIX}*") if not p.is_symlink())
    return [folder, *sorted(inner), *sorted(nested)]


def clean(folder: Location, remove: bool) -> list[Leftover]:
    """In `folder` and in the folders directly inside it."""
    found = []
    for place in _candidate_paths(folder):
        with contextlib.suppress(PermissionError):  # then it is somebody else's
            for leftover in _leftovers_in(place):
                found.append(leftover)
                if remove:
                    _remove(storage_path(leftover.path))
    return found


def _remove(path: Location) -> None:
    try:
        if isinstance(path, Url):
            path.unlink() if path.is_file() else path.remove_all()
        else:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    except OSError as error:
        raise Error(f"{path} can't be removed: {error.strerror}. Remove it yourself.") from None
