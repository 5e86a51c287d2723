"""What a file was like when it was read, and whether it still is.

As in git, a file whose status is the same counts as unchanged, and any other is compared by its
contents. So a copy passes, and two files that trade names don't.
"""

import enum
import os
import stat
from typing import NamedTuple

import xxhash

ABSENT, FOLDER = -1, -2
"""The sizes that stand for a path that was looked for in vain, and for a folder."""
HASH_WHOLE_BYTES = 64 * 2**20
"""Of a larger file only some pieces are hashed, or a build would read its source twice."""
_PIECES, _PIECE_BYTES = 16, 2**16


class FileState(NamedTuple):
    """A path with its status and a digest of its contents, or of the names in a folder."""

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
    """How a path compares with its recorded state."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    APPEARED = enum.auto()
    MISSING = enum.auto()
    UNSURE = enum.auto()
    """Its size is the same, but not its status, and not all of it has been compared."""


def _digest(size: int, descriptor: int) -> int:
    if size <= HASH_WHOLE_BYTES:
        return xxhash.xxh3_64_intdigest(os.pread(descriptor, size, 0))
    starts = (n * (size - _PIECE_BYTES) // (_PIECES - 1) for n in range(_PIECES))
    pieces = (os.pread(descriptor, _PIECE_BYTES, start) for start in starts)
    return xxhash.xxh3_64_intdigest(b"".join(pieces))


def file_status(path: str) -> FileState:
    """Its state without the digest. Pipes and devices count as absent."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return FileState(path, ABSENT)
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        return FileState(path, ABSENT)
    size = FOLDER if stat.S_ISDIR(found.st_mode) else found.st_size
    return FileState(path, size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def with_digest(status: FileState) -> FileState:
    """A file that can't be read has the digest 0."""
    if status.size == ABSENT:
        return status
    try:
        if status.size == FOLDER:
            names = (name for name in os.listdir(os.fsencode(status.path)) if name[:1] != b".")
            digest = xxhash.xxh3_64_intdigest(b"/".join(sorted(names)))
        else:
            with open(status.path, "rb", 0) as file:
                digest = _digest(status.size, file.fileno())
    except OSError:
        return status
    return status._replace(digest=digest)


def file_state(path: str) -> FileState:
    return with_digest(file_status(path))


def compare_with_disk(old: FileState, *, by_contents: bool = True) -> tuple[FileChange, FileState]:
    """With its present state. Without `by_contents` nothing is read, which leaves more `UNSURE`."""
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
