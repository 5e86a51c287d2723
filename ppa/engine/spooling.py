"""Reading a stream, or compressed tar files, into a spool that the engine reads in any order."""

import array
import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ppa import machine
from ppa.engine.document_groups import documents_of, list_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.workers.process_pool import ProcessPool
from ppa.errors import BadValueError, Error, InputError, os_error_text
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.stream_source import StreamPass, StreamSource
from ppa.sources.catalog import SampleCatalog, deduplicate_keys
from ppa.sources.compressed_tars import has_compressed_tars
from ppa.sources.dispatch import tars_head
from ppa.sources.listing import SourceListing
from ppa.sources.spool import (
    HEAD_BYTES,
    SpooledListing,
    SpoolFolder,
    SpoolReader,
    SpoolSummary,
    to_record,
)
from ppa.units import format_count, format_size

CHUNK_SAMPLES = 16
"""A worker reports after so many at first. They are also those of a stream's `head` digest."""
_HEAD_SAMPLES, _HEAD_S = 2048, 5.0
_CHUNK_S, _CHUNK_BYTES, _MOST_CHUNK_SAMPLES = 0.05, 2**20, 1024
_REPEATS = 10_000
"""A stream is endless if so many samples in a row have come before, and twice all that it has."""
_RAM_PER_SAMPLE = 512
"""More than the bytes that a pass holds for each sample's key and place."""
_STATE_A_COUNT = "Pass count=N to ppa.from_torch, which takes no more than its first N samples."

Watch = Callable[[list[Any]], AbstractContextManager[None]]
"""Adds to a list the files that are opened within its block."""


@dataclass
class PassChunk:
    """A worker's report of the next few samples of a pass."""

    keys: list[str] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    cpu_s: float = 0.0
    has_drawn: bool = False
    """Whether the pass has drawn from a generator so far."""
    is_last: bool = False
    next_pass: list[tuple[str, int]] = field(default_factory=list)
    """In the last chunk, if asked for: the keys and hashes at the start of the next pass."""


@dataclass(frozen=True)
class PassOutput:
    """What a pass does besides reporting its samples."""

    path: Path | None = None
    """The file that gets their records."""
    watch: Watch | None = None
    reread: int = 0
    """How many samples to read of a next pass, which finds the stream as this one has left it."""


def _key(sample: dict[str, Any], digest: int) -> str:
    """A sample's name, from its contents, so that its draws don't depend on the stream's order."""
    values = next(iter(sample.values())) if len(sample) == 1 else sample
    values = values if isinstance(values, dict) else sample
    if isinstance(name := values.get("__key__"), str):
        url = values.get("__url__")
        return f"{os.path.basename(url)}/{name}" if isinstance(url, str) else name
    text = next((it for it in values.values() if isinstance(it, str)), None)
    return f"sample {digest:016x}" + ("" if text is None else f" ({text[:40]!a})")


