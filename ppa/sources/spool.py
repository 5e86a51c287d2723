"""A spool: a temporary copy of a source that is read in one pass, to be read in any order."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppa.errors import InputError
from ppa.sources.catalog import Positions
from ppa.sources.content_stamps import FileUse
from ppa.sources.file_hashes import Hashes, naming_read_errors
from ppa.sources.listing import RecordReader, SourceListing
from ppa.store.values import deserialize_value, serialize_value

HEAD_BYTES = 256 * 2**20
"""The most that is spooled of a source's start, to check or profile it."""
_PREFIX, _FILE_NAMES = "ppa-spool-", "shard-*.partial"
_UNLOCKED_S = 60
"""An empty folder that is younger may be one that its maker is about to lock."""


class NeedsStoreError(InputError):
    """A source that can be read only from its start was asked for samples in any order."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} can be read only from the start, and ppa reads samples in any order. Build a "
            "store in one pass, with `ppa build`, and load from that."
        )


def _remove(folder: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def _remove_if_abandoned(folder: Path) -> None:
    """Remove a killed run's temporary spool. Raises `OSError` if it is in use, or may be."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        files, status = list(folder.glob(_FILE_NAMES)), os.fstat(descriptor)
        if status.st_uid == os.getuid() and (files or status.st_mtime < time.time() - _UNLOCKED_S):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for file in files:
                file.unlink()
            folder.rmdir()
    finally:
        os.close(descriptor)


class SpoolFolder:
    """The folder of a spool's files: a store's, or a temporary one that goes with this object.

    A temporary one is locked while it is in use. Making one removes those of killed runs.
    """

    def __init__(self, store: Path | None = None) -> None:
        self.path = store.absolute() if store else self._make_temporary()

    def _make_temporary(self) -> Path:
        for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(other)
        descriptor = os.open(path := Path(tempfile.mkdtemp(prefix=_PREFIX)), os.O_RDONLY)
        with contextlib.suppress(OSError):  # without `flock`, no other run can remove it either
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        weakref.finalize(self, _remove, path, descriptor, os.getpid())
        return path

    def new_file(self) -> Path:
        """A name that builds and `ppa clean` know for a half-written file, and remove."""
        return self.path / _FILE_NAMES.replace("*", uuid.uuid4().hex)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free


@dataclass(frozen=True)
class SpoolSummary:
    """What a pass found out about its source."""

    folder: SpoolFolder
    state: str
    """A digest of the source that can be made again without reading it whole, or else empty."""
    is_whole: bool
    source_samples: int | None
    """An estimate unless it `is_whole`. None if nothing shows it."""
    cpu_s: float
    """Of the pass, for each sample."""


@dataclass(frozen=True, kw_only=True)
class SpooledListing(SourceListing):
    """The listing of a spool. Its stamps are those of the source, and not of the copy."""

    summary: SpoolSummary = field(repr=False)
    versions: Hashes

    def take(self, positions: Positions) -> "SpooledListing":
        part = super().take(positions)
        assert isinstance(part, SpooledListing)
        return replace(part, versions=self.versions[positions])

    def _uses(self) -> Iterator[FileUse]:
        return iter(())

    @property
    def _version_stamps(self) -> Hashes:
        return self.versions ^ self.catalog.ids


def to_record(sample: dict[str, Any]) -> bytes:
    """A sample in a store's own encoding. Raises `BadValueError` if a store can't hold it."""
    return serialize_value((sample,))[0].tobytes()


def from_record(record: bytes) -> dict[str, Any]:
    sample: dict[str, Any] = deserialize_value(np.frombuffer(record, np.uint8), "tree", ())[0]
    return sample


@dataclass(frozen=True)
class SpoolReader(RecordReader):
    """The reader of a stream's spooled samples. `rows` has each record's offset and length."""

    path: Path

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        with naming_read_errors(str(self.path)), open(self.path, "rb", buffering=0) as file:
            ranges = self.rows[positions].tolist()
            samples = [from_record(os.pread(file.fileno(), size, at)) for at, size in ranges]
        return {name: [it[name] for it in samples] for first in samples[:1] for name in first}

    def versions(self) -> Iterator[str]:
        return map(str, self.rows)

    def sizes(self) -> Positions:
        return self.rows[:, 1]
