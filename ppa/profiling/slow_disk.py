"""Emulating a slower disk by holding back reads."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ppa.engine.readers.base import Clips, PrefetchRows, Reader, ReadRequest
from ppa.flags import DiskRating
from ppa.sources.catalog import Positions


class SlowDisk:
    """An emulated disk that serves requests in turn. Its idle time is lost, as on a real one."""

    def __init__(self, rating: DiskRating, sharers: int = 1) -> None:
        """Each of `sharers` worker processes gets a copy, with an equal share of the rates."""
        self._rating, self._sharers = rating, sharers
        self._free_at = 0.0
        self._lock = threading.Lock()
        self.stopped = threading.Event()

    def __reduce__(self) -> tuple[object, ...]:
        return SlowDisk, (self._rating, self._sharers)

    def queue(self, request: ReadRequest) -> float:
        """When the request will have been served."""
        busy_s = self._sharers * self._rating.busy_s(request.bytes, request.reads)
        with self._lock:
            self._free_at = max(self._free_at, time.perf_counter()) + busy_s
            return self._free_at


@dataclass(frozen=True)
class SlowDiskReader:
    """A reader that holds each read back until the emulated disk would have served it."""

    disk: SlowDisk
    reader: Reader

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        request = self.reader.request(rows, prefetch, clips)
        served_at = self.disk.queue(request)

        def once_served(take: Callable[..., Any], *arguments: Any) -> Any:
            if (wait_s := served_at - time.perf_counter()) > 0:
                self.disk.stopped.wait(wait_s)
            return take(*arguments)

        read, locate = (functools.partial(once_served, it) for it in (request.read, request.locate))
        return replace(request, read=read, locate=locate)

    def sizes(self, rows: Positions) -> Positions:
        return self.reader.sizes(rows)
