"""Parquet and Arrow tables: their values, their damage, and the cache of row groups."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as parquet
import pytest
import torch

import ppa
from conftest import only_batch, same
from ppa.sources.dispatch import list_source
from ppa.sources.tables import records as cells
from table_files import WRITERS, numbered_rows, on_table, read, write, write_stream

MOMENT = datetime.datetime(2024, 2, 29, 12, 30, 15, 250)


def nested(kind):
    return pa.list_(pa.list_(kind))


@pytest.mark.parametrize("name", WRITERS)
def test_values_and_dtypes_come_back_as_saved_also_from_a_store(name):
    boxes = [[[1, 2], [3, 4]], [], [[5, 6]]]
    objects = {
        "day": [MOMENT.date()] * 3,
        "moment": [MOMENT] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
        "id": [2**60 + 1, None, 3],
    }
    columns = {
        "floats": pa.array(boxes, nested(pa.float32())),
        "shorts": pa.array(boxes, nested(pa.int16())),
        "longs": pa.array(boxes, nested(pa.int64())),
        "fixed": pa.array(boxes, pa.large_list(pa.list_(pa.uint8(), 2))),
        "weight": pa.array([0.5, 1, 2], pa.float32()),
    }
    WRITERS[name](pa.table({"text": list("abc"), **objects, **columns}), name)
    pipeline = on_table(name, ["decode_text"], extras=[*objects, *columns])
    batch = only_batch(pipeline)
    assert {field: batch[field] for field in objects} == objects
    dtypes = [torch.float32, torch.int16, torch.int64, torch.uint8, torch.float32]
    assert [batch[field].dtype for field in columns] == dtypes
    assert batch["shorts"].tolist() == [[[1, 2], [3, 4]], [[0, 0], [0, 0]], [[5, 6], [0, 0]]]
    store = ppa.build(pipeline, "store", split="decode_text", workers=1, quiet=True)
    assert same(only_batch(pipeline, store), batch)


def test_ragged_lists_structs_gaps_and_nanoseconds_keep_what_was_saved():
    columns = {
        "ragged": pa.array([[[1.5], [2, 3]]], nested(pa.float32())),
        "struct": pa.array([{"ids": [1]}], pa.struct([("ids", pa.list_(pa.int8()))])),
        "gaps": pa.array([[2**60 + 1, None]]),
        "ns": pa.array([1_700_000_000_000_000_001], pa.timestamp("ns")),
    }
    parquet.write_table(pa.table({"text": ["a"], **columns}), "t.parquet")
    got = {field: values[0] for field, values in read("t.parquet", extras=[*columns]).items()}
    assert same(got["ragged"], [np.float32([1.5]), np.float32([2, 3])])
    assert same(got["struct"], {"ids": np.int8([1])})
    assert got["gaps"] == [2**60 + 1, None]
    assert got["ns"] == np.datetime64(1_700_000_000_000_000_001, "ns")


def test_a_damaged_column_matters_only_if_it_is_used():
    table = pa.table({"text": ["a", "b"], "other": ["x" * 99, "y" * 99]})
    parquet.write_table(
        table, "t.parquet", compression="none", write_page_checksum=True, write_statistics=False
    )
    write("t.parquet", Path("t.parquet").read_bytes().replace(b"xxxx", b"zzzz"))
    assert read("t.parquet") == {"text": ["a", "b"]}
    with pytest.raises(ppa.Error, match=r"t\.parquet can't be read"):
        read("t.parquet", extras=["other"])


def test_arrow_streams_that_are_joined_or_cut_are_refused():
    write_stream(pa.table({"text": ["a", "b"]}), "t.arrow")
    whole = Path("t.arrow").read_bytes()
    for name, data in {"joined.arrow": whole * 2, "cut.arrow": whole[:-8]}.items():
        with pytest.raises(ppa.InputError, match=name.removesuffix(".arrow") + ".*(joined|cut)"):
            read(write(name, data))


def test_a_shuffled_epoch_reads_each_row_group_once(monkeypatch):
    parquet.write_table(numbered_rows(2000), "t.parquet", row_group_size=10)
    loads, load = [], cells.RowGroupCache._load
    monkeypatch.setattr(cells.RowGroupCache, "_load", lambda *its: loads.append(1) or load(*its))
    loader = ppa.Loader(on_table("t.parquet"), workers=1, executor="threads")
    texts = [text for batch in loader for text in batch["text"]]
    assert sorted(texts) == sorted(f"row {n}" for n in range(2000))
    assert len(loads) == 200


def test_row_groups_beyond_the_cache_are_dropped_and_read_again(monkeypatch):
    parquet.write_table(numbered_rows(500), "t.parquet", row_group_size=10)
    monkeypatch.setattr(cells, "_CACHE_BYTES", 1000)
    records, order = list_source(on_table("t.parquet")).records, np.arange(500) * 7 % 500
    got = [records.read(piece)["text"] for piece in np.split(order, 50)]
    assert np.concatenate(got).tolist() == [f"row {n}" for n in order]
    assert sum(table.nbytes for table, _ in records._cache._cached.values()) <= 1000
