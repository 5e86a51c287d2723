"""The main loop of a worker process. It imports little, so that thread pools are limited first."""

import contextlib
import fcntl
import functools
import gc
import os
import pickle
import queue
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import current_process
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from ppa import machine
from ppa.engine.workers import activity
from ppa.engine.workers.open_files import InheritedFiles
from ppa.errors import Error

TaskHandler = Callable[[Any], Callable[[], Any]]
"""Takes a task as soon as it arrives and starts its reads. What it returns finishes the task."""
MakeHandler = Callable[[], TaskHandler]

LENGTH_PREFIX = struct.Struct("Q")
"""What precedes a worker's answer: its size in bytes."""

_PARENT_CHECK_S = 0.2


class WorkerId(NamedTuple):
    """A worker's number, and how many workers its pool has."""

    number: int
    workers: int


worker_id: WorkerId | None = None
"""This process's, set before `make` is called. None unless it is a worker."""


class TaskQueue:
    """A worker's tasks: those that have arrived, and those whose reads have been started."""

    def __init__(self) -> None:
        self.arrived: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.handler: TaskHandler | None = None
        self._begun: deque[Callable[[], Any]] = deque()

    def begin_arrived(self) -> None:
        """Start the reads of the tasks that have arrived. A long task calls this as it goes."""
        while not self.arrived.empty():
            self._begin_next()

    def finish_next(self) -> Any:
        """Finish the oldest task, waiting for one if need be."""
        if not self._begun:
            self._begin_next()
        self.begin_arrived()
        return self._begun.popleft()()

    def _begin_next(self) -> None:
        """A failure is raised only when that task's turn comes."""
        task = self.arrived.get()
        try:
            assert self.handler is not None
            self._begun.append(self.handler(pickle.loads(task)))
        except BaseException as error:
            self._begun.append(functools.partial(_raise, error))


task_queue = TaskQueue()
"""This process's. It is empty unless that is a worker."""


class ResultWithFiles(NamedTuple):
    """A task's result, with open file descriptors to be sent to the parent along with it."""

    result: Any
    descriptors: list[int]


class ForkInheritance(NamedTuple):
    """What a forked worker starts with: its handler factory, open files and thread pools.

    Any other gets `make` as its first message.
    """

    make: MakeHandler
    open_files: InheritedFiles
    thread_pools: ThreadpoolController
    """The loaded libraries' pools, which the parent finds several times as fast as a new fork."""
    parents_connection: Connection | None = None


def _die_with_parent(lifeline: Connection) -> None:
    """Have Linux kill this process when the pipe's other end closes, even if the GIL is held.

    `PR_SET_PDEATHSIG` would also kill it when just the thread that started it ends.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():  # it closed before that
        os._exit(0)


def _limit_thread_pools(pools: ThreadpoolController) -> None:
    os.environ.update(dict.fromkeys(machine.THREAD_POOL_VARIABLES, "1"))
    pools.limit(limits=1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)


def _receive(connection: Connection, tasks: "queue.SimpleQueue[bytes]") -> None:
    """Queues tasks on a thread, so that the parent never waits to send. Exits with the parent."""
    parent, published = os.getppid(), 0.0
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:  # some other fork may hold the connection open
            if connection.poll(_PARENT_CHECK_S):
                tasks.put(connection.recv_bytes())
            if time.monotonic() - published >= _PARENT_CHECK_S:
                activity.refresh_board()
                published = time.monotonic()
    os._exit(0)


def _socket_of(connection: Connection) -> socket.socket:
    """A socket for descriptors. `send_handle` may wait for a receipt, which `_receive` takes."""
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # a default timeout would else unblock the connection too
    return channel


def receive_descriptor(connection: Connection) -> int:
    with _socket_of(connection) as channel:
        if not (received := socket.recv_fds(channel, 1, 1)[1]):
            raise EOFError
    os.set_inheritable(received[0], False)
    return received[0]


def send_descriptor(connection: Connection, descriptor: int) -> None:
    with _socket_of(connection) as channel:
        socket.send_fds(channel, [b"f"], [descriptor])


def _send(connection: Connection, message: bytes, descriptors: list[int]) -> None:
    length = LENGTH_PREFIX.pack(len(message))
    sent = os.writev(connection.fileno(), [length, message]) - len(length)
    while sent < len(message):
        sent += os.write(connection.fileno(), memoryview(message)[sent:])
    for descriptor in descriptors:
        send_descriptor(connection, descriptor)
        os.close(descriptor)


def _pickled_failure(error: BaseException) -> bytes:
    if not isinstance(error, Exception):  # raised in the parent, it would end that in silence
        where = "".join(traceback.format_tb(error.__traceback__, -1)).rstrip()
        error = Error(f"code in a worker process raised {error!r}. Raise an error there.\n{where}")
    error.add_note(f"In a worker process:\n{''.join(traceback.format_exception(error))}")
    with contextlib.suppress(Exception):
        pickle.loads(message := pickle.dumps((True, error, 0)))
        return message
    stand_in = RuntimeError(f"{type(error).__name__}: {error}")
    stand_in.add_note(error.__notes__[-1])
    return pickle.dumps((True, stand_in, 0))


def run_worker(
    connection: Connection, lifeline: Connection, forked: ForkInheritance | None = None
) -> None:
    """Answers each task from the parent, until that kills this process or dies."""
    global worker_id, task_queue
    gc.freeze()  # what a fork inherited is not ours to finalise
    _die_with_parent(lifeline)
    if forked and forked.parents_connection:
        forked.parents_connection.close()
        forked.open_files.unshare()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us, in order
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)  # standard output is kept for results
    sys.stdout, current_process().daemon = sys.stderr, False
    activity.report_to(activity.ActivityBoard(receive_descriptor(connection)))
    worker_id = connection.recv()
    _limit_thread_pools(forked.thread_pools if forked else ThreadpoolController())
    task_queue = tasks = TaskQueue()
    threading.Thread(target=_receive, args=(connection, tasks.arrived), daemon=True).start()
    sender = ThreadPoolExecutor(1)

    def start() -> TaskHandler:
        with activity.ThreadActivity(None, ()) as starting:
            starting.enter("the start of a worker", is_users=True)
            return (forked.make if forked else pickle.loads(tasks.arrived.get()))()

    while True:
        try:
            tasks.handler = tasks.handler or start()
            done = tasks.finish_next()
            result, descriptors = done if isinstance(done, ResultWithFiles) else (done, [])
            message = pickle.dumps((False, result, len(descriptors)), pickle.HIGHEST_PROTOCOL)
        except BaseException as error:
            message, descriptors = _pickled_failure(error), []
        sending = sender.submit(_send, connection, message, descriptors)
        if tasks.handler is None:
            sending.result()
            threading.Event().wait()  # for the parent to read why, and end us


def _raise(error: BaseException) -> None:
    raise error


if __name__ == "__main__":
    from ppa.engine.workers import worker_main as itself  # so that classes have their usual names

    itself.run_worker(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])))
