"""Threads that keep many requests in flight."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

SMALL_READS_IN_FLIGHT, LARGE_READS_IN_FLIGHT = 32, 8
"""In flight. A few large ones fill a link, and more would only all arrive late together."""
LARGE_READ_BYTES = 2**20


def threaded_map(
    work: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """As `map`, with that many items in hand at a time."""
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
    """What lasts until the readers are stopped."""

    def __init__(self) -> None:
        self.owner, self.stop = os.getpid(), Future[None]()
        self.pools = [
            ThreadPoolExecutor(n, "ppa-reader")
            for n in (SMALL_READS_IN_FLIGHT, LARGE_READS_IN_FLIGHT)
        ]
        self.kept: dict[object, Any] = {}


class ReadThreadPool:
    """A dataset's. Threads start on first use, in each process."""

    def __init__(self) -> None:
        self._shifts: dict[int, _ProcessThreads] = {}
        self._passes = list[None]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadThreadPool, ()

    def _shift(self) -> _ProcessThreads:
        return self._shifts.get(os.getpid()) or self._shifts.setdefault(
            os.getpid(), _ProcessThreads()
        )

    def submit(self, fetch: Callable[[Future[None]], R], size: int) -> Future[R]:
        """`fetch` is given the signal to stop."""
        shift = self._shift()
        return shift.pools[size >= LARGE_READ_BYTES].submit(fetch, shift.stop)

    def kept(self, key: object, make: Callable[[], R]) -> R:
        """For what refers to reads, and so must go when they are stopped."""
        kept = self._shift().kept
        made: R = kept[key] if key in kept else kept.setdefault(key, make())
        return made

    def stop(self) -> None:
        """Give up every read, unless some pass still needs them."""
        if not self._passes and (shift := self._shifts.pop(os.getpid(), None)):
            shift.stop.set_result(None)
            own = threading.current_thread().name.startswith("ppa-reader")
            for pool in shift.pools:
                pool.shutdown(wait=not own, cancel_futures=True)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._passes.append(None)
        try:
            yield
        finally:
            self._passes.pop()
