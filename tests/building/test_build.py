"""Building a store: what it holds, and what is refused."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppa
from conftest import STAGES, epoch_of, files_of, pipeline_on, same, write_photos


def test_a_store_is_the_same_bytes_with_any_number_of_builders(pipeline, tmp_path):
    for workers in (1, 3):
        ppa.build(pipeline, f"w{workers}", split="resize", workers=workers, shard_size="20kB")
    assert files_of(tmp_path / "w1") == files_of(tmp_path / "w3")


@pytest.mark.parametrize("split", ["packed", "none=0.2,packed=0.4,resize=0.4"])
def test_the_layout_depends_on_neither_the_sources_path_nor_its_files_times(photos, split):
    def layout(name, modified_s):
        for path in shutil.copytree(photos, Path(name)).glob("*/*"):
            os.utime(path, (modified_s, modified_s))
        pipeline = pipeline_on(name)
        store = ppa.build(pipeline, f"{name}-store", split=split, shard_size="8kB")
        assert len(store.manifest.shards) > 8
        loader = ppa.Loader(pipeline, store, shuffle="block", with_index=True)
        return store.rows.drop_columns("ppa.stamp"), epoch_of(loader, "index").tolist()

    assert layout("first", 1e9) == layout("second", 2e9)


def test_a_mix_keeps_each_share_at_its_split(pipeline):
    store = ppa.build(pipeline, "store", split="none=0.25,packed=0.25,resize=0.5")
    parts = [(part.split, part.samples, bool(part.shards)) for part in store.manifest.parts]
    assert parts == [("none", 6, False), ("packed", 6, True), ("resize", 12, True)]


def test_a_split_that_freezes_augmentation_must_be_asked_for(pipeline):
    with pytest.raises(ppa.InputError, match=r"would freeze random_crop.*allow_frozen=True"):
        ppa.build(pipeline, "store", split="random_flip")
    loader = ppa.Loader(
        pipeline,
        ppa.build(pipeline, "store", split="random_flip", allow_frozen=True),
        shuffle=False,
    )
    assert np.array_equal(epoch_of(loader), epoch_of(loader))


def test_a_store_works_without_its_source_unless_it_mixes_in_none(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    expected = epoch_of(ppa.Loader(pipeline))
    ppa.build(pipeline, "whole", split="packed")
    ppa.build(pipeline, "mixed", split="none=0.5,packed=0.5")
    shutil.rmtree("photos")
    assert np.array_equal(epoch_of(ppa.Loader(pipeline, "whole")), expected)
    with pytest.raises(ppa.StoreError, match="needs its source"):
        ppa.Loader(pipeline, "mixed")


def test_an_edit_spoils_a_store_only_if_it_is_offline(photos, store):
    online = pipeline_on(photos, [*STAGES[:2], {"center_crop": {"size": 8}}])
    assert epoch_of(ppa.Loader(online, store)).shape == (24, 8, 8, 3)
    offline = pipeline_on(photos, ["decode_image", {"resize": {"size": 41}}])
    with pytest.raises(ppa.StoreError, match=r'"size": 40.*"size": 41'):
        ppa.Loader(offline, store)


def test_a_folder_that_is_not_ours_is_left_alone(pipeline, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ppa.InputError, match="not a store's"):
        ppa.build(pipeline, tmp_path, split="packed", overwrite=True)
    assert files_of(tmp_path) == {"notes.txt": b"mine"}


def test_another_store_is_replaced_only_on_request(pipeline, tmp_path):
    ppa.build(pipeline, "store", split="packed")
    before = files_of(tmp_path / "store")
    with pytest.raises(ppa.StoreError, match="overwrite=True"):
        ppa.build(pipeline, "store", split="resize")
    ppa.build(pipeline, "store", split="packed")
    assert files_of(tmp_path / "store") == before
    store = ppa.build(pipeline, "store", split="resize", overwrite=True)
    listed = {file.name for file in store.manifest.files} | {"manifest.json", ".ppa-store"}
    assert set(files_of(store.path)) == listed


def test_only_what_is_new_or_changed_is_built_and_nothing_removed_stays(tmp_path):
    pipeline = pipeline_on(folder := write_photos(tmp_path / "photos", 12))

    def built():
        store = ppa.build(pipeline, "store", split="resize", shard_size="20kB")
        assert same(list(ppa.Loader(pipeline, store)), list(ppa.Loader(pipeline)))
        return store.outcome.built

    assert (built(), built()) == (12, 0)
    before = {name for name in files_of(tmp_path / "store") if name.startswith("shard")}
    write_photos(folder, 3, ["ant"])  # which shifts every label
    assert built() == 3
    assert before < set(files_of(tmp_path / "store"))
    (folder / "dog/001.jpg").write_bytes((folder / "dog/004.jpg").read_bytes())
    (folder / "cat/003.jpg").unlink()
    assert built() == 1
    assert not any(b"cat/003.jpg" in data for data in files_of(tmp_path / "store").values())


def test_a_store_inside_its_source_is_no_class_and_keeps_its_shuffle_mode(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    ppa.build(pipeline, "photos/cache", split="packed", shuffle="block")
    store = ppa.build(pipeline, "photos/cache", split="packed")
    assert (store.outcome.built, store.strategy.shuffle) == (0, "block")


def test_a_worker_never_pairs_a_new_store_with_the_old_labels(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    sent = pickle.dumps(ppa.Dataset(pipeline, ppa.build(pipeline, "store", split="packed"))._items)
    write_photos(tmp_path / "photos", 2, ["ant"])
    ppa.build(pipeline, "store", split="packed")
    with pytest.raises(ppa.StoreError, match="built again"):
        pickle.loads(sent)


def test_skipping_has_a_cap(tmp_path):
    pipeline = pipeline_on(folder := write_photos(tmp_path / "photos", 6))
    for number in range(11):
        (folder / f"cat/bad{number}.jpg").write_bytes(b"no")
    with pytest.raises(ppa.Error, match=r"more than 10 samples failed.*`max_rejects`"):
        ppa.build(pipeline, "store", split="resize", on_error="skip")
    store = ppa.build(pipeline, "store", split="resize", on_error="skip", max_rejects="70%")
    assert (len(store), len(ppa.Loader(pipeline, store, batch_size=1))) == (6, 6)


def test_a_bad_file_stops_a_build_by_name_or_is_skipped_and_listed(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    ppa.build(pipeline, "store", split="resize")
    bad = tmp_path / "photos/dog/001.jpg"
    bad.write_bytes(bad.read_bytes()[:-500])
    with pytest.raises(ppa.SampleError, match=r"dog/001.jpg: decode_image failed: the file ends"):
        ppa.build(pipeline, "store", split="resize")
    assert len(ppa.Store("store")) == 6
    store = ppa.build(pipeline, "store", split="resize", on_error="skip")
    assert [(r.key, r.stage) for r in store.manifest.rejects] == [("dog/001.jpg", "decode_image")]
    loader = ppa.Loader(pipeline, store, shuffle=False, with_index=True)
    assert epoch_of(loader, "index").tolist() == [0, 1, 3, 4, 5]
