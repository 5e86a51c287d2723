"""Many values in one buffer, with a table of their dtypes and shapes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.store.values import ByteArray, deserialize_value

Int64Array = NDArray[np.int64]

ALIGNMENT = 64


def aligned_starts(lengths: Int64Array) -> tuple[Int64Array, int]:
    """Where values of these lengths start when laid end to end, and the room that they take."""
    padded = (lengths + (ALIGNMENT - 1)) & -ALIGNMENT
    ends = padded.cumsum()
    return ends - padded, int(ends[-1]) if len(ends) else 0


@dataclass(frozen=True)
class ValueLayout:
    """The dtypes and shapes of many values."""

    dtypes: tuple[str, ...]
    table: Int64Array
    """A row for each value: its bytes, its place in `dtypes`, its rank, then its shape."""

    @classmethod
    def of_bytes(cls, lengths: Int64Array) -> "ValueLayout":
        return cls(("bytes",), np.stack([lengths, 0 * lengths, 0 * lengths + 1, lengths], axis=1))

    @property
    def lengths(self) -> Int64Array:
        return self.table[:, 0]

    @property
    def shapes(self) -> Int64Array:
        return self.table[:, 3:]

    def take(self, rows: Int64Array | slice) -> "ValueLayout":
        return ValueLayout(self.dtypes, self.table[rows].astype(np.int64, copy=False))


@dataclass(frozen=True)
class PackedValues:
    """Many values' bytes in one buffer, which kernels walk with no Python for each value."""

    buffer: ByteArray
    starts: Int64Array
    layout: ValueLayout
    seek_tables: "PackedValues | None" = None
    """For JPEG files from a store, each one's seek table. It is empty if the file has none."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, row: int) -> Any:
        length, code, rank, *shape = self.layout.table[row].tolist()
        start = int(self.starts[row])
        return deserialize_value(
            self.buffer[start : start + length], self.layout.dtypes[code], shape[:rank]
        )

    @property
    def addresses(self) -> Int64Array:
        return self.starts + self.buffer.ctypes.data

    def take(self, rows: Int64Array | slice) -> "PackedValues":
        tables = None if self.seek_tables is None else self.seek_tables.take(rows)
        return PackedValues(self.buffer, self.starts[rows], self.layout.take(rows), tables)
