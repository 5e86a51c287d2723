"""Measuring what the seek tables of JPEG files add to a split's size and to the cost of a build."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppa.engine.readers.base import stored_size
from ppa.engine.stage_profile import StageTimer
from ppa.ops.decoders.jpeg import make_seek_table
from ppa.ops.image_decoding import seekable_fields
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL
from ppa.results.records import SplitRecord
from ppa.sources.listing import SourceListing

_SAMPLES = 16


def with_seek_tables(
    pipeline: Pipeline, sample: SourceListing, splits: Sequence[SplitRecord]
) -> list[SplitRecord]:
    """The splits' estimates, counting the seek tables of those that would store any.

    It also compiles the kernel that makes them, which would otherwise be timed with a build.
    """
    stored = {it.offline_stages for it in splits if it.split not in (NONE, ORIGINAL)}
    costs = {done: _costs_per_byte(pipeline, sample, done) for done in stored}

    def counted(split: SplitRecord) -> SplitRecord:
        if split.split in (NONE, ORIGINAL):
            return split
        size, cpu_us = (split.raw_bytes_per_sample * it for it in costs[split.offline_stages])
        return replace(
            split,
            bytes_per_sample=split.bytes_per_sample + size,
            raw_bytes_per_sample=split.raw_bytes_per_sample + size,
            build_cpu_us=split.build_cpu_us + cpu_us,
        )

    return list(map(counted, splits))


def _costs_per_byte(pipeline: Pipeline, sample: SourceListing, done: int) -> tuple[float, float]:
    """For each byte that is stored after so many stages: the bytes of tables, and µs of CPU."""
    if not (fields := seekable_fields(pipeline, done)):
        return 0, 0
    timer, files, stored = StageTimer(pipeline, sample), list[bytes](), 1
    for position in np.random.default_rng(0).permutation(len(sample))[:_SAMPLES].tolist():
        _, made = next(itertools.islice(timer.steps(position), done, None))
        for name, value in (item for one in made for item in one.items()):
            stored += stored_size(value)
            if name in fields and isinstance(value, bytes | memoryview):
                files.append(bytes(value))
    size, started = sum(len(make_seek_table(file)) for file in files), time.thread_time()
    for file in files:  # again, now that the kernel is loaded
        make_seek_table(file)
    return size / stored, 1e6 * (time.thread_time() - started) / stored
