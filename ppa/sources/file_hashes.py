"""Hashing source files, and noticing that one has changed since it was listed or read.

As in git, a file whose status is the same counts as unchanged, and any other is compared by its
contents. So a copy passes, and two files that trade names don't. Stores record these hashes, so
which bytes each covers is part of the store format.
"""

import contextlib
import enum
import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ppa.errors import ReadError, os_error_text
from ppa.storage.locations import is_url, storage_path

Hashes = NDArray[np.uint64]

CHECKED_BYTES = 256 * 1024
"""How much of a byte range at a URL is hashed when it is listed, and again when it is read."""
HASH_WHOLE_BYTES = 64 * 2**20
"""Of a larger file `file_state` hashes only pieces, or a build would read its source twice."""
ABSENT, FOLDER = -1, -2
"""The sizes that stand for a path that does not exist, and for a folder."""
_END_BYTES = 16 * 1024  # more than the zeros that a tar file ends in
_PIECES, _PIECE_BYTES, _READ_BYTES = 16, 2**16, 2**20

ByteRanges = Iterable[tuple[int, int]]
"""Offsets and lengths."""


def whole_file(size: int) -> ByteRanges:
    return ((offset, _READ_BYTES) for offset in range(0, size, _READ_BYTES))


def both_ends(size: int) -> ByteRanges:
    return (0, _END_BYTES), (max(size - _END_BYTES, _END_BYTES), _END_BYTES)


def _whole_or_pieces(size: int) -> ByteRanges:
    if size <= HASH_WHOLE_BYTES:
        return whole_file(size)
    return ((n * (size - _PIECE_BYTES) // (_PIECES - 1), _PIECE_BYTES) for n in range(_PIECES))


def hash_file(path: str, ranges_of: Callable[[int], ByteRanges]) -> int:
    """Hash those bytes of a local file that `ranges_of` picks, given the file's size."""
    digest = xxhash.xxh3_64()
    with naming_read_errors(path), open(path, "rb", buffering=0) as file:
        for offset, length in ranges_of(os.fstat(file.fileno()).st_size):
            digest.update(os.pread(file.fileno(), length, offset))
    return digest.intdigest()


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(text))


@contextlib.contextmanager
def naming_read_errors(path: str) -> Iterator[None]:
    """Turn the system's errors into ones that name the file."""
    try:
        yield
    except OSError as error:
        reason = os_error_text(error)
        raise ReadError(f"{path} can't be read: {reason}. Restore the file.") from error


def changed_error(path: str) -> ReadError:
    return ReadError(
        f"{path} has changed since it was listed. Restore it, or start again if it was meant to."
    )


def size_and_time(path: str) -> tuple[int, int]:
    """A file's size and modification time, or an object's size and the hash of its tag."""
    with naming_read_errors(path):
        status = storage_path(path).stat()
    return status.st_size, status.st_mtime_ns


def file_version(path: str) -> str:
    return "{} {}".format(*size_and_time(path))


def local_status(path: str) -> os.stat_result:
    with naming_read_errors(path):
        return os.stat(path)


@functools.lru_cache(2**16)
def _signature(path: str, size: int, mtime_ns: int, _inode: int, _ctime_ns: int) -> int:
    return hash_text(f"{size} {mtime_ns} {hash_file(path, both_ends)}")


def file_signature(path: str) -> int:
    """A hash of a local file's size, modification time and two ends. A repeat costs one `stat`.

    The inode is no part of it, since it differs between the machines that mount one folder.
    """
    status = local_status(path)
    return _signature(path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


class ListedFile(NamedTuple):
    """A file that holds many samples, with what shows whether it changed after it was listed."""

    path: str
    status: tuple[int, int]
    signature: int | None
    """None at a URL, where the status has the object's tag."""

    @classmethod
    def at(cls, path: str) -> Self:
        return cls(path, size_and_time(path), None if is_url(path) else file_signature(path))

    def refuse_if_changed(self) -> None:
        if self.signature is None:
            is_same = size_and_time(self.path) == self.status
        else:
            is_same = file_signature(self.path) == self.signature
        if not is_same:
            raise changed_error(self.path)


class FileState(NamedTuple):
    """A local path's status, and a hash of its contents or of the names in a folder."""

    path: str
    size: int
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    digest: int = 0

    @property
    def exists(self) -> bool:
        return self.size != ABSENT


class FileChange(enum.Enum):
    """A path's state since it was recorded: the same, changed, new, missing or unsure."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    APPEARED = enum.auto()
    MISSING = enum.auto()
    UNSURE = enum.auto()
    """Its size is the same, but not its status, and not all of it has been compared."""


def file_status(path: str) -> FileState:
    """A path's state without the digest. Pipes and devices count as absent."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return FileState(path, ABSENT)
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        return FileState(path, ABSENT)
    size = FOLDER if stat.S_ISDIR(found.st_mode) else found.st_size
    return FileState(path, size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def with_digest(status: FileState) -> FileState:
    """Add the digest to a status. It stays 0 for a file that can't be read."""
    with contextlib.suppress(OSError, ReadError):
        if status.size == FOLDER:
            names = (name for name in os.listdir(os.fsencode(status.path)) if name[:1] != b".")
            return status._replace(digest=xxhash.xxh3_64_intdigest(b"/".join(sorted(names))))
        if status.exists:
            return status._replace(digest=hash_file(status.path, _whole_or_pieces))
    return status


def file_state(path: str) -> FileState:
    return with_digest(file_status(path))


def compare_with_disk(old: FileState, *, by_contents: bool = True) -> tuple[FileChange, FileState]:
    """How a path has changed, and its present state. Only `by_contents` reads the file."""
    now = file_status(old.path)
    if now[:-1] == old[:-1]:
        return FileChange.SAME, old
    if not (old.exists and now.exists):
        return FileChange.MISSING if old.exists else FileChange.APPEARED, now
    if now.size != old.size:
        return FileChange.CHANGED, now
    if not by_contents:
        return FileChange.UNSURE, now
    if (now := with_digest(now)).digest != old.digest:
        return FileChange.CHANGED if now.digest else FileChange.MISSING, now
    is_sure = now.size <= HASH_WHOLE_BYTES or now.modified_ns == old.modified_ns
    return FileChange.SAME if is_sure else FileChange.UNSURE, now
