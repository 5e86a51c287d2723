"""Running a worker's tasks in the caller's own process, as `DataLoader(num_workers=0)` does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ppa.engine import watchdog
from ppa.engine.generators import Generators
from ppa.engine.serve import Server

INLINE = "inline"
"""The start method that starts no process."""


class InlineWorkers:
    """Stands in for `Workers` where a dataset works only in the process that made it.

    Each task runs when its result is asked for, and leaves the global generators as they were.
    """

    def __init__(self, count: int, make: Callable[[], Server]) -> None:
        self._generators = Generators(None)
        with self._generators.borrowed():
            self._servers = [make() for _ in range(count)]

    def map(
        self, tasks: Iterable[Any], ahead: int, timeout_s: float | None = None
    ) -> Iterator[Any]:
        """The results, in order. Nothing runs ahead, and nothing can be timed out."""
        with watchdog.watching():
            for number, task in enumerate(tasks):
                with self._generators.borrowed():
                    result = self._servers[number % len(self._servers)](task)()
                yield result

    def close(self) -> None:
        """There is no process to end."""
