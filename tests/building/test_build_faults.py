"""Builds that are killed, disks that fill, bytes that flip and samples that are bad."""

import errno
import functools
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import ppa
from conftest import (
    epoch_of,
    only_batch,
    pipeline_on,
    run_ppa,
    same,
    with_small_tmpfs,
    write_photos,
)
from ppa.building.store_folder import MARKER, shard_files
from ppa.profiling.scratch import scratch_folder
from ppa.storage import durable
from ppa.storage.locks import file_lock

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}
COMMAND = [sys.executable, "-m", "ppa", "build", "spec.yaml", "--split", "resize"]


@pytest.fixture
def spec(pipeline, tmp_path):
    (tmp_path / "spec.yaml").write_text(json.dumps(pipeline.to_dict()))


def killed_at(moment, pipeline):
    """Whether a build was killed at its `moment`th write or sync, rather than finishing first."""
    if not (child := os.fork()):
        moments = iter(range(10**6))

        def deadly(function):
            return lambda *args: (
                os.kill(os.getpid(), signal.SIGKILL) if next(moments) == moment else function(*args)
            )

        durable.fsync_path, durable.ChecksummedFile.write = (
            deadly(durable.fsync_path),
            deadly(durable.ChecksummedFile.write),
        )
        try:
            ppa.build(pipeline, "store", **BUILD)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.slow
def test_a_build_killed_at_any_point_resumes_to_the_same_samples(pipeline, tmp_path):
    expected, rebuilt, moment = list(ppa.Loader(pipeline)), [], 0
    while killed_at(moment, pipeline):
        if not (tmp_path / "store/manifest.json").exists():
            with pytest.raises(ppa.StoreError, match="not a finished store"):
                ppa.Store("store")
        store = ppa.build(pipeline, "store", **BUILD)
        assert same(list(ppa.Loader(pipeline, store, verify=True)), expected)
        assert ppa.clean() == []
        rebuilt.append(store.outcome.built)
        shutil.rmtree("store")
        moment += 17
    assert (len(rebuilt) > 20, max(rebuilt), min(rebuilt)) == (True, 24, 0)
    assert len(set(rebuilt)) > 4


def test_an_update_that_is_killed_leaves_the_old_store_whole(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 6))
    expected = list(ppa.Loader(pipeline, ppa.build(pipeline, "store", **BUILD)))
    write_photos(tmp_path / "photos", 12, ["ant"])
    assert killed_at(100, pipeline)
    assert same(list(ppa.Loader(pipeline, "store", verify=False)), expected)


@pytest.mark.parametrize("flags", [["--json"], ["--json", "--overwrite"]])
def test_two_builders_at_once_build_it_once(spec, tmp_path, flags):
    (tmp_path / "store").mkdir()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with file_lock(tmp_path / "store" / MARKER, wait=True):  # so that they start together
        ranks = [subprocess.Popen([*COMMAND, "--out", "store", *flags], **pipes) for _ in range(2)]
        assert all("Waiting for another builder" in rank.stderr.readline() for rank in ranks)
    assert sorted(json.loads(rank.communicate()[0])["built"] for rank in ranks) == [0, 24]
    assert ppa.verify("store").ok


def test_a_disk_that_is_too_small_is_refused_first(spec, tmp_path):
    (tmp_path / "disk").mkdir()
    done = with_small_tmpfs("disk", "64k", *COMMAND, "--out", "disk/store")
    assert (done.returncode, "the store needs about" in done.stderr) == (1, True), done.stderr


FILLING = """
import os, ppa
from ppa.building.store_writer import StoreWriter
def fill(*_):
    free = os.statvfs("disk")
    with open("disk/other", "wb") as other:
        other.write(bytes(free.f_bavail * free.f_bsize - 80_000))
StoreWriter._check_room, check = fill, StoreWriter._check_room
options = {"split": "resize", "shard_size": "25kB"}
try:
    ppa.build("spec.yaml", "disk/store", **options)
except ppa.Error as error:
    print(error)
os.unlink("disk/other")
StoreWriter._check_room = check
built = ppa.build("spec.yaml", "disk/store", **options).outcome.built
print(0 < built < 24, ppa.verify("disk/store", "spec.yaml").ok)
"""


