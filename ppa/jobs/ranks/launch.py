"""Starting ranks on this machine. One that dies ends the others, and none outlives its parent."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import psutil

from ppa.errors import Error, InputError
from ppa.jobs.ranks.task import RankTask, ReportFn, under_torchrun
from ppa.pipeline.user_code import user_traceback

_FAILED, _DONE, _GRACE_S = "failed", "done", 1.0
_Process = subprocess.Popen[bytes]


def _start_rank(rank: int, world: int, stack: contextlib.ExitStack) -> tuple[Any, _Process]:
    loopback = "lo" if psutil.LINUX else "lo0"
    env = os.environ | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    env |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world))
    command = [sys.executable, "-P", "-m", __name__]
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = _Process(command, stdin=theirs.fileno(), stdout=2, env=env, process_group=0)
    for ending in (ours.close, process.wait, process.kill):
        stack.callback(ending)
    return ours, process


def _dead_rank_error(ranks: list[_Process], to_save_memory: str) -> Error | None:
    """The error for a rank that died without a message. The others' errors only follow it."""
    for rank, process in enumerate(ranks):
        with contextlib.suppress(subprocess.TimeoutExpired):
            if status := process.wait(_GRACE_S / len(ranks)):
                how = f"status {status}" if status > 0 else signal.Signals(-status).name
                remedy = f" If memory ran out, {to_save_memory}." if how == "SIGKILL" else ""
                return Error(f"rank {rank} died ({how}), so the others were stopped.{remedy}")
    return None


def run_ranks(task: RankTask, report: ReportFn) -> None:
    """Run a task on new processes. Under torchrun, this process is one of the ranks instead."""
    if under_torchrun():
        from ppa.jobs.ranks.process_group import run_as_rank

        return run_as_rank(task, report)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ppa-"))
        started = dict(_start_rank(rank, task.ranks, stack) for rank in range(task.ranks))
        for pipe in started:
            pipe.send((sys.path, cloudpickle.dumps(task), f"file://{folder}/ranks"))
        running = list(started)
        while running:
            ready = wait(running)
            pipe = next(it for it in running if it in ready)
            try:
                kind, message = pipe.recv()
            except (EOFError, OSError):
                kind, message = _FAILED, Error("a rank ended without a word.")
            if kind == _FAILED:
                raise _dead_rank_error(list(started.values()), task.to_save_memory) or message
            running.remove(pipe) if kind == _DONE else report(kind, message)
    return None


def _main() -> None:
    parent = Connection(0)
    sys.path[:], task, init_method = parent.recv()

    def follow_parent() -> None:
        wait([parent])
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        from ppa.jobs.ranks.process_group import run_as_rank

        run_as_rank(pickle.loads(task), lambda *message: parent.send(message), init_method)
        parent.send((_DONE, None))
    except (Exception, SystemExit) as error:
        told = Error(f"rank {os.environ['RANK']} failed:\n{user_traceback(error)}")
        parent.send((_FAILED, InputError(str(error)) if isinstance(error, InputError) else told))
    wait([parent])  # so that its connections stay open for those who are not yet done


if __name__ == "__main__":
    _main()
