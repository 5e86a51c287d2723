import errno
import fcntl
import os
import signal
import time

import pytest

import ppa
from ppa.remote.locks import locked


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", unsupported)


def is_free_elsewhere(path):
    if not (child := os.fork()):
        with locked(path, wait=False) as had:
            pass
        os._exit(had)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_lock_has_one_holder_at_a_time(file_system, tmp_path):
    with locked(tmp_path / "lock", wait=True):
        assert not is_free_elsewhere(tmp_path / "lock")
    assert is_free_elsewhere(tmp_path / "lock")
    assert os.listdir(tmp_path) == ["lock"]


def test_a_killed_holder_frees_it_although_its_worker_lives_on(file_system, tmp_path):
    reader, writer = os.pipe()
    if not (holder := os.fork()):
        with locked(tmp_path / "lock", wait=True):
            if not os.fork():
                os.write(writer, str(os.getpid()).encode())
            time.sleep(60)
            os._exit(0)
    worker = int(os.read(reader, 20))
    os.kill(holder, signal.SIGKILL)
    os.waitpid(holder, 0)
    try:
        assert is_free_elsewhere(tmp_path / "lock")
    finally:
        os.kill(worker, signal.SIGKILL)
        os.close(reader), os.close(writer)


def test_a_store_is_built_with_or_without_flock(file_system, pipeline):
    assert len(ppa.build(pipeline, "store", split="packed", quiet=True)) == 24
    assert ppa.clean() == []
