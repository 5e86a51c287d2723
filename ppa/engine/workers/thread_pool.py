"""A thread pool that reports stuck stages, and can close while one is stuck."""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ppa.engine.workers import activity, watchdog
from ppa.engine.workers.gil_guard import gil_guard

R = TypeVar("R")

_GRACE_S = 2.0
"""How long closing waits for tasks that have begun."""

_open: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class ThreadPool:
    """A pool of daemon threads, which a watchdog checks while a result is awaited.

    `ThreadPoolExecutor` joins its threads at exit, however long they take.
    """

    def __init__(self, count: int, runs_users_code: bool) -> None:
        self._tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._cancelled, self._pid = threading.Event(), os.getpid()
        self._threads = [
            threading.Thread(target=self._work, name="ppa-worker") for _ in range(count)
        ]
        self._watchdog, self._guarded = None, False
        if not activity.board_watched_by_parent():  # a worker process is watched by its parent
            limit_s = watchdog.current_limit_s()
            self._watchdog = watchdog.Watchdog(activity.own_board(), self._pid, limit_s)
            self._threads.append(threading.Thread(target=self._publish, name="ppa-watchdog"))
            if runs_users_code:
                gil_guard.acquire()
                self._guarded = True
        for thread in self._threads:
            thread.daemon = True
            thread.start()
        _open.add(self)

    def submit(self, function: Callable[..., R], *arguments: Any) -> "Future[R]":
        future = Future[R]()
        self._tasks.put((future, functools.partial(function, *arguments)))
        return future

    def result(self, future: "Future[R]") -> R:
        """As `future.result()`, but a stage that keeps it waiting is named."""
        try:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(watchdog.CHECK_EVERY_S)
                if self._watchdog and not future.done():
                    self._watchdog.check()
        except KeyboardInterrupt as interrupt:
            if self._watchdog and (stuck := self._watchdog.slowest()):
                interrupt.add_note(stuck)
            raise
        return future.result()

    def cancel(self) -> None:
        """Drop the tasks that have not begun."""
        self._cancelled.set()
        for _ in self._threads:
            self._tasks.put(None)

    def close(self) -> None:
        """Cancel, and wait a little for the tasks that have begun. Any that goes on is left."""
        if self not in _open or os.getpid() != self._pid:
            return
        _open.discard(self)
        self.cancel()
        # Garbage collection may close an abandoned pass on a worker, which can't join itself.
        own, deadline = threading.current_thread() in self._threads, time.monotonic() + _GRACE_S
        try:
            for thread in () if own else self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
        finally:
            if self._guarded:
                gil_guard.release()

    def _work(self) -> None:
        while task := self._tasks.get():
            self._run(*task)
            del task  # or its batch would be held until the next comes

    def _run(self, future: "Future[R]", function: Callable[[], R]) -> None:
        if self._cancelled.is_set():
            future.cancel()
            return
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    def _publish(self) -> None:
        while not self._cancelled.wait(watchdog.CHECK_EVERY_S):
            activity.refresh_board()


@atexit.register
def _close_all() -> None:
    """Closes pools at exit, when a daemon thread that is in C++ code may abort the process."""
    for pool in list(_open):
        pool.close()