class _PassWorker:
    """Makes a pass over a stream, a chunk for each task."""

    def __init__(self, source: StreamSource, which: StreamPass, output: PassOutput) -> None:
        self._path, self._watch, self._size = output.path, output.watch, CHUNK_SAMPLES
        self._next_pass = itertools.islice(source.function(which), output.reread)
        self._generators = RandomGenerators(source.facts.seeded)
        # The stored pass finds the stream's own generators as the user seeded them.
        (self._generators if which.seed else RandomGenerators(None)).seed(which.seed)
        self._before = self._generators.snapshot()
        self._samples: Iterator[dict[str, Any]] = source.function(which)

    def __call__(self, _: None) -> Callable[[], PassChunk]:
        return self._next_chunk

    def _next_chunk(self) -> PassChunk:
        chunk, records, began = PassChunk(), list[bytes](), time.monotonic()
        cpu_before = time.process_time()
        with self._watch(chunk.inputs) if self._watch else contextlib.nullcontext():
            for sample in itertools.islice(self._samples, self._size):
                try:
                    records.append(to_record(sample))
                except BadValueError as error:
                    raise InputError(f"the stream can't be stored: {error}.") from None
                chunk.hashes.append(xxhash.xxh3_64_intdigest(records[-1]))
                chunk.keys.append(_key(sample, chunk.hashes[-1]))
        chunk.cpu_s, chunk.lengths = time.process_time() - cpu_before, list(map(len, records))
        chunk.is_last = len(records) < self._size
        chunk.has_drawn = self._generators.drawn_from(self._before) is not None
        is_small = time.monotonic() - began < _CHUNK_S and sum(chunk.lengths) < _CHUNK_BYTES
        self._size = min(2 * self._size, _MOST_CHUNK_SAMPLES) if is_small else CHUNK_SAMPLES
        try:
            if self._path:
                with self._path.open("ab") as file:
                    file.writelines(records)
        except OSError as error:
            raise Error(f"writing {self._path} failed: {os_error_text(error)}.") from None
        if chunk.is_last:
            with contextlib.suppress(InputError, BadValueError):  # it may work only once
                for sample in self._next_pass:
                    digest = xxhash.xxh3_64_intdigest(to_record(sample))
                    chunk.next_pass.append((_key(sample, digest), digest))
        return chunk


def read_chunks(
    source: StreamSource, which: StreamPass, output: PassOutput | None = None
) -> Generator[PassChunk, None, None]:
    """A pass over a stream. It is made in a worker, so that the user's stream is not used up."""
    make = functools.partial(_PassWorker, source, which, output or PassOutput())
    with contextlib.closing(ProcessPool(1, make)) as worker:
        for chunk in worker.map(itertools.repeat(None), ahead=0):
            yield chunk
            if chunk.is_last:
                return


def first_chunk(source: StreamSource, which: StreamPass, path: Path | None = None) -> PassChunk:
    with contextlib.closing(read_chunks(source, which, PassOutput(path))) as chunks:
        return next(chunks)


def head_digest(hashes: Any) -> str:
    return xxhash.xxh3_64_hexdigest(np.array(hashes[:CHUNK_SAMPLES], "<u8").data)


