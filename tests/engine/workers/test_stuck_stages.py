"""A stuck stage is named with its sample and stack, and neither Ctrl-C nor an exit waits for it."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numba
import psutil
import pytest

import ppa
from conftest import run_ppa
from ppa.engine.workers import watchdog, worker_main
from ppa.engine.workers.activity import ThreadActivity
from ppa.engine.workers.process_pool import ProcessPool, WorkerDiedError

STAGES = """
import ctypes, os, time

def wait_for_ever(how):
    open("hit", "w").close()
    time.sleep(500) if how == "sleeps" else ctypes.PyDLL(None).pause()
    wait_for_ever(how)

def lookup(data, how):
    if bytes(data) == b"7" and os.path.exists("armed"):
        wait_for_ever(how)
    return len(data)
"""
TRAINING = """
import sys, ppa
loader = ppa.Loader(ppa.load("spec.yaml"), batch_size=4, executor=sys.argv[1], workers=2)
open("armed", "w").close()
list(loader)
"""
WAYS = ["sleeps", "keeps_the_gil"]


def write_files():
    os.mkdir("data")
    for number in range(12):
        Path(f"data/{number:02d}.bin").write_text(str(number))
    return {"type": "files", "path": "data", "endings": [".bin"]}


def write_spec(how):
    Path("stages.py").write_text(STAGES)
    stage = {"call": "stages.py:lookup", "random": False, "how": how}
    Path("spec.yaml").write_text(f"source: {write_files()}\nstages: [python: {stage}]")


def assert_named(said):
    assert "07.bin: lookup" in said
    assert "stages.py" in said
    assert "in wait_for_ever" in said


def interrupted(*command):
    """What it says after one Ctrl-C, which must end it and all that it started."""
    child = subprocess.Popen(
        [sys.executable, *command], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        while not os.path.exists("hit"):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.1)
        time.sleep(2)  # a stage is named once it has run for a second
        descendants = psutil.Process(child.pid).children(recursive=True)
        os.killpg(child.pid, signal.SIGINT)
        said = child.communicate(timeout=60)[1]
    finally:
        child.kill()
    alive = psutil.wait_procs(descendants, timeout=10)[1]
    assert [it for it in alive if it.status() != psutil.STATUS_ZOMBIE] == []
    return child.returncode, said


@pytest.mark.parametrize(
    ("command", "how"), [("check", "sleeps"), ("check", "keeps_the_gil"), ("profile", "sleeps")]
)
def test_a_command_that_tries_a_pipeline_gives_up_on_a_stuck_stage(command, how, monkeypatch):
    write_spec(how)
    Path("armed").touch()
    monkeypatch.setenv(watchdog.TIMEOUT_VARIABLE, "2")
    done = run_ppa(command, "spec.yaml")
    assert done.returncode == 1
    assert_named(done.stderr)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_ctrl_c_ends_training_and_names_the_stage(executor, how):
    write_spec(how)
    status, said = interrupted("-c", TRAINING, executor)
    assert status < 0
    assert_named(said)


def test_ctrl_c_ends_a_build_and_names_the_stage():
    write_spec("keeps_the_gil")
    Path("armed").touch()
    status, said = interrupted(
        "-m", "ppa", "build", "spec.yaml", "--out", "store", "--split", "lookup"
    )
    assert status == 130
    assert_named(said)
    assert "Traceback" not in said


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_training_names_a_slow_stage_and_waits_for_it(executor, monkeypatch, caplog):
    def slow(data):
        while bytes(data) == b"7" and os.path.exists("armed"):
            time.sleep(0.05)
        return int(bytes(data))

    class Release(logging.Handler):
        def emit(self, record):
            if "07.bin" in record.getMessage():
                Path("armed").unlink(missing_ok=True)

    pipeline = ppa.Pipeline(source=write_files(), stages=[slow])
    monkeypatch.setattr(watchdog, "WARN_AFTER_S", 1.0)
    monkeypatch.setattr(logging.getLogger("ppa"), "handlers", [Release()])
    with ppa.Loader(pipeline, executor=executor, shuffle=False) as loader:
        Path("armed").touch()
        ((values,),) = (batch.values() for batch in loader)
    assert values.tolist() == list(range(12))
    assert "07.bin: slow has been running" in caplog.text
    assert "time.sleep(0.05)" in caplog.text


def test_a_stage_on_the_calling_thread_is_named_too(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "WARN_AFTER_S", 0.5)
    threads = threading.active_count()
    with watchdog.watch_this_thread(), ThreadActivity(None, ()) as activity:
        activity.enter("tokenise", is_users=True)
        for _ in range(600):
            time.sleep(0 if caplog.text else 0.05)
    assert "tokenise has been running" in caplog.text
    assert threading.active_count() == threads


def test_compiling_does_not_count_as_being_stuck(monkeypatch):
    def slow_to_compile():
        return 1

    @numba.extending.overload(slow_to_compile)
    def _():
        time.sleep(2.5)
        return lambda: 1

    kernel = numba.njit(lambda: slow_to_compile())
    pipeline = ppa.Pipeline(source=write_files(), stages=[lambda data: kernel()])
    monkeypatch.setenv(watchdog.TIMEOUT_VARIABLE, "1.5")
    with ppa.Loader(pipeline, workers=1) as loader:
        assert [value.sum() for batch in loader for value in batch.values()] == [12]


def test_an_answer_that_a_stuck_stage_cuts_short_is_not_waited_for(monkeypatch):
    def stop_halfway(connection, message, descriptors):
        os.write(connection.fileno(), worker_main.LENGTH_PREFIX.pack(len(message)) + message[:3])

    monkeypatch.setattr(worker_main, "_send", stop_halfway)
    workers = ProcessPool(1, lambda: lambda task: lambda: task, "fork")
    with pytest.raises(ppa.Error, match="no answer in 1 s"):
        next(workers.map(["text"], ahead=0, timeout_s=1))


@pytest.mark.parametrize(
    ("executor", "leave", "said"),
    [
        ("threads", sys.exit, r"07\.bin: leaving called sys\.exit\(0\)"),
        ("processes", sys.exit, r"07\.bin: leaving called sys\.exit\(0\)"),
        ("processes", os._exit, r"exited with 0\. It was at .*07\.bin: leaving"),
    ],
)
def test_a_stage_that_exits_is_an_error_whatever_threads_it_started(executor, leave, said):
    def leaving(data):
        if bytes(data) == b"7" and os.path.exists("armed"):
            if executor == "processes":
                threading.Thread(target=time.sleep, args=[5000]).start()
            leave(0)
        return 1

    loader = ppa.Loader(ppa.Pipeline(source=write_files(), stages=[leaving]), executor=executor)
    Path("armed").touch()
    with pytest.raises(ppa.Error if leave is sys.exit else WorkerDiedError, match=said):
        list(loader)
