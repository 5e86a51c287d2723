"""Profiling at URLs: what a server can do, and a local copy of the sample for the warm trials."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppa.engine.readers.source import locate_samples
from ppa.results.records import ProbeRecord
from ppa.sources.catalog import string_array
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.locations import REQUEST_BYTES, Url, is_url
from ppa.storage.read_pool import (
    LARGE_READ_BYTES,
    LARGE_READS_IN_FLIGHT,
    SMALL_READS_IN_FLIGHT,
    ReadThreadPool,
)
from ppa.store.packed import ValueLayout
from ppa.store.store import allocate_bytes, read_packed

PROBED_SAMPLES = 128
_PAGE, _COPIED_TOGETHER = 4096, 128
_CROWDED = 4
"""How many times as long a probe takes with many requests in flight, which end in bursts."""


def _timed(
    work: Callable[[int], int], threads: int, seconds: float
) -> tuple[int, float, float, bool, float]:
    """A probe's figures. `work` is given a new number each time, and returns the bytes moved."""
    numbers, started, cpu_started = itertools.count(), time.perf_counter(), time.process_time()
    ended = threading.Event()

    def keep_busy(_: int) -> list[int]:
        moved = [work(next(numbers))]
        while time.perf_counter() - started < seconds and not ended.is_set():
            moved.append(work(next(numbers)))
        return moved

    with ThreadPoolExecutor(threads) as pool:
        try:
            moved = list(itertools.chain.from_iterable(pool.map(keep_busy, range(threads))))
        finally:
            ended.set()
    elapsed, cpu_us = time.perf_counter() - started, 1e6 * (time.process_time() - cpu_started)
    return threads, sum(moved) / elapsed, len(moved) / elapsed, True, cpu_us / len(moved)


def _reading(medium: Any, objects: Sequence[tuple[Url, int]], seconds: float) -> list[ProbeRecord]:
    """With as many requests in flight as the loader keeps."""

    def reader(usual: int, staggered: int = 1) -> Callable[[int], int]:
        def read(number: int) -> int:
            url, size = objects[number % len(objects)]
            most = usual * min(number + 1, staggered) // staggered  # or all would wait together
            offset = int(np.random.default_rng(number).integers(max(size - most, 0) + 1))
            return len(url.read(offset, min(most, size), whole=size <= most))

        return read

    small: Any = "random" if medium == "store" else "small_files"
    large = np.mean([size for _, size in objects]) >= LARGE_READ_BYTES
    _timed(reader(_PAGE), SMALL_READS_IN_FLIGHT, 0)  # opens the connections
    crowd, long_s = LARGE_READS_IN_FLIGHT if large else SMALL_READS_IN_FLIGHT, _CROWDED * seconds
    return [
        ProbeRecord(medium, small, *_timed(reader(_PAGE), 1, seconds)),
        ProbeRecord(medium, small, *_timed(reader(_PAGE), SMALL_READS_IN_FLIGHT, long_s)),
        ProbeRecord(medium, "sequential", *_timed(reader(REQUEST_BYTES, crowd), crowd, long_s)),
    ]


def probe_store(scratch: Url, seconds: float) -> list[ProbeRecord]:
    block, written = np.random.default_rng(0).bytes(REQUEST_BYTES), list[Url]()

    def write(number: int) -> int:
        written.append(url := scratch / f"probe-{number}")
        url.write_bytes(block)
        return len(block)

    writing = ProbeRecord("store", "write", *_timed(write, LARGE_READS_IN_FLIGHT, seconds))
    return [*_reading("store", [(url, REQUEST_BYTES) for url in written], seconds), writing]


def probe_source(sample: SourceListing, seconds: float) -> list[ProbeRecord]:
    order = np.random.default_rng(0).permutation(len(sample))
    urls = [Url(path) for path in sample.paths(order) if is_url(path)]
    with ThreadPoolExecutor(SMALL_READS_IN_FLIGHT) as pool:
        sizes = [status.st_size for status in pool.map(Url.stat, urls)]
    objects = [(url, size) for url, size in zip(urls, sizes, strict=True) if size]
    return _reading("source", objects, seconds) if objects else []


def download_sample(sample: SourceListing, folder: Path) -> SourceListing:
    """With each value that is an object, or a range of one, in a file of its own."""
    readers, everything = ReadThreadPool(), np.arange(len(sample))

    def copy(number: int, spans: FileField) -> FileField:
        names = [f"sample-{number}-{position}" for position in everything]
        for some in np.split(everything, everything[_COPIED_TOGETHER::_COPIED_TOGETHER]):
            files, extents = locate_samples(spans, some, readers)
            values = read_packed(
                files, extents, ValueLayout.of_bytes(extents[:, 2]), allocate_bytes
            )
            for place, position in enumerate(some):
                (folder / names[position]).write_bytes(values[place])
        return FileField(spans.field, str(folder), string_array(names))

    try:
        spans = (copy(n, it) if is_url(it.root) else it for n, it in enumerate(sample.spans))
        return replace(sample, spans=tuple(spans))
    finally:
        readers.stop()
