"""Parquet and Arrow tables, folders of tables, and tables that change."""

import datetime
import decimal
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as parquet
import pytest
import torch

import ppa
from conftest import encoded, only_batch, pixels, same
from ppa.sources.dispatch import list_source
from ppa.sources.tables import records as cells
from table_files import on_table, read, write


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "t.parquet": parquet.write_table,
    "t.feather": pyarrow.feather.write_feather,
    "t.arrow": write_stream,
}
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


def numbered_rows(count, first=0):
    numbers = range(first, first + count)
    return pa.table({"text": [f"row {n}" for n in numbers], "label": [n % 3 for n in numbers]})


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
    assert sum(table.nbytes for table, _ in records._cache._held.values()) <= 1000


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_table_that_is_replaced_under_a_loader_is_refused(name, executor):
    WRITERS[name](numbered_rows(6), name)
    with ppa.Loader(on_table(name, labels="label"), executor=executor, workers=1) as loader:
        list(loader)
        WRITERS[name](numbered_rows(6, first=1), "new")
        os.replace("new", name)
        with pytest.raises(ppa.Error, match="has changed since it was listed"):
            list(loader)


def test_a_text_table_is_read_once_and_a_store_of_it_goes_stale():
    pipeline = on_table(write("t.csv", "text,label\na,0\nb,1\n"), ["decode_text"], labels="label")
    store = ppa.build(pipeline, "store", split="decode_text", workers=1, quiet=True)
    loader = ppa.Loader(pipeline, shuffle=False)
    for changed in ("text,label\na,0\nc,1\n", "text,label\na,1\nb,0\n"):
        write("t.csv", changed)
        assert not ppa.verify(store, pipeline, quiet=True).ok
    (batch,) = loader
    assert (batch["text"], batch["label"].tolist()) == (["a", "b"], [0, 1])
    write("t.csv", "label;unused;text\r\n0;x;a\r\n1;y;b\r\n")
    assert ppa.verify(store, pipeline, quiet=True).ok


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.jsonl"])
def test_a_file_that_a_media_cell_names_is_stored_again_when_it_changes(name):
    rows = [{"image": {"bytes": None, "path": f"{n}.png"}} for n in range(3)]
    for n in range(3):
        write(f"{n}.png", encoded(pixels(n, 4, 4), "PNG"))
    if name in WRITERS:
        media = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        WRITERS[name](pa.Table.from_pylist(rows, pa.schema([("image", media)])), name)
    else:
        write(name, "\n".join(map(json.dumps, rows)))
    pipeline = on_table(name, ["decode_image"], field="image")
    options = {"split": "decode_image", "workers": 1, "quiet": True}
    store = ppa.build(pipeline, "store", **options)
    write("1.png", encoded(pixels(9, 4, 4), "PNG"))
    assert not ppa.verify(store, pipeline, quiet=True).ok
    store = ppa.build(pipeline, "store", **options)
    assert only_batch(pipeline, store)["image"][1].tolist() == pixels(9, 4, 4).tolist()


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("Train.csv", "DEV.csv"),
        ("trn.csv", "holdout.csv"),
        ("train/a.csv", "eval/a.csv"),
        ("data.csv", "test.csv"),
        ("reviews.csv", "reviews_validation.csv"),
    ],
)
def test_a_folder_with_a_held_out_table_is_refused(names):
    for name in names:
        write(f"set/{name}", "text\na\n")
    with pytest.raises(ppa.InputError, match="would be mixed"):
        read("set")


def test_a_folders_metadata_and_the_archive_of_a_table_add_no_rows():
    write("set/a.jsonl", '{"text": "a"}')
    write("set/a.jsonl.gz", gzip.compress(b'{"text": "a"}'))
    write("set/b.json", '[{"text": "b"}]')
    write("set/dataset_info.json", '{"features": {}}')
    write("set/README.txt", "Two rows")
    assert read("set") == {"text": ["a", "b"]}


def test_a_table_in_a_bucket_reads_as_a_local_one(s3):
    write("set/a/t.csv.gz", gzip.compress(b"text,label\nrow 0,0\nrow 1,1\n"))
    os.makedirs("set/b")
    parquet.write_table(numbered_rows(2), "set/b/t.parquet")
    url = s3.upload("set", "set")
    for folder in "ab":
        got = read(f"{url}/{folder}", labels="label")
        assert got == {"text": ["row 0", "row 1"], "label": ["0", "1"]}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["cat", "Cat"], "both 'Cat' and 'cat'"),
        (["0", "1", "NA"], "'NA' among numbers"),
        (["1", "01"], "both '01' and '1'"),
        (["0.5", "1"], "fractions"),
        (["1", ""], 'row 2 has no "label"'),
    ],
)
def test_labels_that_are_in_doubt_are_refused(cells, message):
    path = write("t.csv", "text,label\n" + "".join(f"a,{cell}\n" for cell in cells))
    with pytest.raises(ppa.InputError, match=message):
        read(path, labels="label")


RECORDED = {
    "a.csv": (
        'Title\ntext,label,n,w,code,note\none,cat,1,0.5,007,x\n"two, too",dog,2,,008,\n',
        "e103f91d52b2a491",
    ),
    "b.csv": (
        "text;label;n;w;code;note\r\none;1;1;18,5;007;2024-01-01\r\ntwo;0;2;9;008;n/a\r\n",
        "b7f98b80a90b4dcd",
    ),
    "c.csv": (
        'text, label, n, w, code, note\none, cat, 1, 2, a, b\n"two, too", dog, 2, 3, c, d\n',
        "72f132652367004b",
    ),
    "d.jsonl": (
        '{"text":"é","label":"a","n":[1,2],"w":1,"code":{"a":1,"b":"x"},"note":null}\n'
        '{"text":"b","label":"b","n":[],"w":0.5,"code":{"a":2,"b":"y"}}\n',
        "a931d1ccad64bb6b",
    ),
    "e.jsonl": (
        '{"text":"a","label":true,"n":[[1.5,2]],"w":true,"code":["a"],"note":[{"x":1.5}]}\n'
        '{"text":"b","label":false,"n":[[1,2],[3,4]],"w":false,"code":[],"note":[{"x":2}]}\n',
        "6d5ab262e1bec60d",
    ),
    "f.jsonl": (
        '{"text":"a","label":1.0,"n":1,"w":1,"code":{"a":1,"b":2},"note":"x"}\n'
        '{"text":"b","label":0.0,"n":null,"w":2,"code":{"b":1,"a":2},"note":"y"}\n',
        "a759585551db4bdd",
    ),
}
"""By its name: a table, and the digest that version 0.1 wrote into its stores."""


@pytest.mark.parametrize("name", RECORDED)
def test_a_store_of_format_1_still_knows_its_table(name):
    content, digest = RECORDED[name]
    pipeline = on_table(write(name, content), labels="label", extras=["n", "w", "code", "note"])
    assert list_source(pipeline).has_digest(digest)
    write(name, content.replace("2", "3"))
    assert not list_source(pipeline).has_digest(digest)
