"""Reading byte ranges of objects at URLs, behind the interface that local files have."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from ppa.errors import ReadError
from ppa.storage.local_ranges import ByteArray, Extents, Int64Array
from ppa.storage.read_pool import ReadThreadPool
from ppa.storage.url import Url

Extent = tuple[int, int, int]
FetchedBytes = bytes | memoryview


def fetch_range(
    url: Url, offset: int, length: int, stop: Future[None], whole: bool = False
) -> bytes:
    try:
        return url.read_range(offset, length, whole=whole, stop=stop)
    except FileNotFoundError:
        raise ReadError(f"{url} can't be read: it does not exist. Restore it.") from None


class ObjectRangeReader:
    """The `RangeReader` of objects at URLs, which sends one request for each range.

    It holds what it has read ahead for as long as it lives, so each batch's read makes its own.
    """

    def __init__(self, urls: Sequence[str], readers: ReadThreadPool, whole: bool = False) -> None:
        """With `whole`, each range is all of its object."""
        self._urls, self._readers, self._whole = urls, readers, whole
        self._pending: dict[Extent, tuple[Future[Any], int]] = {}

    def expect(self, extents: Extents, block: Future[FetchedBytes], offset: int) -> None:
        """Take these ranges from a block that is being fetched, and that starts at `offset`."""
        self._pending |= {tuple(extent): (block, offset) for extent in extents.tolist()}

    def _start_missing(self, extents: Extents) -> dict[Extent, tuple[Future[Any], int]]:
        started = {}
        for file, offset, length in map(tuple, extents.tolist()):
            if length and (extent := (file, offset, length)) not in self._pending:
                url = Url(self._urls[file])
                read = functools.partial(fetch_range, url, offset, length, whole=self._whole)
                started[extent] = self._readers.submit(read, length), offset
        return started

    def read_ahead(self, extents: Extents) -> None:
        self._pending |= self._start_missing(extents)

    def forget(self, extents: Extents) -> None:
        """Nothing is cached."""

    def read(self, extents: Extents, buffer: ByteArray, starts: Int64Array) -> None:
        late = self._start_missing(extents)
        for (file, offset, length), start in zip(extents.tolist(), starts.tolist(), strict=True):
            if length:
                extent = file, offset, length
                reply, base = late.get(extent) or self._pending[extent]
                data = np.frombuffer(reply.result(), np.uint8, length, offset - base)
                buffer[start : start + length] = data

    def visit(self, reader: Callable[..., bool], extents: Extents, *arguments: Any) -> bool:
        return False