def test_a_disk_that_fills_up_keeps_the_finished_shards(spec, tmp_path):
    (tmp_path / "disk").mkdir()
    done = with_small_tmpfs("disk", "2m", sys.executable, "-c", FILLING)
    assert "No space left on device" in done.stdout, done.stderr
    assert done.stdout.endswith("True True\n")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_flipped_byte_is_found_named_and_repaired(pipeline, codec):
    store = ppa.build(pipeline, "store", codec=codec, **BUILD)
    harmed, lost = shard_files(store.path)[:2]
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
    with pytest.raises(ppa.InputError, match="--spec"):
        ppa.verify("store", repair=True)


def test_clean_lists_and_then_removes_only_our_own_leftovers(pipeline, tmp_path):
    ppa.build(pipeline, "whole", **BUILD)
    assert killed_at(20, pipeline)
    for name in (".ppa-scratch-old/.ppa-scratch", ".ppa-scratch-mine/notes", "whole/mine.partial"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with scratch_folder(".") as in_use:
        listed = json.loads(run_ppa("clean", "--json").stdout)
        assert [leftover["what"] for leftover in listed] == [
            "a profile's scratch folder",
            "half written",
        ]
        assert all(os.path.exists(leftover["path"]) for leftover in listed)
        assert len(ppa.clean(remove=True)) == 2
        assert in_use.exists()
    assert sorted(os.listdir()) == [".ppa-scratch-mine", "store", "whole"]
    assert (ppa.verify("whole").ok, (tmp_path / "whole/mine.partial").exists()) == (True, True)


def test_a_bad_sample_online_is_replaced_alike_on_every_strategy_and_counted(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 12))
    for name in ("cat/000.jpg", "dog/004.jpg"):
        (tmp_path / "photos" / name).write_bytes(b"no")
    options = {"on_error": "skip", "with_index": True, "shuffle": False, "batch_size": 12}
    (batch,) = loader = ppa.Loader(pipeline, **options)
    assert np.flatnonzero(batch["index"].numpy() != np.arange(12)).tolist() == [0, 5]
    in_own_turn = only_batch(pipeline, indices=batch["index"].unique())["image"]
    is_new = [not any(same(image, it) for it in in_own_turn) for image in batch["image"]]
    assert np.flatnonzero(is_new).tolist() == [0, 5]  # a substitute has draws of its own
    assert same(batch["label"], batch["index"] // 4)
    assert (loader.skipped >= 2, [os.path.basename(name) for name in loader.rejects]) == (
        True,
        ["000.jpg", "004.jpg"],
    )
    store = ppa.build(pipeline, "store", split="packed")
    assert same(list(ppa.Loader(pipeline, store, executor="processes", **options)), [batch])
    with pytest.raises(ppa.SampleError, match="raise max_rejects"):
        list(ppa.Loader(pipeline, max_rejects=1, **options))


def test_a_substitute_never_comes_from_outside_the_subset(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 12))
    (tmp_path / "photos/cat/000.jpg").write_bytes(b"no")
    loader = ppa.Loader(pipeline, indices=[0, 7, 8], on_error="skip", with_index=True)
    assert {index for _ in range(9) for index in epoch_of(loader, "index").tolist()} == {7, 8}


@pytest.mark.parametrize(
    "kind", [functools.partial(OSError, errno.EIO), FileNotFoundError, TimeoutError]
)
def test_an_io_error_is_never_taken_for_a_bad_sample(tmp_path, kind):
    def unlucky(_):
        raise RuntimeError("Input/output error") from kind("why")

    folder = write_photos(tmp_path / "photos", 6)
    loader = ppa.Loader(pipeline_on(folder), on_error="skip")
    with pytest.raises(ppa.ReadError, match="Input/output error"):
        ppa.build(pipeline_on(folder, [unlucky]), "store", split="unlucky", on_error="skip")
    (folder / "cat/000.jpg").unlink()
    with pytest.raises(ppa.ReadError, match=r"000.jpg can't be read"):
        list(loader)
