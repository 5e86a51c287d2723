import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import ppa
from conftest import run_ppa
from ppa.storage.block_cache import BlockCache
from ppa.storage.client import ReadCancelledError
from ppa.storage.locks import LocalLock


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", unsupported)


def is_free_elsewhere(path):
    if not (child := os.fork()):
        with LocalLock(path).held(wait=False) as had:
            pass
        os._exit(had)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_lock_has_one_holder_at_a_time(file_system, tmp_path):
    with LocalLock(tmp_path / "lock").held(wait=True):
        assert not is_free_elsewhere(tmp_path / "lock")
    assert is_free_elsewhere(tmp_path / "lock")
    assert os.listdir(tmp_path) == ["lock"]


def test_a_killed_holder_frees_it_although_its_worker_lives_on(file_system, tmp_path):
    reader, writer = os.pipe()
    if not (holder := os.fork()):
        with LocalLock(tmp_path / "lock").held(wait=True):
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


def test_a_cached_block_is_fetched_once_with_or_without_flock(file_system, tmp_path):
    cache, fetched = BlockCache(tmp_path, 1e6), []

    def get(number):
        def fetch():
            fetched.append(number)
            time.sleep(0.05)
            return bytes([number]) * 100

        return bytes(cache.get(str(number), 100, fetch, Future()))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(get, [1, 2] * 6)) == [b"\1" * 100, b"\2" * 100] * 6
    assert sorted(fetched) == [1, 2]
    left = sorted(path.suffix for path in (tmp_path / "ppa-cache").iterdir())
    assert left == ["", ".block", ".block"]


def test_the_wait_for_anothers_block_can_be_given_up(file_system, tmp_path):
    cache, stopped = BlockCache(tmp_path, 1e6), Future()
    stopped.set_result(None)

    def fetch_while_another_waits():
        with ThreadPoolExecutor(1) as pool, pytest.raises(ReadCancelledError):
            pool.submit(cache.get, "key", 1, lambda: b"b", stopped).result()
        return b"a"

    assert cache.get("key", 1, fetch_while_another_waits, Future()) == b"a"


_NO_RECORD_LOCKS = """
#include <dlfcn.h>
#include <errno.h>
#define WITHOUT_LOCKS(name) int name(int file, int command, void *argument) { \\
    if (command == GET || command == SET) { errno = ERROR; return -1; } \\
    return ((int (*)(int, int, void *)) dlsym(RTLD_NEXT, #name))(file, command, argument); }
WITHOUT_LOCKS(fcntl) WITHOUT_LOCKS(fcntl64)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_results_file_that_cannot_be_locked_is_refused_before_the_job_starts(tmp_path, error):
    defined = [f"-DGET={fcntl.F_GETLK}", f"-DSET={fcntl.F_SETLK}", f"-DERROR={error}"]
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", *defined, "-xc", "-", "-o", "shim.so"]
    subprocess.run([*command, "-ldl"], input=_NO_RECORD_LOCKS, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "shim.so")}
    done = run_ppa("watch", "--", "touch", "started", env=environment)
    assert "without locks. Name a local one with --db" in " ".join(done.stderr.split())
    assert (done.returncode, os.listdir()) == (2, ["shim.so"])
