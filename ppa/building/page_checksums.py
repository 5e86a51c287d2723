"""Comparing recomputed videos with stored ones by their pages' checksums, so that none is held."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.pipeline.lazy import BytesFile, Frames, StreamedFile
from ppa.storage.locations import Location, storage_path
from ppa.store import paged
from ppa.store.codecs import Codec
from ppa.store.values import FlatValue, serialize_value
from ppa.store.writer import encode_record_batch

SPOT_CHECK_PAGES = 4
"""How many of a video's pages are compared when nothing points to a change."""


@dataclass(frozen=True)
class PageChecksums:
    """Replaces videos with their shapes and their pages' checksums, on both sides of a comparison.

    A file may be paged on one side only, if its pipeline has been given another decoder.
    """

    fields: frozenset[str]
    codec: str
    most: int | None
    """Only so many of the first pages count."""

    def serialize(self, field: str, value: Any) -> FlatValue:
        """What stands for a recomputed value."""
        if field in self.fields and isinstance(value, bytes | memoryview):
            value = BytesFile(value)
        if not isinstance(value, Frames | StreamedFile):
            return serialize_value(value)
        shape = value.shape if isinstance(value, Frames) else (value.size,)
        checksums = paged.page_checksums(value, self.codec, self.most)
        return serialize_value(np.array([*shape, *checksums], np.uint64))

    def of_stored(self, row: dict[str, Any], shard: Location) -> dict[str, Any]:
        """A row of a store's index, as if what stands for its videos were stored."""
        made, read = {}, storage_path(shard).read_range
        for field in self.fields:
            columns = (row.get(f"{field}.{it}") for it in ("dtype", "shape", "offset", "length"))
            dtype, shape, offset, length = list[Any](columns)
            if dtype in paged.PAGED_DTYPES:
                size = paged.table_bytes(dtype, shape)
                table = np.frombuffer(read(offset + length - size, size), paged.TABLE_ROW)
                checksums = table["checksum"][:-1][: self.most].tolist()
                made[field] = serialize_value(np.array([*shape, *checksums], np.uint64))
            elif dtype == "bytes":
                stored = np.frombuffer(read(offset, length), np.uint8)
                made[field] = self.serialize(
                    field, Codec(self.codec).decompress(stored, *shape).data
                )
        return row | encode_record_batch([0], [made], self.codec).to_pylist()[0] if made else row
