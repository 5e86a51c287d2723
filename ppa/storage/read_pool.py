"""Thread pools that keep many reads in flight, to hide the latency of an object store."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ppa.storage.interface import R, T

SMALL_READS_IN_FLIGHT, LARGE_READS_IN_FLIGHT = 32, 8
"""A few large reads fill a link, and more would only all arrive late together."""
LARGE_READ_BYTES = 2**20


def threaded_map(
    work: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """`map` on a pool of threads, in order, and at most twice `threads` items ahead."""
    pool, pending = ThreadPoolExecutor(threads, "ppa-reader"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _ProcessThreads:
    """One process's share of a `ReadThreadPool`: its two thread pools and stop signal."""

    def __init__(self) -> None:
        self.stop = Future[None]()
        sizes = SMALL_READS_IN_FLIGHT, LARGE_READS_IN_FLIGHT
        self.pools = [ThreadPoolExecutor(size, "ppa-reader") for size in sizes]
        self.kept: dict[object, Any] = {}


class ReadThreadPool:
    """The threads that fetch one dataset's objects. They start on first use, in each process."""

    def __init__(self) -> None:
        self._by_process: dict[int, _ProcessThreads] = {}
        self._passes = list[None]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadThreadPool, ()

    def _threads(self) -> _ProcessThreads:
        known, process = self._by_process, os.getpid()
        return known.get(process) or known.setdefault(process, _ProcessThreads())

    def submit(self, fetch: Callable[[Future[None]], R], size: int) -> Future[R]:
        """Start a read of `size` bytes. `fetch` is given a future that finishes to cancel it."""
        threads = self._threads()
        return threads.pools[size >= LARGE_READ_BYTES].submit(fetch, threads.stop)

    def kept(self, key: object, make: Callable[[], R]) -> R:
        """Get or make a value that refers to reads, and so is dropped when they are stopped."""
        kept = self._threads().kept
        made: R = kept[key] if key in kept else kept.setdefault(key, make())
        return made

    def stop(self) -> None:
        """Give up every read, unless some pass still needs them."""
        if not self._passes and (threads := self._by_process.pop(os.getpid(), None)):
            threads.stop.set_result(None)
            own = threading.current_thread().name.startswith("ppa-reader")
            for pool in threads.pools:
                pool.shutdown(wait=not own, cancel_futures=True)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark a pass over the dataset, during which `stop` does nothing."""
        self._passes.append(None)
        try:
            yield
        finally:
            self._passes.pop()
