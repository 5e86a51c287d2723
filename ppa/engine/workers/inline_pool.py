"""Runs workers' tasks in the caller's own process, as `DataLoader(num_workers=0)` does."""

from collections.abc import Iterable, Iterator
from typing import Any

from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers import watchdog
from ppa.engine.workers.worker_main import MakeHandler

INLINE = "inline"
"""The start method that starts no process."""


class InlinePool:
    """A stand-in for `ProcessPool`, for a dataset that works only in the process that made it.

    Each task runs when its result is asked for, and leaves the global generators as they were.
    """

    def __init__(self, count: int, make: MakeHandler) -> None:
        self._generators = RandomGenerators(None)
        with self._generators.borrowed():
            self._handlers = [make() for _ in range(count)]

    def map(
        self, tasks: Iterable[Any], ahead: int, timeout_s: float | None = None
    ) -> Iterator[Any]:
        """The results, in order. Nothing runs ahead, and nothing can be timed out."""
        with watchdog.watch_this_thread():
            for number, task in enumerate(tasks):
                with self._generators.borrowed():
                    result = self._handlers[number % len(self._handlers)](task)()
                yield result

    def close(self) -> None:
        """There is no process to end."""
