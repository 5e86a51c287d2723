"""Hashing enough of a source's files to tell, for each sample, whether their contents changed.

A size and a modification time are not enough. Files out of one archive often share both, and can
trade names. Some tools that edit a file put its time back.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ppa.sources import file_hashes
from ppa.sources.file_hashes import ByteRanges, Hashes, file_version, hash_text, local_status
from ppa.storage.locations import is_url

SMALL_SOURCE_BYTES = 256 * 2**20
"""A source up to this size is hashed whole."""
LARGE_FILE_BYTES = 4 * 2**20
"""From this size on, reading a file's two ends costs nothing beside reading it."""
_OPENING_BYTES = 16 * 1024  # opening a file counts as reading so much

_ROW = np.dtype([(name, "u8") for name in ("path", "size", "version", "inode", "shared")])


class FileUse(NamedTuple):
    """A source file, and the range of samples (`start` to `stop`) that are read from it."""

    path: str
    start: int
    stop: int
    role: int
    """Tells a sample's files apart, so that two fields can't trade them."""


def _stat_row(path: str) -> tuple[int, int, int, int, int]:
    """A file's `_ROW`. `inode` changes with any write or renaming. Hard links have one `shared`."""
    name = hash_text(path)
    if is_url(path):
        return name, 0, hash_text(file_version(path)), 0, name
    status = local_status(path)
    version = f"{status.st_size} {status.st_mtime_ns}"
    inode = hash_text(f"{version} {status.st_ino} {status.st_ctime_ns}")
    return name, status.st_size, hash_text(version), inode, inode if status.st_nlink > 1 else name


def _is_repeated(hashes: Hashes) -> NDArray[np.bool_]:
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


class ContentStamper:
    """Hashes each sample's source files, wholly or in part, so that a change can be detected."""

    def __init__(self, uses: Callable[[], Iterator[FileUse]], samples: int) -> None:
        self._uses, self._samples = uses, samples
        self._rows = np.fromiter((_stat_row(use.path) for use in uses()), _ROW)

    @functools.cached_property
    def inodes(self) -> str:
        """A digest that stays the same while no file is touched. A copy has another."""
        return xxhash.xxh3_64_hexdigest((self._rows["inode"] ^ self._rows["version"]).data)

    @functools.cached_property
    def hashes(self) -> Hashes:
        """For each sample, a hash of its files that a copy with their times shares."""
        files = (self._rows["version"] ^ self._contents()).tolist()
        changes = np.zeros(self._samples + 1, np.uint64)
        runs = np.fromiter(
            (
                (use.start, use.stop, hash_text(f"{use.role} {file}"))
                for use, file in zip(self._uses(), files, strict=True)
            ),
            np.dtype((np.uint64, 3)),
        )
        np.add.at(changes, runs[:, 0].astype(np.int64), runs[:, 2])
        np.subtract.at(changes, runs[:, 1].astype(np.int64), runs[:, 2])
        return changes.cumsum()[:-1]

    def _contents(self) -> Hashes:
        """For each use, a hash of as much of its file as is read, or 0.

        Of a large source that is the ends of large files, and whatever tells apart the files that
        share a size and a time of change: first their ends, and then all of them.
        """
        _, firsts, file_of = np.unique(self._rows["path"], return_index=True, return_inverse=True)
        sizes, versions = self._rows["size"][firsts], self._rows["version"][firsts]
        contents, filled = np.zeros(len(firsts), np.uint64), sizes > 0
        whole = filled
        if np.maximum(sizes, _OPENING_BYTES).sum() > SMALL_SOURCE_BYTES:
            ends = filled & (_is_repeated(versions) | (sizes >= LARGE_FILE_BYTES))
            contents[ends] = self._read(file_hashes.both_ends, firsts[ends])
            whole = filled & _is_repeated(versions ^ contents)
        contents[whole] = self._read(file_hashes.whole_file, firsts[whole])
        return contents[file_of]

    def _read(self, ranges_of: Callable[[int], ByteRanges], uses: NDArray[np.int64]) -> Hashes:
        """Hash these uses' files. Hard links are read once."""
        _, firsts, file_of = np.unique(
            self._rows["shared"][uses], return_index=True, return_inverse=True
        )
        wanted, found = np.zeros(len(self._rows), bool), np.zeros(len(self._rows), np.uint64)
        wanted[uses[firsts]] = True
        if len(uses):
            pairs = zip(self._uses(), wanted, strict=True)
            hashes = (file_hashes.hash_file(use.path, ranges_of) for use, picked in pairs if picked)
            found[wanted] = np.fromiter(hashes, np.uint64)
        return found[uses[firsts]][file_of]
