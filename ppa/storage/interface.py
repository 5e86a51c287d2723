"""The operations that work alike on local files and on objects at URLs."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, ClassVar, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class FolderLock(Protocol):
    """An exclusive lock on a folder, which is freed however its holder ends."""

    def held(self, *, wait: bool) -> AbstractContextManager[bool]:
        """Hold the lock for a `with` block, which is told whether it was acquired."""

    def confirm(self) -> None:
        """Raise if the lock has been lost. Call it before what only the holder may do."""


class StoragePath(ABC):
    """A file or folder on any storage: a `LocalPath` or a `Url`. `storage_path` makes one.

    Both also have these of `pathlib.Path`: `/`, `name`, `parent`, `stat`, `exists`, `is_file`,
    `iterdir`, `mkdir`, `open` for reading, `read_bytes`, `write_bytes` and `unlink`.
    """

    is_remote: ClassVar[bool]
    """Whether each read is a request, with no page cache, and `stat` tells any change of bytes."""

    @property
    def server(self) -> str:
        """The server that holds it, or "" for this machine."""
        return ""

    @abstractmethod
    def read_range(self, offset: int, length: int) -> bytes:
        """Read `length` bytes from `offset`. Fewer come only from a local file that ends early."""

    @abstractmethod
    def read_chunks(self) -> Iterator[bytes | memoryview]:
        """Stream the whole file. A chunk is valid until the next one is taken."""

    @abstractmethod
    def local_file(self) -> AbstractContextManager[Path]:
        """The file itself, or a temporary copy of the object."""

    def memory_map(self) -> Any:
        """Map the whole file into memory, as a `pyarrow.Buffer`."""
        import pyarrow as pa

        with self.local_file() as path, pa.memory_map(os.fsencode(path)) as file:
            return file.read_buffer()

    @abstractmethod
    def map_reads(self, read: Callable[[T], R], items: Iterable[T], *, large: bool) -> Iterator[R]:
        """`map` for a function that reads from this storage, on threads where that hides latency.

        `large` says that each call reads megabytes, so that fewer should run at once.
        """

    @abstractmethod
    def total_bytes(self) -> int:
        """The size of the file, or of everything below the folder."""

    def free_bytes(self) -> float:
        """How much more the folder can take. An object store has no limit."""
        return math.inf

    def refuse_if_read_only(self, flag: str) -> None:  # noqa: B027
        """Raise, naming the option `flag`, if ppa can't write to this kind of storage."""

    @abstractmethod
    def staging_file(self, name: str) -> IO[bytes]:
        """Open a file to write, which `commit` can then give its final name in this folder."""

    @abstractmethod
    def commit(self, staged: IO[bytes]) -> None:
        """Make a `staging_file` appear at this path, whole or not at all."""

    @abstractmethod
    def remove_all(self) -> None:
        """Remove the file, or the folder with everything below it."""

    @abstractmethod
    def lock(self) -> FolderLock:
        """The lock of the folder in which this marker file lies."""
