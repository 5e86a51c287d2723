"""Measuring the speed of local disks and of memory, apart from any pipeline."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppa import machine
from ppa.engine.buffers import aligned_memory
from ppa.profiling.options import powers_of_two_up_to
from ppa.profiling.page_cache import evict
from ppa.results.records import ProbeRecord
from ppa.storage.local_ranges import supports_direct_io

CONCURRENCIES = (1, 4, 16)
_PAGE, _BLOCK = 4096, 2**20
_MOST_BYTES, _MOST_OF_A_FILE = 256 * 2**20, 32 * 2**20
_SUSTAINED, _MOST_PASSES = 8, 101
"""How many probes' time the longer read takes. A prime gives each thread its own place."""
_COPY_BYTES = 64 * 2**20  # each way, for each thread: well past any CPU's share of its caches


def _time_work(
    work: Callable[[Any], int], items: Sequence[Any], threads: int, seconds: float
) -> tuple[float, float, bool]:
    """Bytes and operations a second, and whether the bytes came from storage.

    Each thread takes its own run of `items` until time is up, and no item is used twice.
    """
    ready = threading.Barrier(threads)

    def share(thread: int) -> tuple[float, float, int, int]:
        ready.wait()
        started, moved, done = time.perf_counter(), 0, 0
        for item in items[thread * len(items) // threads : (thread + 1) * len(items) // threads]:
            moved, done = moved + work(item), done + 1
            if time.perf_counter() - started > seconds:
                break
        return started, time.perf_counter(), moved, done

    before = machine.disk_bytes_read()
    with ThreadPoolExecutor(threads) as pool:
        starts, ends, moved, done = zip(*pool.map(share, range(threads)), strict=True)
    after, elapsed = machine.disk_bytes_read(), max(ends) - min(starts)
    verified = before is not None and after is not None and after - before >= 0.9 * sum(moved) > 0
    return sum(moved) / elapsed, sum(done) / elapsed, verified


def _cap_at_sustained(
    brief: list[ProbeRecord], work: Callable[[Any], int], items: Sequence[Any], seconds: float
) -> list[ProbeRecord]:
    """Cap the rates at that of a longer read, since a limit on a disk lets a burst through."""
    threads = max(brief, key=lambda record: record.bytes_per_s).concurrency
    most, most_ops, _ = _time_work(work, list(items) * _MOST_PASSES, threads, seconds)
    return [
        replace(it, bytes_per_s=most, ops_per_s=most_ops) if it.bytes_per_s > most else it
        for it in brief
    ]


def _read_file(path: str, most: int) -> int:
    with open(path, "rb", buffering=0) as file:
        return len(file.read(min(most, os.fstat(file.fileno()).st_size)))


def probe_source(paths: Sequence[str], seconds: float) -> list[ProbeRecord]:
    """Time reads from the source's disk, on its own files, since nothing is written there."""
    shuffled = [paths[place] for place in np.random.default_rng(0).permutation(len(paths))]
    patterns: dict[Any, Callable[[str], int]] = {
        "small_files": lambda path: _read_file(path, _PAGE),
        "sequential": lambda path: _read_file(path, _MOST_OF_A_FILE),
    }
    records = []
    evict(paths)
    for pattern, work in patterns.items():
        # Opening a few large files says nothing of how many reads a second their disk serves.
        enough = len(paths) >= (2 * max(CONCURRENCIES) if pattern == "small_files" else 1)
        for threads in CONCURRENCIES if enough else ():
            figures = _time_work(work, shuffled, threads, seconds)
            records.append(ProbeRecord("source", pattern, threads, *figures))
            evict(paths, sync=False)
    return records


def _write_file(path: Path, block: bytes, most_bytes: int, seconds: float) -> ProbeRecord:
    started = time.perf_counter()
    with path.open("wb") as file:
        while True:
            file.writelines([block] * 16)
            file.flush()
            os.fsync(file.fileno())
            size, elapsed = file.tell(), time.perf_counter() - started
            if size >= most_bytes or elapsed >= seconds:
                rate = size / elapsed
                return ProbeRecord("store", "write", 1, rate, rate / _BLOCK, True)


def probe_store(scratch: Path, seconds: float, most_bytes: int) -> list[ProbeRecord]:
    """Time writes to the scratch disk, and sequential, random and small-file reads from it."""
    path, random = scratch / "probe", np.random.default_rng(0)
    block = random.bytes(_BLOCK)  # some file systems compress
    writing = _write_file(path, block, min(most_bytes, _MOST_BYTES), 6 * seconds)
    size, small = path.stat().st_size, [str(scratch / f"probe-{number}") for number in range(256)]
    for name in small:
        Path(name).write_bytes(block[:_PAGE])

    def read(pattern: Any, work: Callable[[Any], int], items: Sequence[Any]) -> list[ProbeRecord]:
        records = []
        for threads in CONCURRENCIES:
            evict(small if items is small else [path], sync=threads == CONCURRENCIES[0])
            cpu_s, started = time.process_time(), time.perf_counter()
            record = ProbeRecord(
                "store", pattern, threads, *_time_work(work, items, threads, seconds)
            )
            if (pattern, threads) == ("random", max(CONCURRENCIES)):  # as the loader reads
                cores = (time.process_time() - cpu_s) / (time.perf_counter() - started)
                record = replace(record, cpu_us=1e6 * cores / record.ops_per_s)
            records.append(record)
        return records

    # Past the page cache where possible, as the loader reads what does not fit in it.
    direct = supports_direct_io(path)
    with open(os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)), "rb", 0) as file:
        sink = aligned_memory(4 * _BLOCK, 2 * _BLOCK)  # in huge pages; shared, and never looked at
        read_block = functools.partial(os.preadv, file.fileno(), [sink[:_BLOCK]])
        read_page = functools.partial(os.preadv, file.fileno(), [sink[:_PAGE]])
        records = read("sequential", read_block, blocks := range(0, size, _BLOCK))
        if direct:
            records = _cap_at_sustained(records, read_block, blocks, _SUSTAINED * seconds)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        pages = (random.permutation(size // _PAGE) * _PAGE).tolist()
        records += read("random", read_page, pages[: len(pages) // 8])
    records += read("small_files", lambda name: _read_file(name, _PAGE), small)
    for name in (str(path), *small):
        os.unlink(name)
    return [*records, writing]


def probe_memory(cores: int, seconds: float) -> list[ProbeRecord]:
    """Time copying in memory, counting both the bytes read and the bytes written."""
    size = min(_COPY_BYTES, machine.usable_ram_bytes() // (8 * cores))
    pairs = [(np.ones(size, np.uint8), np.ones(size, np.uint8)) for _ in range(cores)]

    def copy(thread: int) -> int:
        np.copyto(*pairs[thread])
        return 2 * size

    records = []
    for threads in powers_of_two_up_to(cores):
        turns = [thread for thread in range(threads) for _ in range(1000)]
        bytes_per_s, ops_per_s, _ = _time_work(copy, turns, threads, seconds)
        records.append(ProbeRecord("memory", "copy", threads, bytes_per_s, ops_per_s, True))
    return records
