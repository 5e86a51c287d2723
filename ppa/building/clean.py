"""`ppa clean`: finding and removing the files that killed commands left behind."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ppa.building.export.folder import EXPORT_MARKER, unfinished_files
from ppa.building.store_folder import partial_files, unlisted_files
from ppa.errors import Error, InputError, StoreError
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage.locations import Location, Url, storage_path

SCRATCH_PREFIX = ".ppa-scratch-"
SCRATCH_MARKER = ".ppa-scratch"
"""A file in a profile's scratch folder, which is locked for as long as that is in use."""

_NEW_RESULTS_FILE = re.compile(r"\.ppa-[0-9a-f]{32}\.duckdb(\.wal)?")
_ABANDONED_AFTER_S = 60


@dataclass(frozen=True)
class Leftover:
    """A file or folder that a killed command left behind, with its size and a description."""

    path: str
    bytes: int
    what: str


def _is_abandoned_results_file(path: Path) -> bool:
    is_partial = _NEW_RESULTS_FILE.fullmatch(path.name)
    return bool(is_partial) and path.stat().st_mtime < time.time() - _ABANDONED_AFTER_S


def _leftovers_in(place: Location) -> Iterator[tuple[Location, str]]:
    """Yields each while its folder's lock is held, so that no command can start to use it."""
    if place.name.startswith(SCRATCH_PREFIX) and (place / SCRATCH_MARKER).is_file():
        with storage_path(place / SCRATCH_MARKER).lock().held(wait=False) as idle:
            if idle:
                yield place, "a profile's scratch folder"
    elif (place / STORE_MARKER).is_file():
        with storage_path(place / STORE_MARKER).lock().held(wait=False) as idle:
            if idle:
                yield from ((path, "half written") for path in partial_files(place))
                with contextlib.suppress(StoreError):  # without its manifest, nothing can be judged
                    for path in unlisted_files(place):
                        yield path, "of an unfinished build, which would resume from it"
    elif (place / EXPORT_MARKER).is_file():
        with storage_path(place / EXPORT_MARKER).lock().held(wait=False) as idle:
            if idle:
                yield from ((path, "of an unfinished export") for path in unfinished_files(place))
    elif isinstance(place, Path) and _is_abandoned_results_file(place):
        yield place, "a results file that was being made"


def _candidate_paths(folder: Location) -> list[Location]:
    if isinstance(folder, Url):  # where one listing finds every marker
        folder.refuse_if_read_only("the URL")
        keys = (key for key in folder.find() if key.count("/") <= 2)
        names = SCRATCH_MARKER, STORE_MARKER, EXPORT_MARKER
        markers = (folder / key for key in keys if key.endswith(names))
        return sorted({marker.parent for marker in markers})
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that ppa worked in.")
    inside = [*sorted(folder.glob("*")), *sorted(folder.glob(f"*/{SCRATCH_PREFIX}*"))]
    return [folder, *(path for path in inside if not path.is_symlink())]


def clean(folder: Location, remove: bool) -> list[Leftover]:
    """List, or remove, the leftovers in `folder` and in the folders directly inside it."""
    found = []
    for place in _candidate_paths(folder):
        with contextlib.suppress(PermissionError):  # then it is somebody else's
            for path, what in _leftovers_in(place):
                found.append(Leftover(str(path), storage_path(path).total_bytes(), what))
                if remove:
                    _remove(path)
    return found


def _remove(path: Location) -> None:
    try:
        storage_path(path).remove_all()
    except OSError as error:
        raise Error(f"{path} can't be removed: {error.strerror}. Remove it yourself.") from None
