"""Writing serialized samples into a store's shards, which are Arrow IPC files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import xxhash

from ppa.errors import InputError
from ppa.pipeline.type_check import name_clash
from ppa.storage import durable
from ppa.storage.locations import Location
from ppa.store.codecs import Codec
from ppa.store.paged import PAGED_DTYPES, table_bytes
from ppa.store.seek_tables import is_seek_column, seek_column
from ppa.store.shard_rows import write_rows_file
from ppa.store.spool import BlockwiseSink, joined
from ppa.store.values import FlatValue, serialize_value

KEY_COLUMN, ID_COLUMN, STAMP_COLUMN = "ppa.key", "ppa.id", "ppa.stamp"
MAX_SHARD_ROWS = 65_536
"""Building and opening a store hold one shard's rows of the index at a time."""


def encode_record_batch(
    ids: Sequence[int],
    samples: Sequence[Mapping[str, FlatValue]],
    codec: str,
    seek_tables: Mapping[str, Sequence[bytes]] | None = None,
) -> pa.RecordBatch:
    """Copy serialized samples, their ids and some fields' seek tables into a record batch."""
    columns, compress = {ID_COLUMN: pa.array(ids, pa.uint64())}, Codec(codec).compress
    for sample in samples:
        check_fields(samples[0], sample)
    if clash := name_clash(samples[0]):
        raise InputError(f"{clash}. Rename that field.")
    if taken := next(filter(is_seek_column, samples[0]), None):
        raise InputError(f'a store keeps the name "{taken}" for itself. Rename that field.')
    # Seek tables come first, so that blocks are cut between record batches and do not overlap.
    values = {
        seek_column(field): list(map(serialize_value, tables))
        for field, tables in (seek_tables or {}).items()
    }
    values |= {field: [sample[field] for sample in samples] for field in sorted(samples[0])}
    for field, own in values.items():
        _, dtypes, shapes = zip(*own, strict=True)
        # A paged value is compressed page by page, and its table has the pages' checksums.
        stored = [flat if dtype in PAGED_DTYPES else compress(flat) for flat, dtype, _ in own]
        checked = (
            flat[-table_bytes(dtype, shape) :] if dtype in PAGED_DTYPES else flat
            for flat, dtype, shape in zip(stored, dtypes, shapes, strict=True)
        )
        offsets = np.cumsum([0, *map(len, stored)], dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), joined(stored)]
        columns[field] = pa.Array.from_buffers(pa.large_binary(), len(stored), buffers)
        columns[f"{field}.dtype"] = pa.array(dtypes, pa.string())
        columns[f"{field}.shape"] = pa.array(shapes, pa.large_list(pa.int64()))
        checksums = map(xxhash.xxh3_64_intdigest, checked)  # type: ignore[arg-type]
        columns[f"{field}.checksum"] = np.fromiter(checksums, np.uint64, len(stored))
    return pa.record_batch(columns)


def check_fields(first: Iterable[str], other: Iterable[str]) -> None:
    if differing := set(first) ^ set(other):
        raise InputError(f'only some samples have the field "{min(differing)}". Give it to all.')


def write_arrow_file(
    folder: Location, kind: str, batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> durable.ChecksummedFile:
    """Write an Arrow IPC file, and return it complete but not yet committed."""
    sink = durable.ChecksummedFile(folder, kind)
    try:
        with pa.ipc.new_file(BlockwiseSink(sink), schema) as writer:
            for batch in batches:
                check_fields(schema.names, batch.schema.names)
                writer.write_batch(batch)
    except BaseException:
        sink.close()
        raise
    return sink


def write_shards(
    folder: Location,
    runs: Iterable[Iterable[pa.RecordBatch]],
    max_bytes: int,
    metadata: Mapping[str, str],
    before_commit: Callable[[], None],
) -> list[Location]:
    """Write a shard for each run of batches, or several if it outgrows `max_bytes`.

    Each is committed while the next is written. Those that were finished survive an error.
    """

    def one_shard(batch: pa.RecordBatch | None) -> Iterator[pa.RecordBatch]:
        size = rows = 0
        while batch is not None:
            yield batch
            size, rows = size + batch.get_total_buffer_size(), rows + len(batch)
            batch = next(remaining, None) if size < max_bytes and rows < MAX_SHARD_ROWS else None

    commits: list[Future[Location]] = []
    with ThreadPoolExecutor(1) as syncer:
        for remaining in map(iter, runs):
            for first in remaining:
                schema = first.schema.with_metadata(metadata)
                sink = write_arrow_file(folder, "shard", one_shard(first), schema)
                before_commit()
                if commits:
                    commits[-1].result()  # so that a slow or failing disk is felt at once
                commits.append(syncer.submit(sink.commit, write_rows_file))
    return [commit.result() for commit in commits]
