"""Measuring the share of time for which the GIL is held, which limits how far threads scale."""

import random
import resource
import threading
import time
from typing import Self


class GilSampler:
    """A thread that samples whether other threads hold the GIL.

    It sleeps briefly, again and again. A sleep that ends in a second wait found the GIL taken.
    """

    def __init__(self) -> None:
        self._naps = self._blocked = 0
        self._running = True
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._thread.join()

    def _sample(self) -> None:
        jitter = random.Random(0)
        while self._running and hasattr(resource, "RUSAGE_THREAD"):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(jitter.uniform(1e-4, 3e-4))
            waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
            self._naps += waits > 0
            self._blocked += waits > 1

    @property
    def held_share(self) -> float | None:
        """The share of samples that found the GIL taken. None where waits are not counted."""
        return self._blocked / self._naps if self._naps >= 20 else None