class StreamSpool:
    """The samples that a pass over a stream has written to a spool so far."""

    def __init__(self, source: StreamSource, folder: SpoolFolder) -> None:
        self._source, self._folder, self._path = source, folder, folder.new_file()
        self._keys, self._lengths, self._bytes = list[str](), array.array("q"), 0
        self.hashes, self.seen = array.array("Q"), set[int]()
        self.has_drawn, self.is_whole = False, False
        self.next_pass = list[tuple[str, int]]()
        self._repeats, self._cpu_s = 0, list[float]()
        self._free_bytes, self._ram_bytes = folder.free_bytes(), machine.usable_ram_bytes()

    def fill(self, watch: Watch | None = None, reread: int = 0) -> Generator[PassChunk, None, None]:
        """Read the stream for as long as the caller takes its chunks."""
        chunks = read_chunks(self._source, StreamPass(), PassOutput(self._path, watch, reread))
        with contextlib.closing(chunks):
            for chunk in chunks:
                self._keys += chunk.keys
                self._lengths.extend(chunk.lengths)
                self.hashes.extend(chunk.hashes)
                is_old = self.seen.issuperset(chunk.hashes)
                self._repeats = self._repeats + len(chunk.hashes) if is_old else 0
                self.seen.update(chunk.hashes)
                self._bytes += sum(chunk.lengths)
                self._cpu_s.append(chunk.cpu_s)
                self.has_drawn, self.is_whole = chunk.has_drawn, chunk.is_last
                self.next_pass = chunk.next_pass
                self._refuse_if_endless()
                yield chunk

    def _refuse_if_endless(self) -> None:
        facts, read = self._source.facts, format_count(len(self._keys), "sample")
        is_bounded = facts.count is not None or len(self._keys) <= (facts.length or 0)
        if self._bytes > self._free_bytes * (0.9 if is_bounded else 0.5):
            raise InputError(
                f"the stream has not ended after {read}, whose copy takes "
                f"{format_size(self._bytes)} of the {format_size(self._free_bytes)} that were free "
                f"in {self._folder.path}, and the store needs room too. If it is finite, make "
                f"room. Otherwise it needs a count. {_STATE_A_COUNT}"
            )
        if not is_bounded and self._repeats > max(_REPEATS, 2 * len(self.seen)):
            raise InputError(
                f"the stream seems endless: it keeps repeating its "
                f"{format_count(len(self.seen), 'sample')}. {_STATE_A_COUNT}"
            )
        if not is_bounded and len(self._keys) * _RAM_PER_SAMPLE > self._ram_bytes:
            raise InputError(f"the stream has not ended after {read}. {_STATE_A_COUNT}")

    def has_head(self, waited_s: float) -> bool:
        """Whether it has enough to check or profile the stream by."""
        most = min(HEAD_BYTES, self._free_bytes / 4)
        return len(self._keys) >= _HEAD_SAMPLES or self._bytes >= most or waited_s > _HEAD_S

    def _source_samples(self) -> int | None:
        facts, read = self._source.facts, len(self._keys)
        if self.is_whole:
            return read
        by_size = facts.file_bytes and round(facts.file_bytes * read / self._bytes)
        known = min(facts.count or math.inf, facts.length or math.inf)
        total = known if known < math.inf else by_size
        return max(int(total), read) if total else None

    def listing(self, without_head: str = "") -> SpooledListing:
        """Its state is the digest of its first samples, or `without_head` if those vary."""
        if not (read := len(self._keys)):
            raise InputError("the stream is empty. Check its path.")
        # The first chunk also pays for imports and for filling buffers.
        later, total = read - CHUNK_SAMPLES, self._source_samples()
        cpu_s = sum(self._cpu_s[1:]) / later if later >= CHUNK_SAMPLES else sum(self._cpu_s) / read
        state = head_digest(self.hashes) if self._source.facts.head else without_head
        summary = SpoolSummary(self._folder, state, self.is_whole, total, cpu_s)
        size = f"of about {total:,}" if total else "and its length is unknown"
        note = f"Only the stream's first {format_count(read, 'sample')} were read, {size}."
        lengths = np.array(self._lengths, np.int64)
        return SpooledListing(
            SampleCatalog.of(deduplicate_keys(self._keys)),
            "",
            records=SpoolReader(np.stack([lengths.cumsum() - lengths, lengths], 1), self._path),
            notes=() if self.is_whole else (note,),
            summary=summary,
            versions=np.array(self.hashes, np.uint64),
        )


def needs_spool(pipeline: Pipeline) -> bool:
    """Whether its source can be read only from the start."""
    return isinstance(pipeline.source, StreamSource) or has_compressed_tars(pipeline.source)


def preview_samples(pipeline: Pipeline) -> SourceListing:
    """The samples to check or profile a pipeline on: all, or the first of those in a stream."""
    source, head = pipeline.source, None
    if isinstance(source, StreamSource):
        spool, began = StreamSpool(source, SpoolFolder()), None
        with contextlib.closing(spool.fill()) as chunks:
            for _ in chunks:
                began = began or time.monotonic()
                if spool.has_head(time.monotonic() - began):
                    break
        head = spool.listing()
    return list_samples(pipeline, head or tars_head(pipeline))


def summary_of(listing: SourceListing) -> SpoolSummary | None:
    """What the pass found, if the listing is a spool's."""
    documents = documents_of(listing)
    return documents.summary if isinstance(documents, SpooledListing) else None


def source_size(listing: SourceListing) -> int:
    """How many samples the source has. For the start of a stream, that is an estimate."""
    summary = summary_of(listing)
    return (summary and summary.source_samples) or len(documents_of(listing))
