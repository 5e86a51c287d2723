"""The interface of a reader: it starts reads without waiting, and later gives their values."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ppa.errors import BadValueError
from ppa.pipeline.lazy import Frames, LazyValue, StreamedFile, leading_part
from ppa.sources.catalog import Positions
from ppa.store.packed import PackedValues
from ppa.store.store import Allocator, UnreadValues
from ppa.store.values import serialize_value

PrefetchRows = Positions | None
"""Under block shuffling, a row of each block that is now to be fetched."""
ChooseFrames = Callable[[int, int], list[int]]
"""Given a sample's place in a request and its video's length, the frames that will be used."""
Clips = Mapping[str, ChooseFrames] | None
"""By field. It only tells a reader what to fetch ahead: any frame can still be read."""
Columns = dict[str, PackedValues | list[Any]]
"""Each field's values for several samples."""


def stored_size(value: Any) -> int:
    """The bytes that a value takes in a store, or roughly in memory if it can't be stored."""
    if isinstance(value, StreamedFile):
        return value.size
    if isinstance(value, Frames):
        blank = value.blank_frame()
        return len(value) * stored_size(
            blank if isinstance(blank, np.ndarray) else leading_part(value)
        )
    with contextlib.suppress(BadValueError):
        return len(serialize_value(value)[0])
    return sys.getsizeof(value)


def touch(columns: Columns) -> None:
    """Make the reads that the lazy values among these columns have put off."""
    for column in columns.values():
        for value in column if isinstance(column, list) else ():
            if isinstance(value, LazyValue):
                value.touch()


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

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        """Start fetching, without waiting."""

    def sizes(self, rows: Positions) -> Positions:
        """The bytes that each sample takes in memory."""
