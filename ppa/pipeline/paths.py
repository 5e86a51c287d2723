"""Resolves paths in options: against the spec's folder while one is read, else the current one."""

import contextlib
import contextvars
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from ppa.errors import InputError
from ppa.pipeline.definitions import NonEmptyStr
from ppa.storage.locations import Url, parse_location

_FOLDER = contextvars.ContextVar("folder", default=Path())


@contextlib.contextmanager
def paths_relative_to(folder: Path) -> Iterator[None]:
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def absolute_path(path: object) -> object:
    if path == "" or not (isinstance(path, str | os.PathLike | Url) or type(path) is int):
        return path
    if isinstance(place := parse_location(path), Url):
        return str(place)
    return os.path.abspath(_FOLDER.get() / os.path.expanduser(place))


PathOption = Annotated[NonEmptyStr, BeforeValidator(absolute_path)]


def file_digest(path: str) -> str:
    """A hash of a file that an op depends on, cached until the file changes."""
    try:
        status = os.stat(path)
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Correct the spec.") from None


@functools.lru_cache(maxsize=32)
def _digest(path: str, *_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
