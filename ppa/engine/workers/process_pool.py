"""A pool of worker processes, which take tasks in turn and never outlive their parent."""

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
from threadpoolctl import ThreadpoolController

from ppa.engine.workers import watchdog, worker_main
from ppa.engine.workers.activity import ActivityBoard
from ppa.engine.workers.child_processes import python_environment, sigint_blocked
from ppa.engine.workers.inline_pool import INLINE, InlinePool
from ppa.engine.workers.open_files import InheritedFiles
from ppa.engine.workers.worker_main import ForkInheritance, MakeHandler, ResultWithFiles, WorkerId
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
    """Closes them in any fork, since a copy would keep the workers alive after their parent."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def _default_start_method() -> str:
    """Fork, which takes any dataset and imports nothing again, unless ArrayRecord would crash."""
    safe = sys.platform == "linux" and "array_record.python.array_record_module" not in sys.modules
    return "fork" if safe and not multiprocessing.current_process().daemon else "spawn"


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Hides `__main__`, or `multiprocessing` would run the user's script again in each worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class _WorkerProcess:
    """The parent's handle on one worker process."""

    def __init__(
        self, method: str, forked: ForkInheritance | None, path: Sequence[str], worker_id: WorkerId
    ) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        self._process: Any
        self.board = ActivityBoard.new(watchdog.current_limit_s())
        worker_main.send_descriptor(self.connection, self.board.file.fileno())
        self.connection.send(worker_id)
        with theirs, lifeline:
            if method == "spawn":
                descriptors = [theirs.fileno(), lifeline.fileno()]
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker_main.__name__, *map(str, descriptors)],
                    env=python_environment(*path),
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # so that Ctrl-C does not reach it as it starts
                )
            else:
                context: Any = multiprocessing.get_context(method)
                forked = forked and forked._replace(parents_connection=self.connection)
                target, arguments = worker_main.run_worker, (theirs, lifeline, forked)
                self._process = context.Process(target=target, args=arguments, daemon=True)
                with sigint_blocked() if forked else _main_module_hidden():
                    self._process.start()
        self.watchdog = watchdog.Watchdog(self.board, self._process.pid, self.board.limit_s)

    def is_dead(self) -> bool:
        if isinstance(self._process, subprocess.Popen):
            return self._process.poll() is not None
        return not self._process.is_alive()

    def stop(self) -> int:
        """Kills it and its descendants, and returns its exit status."""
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
    """A pool of worker processes. Each calls `make` once, for the handler that runs its tasks."""

    def __init__(
        self,
        count: int,
        make: MakeHandler,
        method: str | None = None,
        first_on_path: Sequence[str] = (),
    ) -> None:
        """`first_on_path` is where spawned workers look for modules first."""
        method, self._workers = method or _default_start_method(), list[_WorkerProcess]()
        weakref.finalize(self, _stop_all, self._workers, os.getpid())
        self._owner = os.getpid()
        forked, sent = None, b""
        if method == "fork":
            forked = ForkInheritance(make, InheritedFiles(), ThreadpoolController())
        else:
            try:
                sent = cloudpickle.dumps(WithPillowSettings(make))
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(
                    f"the pipeline can't be sent to a {method} worker: {error}. Open such things "
                    'on first use, or pass start_method="fork".'
                ) from None
        ids = (WorkerId(number, count) for number in range(count))
        self._workers.extend(_WorkerProcess(method, forked, first_on_path, it) for it in ids)
        for worker in self._workers if sent else ():
            self._send(worker, sent)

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
            raise self._death_error(worker) from None

    def _wait(self, worker: _WorkerProcess, timeout_s: float | None) -> None:
        """Waits for more of a worker's answer. Raises if any worker dies or is stuck."""
        poll = select.poll()
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        for each in self._workers:  # a hang-up is always reported, so any death ends the wait
            poll.register(each.connection, select.POLLIN if each is worker else 0)
        while not (ready := dict(poll.poll(1000 * watchdog.CHECK_EVERY_S))):
            for each in self._workers:
                if each.is_dead():  # its children may hold its end open
                    raise self._death_error(each)
                each.watchdog.check()
            if time.monotonic() > deadline:
                said = f"a worker process gave no answer in {timeout_s:g} s."
                raise WorkerTimeoutError(f"{said}\n{worker.watchdog.slowest()}".rstrip())
        for other in self._workers:
            if other is not worker and other.connection.fileno() in ready:
                raise self._death_error(other)

    def _read(self, worker: _WorkerProcess, size: int, timeout_s: float | None) -> bytearray:
        """Reads piece by piece, since a stage that keeps the GIL can stop an answer halfway."""
        unfilled = memoryview(data := bytearray(size))
        while unfilled:
            self._wait(worker, timeout_s)
            if not (count := os.readv(worker.connection.fileno(), [unfilled])):
                raise EOFError
            unfilled = unfilled[count:]
        return data

    def _result(self, worker: _WorkerProcess, timeout_s: float | None) -> Any:
        try:
            prefix = self._read(worker, worker_main.LENGTH_PREFIX.size, timeout_s)
            (size,) = worker_main.LENGTH_PREFIX.unpack(prefix)
            failed, result, count = pickle.loads(self._read(worker, size, timeout_s))
            descriptors = []
            for _ in range(count):
                self._wait(worker, timeout_s)
                descriptors.append(worker_main.receive_descriptor(worker.connection))
        except (EOFError, OSError):
            raise self._death_error(worker) from None
        except (Error, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and (stuck := worker.watchdog.slowest()):
                error.add_note(stuck)
            self.close()
            raise
        if failed:
            raise result
        return ResultWithFiles(result, descriptors) if descriptors else result

    def _death_error(self, worker: _WorkerProcess) -> Error:
        time.sleep(0.05)  # lets it finish dying, so that the status is its own
        last = [watchdog.sample_and_stage(entry) for entry in worker.board.entries() if entry.stage]
        status = worker.stop()
        self._workers.remove(worker)
        self.close()
        how = f"exited with {status}"
        if status < 0:
            how = f"was ended by {signal.Signals(-status).name}"
        where = f" It was at {watchdog.escape_unprintable(last[0])}." if last else ""
        return WorkerDiedError(
            f"a worker process {how}.{where} If memory ran out, use fewer workers or smaller "
            "batches; otherwise a stage's native code has probably crashed."
        )


def start_workers(
    count: int, make: MakeHandler, method: str | None = None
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
