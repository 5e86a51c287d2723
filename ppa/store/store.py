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

from ppa.errors import ReadError, StoreError, os_error_text
from ppa.pipeline.lazy import whole
from ppa.pipeline.strategy import BLOCK_BYTES, NONE, Strategy
from ppa.storage import durable
from ppa.storage.local_ranges import Extents, LocalRangeReader, RangeReader
from ppa.storage.locations import Location, Url, is_url, parse_location, storage_path
from ppa.storage.object_ranges import ObjectRangeReader
from ppa.storage.read_pool import ReadThreadPool
from ppa.store.codecs import Codec
from ppa.store.index import StoreIndex, agrees_with_index
from ppa.store.manifest import Manifest, StoreFile, StorePart, damaged_manifest_error
from ppa.store.packed import Int64Array, PackedValues, ValueLayout, aligned_starts
from ppa.store.paged import PAGED_DTYPES, Pages
from ppa.store.seek_tables import SeekTableRuns, is_seek_column
from ppa.store.shard_rows import map_arrow_file
from ppa.store.shared_flags import SharedFlags
from ppa.store.values import ByteArray
from ppa.store.writer import KEY_COLUMN

Allocator = Callable[[int], ByteArray]

_MISMATCH = "does not match its checksum"
_REBUILT = "has been built again since it was opened. Open it again, or make a new loader."
_REPAIR = "Restore it, or run `ppa verify --repair`."


def allocate_bytes(size: int) -> ByteArray:
    return np.empty(size, np.uint8)


@dataclass(frozen=True)
class UnreadValues:
    """Uncompressed values that have not been read yet, so that a kernel can read just a part."""

    files: RangeReader
    extents: Extents
    layout: ValueLayout

    def read(self, allocate: Allocator) -> PackedValues:
        return read_packed(self.files, self.extents, self.layout, allocate)


def file_fault(folder: Location, file: StoreFile, *, thorough: bool) -> str | None:
    """Say what is wrong with a store's file, if anything. `thorough` also hashes it."""
    path = folder / file.name
    try:
        if (size := path.stat().st_size) != file.bytes:
            return f"has the wrong size ({size:,} bytes, not {file.bytes:,})"
        return _MISMATCH if thorough and not durable.matches_checksum(path) else None
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"can't be read ({error.strerror})"


def missing_or_resized(folder: Location, files: Sequence[StoreFile]) -> dict[str, str]:
    """The faults that show without reading the files, by file name."""
    if isinstance(folder, Url):
        found = folder.statuses([file.name for file in files])
        files = [it for it in files if it.name not in found or found[it.name].st_size != it.bytes]
    return {it.name: fault for it in files if (fault := file_fault(folder, it, thorough=False))}


