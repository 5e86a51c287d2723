"""The keys, ids and labels of a dataset's samples, held in arrays."""

import array
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Positions = NDArray[np.int64]


def string_array(items: Iterable[str]) -> pa.Array:
    """Pack strings into an Arrow array, with no list between: of bytes if one is not UTF-8."""
    data, ends = bytearray(), array.array("q", [0])
    for item in items:
        data += os.fsencode(item)
        ends.append(len(data))
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    column = pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)
    try:
        return column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return column


def iter_strings(column: pa.Array) -> Iterator[str]:
    for first in range(0, len(column), 4096):
        yield from map(os.fsdecode, column[first : first + 4096].to_pylist())


def deduplicate_keys(keys: Iterable[str]) -> Iterator[str]:
    """Add `#2`, `#3`... to repeated keys, so that each is a sample with draws of its own."""
    seen: Counter[str] = Counter()
    for key in keys:
        seen[key] += 1
        while seen[key] > 1:  # again if another file is really called that
            key = f"{key}#{seen[key]}"
            seen[key] += 1
        yield key


@dataclass(frozen=True)
class SampleCatalog:
    """The key, id and label of every sample of a dataset, and the names of its classes."""

    keys: pa.Array
    """What the source calls each sample."""
    ids: NDArray[np.uint64]
    """A hash of the key, which seeds the sample's draws wherever it moves in the order."""
    labels: NDArray[Any] | None
    classes: tuple[str, ...]

    @classmethod
    def of(
        cls, keys: Iterable[str], labels: Any = None, classes: Sequence[str] = ()
    ) -> "SampleCatalog":
        column, digests = string_array(keys), bytearray()
        for key in iter_strings(column):
            digests += hashlib.blake2b(os.fsencode(key), digest_size=8).digest()
        numbers = None if labels is None else np.asarray(labels)
        return cls(column, np.frombuffer(digests, "<u8"), numbers, tuple(classes))

    def __len__(self) -> int:
        return len(self.ids)

    def key(self, position: int) -> str:
        return os.fsdecode(self.keys[int(position)].as_py())

    def take(self, positions: Positions) -> "SampleCatalog":
        labels = None if self.labels is None else self.labels[positions]
        return replace(self, keys=self.keys.take(positions), ids=self.ids[positions], labels=labels)
