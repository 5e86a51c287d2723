"""Files that appear whole or not at all, and that are named by their checksums."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import xxhash

from ppa.storage.locations import Location, Url, descriptor_path

_FLUSH_BYTES = 16 * 2**20

PARTIAL_SUFFIX = ".partial"
FINISHED_NAME = re.compile(r"(shard|index|inputs)-([0-9a-f]{16})\.arrow")
PARTIAL_NAME = re.compile(r"((shard|index|inputs)-[0-9a-f]{32}|manifest\.json)\.partial")


def partial_name(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(partial: Path, path: Path) -> None:
    """Put `partial` in place, such that even a power cut leaves no torn `path`."""
    fsync_path(partial)
    partial.replace(path)
    fsync_path(path.parent)


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """A file to write, which takes `path`'s place only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / partial_name(".ppa")
    try:
        yield partial
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Location, data: bytes) -> None:
    if isinstance(path, Url):
        path.write_bytes(data)
        return
    (partial := path.with_name(path.name + PARTIAL_SUFFIX)).write_bytes(data)
    commit(partial, path)


def matches_checksum(path: Location, name: str | None = None) -> bool:
    """`name` is that of the file of which `path` is a copy."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(2**20))
    if isinstance(path, Url):
        for piece in path.pieces():
            digest.update(piece)
    else:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
    return digest.hexdigest() in (name or path.name)


class ChecksummedFile:
    """A file being written. It has as much of a file's interface as Arrow needs."""

    def __init__(self, folder: Location, kind: str) -> None:
        self._folder, self._kind, self._digest = folder, kind, xxhash.xxh3_64()
        self._written = self._flushed = 0
        self._file: IO[bytes]
        if isinstance(folder, Url):  # its name, and so its upload, has to wait for its last byte
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            self._file = (folder / partial_name(kind)).open("xb")

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: Any) -> None:
        self._digest.update(data)
        self._written += self._file.write(data)
        fresh, stays = self._written - self._flushed, isinstance(self._folder, Path)
        if fresh > _FLUSH_BYTES and stays and hasattr(os, "posix_fadvise"):
            # On dirty pages this only starts writing them, so that the last sync has little to do.
            os.posix_fadvise(self._file.fileno(), self._flushed, fresh, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def close(self) -> None:
        self._file.close()

    def commit(self, uploaded: Callable[[Path, Url], None] = lambda *_: None) -> Location:
        """After an upload, `uploaded` is given the local copy and the object."""
        path = self._folder / f"{self._kind}-{self._digest.hexdigest()}.arrow"
        with self._file:
            self._file.flush()
            if isinstance(path, Url):
                path.upload(self._file)
                uploaded(Path(descriptor_path(self._file)), path)
            else:
                commit(Path(self._file.name), path)
        return path
