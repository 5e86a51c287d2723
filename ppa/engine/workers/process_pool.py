"""Worker processes that take tasks in turn, and that never outlive their owner."""

import contextlib
import itertools
import math
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

import cloudpickle
import psutil

from ppa.engine.workers import watchdog, worker_main
from ppa.engine.workers.activity import ActivityBoard
from ppa.engine.workers.inline_pool import INLINE, InlinePool
from ppa.engine.workers.open_files import InheritedFiles
from ppa.engine.workers.worker_main import ResultWithFiles, TaskHandler
from ppa.errors import Error, InputError
from ppa.ops.decoders.pillow_settings import WithPillowSettings

R = TypeVar("R")

START_METHODS = ("fork", "spawn", "forkserver")


class WorkerDiedError(Error):
    """A worker process ended before it had answered."""


class WorkerTimeoutError(Error):
    """A worker process did not answer in the time allowed, and was killed."""


_lifelines: "weakref.WeakSet[Connection]" = weakref.WeakSet()
"""This process's end of a pipe to each of its workers, which is killed when that end closes."""


def _drop_lifelines() -> None:
    """In any fork, since a copy would keep the workers alive after their parent."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def _default_start() -> str:
    """A fork takes any dataset and imports nothing again. ArrayRecord's threads crash in one."""
    safe = sys.platform == "linux" and "array_record.python.array_record_module" not in sys.modules
    return "fork" if safe and not multiprocessing.current_process().daemon else "spawn"


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Or `multiprocessing` would run the user's script again in each worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A fork inherits the mask, so Ctrl-C can't reach it before it has come to ignore it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # raises one that came before
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _WorkerProcess:
    """The parent's handle on one worker process."""

    def __init__(
        self,
        method: str,
        make: Callable[[], TaskHandler],
        first: Sequence[str],
        place: worker_main.WorkerId,
    ) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        self._process: Any
        self.board = ActivityBoard.new(watchdog.current_limit_s())
        worker_main.send_descriptor(self.connection, self.board.file.fileno())
        self.connection.send(place)
        with theirs, lifeline:
            if method == "spawn":
                descriptors = [theirs.fileno(), lifeline.fileno()]
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker_main.__name__, *map(str, descriptors)],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join([*first, *sys.path])},
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # so that Ctrl-C does not reach it as it starts
                )
            else:
                context: Any = multiprocessing.get_context(method)
                forks = method == "fork"
                forked = (
                    worker_main.ForkInheritance(make, InheritedFiles(), self.connection)
                    if forks
                    else None
                )
                arguments = (theirs, lifeline, forked)
                self._process = context.Process(
                    target=worker_main.run_worker, args=arguments, daemon=True
                )
                with _interrupts_held() if forks else _main_hidden():
                    self._process.start()
        self.watchdog = watchdog.Watchdog(self.board, self._process.pid, self.board.limit_s)

    def is_dead(self) -> bool:
        if isinstance(self._process, subprocess.Popen):
            return self._process.poll() is not None
        return not self._process.is_alive()

    def stop(self) -> int:
        """Returns its exit status."""
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self.connection.close()
        self._lifeline.close()
        self.board.close()
        if isinstance(self._process, subprocess.Popen):
            return self._process.wait()
        self._process.join()
        return int(self._process.exitcode or 0)


def _stop_all(workers: list[_WorkerProcess], owner: int) -> None:
    while workers and os.getpid() == owner:
        workers.pop().stop()


