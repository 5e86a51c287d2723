"""Compressed tar files, which are read in one pass into a store."""

import bz2
import gzip
import lzma
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ppa
from conftest import only_batch, pipeline_on, same
from ppa.sources import compressed_tars
from source_checks import FIXED, photo_rows
from tar_files import on_tar, write_tar

COMPRESSORS = {
    ".tar.gz": gzip.compress,
    ".TGZ": lambda data: gzip.compress(data[:700]) + gzip.compress(data[700:]),  # as bgzip writes
    "-piped.tgz": lambda data: gzip.compress(data) + bytes(999),  # as bsdtar pads it
    "-pzstd.tar.zst": lambda data: b"P*M\x18\4" + bytes(7) + pa.compress(data, "zstd", True),
    ".tar.bz2": bz2.compress,
    ".tar.xz": lzma.compress,
    ".tar.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".tar.lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    ".tgz": bytes,  # a browser has unpacked it, and kept its name
    ".tar": bytes,
}


def write_compressed(path, members, compress=gzip.compress):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(compress(write_tar("plain", members).read_bytes()))


def numbered(first, count, size=8):
    random = np.random.default_rng(first)
    return {f"{n:04d}.bin": random.bytes(size) for n in range(first, first + count)}


def stored(path, **options):
    store = ppa.build(on_tar(path), "store", split="packed", quiet=True, **options)
    return store.outcome.built, only_batch(on_tar(path), "store")["image"]


def test_every_compression_gives_its_members_and_their_links():
    expected = []
    for number, (ending, compress) in enumerate(COMPRESSORS.items()):
        members = numbered(2 * number, 2)
        link = {"z.bin": (tarfile.LNKTYPE, min(members))}
        write_compressed(f"set/{number:02}{ending}", members | link, compress)
        expected += [*members.values(), members[min(members)]]
    assert stored("set") == (len(expected), expected)
    assert not list(Path("store").glob("*.partial"))


def test_one_file_in_two_compressions_is_not_read_twice():
    write_compressed("set/a.tar.gz", numbered(0, 2))
    write_compressed("set/a.tar.bz2", numbered(0, 2), bz2.compress)
    with pytest.raises(ppa.InputError, match=r"a\.tar\.bz2 and a\.tar\.gz seem to be one"):
        stored("set")


def test_a_change_is_seen_in_a_file_whose_end_holds_no_checksum():
    def in_blocks(data):
        return gzip.compress(data, 0, mtime=0) + bytes(2**18)

    members = numbered(0, 3, size=2**18)
    write_compressed("a.tar.gz", members, in_blocks)
    stored("a.tar.gz")
    write_compressed("a.tar.gz", members := members | numbered(1, 1, size=2**18), in_blocks)
    assert stored("a.tar.gz")[1] == [*members.values()]


def test_an_export_takes_its_folder_before_it_unpacks_and_keeps_the_copy_there(monkeypatch):
    def export(folder, split="packed"):
        return ppa.build(on_tar("a.tar.gz"), folder, split=split, format="parquet", quiet=True)

    def unpack(path, copy, *rest, original=compressed_tars._unpack):
        copies.append(copy)
        return original(path, copy, *rest)

    write_compressed("a.tar.gz", numbered(0, 3))
    copies = []
    monkeypatch.setattr(compressed_tars, "_unpack", unpack)
    assert export("out").samples == 3
    for arguments, message in [(["out"], "an export already"), (["new", "typo"], "not known")]:
        with pytest.raises(ppa.InputError, match=message):
            export(*arguments)
    (copy,) = copies
    assert copy.parent.parent == Path("out").absolute()
    copy.parent.mkdir()
    copy.write_bytes(b"what a killed export leaves")
    assert [it.bytes for it in ppa.clean(remove=True)] == [27]
    assert not copy.parent.exists()


def test_init_and_a_build_give_the_photos_and_their_labels():
    members = {}
    for label, name, data in photo_rows():
        members |= {name: data, name[:-3] + "cls": label.encode()}
    write_compressed("set/train.tar.gz", members)
    assert len(ppa.init("set")) == 6
    pipeline = ppa.Pipeline(source=ppa.load("pipeline.yaml").source, stages=FIXED)
    with pytest.raises(ppa.InputError, match=r"train\.tar\.gz is compressed.*Build a store"):
        ppa.Loader(pipeline)
    with pytest.raises(ppa.InputError, match='Split at "packed" or later'):
        ppa.build(pipeline, "store", split="none=0.5,resize=0.5")
    ppa.build(pipeline, "store", split="resize")
    assert same(only_batch(pipeline, "store"), only_batch(pipeline_on("data", FIXED)))


def test_a_check_unpacks_only_the_start_and_estimates_the_rest(monkeypatch):
    monkeypatch.setattr(compressed_tars, "HEAD_BYTES", 2**20)
    write_compressed("a.tar.gz", numbered(0, 300, size=30_000))
    Path("a.tar.gz").write_bytes(Path("a.tar.gz").read_bytes()[:-9])  # which it must not reach
    checked = ppa.check(on_tar("a.tar.gz"))
    assert 100 < checked.source_samples < 400
    assert "only 34 samples of about" in checked.notes[0]
    with pytest.raises(ppa.InputError, match=r"a\.tar\.gz is damaged or cut short"):
        stored("a.tar.gz")
    assert os.listdir("store") == [".ppa-store"]


def test_a_store_follows_its_files_without_unpacking_them_again(monkeypatch):
    for number in range(2):
        write_compressed(f"set/{number}.tar.gz", numbered(10 * number, 10))
    _, values = stored("set")
    shutil.copytree("set", "copy", copy_function=shutil.copyfile)
    with monkeypatch.context() as patched:
        patched.setattr(compressed_tars, "_unpack", None)
        assert stored("set") == (0, values)
        assert only_batch(on_tar("copy"), "store")["image"] == values
        assert ppa.verify("store").ok
    write_compressed("set/2.tar.gz", more := numbered(20, 3))
    with pytest.raises(ppa.StoreError, match="stale: tar files have been added"):
        ppa.Loader(on_tar("set"), "store")
    assert not ppa.verify("store").ok
    assert stored("set") == (3, [*values, *more.values()])
    os.remove("set/0.tar.gz")
    with pytest.raises(ppa.StoreError, match="would drop 10 of its 23 samples"):
        stored("set")
    shutil.rmtree("set")
    assert len(only_batch(on_tar("set"), "store")["image"]) == 23


@pytest.mark.slow
def test_compressed_files_at_a_url_are_built_into_a_store_at_one(s3):
    write_compressed("set/a.tar.gz", members := numbered(0, 5))
    pipeline = on_tar(url := s3.upload("set", "set"))
    ppa.build(pipeline, f"{url}-store", split="packed")
    assert only_batch(pipeline, f"{url}-store")["image"] == [*members.values()]
