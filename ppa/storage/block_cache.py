"""Fetched blocks in a local folder of limited size, which any number of processes share."""

import contextlib
import fcntl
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
_OURS = re.compile(r"[0-9a-f]{32}\.(block|part)")
_SLACK = 0.05
"""Of the limit, what an eviction frees beyond the need, so that few of them list the folder."""


def trailing_checksum(data: bytes | memoryview) -> bytes:
    """What follows `data` in a file, to show that it is whole."""
    return xxhash.xxh3_64_digest(data)


def has_valid_checksum(data: bytes | memoryview) -> bool:
    return trailing_checksum(memoryview(data)[:-CHECKSUM_BYTES]) == bytes(data[-CHECKSUM_BYTES:])


@contextlib.contextmanager
def _flocked(file: IO[bytes], stop: Future[None] | None) -> Iterator[None]:
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if stop else 0))
            break
        if stop and wait([stop], _POLL_S).done:
            raise ReadCancelledError("the read was given up.")
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # a fork may still have the file open


@contextlib.contextmanager
def _leased(path: Path, stop: Future[None] | None) -> Iterator[None]:
    lease, is_given_up = soft_lock(path), stop.done if stop else None
    try:
        held = lease.acquire(poll_interval=_POLL_S, cancel_check=is_given_up)
    except filelock.Timeout:
        raise ReadCancelledError("the read was given up.") from None
    with held:
        yield


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class BlockCache:
    """One process fetches a block while the others wait for it. The least recently used go."""

    def __init__(self, parent: str | os.PathLike[str], limit: float | None) -> None:
        """Without `limit`, it may take half of the room that it has."""
        self._folder, self._checked = Path(parent, "ppa-cache").absolute(), set[str]()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._has_flock = has_flock(self._folder / "bytes")
            with self._ledger() as ledger:
                held = self._recount(ledger, limit, 0)
        except OSError as error:
            raise InputError(
                f"cache_dir {parent} can't be used: {error.strerror}. Name another folder."
            ) from None
        self.limit = limit or (shutil.disk_usage(self._folder).free + held) / 2

    @classmethod
    def temporary(cls, limit: float) -> Self:
        made = cls(folder := tempfile.mkdtemp(prefix="ppa-blocks-"), limit)
        weakref.finalize(made, _remove, folder, os.getpid())
        return made

    def get(
        self, key: str, size: int, fetch: Callable[[], bytes], stop: Future[None]
    ) -> bytes | memoryview:
        path = self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.block"
        part, data = path.with_suffix(".part"), None
        try:
            while (found := self._mapped(path)) is None:
                file = self._reserved(part, size + CHECKSUM_BYTES)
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

    def _mapped(self, path: Path) -> memoryview | None:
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

    def _locked(
        self, file: IO[bytes], path: Path, stop: Future[None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """An exclusive lock on an open file. Finishing `stop` gives the wait up."""
        return _flocked(file, stop) if self._has_flock else _leased(path, stop)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[IO[bytes]]:
        """It has the bytes held, or more. Only its holder adds a file."""
        path = self._folder / "bytes"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b", 0) as file, self._locked(file, path):
            yield file

    def _reserved(self, part: Path, size: int) -> IO[bytes]:
        with self._ledger() as ledger:
            with contextlib.suppress(FileNotFoundError):
                return part.open("r+b")
            held = int.from_bytes(os.pread(ledger.fileno(), 8, 0))
            if held + size > self.limit:
                held = self._recount(ledger, self.limit, size)
            os.pwrite(ledger.fileno(), (held + size).to_bytes(8), 0)
            (file := part.open("x+b")).truncate(size)
            return file

    def _recount(self, ledger: IO[bytes], limit: float | None, needed: int) -> int:
        """Returns the bytes held, after making room."""
        files = {}
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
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