class Store:
    """A built dataset. With `verify`, each value's checksum is checked when it is first read.

    Worker processes share the record of what has been checked.
    """

    def __init__(self, path: str | os.PathLike[str] | Url, verify: bool = True) -> None:
        self.path, self._verify = parse_location(path).absolute(), verify
        self.manifest = Manifest.read(self.path)
        index, faults = self.manifest.index.name, missing_or_resized(self.path, self.manifest.files)
        if not (faults or durable.matches_checksum(self._index_file, index)):
            faults = {index: _MISMATCH}
        for name, fault in faults.items():
            raise StoreError(f"{self.path / name} {fault}. {_REPAIR}")
        # A manifest of format 1 has no checksum, so it is compared with the index.
        if self.manifest.version == 1 and not agrees_with_index(self.manifest, self.rows):
            raise damaged_manifest_error(self.path)
        fields = {field for part in self.manifest.parts for field in part.columns if verify}
        self._field_numbers = {field: number for number, field in enumerate(sorted(fields))}
        self._checked = SharedFlags(len(fields) * len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._verify, self.manifest.index.name, self._checked)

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
        sample = {
            field: whole(self.open_paged(field, rows, part.codec, self.files)[0])
            for field in part.fields
        }
        return {k: bytes(v) if isinstance(v, memoryview) else v for k, v in sample.items()}

    @property
    def strategy(self) -> Strategy:
        return self.manifest.chosen_strategy()

    @property
    def bytes_total(self) -> int:
        return sum(file.bytes for file in self.manifest.files)

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @functools.cached_property
    def _index_file(self) -> Path:
        weakref.finalize(self, (stack := contextlib.ExitStack()).close)
        return stack.enter_context(storage_path(self.path / self.manifest.index.name).local_file())

    @functools.cached_property
    def index(self) -> StoreIndex:
        with self._unless_replaced():
            return StoreIndex.read(self._index_file, len(self), checksums=self._verify)

    @functools.cached_property
    def rows(self) -> pa.Table:
        """The index with all its columns, mapped."""
        with self._unless_replaced():
            return map_arrow_file(self._index_file)[0]

    @property
    def keys(self) -> pa.ChunkedArray:
        return self.rows[KEY_COLUMN]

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
            reason = os_error_text(error)
            raise ReadError(f"{self.path} can't be read: {reason}. {_REPAIR}") from None

    @functools.cached_property
    def source_order(self) -> Int64Array:
        """The index's row numbers, sorted by source position. Ties are already in order."""
        return np.argsort(self.index.positions, kind="stable")

    @functools.cached_property
    def shard_paths(self) -> list[str]:
        return [str(self.path / shard.name) for shard in self.manifest.shards]

    @functools.cached_property
    def files(self) -> RangeReader:
        with self._unless_replaced():
            if self.is_remote:
                return ObjectRangeReader(self.shard_paths, ReadThreadPool())
            return LocalRangeReader(self.shard_paths)

    @functools.cached_property
    def blocks(self) -> tuple[Int64Array, Extents]:
        """Each row's block, and each block's range. A sample at `none` is a block alone."""
        shards = np.full(len(self), -1, np.int32)
        starts, ends = np.full(len(self), 2**62), np.zeros(len(self), np.int64)
        for name, field in self.index.fields.items():
            shard, offset, length = field.extents.T
            shards[:] = shard
            # An empty seek table counts too, or its sample would seem to lie apart from the others.
            placed = offset > 0 if is_seek_column(name) else length > 0
            np.minimum(starts, offset, out=starts, where=placed)
            np.maximum(ends, offset.astype(np.int64) + length, out=ends)
        leads = np.diff(starts // BLOCK_BYTES, prepend=-1).astype(bool) | (shards < 0)
        leads[1:] |= shards[1:] != shards[:-1]
        firsts = np.flatnonzero(leads)
        high = np.maximum.reduceat(ends, firsts)
        low = np.minimum(np.minimum.reduceat(starts, firsts), high)
        return leads.cumsum(dtype=np.int32) - 1, np.stack([shards[firsts], low, high - low], axis=1)

    @functools.cached_property
    def seek_table_runs(self) -> dict[str, SeekTableRuns]:
        """By the name of their column."""
        columns = filter(is_seek_column, self.index.fields)
        return {name: SeekTableRuns.among(self.index.fields[name].extents) for name in columns}

    def _checked_rows(self, field: str) -> NDArray[np.bool_]:
        first = self._field_numbers[field] * len(self)
        return self._checked.array[first : first + len(self)]

    def trust(self) -> None:
        """Count every value as checked, so that reads cost what they do after a first epoch."""
        self._checked.array[:] = True

    def locate(self, field: str, rows: Int64Array, codec: str) -> UnreadValues | None:
        """Where these values lie. None if they must be read whole, to decompress or check them."""
        index = self.index.fields[field]
        if codec != "none" or (self._verify and not self._checked_rows(field)[rows].all()):
            return None
        return UnreadValues(self.files, index.extents_of(rows), index.layout.take(rows))

    def read(
        self,
        field: str,
        rows: Int64Array,
        codec: str,
        allocate: Allocator,
        files: RangeReader | None = None,
    ) -> PackedValues:
        """Read these rows' values, decompressed, into memory from `allocate`."""
        extents, files = self.index.fields[field].extents_of(rows), files or self.files
        lengths = ValueLayout.of_bytes(extents[:, 2])
        with self._unless_replaced():
            stored = read_packed(
                files, extents, lengths, allocate if codec == "none" else allocate_bytes
            )
        return self.unpack(field, rows, codec, stored, allocate)

    def paged_fields(self, part: StorePart) -> tuple[str, ...]:
        """The part's fields that may have paged values, as videos are."""
        dtypes = {name: self.index.fields[name].layout.dtypes for name in part.fields}
        return tuple(name for name in part.fields if set(dtypes[name]) & set(PAGED_DTYPES))

    def open_paged(self, field: str, rows: Int64Array, codec: str, files: RangeReader) -> list[Any]:
        """These rows' values. Paged ones are lazy, and any others are read now."""
        index, values = self.index.fields[field], list[Any]()
        for row, (_, code, rank, *shape) in zip(
            rows, index.layout.table[rows].tolist(), strict=True
        ):
            if (dtype := index.layout.dtypes[code]) not in PAGED_DTYPES:
                values.append(self.read(field, np.array([row]), codec, allocate_bytes, files)[0])
                continue
            checksum = None if index.checksums is None else int(index.checksums[row])
            damaged = functools.partial(self._mismatch, field, row)
            extent, form = tuple(index.extents[row].tolist()), (dtype, tuple(shape[:rank]), codec)
            values.append(
                Pages(files, extent, *form, checksum, self._unless_replaced, damaged).open()
            )
        return values

    def unpack(
        self, field: str, rows: Int64Array, codec: str, stored: PackedValues, allocate: Allocator
    ) -> PackedValues:
        """Check and decompress these rows' values, from their bytes as they are stored."""
        index = self.index.fields[field]
        extents, layout = index.extents_of(rows), index.layout.take(rows)
        if self._verify:
            self._check(field, rows, stored)
        if codec == "none":
            _check_lengths(extents, layout)
            return PackedValues(stored.buffer, stored.starts, layout)
        starts, size = aligned_starts(layout.lengths)
        buffer, decompress = allocate(size), Codec(codec).decompress
        for row, (start, length) in enumerate(zip(starts, layout.lengths.tolist(), strict=True)):
            try:
                buffer[start : start + length] = decompress(stored[row], length)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise self._damaged(extents[row, 0], error) from None
        return PackedValues(buffer, starts, layout)

    def _check(self, field: str, rows: Int64Array, stored: PackedValues) -> None:
        """Compare the values that have not been read before with their checksums."""
        index, checked = self.index.fields[field], self._checked_rows(field)
        if index.checksums is None or (done := checked[rows]).all():
            return
        rows, starts, data = rows[~done], stored.starts[~done], stored.buffer.data
        ends = starts + index.extents[rows, 2]
        values = map(data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        found = np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64, len(rows))
        for row in rows[found != index.checksums[rows]]:
            raise self._mismatch(field, row)
        checked[rows] = True

    def _mismatch(self, field: str, row: int) -> ReadError:
        key, shard = (
            os.fsdecode(self.keys[int(row)].as_py()),
            self.index.fields[field].extents[row, 0],
        )
        return self._damaged(shard, f"the {field} of {key} {_MISMATCH}")

    def _damaged(self, shard: int, why: object) -> ReadError:
        return ReadError(
            f"{self.path / self.manifest.shards[shard].name} is damaged: {why}. {_REPAIR}"
        )


def _reopen(path: Location, verify: bool, index: str, checked: SharedFlags) -> Store:
    """Unpickle a store. Its index must be the same, since its labels and rows were sent too."""
    if (store := Store(path, verify)).manifest.index.name != index:
        raise StoreError(f"{path} {_REBUILT}")
    store._checked = checked
    return store


def _check_lengths(extents: Extents, layout: ValueLayout) -> None:
    if (extents[:, 2] != layout.lengths).any():  # native code would run past the buffer
        raise ReadError(f"the store's index is damaged: lengths and shapes differ. {_REPAIR}")


def read_packed(
    files: RangeReader, extents: Extents, layout: ValueLayout, allocate: Allocator
) -> PackedValues:
    """Read byte ranges into one new buffer."""
    _check_lengths(extents, layout)
    starts, size = aligned_starts(layout.lengths)
    buffer = allocate(size)
    files.read(extents, buffer, starts)
    return PackedValues(buffer, starts, layout)
