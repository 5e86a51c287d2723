"""A local disk cache, of limited size, for the blocks of stores at URLs. Processes share it."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import IO, Self

import filelock
import xxhash

from ppa.errors import InputError, os_error_text
from ppa.storage.client import ReadCancelledError
from ppa.storage.locks import has_flock, soft_lock

CHECKSUM_BYTES = 8
_POLL_S = 0.005
_BLOCK_FILE = re.compile(r"[0-9a-f]{32}\.(block|part)")
_SLACK = 0.05
"""Of the limit, what an eviction frees beyond the need, so that few of them list the folder."""


def trailing_checksum(data: bytes | memoryview) -> bytes:
    """The checksum that follows `data` in a file, to show that it is whole."""
    return xxhash.xxh3_64_digest(data)


def has_valid_checksum(data: bytes | memoryview) -> bool:
    return trailing_checksum(memoryview(data)[:-CHECKSUM_BYTES]) == bytes(data[-CHECKSUM_BYTES:])


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class BlockCache:
    """A disk cache of the blocks of remote stores, which evicts the least recently used.

    One process fetches a block while the others wait for it.
    """

    def __init__(self, parent: str | os.PathLike[str], limit: float | None) -> None:
        """`limit` is in bytes. Without one, the cache may take half of the disk's free space."""
        self._folder, self._checked = Path(parent, "ppa-cache").absolute(), set[str]()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._has_flock = has_flock(self._folder / "bytes")
            with self._ledger() as ledger:
                held = self._make_room(ledger, limit, 0)
        except OSError as error:
            raise InputError(
                f"cache_dir {parent} can't be used: {error.strerror}. Name another folder."
            ) from None
        self.limit = limit or (shutil.disk_usage(self._folder).free + held) / 2

    @classmethod
    def temporary(cls, limit: float) -> Self:
        """A cache in a new folder, which is removed with it."""
        cache = cls(folder := tempfile.mkdtemp(prefix="ppa-blocks-"), limit)
        weakref.finalize(cache, _remove, folder, os.getpid())
        return cache

    def get(
        self, key: str, size: int, fetch: Callable[[], bytes], stop: Future[None]
    ) -> bytes | memoryview:
        """The cached block of `size` bytes, fetched first if it is not there."""
        path = self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.block"
        part, data = path.with_suffix(".part"), None
        try:
            while (found := self._map_block(path)) is None:
                file = self._reserve(part, size + CHECKSUM_BYTES)
                with file, self._locked(file, part, stop):
                    if _is_at(file, part) and path.exists():
                        part.unlink()
                    elif _is_at(file, part):  # else its last holder finished, or it was evicted
                        file.writelines([data := fetch(), trailing_checksum(data)])
                        file.flush()
                        with contextlib.suppress(FileNotFoundError):
                            part.replace(path)
                        return data
        except OSError as error:  # a cache that fails must not stop the training
            warnings.warn(f"{self._folder} can't be written: {os_error_text(error)}.", stacklevel=1)
            return data or fetch()
        return found

    def _map_block(self, path: Path) -> memoryview | None:
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return None
        except ValueError:  # it is empty
            data = memoryview(b"")
        if path.name not in self._checked and not has_valid_checksum(data):  # as after a power cut
            path.unlink(missing_ok=True)
            return None
        self._checked.add(path.name)
        return data[:-CHECKSUM_BYTES]

    @contextlib.contextmanager
    def _locked(self, file: IO[bytes], path: Path, stop: Future[None]) -> Iterator[None]:
        """Lock an open file exclusively. Finishing `stop` gives the wait up."""
        with contextlib.ExitStack() as held:
            if self._has_flock:
                while not filelock.lock_descriptor(file.fileno(), blocking=False):
                    if wait([stop], _POLL_S).done:
                        raise ReadCancelledError("the read was given up.")
                # Closing is not enough, since a fork may still have the file open.
                held.callback(filelock.unlock_descriptor, file.fileno())
            else:
                try:
                    lock = soft_lock(path)
                    held.enter_context(lock.acquire(poll_interval=_POLL_S, cancel_check=stop.done))
                except filelock.Timeout:
                    raise ReadCancelledError("the read was given up.") from None
            yield

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[IO[bytes]]:
        """Lock the file that counts the bytes held, or more. Only its holder may add a block."""
        path = self._folder / "bytes"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b", 0) as file, self._locked(file, path, Future()):
            yield file

    def _reserve(self, part: Path, size: int) -> IO[bytes]:
        with self._ledger() as ledger:
            with contextlib.suppress(FileNotFoundError):
                return part.open("r+b")
            held = int.from_bytes(os.pread(ledger.fileno(), 8, 0))
            if held + size > self.limit:
                held = self._make_room(ledger, self.limit, size)
            os.pwrite(ledger.fileno(), (held + size).to_bytes(8), 0)
            (file := part.open("x+b")).truncate(size)
            return file

    def _make_room(self, ledger: IO[bytes], limit: float | None, needed: int) -> int:
        """Evict blocks until `needed` bytes fit, and return the bytes still held."""
        files = {}
        for name in filter(_BLOCK_FILE.fullmatch, os.listdir(self._folder)):
            stem = name.partition(".")[0]  # a part may become a block meanwhile
            for path in (self._folder / f"{stem}.part", self._folder / f"{stem}.block"):
                with contextlib.suppress(FileNotFoundError):
                    files[path] = path.stat()
        held = sum(status.st_size for status in files.values())
        if limit and held + needed > limit:
            for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
                if held + needed <= (1 - _SLACK) * limit:
                    break
                with contextlib.suppress(FileNotFoundError):
                    path.unlink()
                    held -= files[path].st_size
        os.pwrite(ledger.fileno(), held.to_bytes(8), 0)
        return held


def _is_at(file: IO[bytes], path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
