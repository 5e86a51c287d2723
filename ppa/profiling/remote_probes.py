"""Measuring a server's speed, and copying a sample from it for the warm trials."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppa.engine.document_groups import GroupedListing, documents_of
from ppa.results.records import ProbeRecord
from ppa.sources.catalog import string_array
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.locations import Location, storage_path
from ppa.storage.read_pool import LARGE_READ_BYTES, LARGE_READS_IN_FLIGHT, SMALL_READS_IN_FLIGHT
from ppa.storage.url import REQUEST_BYTES, Url

PROBED_SAMPLES = 128
_PAGE = 4096
_CROWDED = 4
"""How many times as long a probe takes with many requests in flight, which end in bursts."""


def _time_requests(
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


def _probe_reads(
    medium: Any, objects: Sequence[tuple[Url, int]], seconds: float
) -> list[ProbeRecord]:
    """Time small reads one at a time, then reads with as many in flight as the loader keeps."""

    def reader(usual: int, staggered: int = 1) -> Callable[[int], int]:
        def read(number: int) -> int:
            url, size = objects[number % len(objects)]
            most = usual * min(number + 1, staggered) // staggered  # or all would wait together
            offset = int(np.random.default_rng(number).integers(max(size - most, 0) + 1))
            return len(url.read_range(offset, min(most, size), whole=size <= most))

        return read

    small: Any = "random" if medium == "store" else "small_files"
    large = np.mean([size for _, size in objects]) >= LARGE_READ_BYTES
    _time_requests(reader(_PAGE), SMALL_READS_IN_FLIGHT, 0)  # opens the connections
    crowd, long_s = LARGE_READS_IN_FLIGHT if large else SMALL_READS_IN_FLIGHT, _CROWDED * seconds
    probes: list[tuple[Any, ...]] = [
        (small, reader(_PAGE), 1, seconds),
        (small, reader(_PAGE), SMALL_READS_IN_FLIGHT, long_s),
        ("sequential", reader(REQUEST_BYTES, crowd), crowd, long_s),
    ]
    return [ProbeRecord(medium, it[0], *_time_requests(*it[1:])) for it in probes]


def probe_store(scratch: Location, seconds: float) -> list[ProbeRecord]:
    """Time uploads below the URL `scratch`, and reads of what was uploaded."""
    block, written = np.random.default_rng(0).bytes(REQUEST_BYTES), list[tuple[Url, int]]()

    def write(number: int) -> int:
        (url := Url(f"{scratch}/probe-{number}")).write_bytes(block)
        written.append((url, len(block)))
        return len(block)

    writing = ProbeRecord("store", "write", *_time_requests(write, LARGE_READS_IN_FLIGHT, seconds))
    return [*_probe_reads("store", written, seconds), writing]


def probe_source(sample: SourceListing, seconds: float) -> list[ProbeRecord]:
    """Time reads of the sample's own objects."""
    order = np.random.default_rng(0).permutation(len(sample))
    urls = [Url(path) for path in sample.paths(order) if storage_path(path).is_remote]
    statuses = urls[0].map_reads(Url.stat, urls, large=False)
    objects = [(url, it.st_size) for url, it in zip(urls, statuses, strict=True) if it.st_size]
    return _probe_reads("source", objects, seconds) if objects else []


def download_sample(sample: SourceListing, folder: Path) -> SourceListing:
    """The sample with each object, or range of one, copied to a file of its own in `folder`."""

    if isinstance(sample, GroupedListing):
        return sample.with_documents(download_sample(documents_of(sample), folder))

    def download(number: int, spans: FileField) -> FileField:
        if spans.statuses is None:  # its files are local
            return spans
        urls, sizes = spans.paths(np.arange(len(sample))), spans.statuses[:, 0]
        whole = spans.ranges is None
        ranges = np.column_stack([0 * sizes, sizes]) if spans.ranges is None else spans.ranges
        names = [f"sample-{number}-{position}" for position in range(len(sample))]

        def fetch(position: int) -> None:
            value = Url(urls[position]).read_range(*ranges[position].tolist(), whole=whole)
            (folder / names[position]).write_bytes(value)

        large = bool(ranges[:, 1].mean() >= LARGE_READ_BYTES)
        list(Url(spans.root).map_reads(fetch, range(len(sample)), large=large))
        return FileField(spans.field, str(folder), string_array(names))

    return replace(sample, spans=tuple(itertools.starmap(download, enumerate(sample.spans))))
