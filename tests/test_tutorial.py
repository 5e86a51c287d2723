"""The tutorial's commands and edits work as they are written."""

import os
import shlex
import sys

import pytest

import ppa
from conftest import ok, real, write_photos
from tutorial import walk


@pytest.mark.slow
@pytest.mark.parametrize("data", ["generated", "real"])
def test_its_commands_run_and_the_second_watch_is_of_the_built_store(data, tmp_path, monkeypatch):
    source = real("photos") if data == "real" else write_photos(tmp_path / "made", 130)
    (tmp_path / "photos").symlink_to(source)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)

    def run(line):
        program, command, *rest = shlex.split(line)
        assert program == "ppa"
        ok(command, *rest, *(["--budget", "6s"] if command == "profile" else []))

    before, after = walk(tmp_path, run)
    assert ("DataLoader" in before, "DataLoader" in after) == (True, False)
    last, profile, first = ppa.runs()
    assert [it["kind"] for it in (first, profile, last)] == ["watch", "profile", "watch"]
    paces = [ppa.diagnose(it["run_id"]).pace for it in (first, last)]
    assert paces[0].steps == paces[1].steps > 10
    assert all(it.data_share is not None for it in paces)
    assert ppa.verify("store", "train.py:make_dataset").ok
    assert (tmp_path / "report.html").exists()
