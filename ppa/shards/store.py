"""An opened store: its manifest, its index, and random access to its samples."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ppa.errors import ReadError, StoreError, reason_for
from ppa.remote.readers import Readers
from ppa.remote.url import Location, Url, given, name_of
from ppa.shards import durable
from ppa.shards.codecs import Codec
from ppa.shards.files import Extents, Files, LocalFiles
from ppa.shards.index import Index, agrees_with_index
from ppa.shards.manifest import File, Manifest, damaged
from ppa.shards.objects import Objects
from ppa.shards.packed import Integers, Layout, Packed, aligned_starts
from ppa.shards.rows import mapped
from ppa.shards.shared_flags import SharedFlags
from ppa.shards.values import Bytes
from ppa.shards.writer import KEY
from ppa.spec.strategy import BLOCK_BYTES, NONE, Strategy

Allocate = Callable[[int], Bytes]

_MISMATCH = "does not match its checksum"
_REBUILT = "has been built again since it was opened. Open it again, or make a new loader."
_CHECK_BYTES = 4 * 2**20
_REPAIR = "Restore it, or run `ppa verify --repair`."


def fresh(size: int) -> Bytes:
    return np.empty(size, np.uint8)


@dataclass(frozen=True)
class Unread:
    """Values that are still in their files, as they are."""

    files: Files
    extents: Extents
    layout: Layout

    def read(self, allocate: Allocate) -> Packed:
        return read_packed(self.files, self.extents, self.layout, allocate)


def fault_of(folder: Location, file: File, *, thorough: bool) -> str | None:
    path = folder / file.name
    try:
        if (size := path.stat().st_size) != file.bytes:
            return f"has the wrong size ({size:,} bytes, not {file.bytes:,})"
        return _MISMATCH if thorough and not durable.is_intact(path) else None
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"can't be read ({error.strerror})"


def plain_faults(folder: Location, files: Sequence[File]) -> dict[str, str]:
    """Those that show without reading the files."""
    if isinstance(folder, Url):
        found = folder.statuses([file.name for file in files])
        files = [it for it in files if it.name not in found or found[it.name].st_size != it.bytes]
    return {it.name: fault for it in files if (fault := fault_of(folder, it, thorough=False))}


class Store:
    """A built dataset. With `verify`, each value's checksum is checked when it is first read.

    Worker processes share the record of what has been checked.
    """

    def __init__(self, path: str | os.PathLike[str] | Url, verify: bool = True) -> None:
        self.path, self._verify = given(path).absolute(), verify
        self.manifest = Manifest.read(self.path)
        index, faults = self.manifest.index.name, plain_faults(self.path, self.manifest.files)
        if not (faults or durable.is_intact(self._index_file, index)):
            faults = {index: _MISMATCH}
        for name, fault in faults.items():
            raise StoreError(f"{self.path / name} {fault}. {_REPAIR}")
        if self.manifest.version == 1:
            self._refuse_if_miscounted()
        fields = {field for part in self.manifest.parts for field in part.fields if verify}
        self._field_numbers = {field: number for number, field in enumerate(sorted(fields))}
        self._checked = SharedFlags(len(fields) * len(self))

    def _refuse_if_miscounted(self) -> None:
        """A manifest of format 1 has no checksum, so it is held against the index."""
        if not agrees_with_index(self.manifest, self.rows):
            raise damaged(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.path, self._verify, self.manifest.index.name, self._checked)

    def __len__(self) -> int:
        return self.manifest.samples

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, split={self.strategy.split!r}, samples={len(self)})"

    def __fspath__(self) -> str:
        return str(self.path)

    def __getitem__(self, number: int) -> dict[str, Any]:
        """The stored fields of one sample, counted in the source's order."""
        rows = self.source_order[[number]]
        part = self.manifest.parts[self.index.parts[rows[0]]]
        if part.split == NONE:
            raise StoreError(f'sample {number} is kept at "none". Read it through a Loader.')
        sample = {field: self.read(field, rows, part.codec, fresh)[0] for field in part.fields}
        return {k: bytes(v) if isinstance(v, memoryview) else v for k, v in sample.items()}

    @property
    def strategy(self) -> Strategy:
        return self.manifest.chosen_strategy()

    @property
    def bytes_total(self) -> int:
        return sum(file.bytes for file in self.manifest.files)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @functools.cached_property
    def _index_file(self) -> Path:
        if isinstance(path := self.path / self.manifest.index.name, Path):
            return path
        weakref.finalize(self, (copy := path.download()).close)
        return Path(name_of(copy))

    @functools.cached_property
    def index(self) -> Index:
        with self._unless_replaced():
            return Index.read(self._index_file, len(self), checksums=self._verify)

    @functools.cached_property
    def rows(self) -> pa.Table:
        """The index with all its columns, mapped."""
        with self._unless_replaced():
            return mapped(self._index_file)[0]

    @property
    def keys(self) -> pa.ChunkedArray:
        return self.rows[KEY]

    def _is_replaced(self) -> bool:
        with contextlib.suppress(StoreError):
            return Manifest.read(self.path).index != self.manifest.index
        return False

    @contextlib.contextmanager
    def _unless_replaced(self) -> Iterator[None]:
        """Explain a missing file, if a later build has removed it."""
        try:
            yield
        except (OSError, ReadError) as error:
            may_be_gone = not self.is_remote or isinstance(error, FileNotFoundError)
            if may_be_gone and self._is_replaced():
                raise StoreError(f"{self.path} {_REBUILT}") from None
            if isinstance(error, ReadError):
                raise
            raise ReadError(f"{self.path} can't be read: {reason_for(error)}. {_REPAIR}") from None

    @functools.cached_property
    def source_order(self) -> Integers:
        """The index's rows. Those that one source sample gave are already in their order."""
        return np.argsort(self.index.positions, kind="stable")

    @functools.cached_property
    def shard_paths(self) -> list[str]:
        return [str(self.path / shard.name) for shard in self.manifest.shards]

    @functools.cached_property
    def files(self) -> Files:
        paths = self.shard_paths
        with self._unless_replaced():
            return Objects(paths, Readers()) if self.is_remote else LocalFiles(paths)

    @functools.cached_property
    def blocks(self) -> tuple[Integers, Extents]:
        """Each row's block, and each block's range. A sample at `none` is a block alone."""
        shards = np.full(len(self), -1, np.int32)
        starts, ends = np.full(len(self), 2**62), np.zeros(len(self), np.int64)
        for field in self.index.fields.values():
            shard, offset, length = field.extents.T
            shards[:] = shard
            np.minimum(starts, offset, out=starts, where=length > 0)
            np.maximum(ends, offset.astype(np.int64) + length, out=ends)
        leads = np.diff(starts // BLOCK_BYTES, prepend=-1).astype(bool) | (shards < 0)
        leads[1:] |= shards[1:] != shards[:-1]
        firsts = np.flatnonzero(leads)
        high = np.maximum.reduceat(ends, firsts)
        low = np.minimum(np.minimum.reduceat(starts, firsts), high)
        return leads.cumsum(dtype=np.int32) - 1, np.stack([shards[firsts], low, high - low], axis=1)

    def _checked_rows(self, field: str) -> NDArray[np.bool_]:
        first = self._field_numbers[field] * len(self)
        return self._checked.array[first : first + len(self)]

    def check_all(self) -> None:
        """Read and check every value now, as a first epoch would."""
        for number, part in enumerate(self.manifest.parts if self._verify else ()):
            rows = np.flatnonzero(self.index.parts == number)
            for field in part.fields:
                ends = self.index.fields[field].extents_of(rows)[:, 2].cumsum()
                for some in np.split(rows, np.flatnonzero(np.diff(ends // _CHECK_BYTES)) + 1):
                    self.read(field, some, part.codec, fresh)

    def trust(self) -> None:
        """Count every value as checked, so that reads cost what they do after a first epoch."""
        self._checked.array[:] = True

    def leave(self, field: str, rows: Integers, codec: str) -> Unread | None:
        """None if the values have to be read whole, to be decompressed or checked."""
        index = self.index.fields[field]
        if codec != "none" or (self._verify and not self._checked_rows(field)[rows].all()):
            return None
        return Unread(self.files, index.extents_of(rows), index.layout.take(rows))

    def read(
        self, field: str, rows: Integers, codec: str, allocate: Allocate, files: Files | None = None
    ) -> Packed:
        """These rows' values, decompressed, in memory from `allocate`."""
        extents, files = self.index.fields[field].extents_of(rows), files or self.files
        lengths = Layout.of_bytes(extents[:, 2])
        with self._unless_replaced():
            stored = read_packed(files, extents, lengths, allocate if codec == "none" else fresh)
        return self.unpack(field, rows, codec, stored, allocate)

    def unpack(
        self, field: str, rows: Integers, codec: str, stored: Packed, allocate: Allocate
    ) -> Packed:
        """The same, from their bytes as they are stored."""
        index = self.index.fields[field]
        extents, layout = index.extents_of(rows), index.layout.take(rows)
        if self._verify:
            self._check(field, rows, stored)
        if codec == "none":
            _check_lengths(extents, layout)
            return Packed(stored.buffer, stored.starts, layout)
        starts, size = aligned_starts(layout.lengths)
        buffer, decompress = allocate(size), Codec(codec).decompress
        for row, (start, length) in enumerate(zip(starts, layout.lengths.tolist(), strict=True)):
            try:
                buffer[start : start + length] = decompress(stored[row], length)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise self._damaged(extents[row, 0], error) from None
        return Packed(buffer, starts, layout)

    def _check(self, field: str, rows: Integers, stored: Packed) -> None:
        """Compare the values that have not been read before with their checksums."""
        index, checked = self.index.fields[field], self._checked_rows(field)
        if index.checksums is None or (done := checked[rows]).all():
            return
        rows, starts, data = rows[~done], stored.starts[~done], stored.buffer.data
        ends = starts + index.extents[rows, 2]
        values = map(data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        found = np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64, len(rows))
        for row in rows[found != index.checksums[rows]]:
            key = os.fsdecode(self.keys[int(row)].as_py())
            raise self._damaged(index.extents[row, 0], f"the {field} of {key} {_MISMATCH}")
        checked[rows] = True

    def _damaged(self, shard: int, why: object) -> ReadError:
        return ReadError(
            f"{self.path / self.manifest.shards[shard].name} is damaged: {why}. {_REPAIR}"
        )


def _reopened(path: Location, verify: bool, index: str, checked: SharedFlags) -> Store:
    """In another process, which was also sent the old index's labels and rows."""
    if (store := Store(path, verify)).manifest.index.name != index:
        raise StoreError(f"{path} {_REBUILT}")
    store._checked = checked
    return store


def _check_lengths(extents: Extents, layout: Layout) -> None:
    if (extents[:, 2] != layout.lengths).any():  # native code would run past the buffer
        raise ReadError(f"the store's index is damaged: lengths and shapes differ. {_REPAIR}")


def read_packed(files: Files, extents: Extents, layout: Layout, allocate: Allocate) -> Packed:
    _check_lengths(extents, layout)
    starts, size = aligned_starts(layout.lengths)
    buffer = allocate(size)
    files.read(extents, buffer, starts)
    return Packed(buffer, starts, layout)
