import os
import shutil

import pytest

import ppa
from conftest import (
    epoch_of,
    pipeline_on,
    run_ppa,
    same,
    write_photos,
)
from ppa.building.store_folder import finished_files

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_flipped_byte_is_found_named_and_repaired(pipeline, codec):
    store = ppa.build(pipeline, "store", codec=codec, **BUILD)
    harmed, lost = finished_files(store.path, "shard")[:2]
    flip(harmed, 3000)
    with pytest.raises(ppa.ReadError, match=f"{harmed.name} is damaged"):
        epoch_of(ppa.Loader(pipeline, store, verify=True, on_error="skip"))
    lost.unlink()
    done = run_ppa("verify", "store")
    assert done.returncode == 1
    assert f"{harmed.name} does not match its checksum" in done.stdout
    assert f"{lost.name} is missing" in done.stdout
    found = ppa.verify("store", pipeline, repair=True)
    assert (found.ok, found.recomputed, 0 < found.rebuilt < 12) == (True, 8, True)
    assert same(list(ppa.Loader(pipeline, "store", verify=True)), list(ppa.Loader(pipeline)))


def test_a_damaged_index_is_refused_and_made_again_from_the_shards(pipeline):
    store = ppa.build(pipeline, "store", **BUILD)
    flip(store.path / store.manifest.index.name, 2000)
    with pytest.raises(ppa.StoreError, match=r"index-.* checksum"):
        ppa.Loader(pipeline, "store")
    assert ppa.verify("store", repair=True).rebuilt == 0
    assert ppa.verify("store").ok


def test_verify_says_how_the_source_has_changed_and_works_without_it(tmp_path):
    pipeline = pipeline_on(folder := write_photos(tmp_path / "photos", 6))
    ppa.build(pipeline, "store", **BUILD)
    (folder / "cat/000.jpg").write_bytes(b"other")
    (folder / "dog/001.jpg").unlink()
    write_photos(folder, 2, ["ant"])
    assert ppa.verify("store").source == (
        "1 sample changed, such as cat/000.jpg; 1 sample removed, such as dog/001.jpg; "
        "2 samples added"
    )
    with pytest.raises(ppa.InputError, match="a repair would drop them"):
        ppa.verify("store", repair=True)
    shutil.rmtree(folder)
    assert (ppa.verify("store").ok, ppa.verify("store").source_checked) == (True, False)


@pytest.mark.slow
def test_recomputing_finds_a_change_that_no_fingerprint_can(photos, monkeypatch):
    pipeline = pipeline_on(
        photos, ["decode_image", lambda image: image // int(os.getenv("BY", "2"))]
    )
    ppa.build(pipeline, "store", split="lambda")
    assert ppa.verify("store", pipeline).ok
    monkeypatch.setenv("BY", "3")
    assert len(ppa.verify("store", pipeline, samples=20).differing) == 20
    with pytest.raises(ppa.InputError, match="`pipeline`"):
        ppa.verify("store", repair=True)
