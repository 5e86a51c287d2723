"""The temporary folders of spools."""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

from ppa.sources.spool import SpoolFolder


def test_a_killed_runs_folder_is_removed_by_the_next_and_no_other(tmp_path, monkeypatch):
    def killed():
        (folder := SpoolFolder()).new_file().touch()
        os.kill(os.getpid(), signal.SIGKILL)
        return folder

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (users := tmp_path / "ppa-spool-mine").mkdir()
    (users / "notes.txt").touch()
    os.utime(users, (0, 0))
    (in_use := SpoolFolder()).new_file().touch()
    (job := multiprocessing.get_context("fork").Process(target=killed)).start()
    job.join()
    assert len(os.listdir(tmp_path)) == 3
    new = SpoolFolder()
    assert {*Path(tmp_path).iterdir()} == {users, in_use.path, new.path}
    assert len(os.listdir(in_use.path)) == 1
    del in_use, new
    assert [*tmp_path.rglob("*")] == [users, users / "notes.txt"]
