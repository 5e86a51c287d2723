"""The index: a row for each stored sample, shard after shard, saying where its bytes are.

Positions and labels live here and not in the shards, so new files or classes spoil no shard.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.store.packed import Int64Array, ValueLayout
from ppa.store.shard_rows import fields_of, value_columns
from ppa.store.values import item_size
from ppa.store.writer import ID_COLUMN, KEY_COLUMN, STAMP_COLUMN, write_arrow_file

IN_SOURCE = -1
"""The shard number of a sample that is kept at `none`."""
SIZE_COLUMN = "ppa.size"
"""Each sample's length or aspect ratio, if the manifest has `sizes`."""
_EMPTY_SUM = pa.scalar(xxhash.xxh3_64_intdigest(b""), pa.uint64())
"""A value that a shard lacks, such as a seek table, is read as empty bytes."""

_FIELD_COLUMNS = {
    "dtype": pa.string(),
    "shape": pa.large_list(pa.int64()),
    "checksum": pa.uint64(),
    "offset": pa.int64(),
    "length": pa.int64(),
}


def index_schema(key_type: pa.DataType, labelled: bool, fields: Iterable[str]) -> pa.Schema:
    columns = {KEY_COLUMN: key_type, ID_COLUMN: pa.uint64(), STAMP_COLUMN: pa.uint64()}
    columns |= {"position": pa.int64(), "part": pa.int8(), "shard": pa.int32()}
    if labelled:
        columns["label"] = pa.int64()
    each = {f"{field}.{name}": kind for field in fields for name, kind in _FIELD_COLUMNS.items()}
    return pa.schema(columns | each)


def write_index(folder: Location, schema: pa.Schema, pieces: Iterable[dict[str, Any]]) -> Location:
    """Write the index from one dict of columns for each shard. Missing columns are null."""

    def batch(piece: dict[str, Any]) -> pa.RecordBatch:
        rows = len(piece[ID_COLUMN])
        table = pa.table({f.name: piece.get(f.name, pa.nulls(rows, f.type)) for f in schema})
        return table.cast(schema).combine_chunks().to_batches()[0]

    return write_arrow_file(folder, "index", map(batch, pieces), schema).commit()


def read_index_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(os.fsencode(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def agrees_with_index(manifest: Manifest, index: pa.Table) -> bool:
    """Whether the manifest's counts and fields are those that the index shows."""
    counts = np.bincount(np.asarray(index["part"]), minlength=len(manifest.parts)).tolist()
    fields = {field for part in manifest.parts for field in part.fields}
    return (
        len(index) == manifest.samples
        and counts == [part.samples for part in manifest.parts]
        and fields == set(fields_of(index.schema))
        and pc.max(index["position"]).as_py() < manifest.source_samples
    )


class _NarrowArray:
    """A 2-D integer array, filled piece by piece, in the narrowest type that holds its numbers."""

    def __init__(self, rows: int) -> None:
        self.array: NDArray[Any] = np.zeros((rows, 0), np.int8)
        self._filled = 0

    def add(self, numbers: Any) -> None:
        piece, held = np.asarray(numbers).reshape(len(numbers), -1), self.array
        narrowest = np.min_scalar_type(min(int(piece.min()), -int(piece.max()) - 1))
        dtype = np.uint64 if piece.dtype == np.uint64 else np.promote_types(held.dtype, narrowest)
        if dtype != held.dtype or piece.shape[1] > held.shape[1]:
            self.array = np.zeros((len(held), max(piece.shape[1], held.shape[1])), dtype)
            self.array[: self._filled, : held.shape[1]] = held[: self._filled]
        self.array[self._filled : self._filled + len(piece), : piece.shape[1]] = piece
        self._filled += len(piece)


@dataclass(frozen=True)
class FieldIndex:
    """One field's columns of the index: each value's byte range, layout and checksum."""

    extents: NDArray[Any]
    layout: ValueLayout
    checksums: NDArray[np.uint64] | None

    def extents_of(self, rows: Int64Array) -> Int64Array:
        return self.extents[rows].astype(np.int64)


@dataclass(frozen=True)
class StoreIndex:
    """The columns of a store's index that loading needs, in memory, at about 40 bytes a sample."""

    ids: NDArray[np.uint64]
    positions: NDArray[Any]
    parts: NDArray[np.int8]
    labels: NDArray[Any] | None
    fields: dict[str, FieldIndex]

    @classmethod
    def read(cls, path: Path, rows: int, checksums: bool = False) -> "StoreIndex":
        tables: dict[Any, _NarrowArray] = defaultdict(lambda: _NarrowArray(rows))
        dtypes: dict[str, dict[str, int]] = defaultdict(dict)
        for piece in read_index_batches(path):
            for name in {ID_COLUMN, "position", "part", "label"} & set(piece.schema.names):
                tables[name].add(piece[name])
            for field in value_columns(piece.schema):
                names = ("shard", f"{field}.offset", f"{field}.length")
                tables[field, "extents"].add(np.stack([_integers(piece[n]) for n in names], axis=1))
                tables[field, "layout"].add(_layout_table(piece, field, dtypes[field]))
                if checksums:
                    tables[field, "sums"].add(piece[f"{field}.checksum"].fill_null(_EMPTY_SUM))
        pa.default_memory_pool().release_unused()

        def column(name: Any) -> Any:
            return tables[name].array[:, 0] if name in tables else None

        fields = {
            field: FieldIndex(
                tables[field, "extents"].array,
                ValueLayout(tuple(codes), tables[field, "layout"].array),
                column((field, "sums")),
            )
            for field, codes in dtypes.items()
        }
        return cls(column(ID_COLUMN), column("position"), column("part"), column("label"), fields)


def _layout_table(piece: pa.RecordBatch, field: str, codes: dict[str, int]) -> Int64Array:
    dtypes = pc.dictionary_encode(piece[f"{field}.dtype"].fill_null("bytes"))
    names, which = dtypes.dictionary.to_pylist(), _integers(dtypes.indices)
    shapes = piece[f"{field}.shape"]
    ranks = _integers(pc.list_value_length(shapes))
    table = np.ones((len(piece), 3 + ranks.max()), np.int64)
    table[:, 1] = np.array([codes.setdefault(name, len(codes)) for name in names])[which]
    table[:, 2] = ranks
    table[:, 3:][np.arange(ranks.max()) < ranks[:, None]] = _integers(shapes.flatten())
    table[:, 0] = table[:, 3:].prod(axis=1) * np.array([item_size(name) for name in names])[which]
    table[np.asarray(shapes.is_null()), 0] = 0
    return table


def _integers(column: pa.Array) -> Int64Array:
    return np.asarray(column.fill_null(0), np.int64)
