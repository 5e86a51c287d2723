"""The storage interface for local files."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PosixPath
from typing import IO

from ppa.storage.interface import FolderLock, R, StoragePath, T
from ppa.storage.locks import LocalLock


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_durably(partial: Path, path: Path) -> None:
    """Rename `partial` to `path`, such that even a power cut leaves no torn file there."""
    _fsync(partial)
    partial.replace(path)
    _fsync(path.parent)


class LocalPath(StoragePath, PosixPath):
    """A `pathlib.Path` with the methods of the storage interface."""

    is_remote = False

    def is_file(self) -> bool:
        return os.path.isfile(self)  # `Path`'s own raises for a name that is too long

    def read_range(self, offset: int, length: int) -> bytes:
        with self.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def read_chunks(self) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(2**20))
        with self.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]

    def local_file(self) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self)

    def map_reads(self, read: Callable[[T], R], items: Iterable[T], *, large: bool) -> Iterator[R]:
        return map(read, items)  # a thread would go on reading a large file after Ctrl-C

    def total_bytes(self) -> int:
        return sum(file.lstat().st_size for file in (self.rglob("*") if self.is_dir() else [self]))

    def free_bytes(self) -> float:
        return shutil.disk_usage(self).free

    def staging_file(self, name: str) -> IO[bytes]:
        return (self / name).open("wb")

    def commit(self, staged: IO[bytes]) -> None:
        staged.flush()
        replace_durably(Path(staged.name), self)

    def remove_all(self) -> None:
        if self.is_dir():
            shutil.rmtree(self)
        else:
            self.unlink()

    def lock(self) -> FolderLock:
        return LocalLock(self)
