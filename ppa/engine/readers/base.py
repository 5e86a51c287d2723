"""The interface of a reader: it starts reads without waiting, and later gives their values."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ppa.errors import BadValueError
from ppa.sources.catalog import Positions
from ppa.store.packed import PackedValues
from ppa.store.store import Allocator, UnreadValues
from ppa.store.values import serialize_value

PrefetchRows = Positions | None
"""Under block shuffling, a row of each block that is now to be fetched."""
Columns = dict[str, PackedValues | list[Any]]
"""Each field's values for several samples."""


def stored_size(value: Any) -> int:
    """The bytes that a value takes in a store, or roughly in memory if it can't be stored."""
    with contextlib.suppress(BadValueError):
        return len(serialize_value(value)[0])
    return sys.getsizeof(value)


@dataclass(frozen=True)
class ReadRequest:
    """The reads that have been started for some samples."""

    read: Callable[[slice, Allocator], Columns]
    """Waits for some of them, and gives their fields."""
    bytes: int = 0
    reads: int = 0
    """`bytes` and `reads` are what was asked of storage."""
    locate: Callable[[slice], dict[str, UnreadValues] | None] = lambda span: None
    """In place of `read`: where the values lie, for a kernel to read. None if it may not."""
    readers_ns: list[int] = dataclasses.field(default_factory=list)
    """CPU time that other threads have spent on it, and that nobody has counted yet."""


class Reader(Protocol):
    """Gets samples' stored values, by their rows in a `SampleIndex`."""

    def request(self, rows: Positions, prefetch: PrefetchRows = None) -> ReadRequest:
        """Start fetching, without waiting."""

    def sizes(self, rows: Positions) -> Positions:
        """The bytes that each sample takes in memory."""
