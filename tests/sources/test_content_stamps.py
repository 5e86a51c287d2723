"""A source's files are known again by their contents, also where size and time stay the same."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppa
from conftest import only_batch
from ppa.engine.readers.source import SourceReader
from ppa.sources import content_stamps, file_hashes
from ppa.sources.dispatch import list_source
from ppa.sources.file_hashes import FileChange, compare_with_disk, file_state
from ppa.store.store import allocate_bytes
from tar_files import on_tar, write_tar

SIZE = 100_000


def write(name, middle, size=SIZE, time=1e9):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(middle.center(size, b"."))
    os.utime(name, (time, time))


def pipeline_of(path="set"):
    return ppa.Pipeline(source=ppa.Files(path=path), stages=[])


def listed(path="set"):
    return list_source(pipeline_of(path)).stamped_for(None)


def swap(first, second):
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        os.rename(old, new)


@pytest.fixture(params=["small", "large"])
def _source(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(content_stamps, "SMALL_SOURCE_BYTES", 0)
    for name in "abc":
        write(f"set/{name}", name.encode())
    write("set/d", b"d", SIZE + 1)


@pytest.mark.usefixtures("_source")
def test_only_the_files_that_trade_names_get_new_stamps():
    before = listed()
    digest = before.digest()
    swap("set/a", "set/c")
    assert not listed().has_digest(digest)
    assert (listed().stamps != before.stamps).tolist() == [True, False, True, False]


@pytest.mark.usefixtures("_source")
def test_a_copy_is_the_same_source_and_an_untouched_source_is_not_read(monkeypatch):
    digest = listed().digest()
    shutil.copytree("set", "copy")
    assert listed("copy").has_digest(digest)
    monkeypatch.setattr(
        content_stamps.ContentStamper, "_read", lambda *_: pytest.fail("a file was read")
    )
    assert listed().has_digest(digest)


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed():
    write("set/a", b"old")
    write("set/b", b"other", SIZE + 1)
    digest = listed().digest()
    write("set/a", b"new")
    assert not listed().has_digest(digest)


def test_a_large_file_is_known_by_its_ends(monkeypatch):
    monkeypatch.setattr(content_stamps, "SMALL_SOURCE_BYTES", 0)
    digests = set()
    for first in (b"a", b"b"):
        members = {"0.bin": first, "1.bin": bytes(content_stamps.LARGE_FILE_BYTES)}
        os.utime(write_tar("a.tar", members), (1e9, 1e9))
        listing = list_source(on_tar("a.tar")).stamped_for(None)
        assert not any(map(listing.has_digest, digests))
        digests.add(listing.digest())


def test_a_store_of_format_1_keeps_its_digest_and_its_stamps():
    write("set/a", b"a")
    write("set/b", b"b")
    released = "ccd53c10370fd74f"
    assert listed().has_digest(released)
    assert listed().stamped_for(released).stamps.tolist() == [
        12292987696013878432,
        3598065425718712284,
    ]
    write("set/a", b"a", time=2e9)
    assert not listed().has_digest(released)


def test_a_file_that_grows_while_it_is_fetched_is_not_delivered_in_part():
    write("set/a", b"short", 5)
    request = SourceReader(listed()).request(np.arange(1))
    write("set/a", b"much longer", 11)
    with pytest.raises(ppa.ReadError, match="set/a has changed"):
        request.read(slice(None), allocate_bytes)


@pytest.mark.usefixtures("_source")
def test_files_that_trade_names_fail_verifying_and_only_they_are_built_again():
    ppa.build(pipeline_of(), "store", split="packed")
    swap("set/a", "set/c")
    assert "2 samples changed" in ppa.verify("store").source
    with pytest.raises(ppa.StoreError):
        ppa.Loader(pipeline_of(), "store")
    assert ppa.verify("store", repair=True).rebuilt == 2
    assert [it.strip(b".") for it in only_batch(pipeline_of(), "store")["image"]] == [
        b"c",
        b"b",
        b"a",
        b"d",
    ]


def test_a_large_file_that_was_written_to_is_never_taken_for_the_same(monkeypatch):
    monkeypatch.setattr(file_hashes, "HASH_WHOLE_BYTES", 2**20)
    (path := Path("large")).write_bytes(data := bytearray(2**22))
    os.utime(path, (1e9, 1e9))
    state = file_state("large")
    shutil.copy2(path, "copy")
    os.replace("copy", path)
    assert compare_with_disk(state)[0] is FileChange.SAME
    data[2**17] = 1  # between the pieces that are hashed
    path.write_bytes(data)
    assert compare_with_disk(state)[0] is FileChange.UNSURE
