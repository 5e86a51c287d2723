"""A store's folder: whose it is, who is building in it, and what in it is left over."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from ppa.errors import InputError
from ppa.progress import Progress
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage import durable
from ppa.storage.lease import ObjectLease
from ppa.storage.locations import Location, Url
from ppa.storage.locks import file_lock
from ppa.store import manifest
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import ROWS_FILE_NAME

MARKER = STORE_MARKER
"""Says that a folder is ppa's before it has a manifest. Builders take turns by locking it."""


def _refuse_foreign_files(folder: Location, names: Collection[str]) -> None:
    if names and MARKER not in names:
        if manifest.MANIFEST_NAME not in names:
            raise InputError(
                f"{folder} holds files that are not a store's. Name a new or empty folder."
            )
        Manifest.read(folder)  # a copy of a store may have lost its hidden file


def _prepare(folder: Location) -> None:
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
            _refuse_foreign_files(folder, set(os.listdir(folder)) - {"lost+found"})
            return
        folder.refuse_if_read_only("the store")
        _refuse_foreign_files(folder, {path.name for path in folder.iterdir()})
        (folder / MARKER).write_bytes(b"")
    except OSError as error:
        why = error.strerror if isinstance(folder, Path) else "its bucket does not exist"
        raise InputError(f"--out {folder} can't be a folder: {why}. Name another.") from None


@contextlib.contextmanager
def lock_for_build(folder: Location, progress: Progress) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the claim has been lost, as a lease can be."""
    _prepare(folder)
    if isinstance(folder, Url):
        turn, confirm = (lease := ObjectLease(folder)).held, lease.confirm
    else:
        turn, confirm = functools.partial(file_lock, folder / MARKER), lambda: None
    with turn(wait=False) as had:
        if had:
            yield confirm
            return
    progress.note(f"Waiting for another builder of {folder}.")
    with turn(wait=True):
        yield confirm


def _files_matching(folder: Location, pattern: re.Pattern[str]) -> list[Location]:
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def shard_files(folder: Location) -> list[Location]:
    return [
        path
        for path in _files_matching(folder, durable.FINISHED_NAME)
        if path.name.startswith("shard")
    ]


def input_table_files(folder: Location) -> list[Location]:
    return [
        path
        for path in _files_matching(folder, durable.FINISHED_NAME)
        if path.name.startswith("inputs")
    ]


def partial_files(folder: Location) -> list[Location]:
    return _files_matching(folder, durable.PARTIAL_NAME)


def files_except(folder: Location, names: Iterable[str]) -> list[Location]:
    """The folder's other whole files, in an order in which it is safe to remove them.

    Tables of inputs come last, since without them an outdated shard would pass for a good one.
    """
    kept = {Path(name).stem for name in names}
    whole = _files_matching(folder, durable.FINISHED_NAME) + _files_matching(folder, ROWS_FILE_NAME)
    others = (path for path in whole if Path(path.name).stem not in kept)
    return sorted(others, key=lambda path: path.name.startswith("inputs"))


def unlisted_files(folder: Location) -> list[Location]:
    """Whole files of builds that were replaced, or that have not finished."""
    listed = Manifest.read(folder).files if (folder / manifest.MANIFEST_NAME).exists() else []
    return files_except(folder, (file.name for file in listed))