class ProcessPool:
    """Each calls `make` once, and gives its tasks to the server that this returns."""

    def __init__(
        self,
        count: int,
        make: Callable[[], TaskHandler],
        method: str | None = None,
        first_on_path: Sequence[str] = (),
    ) -> None:
        """`first_on_path` is where spawned workers look for modules first."""
        method, self._workers = method or _default_start(), list[_WorkerProcess]()
        weakref.finalize(self, _stop_all, self._workers, os.getpid())
        self._owner = os.getpid()
        try:
            sent = None if method == "fork" else cloudpickle.dumps(WithPillowSettings(make))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"the pipeline can't be sent to a {method} worker: {error}. Open such things on "
                'first use, or pass start_method="fork".'
            ) from None
        for number in range(count):
            self._workers.append(
                _WorkerProcess(method, make, first_on_path, worker_main.WorkerId(number, count))
            )
        for worker in self._workers if sent else ():
            self._send(worker, sent or b"")

    def close(self) -> None:
        _stop_all(self._workers, self._owner)

    def map(
        self, tasks: Iterable[Any], ahead: int, timeout_s: float | None = None
    ) -> Iterator[Any]:
        """The results, in order. Task n goes to worker n modulo their number.

        `timeout_s` is the longest wait for any one result.
        """
        if not self._workers:
            raise Error("the workers have been closed. Start another pass over the loader.")
        busy: deque[_WorkerProcess] = deque()
        for worker, task in zip(itertools.cycle(self._workers), tasks):
            self._send(worker, pickle.dumps(task))
            busy.append(worker)
            if len(busy) > ahead:
                yield self._result(busy.popleft(), timeout_s)
        while busy:
            yield self._result(busy.popleft(), timeout_s)

    def _send(self, worker: _WorkerProcess, message: bytes) -> None:
        try:
            worker.connection.send_bytes(message)
        except OSError:
            raise self._death(worker) from None

    def _wait(self, worker: _WorkerProcess, timeout_s: float | None) -> None:
        """Until more of its answer has come. Any worker that dies or is stuck is reported."""
        poll = select.poll()
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        for each in self._workers:  # a hang-up is always reported, so any death ends the wait
            poll.register(each.connection, select.POLLIN if each is worker else 0)
        while not (ready := dict(poll.poll(1000 * watchdog.CHECK_EVERY_S))):
            for each in self._workers:
                if each.is_dead():  # its children may hold its end open
                    raise self._death(each)
                each.watchdog.check()
            if time.monotonic() > deadline:
                said = f"a worker process gave no answer in {timeout_s:g} s."
                raise WorkerTimeoutError(f"{said}\n{worker.watchdog.slowest()}".rstrip())
        for other in self._workers:
            if other is not worker and other.connection.fileno() in ready:
                raise self._death(other)

    def _read(self, worker: _WorkerProcess, size: int, timeout_s: float | None) -> bytearray:
        """A piece at a time, since a stage that keeps the GIL can stop an answer halfway."""
        unfilled = memoryview(data := bytearray(size))
        while unfilled:
            self._wait(worker, timeout_s)
            if not (count := os.readv(worker.connection.fileno(), [unfilled])):
                raise EOFError
            unfilled = unfilled[count:]
        return data

    def _result(self, worker: _WorkerProcess, timeout_s: float | None) -> Any:
        try:
            (size,) = worker_main.LENGTH_PREFIX.unpack(
                self._read(worker, worker_main.LENGTH_PREFIX.size, timeout_s)
            )
            failed, result, count = pickle.loads(self._read(worker, size, timeout_s))
            descriptors = []
            for _ in range(count):
                self._wait(worker, timeout_s)
                descriptors.append(worker_main.receive_descriptor(worker.connection))
        except (EOFError, OSError):
            raise self._death(worker) from None
        except (Error, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and (stuck := worker.watchdog.slowest()):
                error.add_note(stuck)
            self.close()
            raise
        if failed:
            raise result
        return ResultWithFiles(result, descriptors) if descriptors else result

    def _death(self, worker: _WorkerProcess) -> Error:
        time.sleep(0.05)  # lets it finish dying, so that the status is its own
        last = [watchdog.sample_and_stage(entry) for entry in worker.board.entries() if entry.stage]
        status = worker.stop()
        self._workers.remove(worker)
        self.close()
        how = (
            f"was ended by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with {status}"
        )
        where = f" It was at {watchdog.escape_unprintable(last[0])}." if last else ""
        return WorkerDiedError(
            f"a worker process {how}.{where} If memory ran out, use fewer workers or smaller "
            "batches; otherwise a stage's native code has probably crashed."
        )


def start_workers(
    count: int, make: Callable[[], TaskHandler], method: str | None = None
) -> ProcessPool | InlinePool:
    """Worker processes, or with the method "inline", a stand-in that runs in this one."""
    return InlinePool(count, make) if method == INLINE else ProcessPool(count, make, method)


def run_in_subprocess(
    function: Callable[[], R], method: str | None = None, timeout_s: float | None = None
) -> R:
    """Run a function in a process of its own, where it can alter nothing of the caller's.

    With the method "inline" it runs in this one.
    Raises what the function raises, or `WorkerDiedError`, or `WorkerTimeoutError`.
    """
    with contextlib.closing(start_workers(1, lambda: lambda _: function, method)) as workers:
        return cast(R, next(workers.map([None], 0, timeout_s)))
