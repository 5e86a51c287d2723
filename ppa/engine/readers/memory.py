"""The reader for `cache="memory"`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ppa.engine.readers.base import Clips, Columns, PrefetchRows, Reader, ReadRequest
from ppa.pipeline.lazy import LazyValue
from ppa.sources.catalog import Positions
from ppa.store.packed import ALIGNMENT, PackedValues, ValueLayout
from ppa.store.store import Allocator
from ppa.store.values import ByteArray


def _in_memory(column: PackedValues | list[Any]) -> PackedValues | list[Any]:
    if isinstance(column, PackedValues):
        return column
    return [value.in_memory() if isinstance(value, LazyValue) else value for value in column]


class MemoryReader:
    """Holds another reader's samples in RAM, decompressed, and gives them without a copy."""

    _PIECE = 64

    def __init__(self, reader: Reader, rows: Positions, fields: int, workers: int) -> None:
        self._rows = rows
        self._sizes = reader.sizes(rows)
        firsts = range(0, len(rows), self._PIECE)
        padding = 2 * ALIGNMENT * fields  # each field may have seek tables too
        room = np.add.reduceat(self._sizes + padding, firsts) & -ALIGNMENT
        arena = np.empty(room.sum(), np.uint8)

        def load(first: int, start: int) -> Columns:
            def allocate(size: int) -> ByteArray:
                nonlocal start
                start += size
                return arena[start - size : start]

            request = reader.request(rows[first : first + self._PIECE])
            columns = request.read(slice(None), allocate)
            return {name: _in_memory(column) for name, column in columns.items()}

        def joined(pieces: list[Any]) -> PackedValues | list[Any]:
            if isinstance(pieces[0], PackedValues):
                return packed(pieces)
            return [value for piece in pieces for value in piece]

        def packed(pieces: list[PackedValues]) -> PackedValues:
            starts = np.concatenate([piece.addresses for piece in pieces]) - arena.ctypes.data
            table = np.concatenate([piece.layout.table for piece in pieces])
            found = [piece.seek_tables for piece in pieces if piece.seek_tables is not None]
            seek_tables = packed(found) if len(found) == len(pieces) else None
            layout = ValueLayout(pieces[0].layout.dtypes, table)
            return PackedValues(arena, starts, layout, seek_tables)

        with ThreadPoolExecutor(workers) as pool:
            pieces = list(pool.map(load, firsts, room.cumsum() - room))
        self._fields = {name: joined([piece[name] for piece in pieces]) for name in pieces[0]}

    def sizes(self, rows: Positions) -> Positions:
        return self._sizes[np.searchsorted(self._rows, rows)]

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        held = np.searchsorted(self._rows, rows)

        def read(span: slice, _: Allocator) -> Columns:
            return {
                name: column.take(held[span])
                if isinstance(column, PackedValues)
                else copy.deepcopy([column[row] for row in held[span]])
                for name, column in self._fields.items()
            }

        return ReadRequest(read)
