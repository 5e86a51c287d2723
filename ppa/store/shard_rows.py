"""Reading a finished shard's rows, and the byte ranges of their values.

A local shard is mapped. An object would have to be fetched whole, so its rows are also kept beside
it, without their values, in a `.rows` file.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.storage.block_cache import CHECKSUM_BYTES, has_valid_checksum, trailing_checksum
from ppa.storage.interface import R
from ppa.storage.locations import Location, is_url, storage_path
from ppa.store.seek_tables import is_seek_column, seek_column

ROWS_FILE_NAME = re.compile(r"shard-[0-9a-f]{16}\.rows")


def value_columns(schema: pa.Schema) -> list[str]:
    """The names of a shard's or an index's fields, and of their seek tables."""
    return [name.removesuffix(".checksum") for name in schema.names if name.endswith(".checksum")]


def fields_of(schema: pa.Schema) -> list[str]:
    return [name for name in value_columns(schema) if not is_seek_column(name)]


def fields_with_seek_tables(rows: pa.Table) -> set[str]:
    """The fields of which some value in a shard has a seek table."""
    shapes = {field: f"{seek_column(field)}.shape" for field in fields_of(rows.schema)}
    return {
        field
        for field, name in shapes.items()
        if name in rows.column_names and pc.max(pc.list_flatten(rows[name])).as_py()
    }


def map_arrow_file(path: Location) -> tuple[pa.Table, int]:
    """Map an Arrow file. Returns its table, and the address of its first byte."""
    data = storage_path(path).memory_map()
    return pa.ipc.open_file(data).read_all(), data.address


def _scan_value_ranges(path: Location) -> pa.Table:
    table, address = map_arrow_file(path)
    for field in value_columns(table.schema):
        offsets, lengths = [], []
        for chunk in table[field].chunks:
            _, bounds, data = chunk.buffers()
            edges = np.frombuffer(bounds, np.int64, len(chunk) + 1)
            offsets.append(edges[:-1] + (data.address - address if edges[-1] else 0))
            lengths.append(np.diff(edges))
        table = (
            table.drop_columns(field)
            .append_column(f"{field}.offset", pa.array(np.concatenate(offsets)))
            .append_column(f"{field}.length", pa.array(np.concatenate(lengths)))
        )
    # Copied, since a mapping that lives on would keep the shard in the page cache.
    return table.take(np.arange(len(table)))


def _rows_file(shard: Location) -> Location:
    return shard.parent / f"{shard.name.removesuffix('.arrow')}.rows"


def write_rows_file(copy: Path, shard: Location) -> None:
    table, sink = _scan_value_ranges(copy), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    data = sink.getvalue().to_pybytes()
    _rows_file(shard).write_bytes(data + trailing_checksum(data))


def read_value_ranges(shard: Location) -> pa.Table:
    """A shard's rows, with each value replaced by its offset and length."""
    with contextlib.suppress(FileNotFoundError):  # only a shard that ppa uploaded has that file
        if has_valid_checksum(data := _rows_file(shard).read_bytes()):
            return pa.ipc.open_stream(data[:-CHECKSUM_BYTES]).read_all()
    return _scan_value_ranges(shard)


def read_shard_metadata(shard: Location) -> pa.Table:
    """A shard's schema and at least the columns that are not values, read the quickest way."""
    return read_value_ranges(shard) if is_url(shard) else map_arrow_file(shard)[0]


def map_files(read: Callable[[Location], R], paths: Sequence[Location]) -> Iterable[R]:
    """`map` over files that lie on one storage. Objects are read several at a time."""
    return storage_path(paths[0]).map_reads(read, paths, large=True) if paths else ()
