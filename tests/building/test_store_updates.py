"""Building over a store, or over what a failed build left."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppa
from conftest import files_of, only_batch, pipeline_on, same, write_photos
from ppa.building.store_writer import StoreWriter
from ppa.store.values import serialize_value
from ppa.store.writer import encode_record_batch

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}
SETTINGS = {"divisor": 1}


def divided(image):
    return image // SETTINGS["divisor"]


def shard_files():
    return sorted(Path("store").glob("shard-*.arrow"))


def fail_before_the_manifest(pipeline, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoreWriter, "_index", lambda *_: os.mkdir("store"))
        with pytest.raises(ppa.Error, match=r"writing to .*store failed"):
            ppa.build(pipeline, "store", **BUILD | options)


def test_a_build_follows_a_variable_that_changed_after_the_pipeline_was_used(photos, monkeypatch):
    stages = ["decode_image", {"center_crop": {"size": 8}}, divided]
    ppa.build(pipeline := pipeline_on(photos, stages), "first", split="divided")
    with monkeypatch.context() as patch:
        patch.setitem(SETTINGS, "divisor", 2)
        with pytest.raises(ppa.StoreError, match="in: SETTINGS"):
            ppa.build(pipeline, "first", split="divided")
        ppa.build(pipeline, "second", split="divided")
    with pytest.raises(ppa.StoreError, match="in: SETTINGS"):
        ppa.Loader(pipeline_on(photos, stages), "second")


@pytest.mark.parametrize("index_is_lost", [False, True])
def test_a_large_share_is_dropped_only_on_request(tmp_path, index_is_lost):
    pipeline = pipeline_on(write_photos(tmp_path / "photos"))
    store = ppa.build(pipeline, "store", **BUILD)
    if index_is_lost:
        (store.path / store.manifest.index.name).unlink()
    before = files_of("store")
    shutil.rmtree("photos/dog")
    with pytest.raises(ppa.StoreError, match=r"drop 8 of its 24 samples.*allow_drop=True"):
        ppa.build(pipeline, "store", **BUILD)
    assert files_of("store") == before
    store = ppa.build(pipeline, "store", allow_drop=True, **BUILD)
    assert (len(store), store.outcome.built) == (16, 0)


def test_new_files_do_not_hide_the_loss_of_old_ones(tmp_path):
    pipeline = pipeline_on(folder := write_photos(tmp_path / "photos"))
    ppa.build(pipeline, "store", **BUILD)
    shutil.rmtree("photos/dog")
    write_photos(folder, 10, ["ant"])
    with pytest.raises(ppa.StoreError, match=r"drop 8 of its 24 samples, such as dog/001\.jpg"):
        ppa.build(pipeline, "store", **BUILD)


def test_a_filter_that_now_leaves_out_most_samples_is_a_loss_too(tmp_path):
    folder = write_photos(tmp_path / "photos")
    keep = ppa.Python(lambda data: len(data) > 10, kind="filter", name="keep")
    ppa.build(pipeline := pipeline_on(folder, [keep]), "store", split="keep")
    for path in (folder / "dog").iterdir():
        path.write_bytes(b"empty")
    with pytest.raises(ppa.StoreError, match=r"drop 8 of its 24 .* the stages now leave them out"):
        ppa.build(pipeline, "store", split="keep")
    assert len(ppa.Store("store")) == 24


def test_a_small_loss_is_reported(tmp_path, capsys):
    pipeline = pipeline_on(write_photos(tmp_path / "photos"))
    ppa.build(pipeline, "store", split="packed")
    os.unlink("photos/dog/001.jpg")
    assert len(ppa.build(pipeline, "store", split="packed")) == 23
    assert "drops 1 of its 24 samples, such as dog/001.jpg" in capsys.readouterr().err


def test_overwriting_uses_nothing_of_an_unfinished_build(pipeline):
    fail_before_the_manifest(pipeline)
    shutil.copytree("store", "resumed")
    assert ppa.build(pipeline, "resumed", **BUILD).outcome.built == 0
    assert ppa.build(pipeline, "store", overwrite=True, **BUILD).outcome.built == 24


def test_a_damaged_shard_of_an_unfinished_build_is_made_again(pipeline):
    fail_before_the_manifest(pipeline)
    data = bytearray((shard := shard_files()[0]).read_bytes())
    data[3000] ^= 1
    shard.write_bytes(data)
    assert 0 < ppa.build(pipeline, "store", **BUILD).outcome.built < 24
    assert ppa.verify("store").ok


def test_shards_that_cannot_serve_are_removed_before_room_is_needed(pipeline, monkeypatch):
    fail_before_the_manifest(pipeline, split="normalize")
    assert shard_files()
    present = []
    monkeypatch.setattr(StoreWriter, "_check_room", lambda *_: present.append(shard_files()))
    ppa.build(pipeline, "store", **BUILD)
    assert present == [[]]


@pytest.mark.parametrize("text", ["", "{", '{"format": "ppa-store", "version": 2}'])
def test_a_damaged_manifest_is_replaced_on_request(pipeline, text):
    ppa.build(pipeline, "store", **BUILD)
    Path("store/manifest.json").write_text(text)
    with pytest.raises(ppa.StoreError, match=r"damaged.*overwrite=True"):
        ppa.build(pipeline, "store", **BUILD)
    store = ppa.build(pipeline, "store", overwrite=True, **BUILD)
    assert same(only_batch(pipeline, store), only_batch(pipeline))


def test_a_build_mends_a_damaged_index(pipeline):
    store = ppa.build(pipeline, "store", **BUILD)
    data = bytearray((index := store.path / store.manifest.index.name).read_bytes())
    data[2000] ^= 1
    index.write_bytes(data)
    assert ppa.build(pipeline, "store", **BUILD).outcome.built == 0
    assert ppa.verify("store").ok


def test_a_store_that_was_opened_before_a_rebuild_says_so(tmp_path):
    pipeline = pipeline_on(folder := write_photos(tmp_path / "photos", 6))
    ppa.build(pipeline, "store", **BUILD)
    opened = ppa.Store("store")
    write_photos(folder, 2, ["ant"])
    ppa.build(pipeline, "store", **BUILD)
    with pytest.raises(ppa.StoreError, match="built again since it was opened"):
        opened[0]


@pytest.mark.parametrize("name", ["x.dtype", "x.checksum", "ppa.key"])
def test_a_field_never_takes_a_column_of_the_stores_own(name):
    value = serialize_value(np.zeros(2))
    with pytest.raises(ppa.InputError, match=f'the name "{name}"'):
        encode_record_batch([0], [{"x": value, name: value}], "none")
