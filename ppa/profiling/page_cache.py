"""Getting files out of the page cache and into it, without root."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppa.engine.readers.base import Clips, PrefetchRows, Reader, ReadRequest, touch
from ppa.engine.readers.source import SourceReader, locate_samples
from ppa.engine.sample_index import SampleIndex
from ppa.sources.catalog import Positions
from ppa.storage.local_ranges import Extents, RangeReader
from ppa.store.packed import Int64Array
from ppa.store.store import allocate_bytes
from ppa.store.values import ByteArray


def evict(paths: Iterable[str | Path], *, sync: bool = True) -> None:
    """Ask the kernel to forget the files. Whether it did shows only in the bytes then read."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            if sync:  # pages that are not written back yet would stay
                with contextlib.suppress(OSError):  # read-only file systems refuse
                    os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(sample_index: SampleIndex) -> None:
    """Read every sample once, which brings it into the page cache."""
    for part, rows in sample_index.by_part(np.arange(len(sample_index))):
        for some in np.array_split(rows, -(-len(rows) // 16)):
            touch(sample_index.parts[part].reader.request(some).read(slice(None), allocate_bytes))


@dataclass(frozen=True)
class EvictingReader:
    """A reader that evicts each source file from the page cache just before asking for it.

    Shards are replicated for a cold trial, but the source must be timed on its own disk, where
    ppa writes nothing. This keeps it cold however often the trial goes round.
    """

    reader: SourceReader

    def request(
        self, rows: Positions, prefetch: PrefetchRows = None, clips: Clips = None
    ) -> ReadRequest:
        listed = self.reader.listed(rows)
        for spans in self.reader.listing.spans:
            if spans.ranges is None:
                evict(spans.paths(listed), sync=False)
            else:  # other samples' bytes in that file may be on their way
                files, extents = locate_samples(spans, listed, self.reader.read_pool)
                files.forget(extents)
        return self.reader.request(rows, prefetch, clips)

    def sizes(self, rows: Positions) -> Positions:
        return self.reader.sizes(rows)


@dataclass(frozen=True)
class EvictingRangeReader:
    """A `RangeReader` wrapper that drops each range from the page cache once it has been read.

    A dataset that outgrows memory pays for that too. And some virtual machines charge far
    more for a page that they have not used lately, which a long cold epoch never meets.
    """

    files: RangeReader

    def read_ahead(self, extents: Extents) -> None:
        self.files.read_ahead(extents)

    def forget(self, extents: Extents) -> None:
        self.files.forget(extents)

    def read(self, extents: Extents, buffer: ByteArray, starts: Int64Array) -> None:
        self.files.read(extents, buffer, starts)
        self.files.forget(extents)

    def visit(self, reader: Callable[..., bool], extents: Extents, *arguments: Any) -> bool:
        done = self.files.visit(reader, extents, *arguments)
        self.files.forget(extents)
        return done


def evicting(reader: Reader) -> Reader:
    """The reader in an `EvictingReader`, if it reads a local source."""
    if isinstance(reader, SourceReader) and not reader.listing.is_remote:
        return EvictingReader(reader)
    return reader
