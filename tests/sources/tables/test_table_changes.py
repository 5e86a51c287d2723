"""Tables that change under a loader or a store."""

import json
import os

import pyarrow as pa
import pyarrow.feather
import pytest

import ppa
from conftest import encoded, only_batch, pixels
from ppa.sources.dispatch import list_source
from table_files import WRITERS, numbered_rows, on_table, write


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
