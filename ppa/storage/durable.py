"""Writing files atomically, and naming a store's files by their checksums."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from ppa.storage.local import replace_durably
from ppa.storage.locations import Location, storage_path
from ppa.storage.url import descriptor_path

_FLUSH_BYTES = 16 * 2**20

FINISHED_NAME = re.compile(r"(shard|index|inputs)-([0-9a-f]{16})\.arrow")
PARTIAL_NAME = re.compile(r"((shard|index|inputs)-[0-9a-f]{32}|manifest\.json)\.partial")


def partial_name(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex}.partial"


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Give a temporary path to write, which replaces `path` only if the block raises nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / partial_name(".ppa")
    try:
        yield partial
        replace_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def matches_checksum(path: Location, name: str | None = None) -> bool:
    """Whether a file has the checksum that is in its name, or in `name` if it is a copy."""
    digest = xxhash.xxh3_64()
    for chunk in storage_path(path).read_chunks():
        digest.update(chunk)
    return digest.hexdigest() in (name or path.name)


class ChecksummedFile:
    """An output file for Arrow, which appears as `KIND-CHECKSUM.arrow` once it is committed."""

    def __init__(self, folder: Location, kind: str) -> None:
        self._folder, self._kind, self._digest = storage_path(folder), kind, xxhash.xxh3_64()
        self._file = self._folder.staging_file(partial_name(kind))
        self._writes_back = hasattr(os, "posix_fadvise") and not self._folder.is_remote
        self._written = self._flushed = 0

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: Any) -> None:
        self._digest.update(data)
        self._written += self._file.write(data)
        if (dirty := self._written - self._flushed) > _FLUSH_BYTES and self._writes_back:
            # On dirty pages this only starts writing them, so that the last sync has little to do.
            os.posix_fadvise(self._file.fileno(), self._flushed, dirty, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def close(self) -> None:
        self._file.close()

    def commit(self, on_upload: Callable[[Path, Location], None] | None = None) -> Location:
        """Give the file its name. At a URL, `on_upload` then gets the local copy and the object."""
        path = self._folder / f"{self._kind}-{self._digest.hexdigest()}.arrow"
        with self._file:
            path.commit(self._file)
            if on_upload and path.is_remote:
                on_upload(Path(descriptor_path(self._file)), path)
        return path
