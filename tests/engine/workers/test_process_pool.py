"""Worker processes: their ids, the files that they inherit, and how they end."""

import contextlib
import os
import sys
import tempfile
import threading
import time

import pytest
import threadpoolctl

import ppa
from ppa.engine.workers import open_files, worker_main
from ppa.engine.workers.process_pool import (
    ProcessPool,
    WorkerDiedError,
    WorkerTimeoutError,
    run_in_subprocess,
    start_workers,
)
from ppa.storage.locks import LocalLock

RECORDS = b"".join(number.to_bytes(4) for number in range(5000))


def in_turns(function, tasks):
    """Two forked workers take the tasks alternately, one at a time."""
    with contextlib.closing(
        ProcessPool(2, lambda: lambda it: lambda: function(it), "fork")
    ) as workers:
        return list(workers.map(tasks, ahead=0))


@pytest.mark.parametrize("buffering", [0, 64])
@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b", "temporary"])
def test_a_forked_worker_has_its_own_position_in_an_open_file(tmp_path, mode, buffering):
    (tmp_path / "records").write_bytes(RECORDS)
    with contextlib.ExitStack() as stack:
        if mode == "temporary":
            file = stack.enter_context(tempfile.TemporaryFile(buffering=buffering))
            file.write(RECORDS[:-4]), file.write(RECORDS[-4:])  # the last stays in the buffer
        else:
            file = stack.enter_context(open(tmp_path / "records", mode, buffering))
        position = file.tell()

        def step(task):
            return file.seek(4 * task) if task else int.from_bytes(file.read(4))

        assert in_turns(step, [4999, 7, None, None])[2:] == [4999, 7]
        assert file.tell() == position
        file.seek(0)
        assert file.read() == RECORDS


def test_a_forked_worker_reads_on_from_where_its_parent_was(tmp_path):
    (tmp_path / "records").write_bytes(RECORDS)
    with open(tmp_path / "records", "rb") as file:
        file.read(40)
        assert in_turns(lambda _: file.read(), range(2)) == [RECORDS[40:]] * 2
        assert file.read() == RECORDS[40:]


@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+"])
def test_workers_and_their_parent_do_not_overwrite_each_other_in_a_log(tmp_path, mode):
    with open(tmp_path / "log", mode) as log:
        print("first", file=log, flush=True)
        in_turns(lambda number: print(number, file=log, flush=True), range(4))
        print("last", file=log)
    assert (tmp_path / "log").read_text().split() == ["first", "0", "1", "2", "3", "last"]


def test_a_held_lock_is_not_taken_for_a_log_which_would_slow_every_fork(tmp_path):
    with LocalLock(tmp_path / "marker").held(wait=True):
        marker, files = (tmp_path / "marker").stat(), open_files._readable_files().values()
        assert [it.may_be_a_log for it in files if os.path.samestat(it.status, marker)] == [False]


def test_a_forked_worker_limits_its_libraries_to_one_thread_and_its_parent_does_not():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    with threadpoolctl.threadpool_limits(2):
        before = threads()
        assert (run_in_subprocess(threads, "fork"), threads()) == ({1}, before)


def test_a_function_in_a_subprocess_is_given_up_at_its_timeout():
    with pytest.raises(WorkerTimeoutError, match=r"no answer in 0\.1 s"):
        run_in_subprocess(threading.Event().wait, timeout_s=0.1)
    assert run_in_subprocess(os.getpid, timeout_s=60) != os.getpid()


def test_a_worker_that_exits_raises_although_a_thread_lives_on():
    def leave(how):
        threading.Thread(target=time.sleep, args=(1000,)).start()
        how(3)

    with pytest.raises(ppa.Error, match=r"SystemExit\(3\)"):
        run_in_subprocess(lambda: leave(sys.exit), timeout_s=60)
    with pytest.raises(WorkerDiedError, match="exited with 3"):
        run_in_subprocess(lambda: leave(os._exit), timeout_s=60)


def test_a_worker_is_spawned_although_a_script_has_put_a_path_object_on_sys_path(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert run_in_subprocess(os.getpid, "spawn") != os.getpid()


def answers(method, count):
    def make():
        known_at_the_start = worker_main.worker_id
        return lambda _: lambda: (known_at_the_start, os.getpid())

    with contextlib.closing(start_workers(count, make, method)) as workers:
        return list(workers.map(range(count), ahead=count))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_knows_its_id_before_its_first_task(method):
    ids, pids = zip(*answers(method, 2), strict=True)
    assert ids == ((0, 2), (1, 2))
    assert len({*pids, os.getpid()}) == 3
    assert worker_main.worker_id is None


def test_inline_workers_run_in_the_callers_process_and_have_no_id():
    assert answers("inline", 2) == [(None, os.getpid())] * 2
    assert run_in_subprocess(os.getpid, "inline") == os.getpid()


def test_a_task_that_arrives_during_a_long_one_has_its_reads_started(tmp_path):
    running, begun = tmp_path / "running", []

    def finish():
        running.touch()
        while len(begun) < 2:
            worker_main.task_queue.begin_arrived()
        return list(begun)

    def tasks():
        yield "long"
        while not running.exists():
            time.sleep(0.01)
        yield "late"

    pool = ProcessPool(1, lambda: lambda task: begun.append(task) or finish, "fork")
    with contextlib.closing(pool):
        assert next(pool.map(tasks(), ahead=1, timeout_s=20)) == ["long", "late"]
