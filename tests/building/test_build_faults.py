"""Builds that are killed, that run at once, or whose disk fills."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import ppa
from conftest import (
    pipeline_on,
    run_ppa,
    same,
    with_small_tmpfs,
    write_photos,
)
from ppa.profiling.scratch import scratch_folder
from ppa.sources.paths.walk import STORE_MARKER
from ppa.storage import durable
from ppa.storage.locks import LocalLock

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

        os.fsync = deadly(os.fsync)
        durable.ChecksummedFile.write = deadly(durable.ChecksummedFile.write)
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
    with LocalLock(tmp_path / "store" / STORE_MARKER).held(
        wait=True
    ):  # so that they start together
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
