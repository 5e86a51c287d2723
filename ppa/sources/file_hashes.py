"""Noticing that a source's file has changed since it was listed."""

import contextlib
import functools
import os
from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from ppa.errors import ReadError
from ppa.storage.locations import storage_path

Hashes = NDArray[np.uint64]

_END_BYTES = 16 * 1024  # more than the zeros that a tar file ends in

CHECKED_BYTES = 256 * 1024
"""How much of a byte range at a URL is hashed when it is listed, and again when it is read."""


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(text))


@contextlib.contextmanager
def naming_read_errors(path: str) -> Iterator[None]:
    """Turns the system's errors into ones that name the file."""
    try:
        yield
    except OSError as error:
        raise _unreadable_error(path, error) from error


def _unreadable_error(path: str, error: OSError) -> ReadError:
    return ReadError(f"{path} can't be read: {error.strerror}. Restore the file.")


def file_version(path: str) -> str:
    """A file's size and time of change, or an object's size and tag."""
    try:
        status = storage_path(path).stat()
    except OSError as error:
        raise _unreadable_error(path, error) from error
    return f"{status.st_size} {status.st_mtime_ns}"


def local_status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise _unreadable_error(path, error) from error


def changed_error(path: str) -> ReadError:
    return ReadError(
        f"{path} has changed since it was listed. Restore it, or start again if it was meant to."
    )


def refuse_if_changed(path: str, version: str) -> None:
    """Call it after reading, with what `file_version` gave before the file was listed."""
    if file_version(path) != version:
        raise changed_error(path)


def ends_hash(path: str) -> int:
    """A hash of a local file's first and last 16 KiB."""
    with naming_read_errors(path), open(path, "rb", buffering=0) as file:
        start = file.read(_END_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, len(start)))
        return xxhash.xxh3_64_intdigest(start + file.read(_END_BYTES))


def whole_hash(path: str) -> int:
    digest = xxhash.xxh3_64()
    with naming_read_errors(path), open(path, "rb", buffering=0) as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.intdigest()


@functools.lru_cache(2**16)
def _signature(path: str, size: int, mtime_ns: int, _inode: int, _ctime_ns: int) -> int:
    return hash_text(f"{size} {mtime_ns} {ends_hash(path)}")


def file_signature(path: str) -> int:
    """A hash of a local file's size, time of change and two ends. Asking again costs one `stat`.

    The inode is no part of it, since it differs between the machines that mount one folder.
    """
    status = local_status(path)
    return _signature(path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
