"""A build's pass over a stream, the checks of what that gave, and a stream's signs of change."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building import input_table
from ppa.building.input_table import SHARED, InputChanges, InputFile
from ppa.building.seccomp import load_listener
from ppa.building.store_folder import ExistingStore
from ppa.building.stream_folders import StreamInputRecorder, folder_change
from ppa.engine.document_groups import list_samples
from ppa.engine.spooling import StreamSpool, first_chunk, head_digest, read_chunks
from ppa.errors import InputError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import WebDataset
from ppa.pipeline.stream_source import StreamPass, StreamSource
from ppa.progress import Progress
from ppa.sources.compressed_tars import spool_tars, tars_state
from ppa.sources.dispatch import decodable_endings
from ppa.sources.listing import SourceListing
from ppa.sources.spool import SpoolFolder
from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.units import format_count

RECHECKED_SAMPLES = 400
"""Something that happens 2% of the time then goes unseen with a chance of 0.03%."""
_MOST_PASSES = 12
ANY_ORDER = "any order"
"""A store's `stream`, if the stream's passes give all of its samples, but start with others."""


@dataclass(frozen=True)
class SpooledSource:
    """A whole source in a spool, with the files that users' code opened to read it."""

    listing: SourceListing
    inputs: pa.Table


def _rereads(source: StreamSource, spool: StreamSpool) -> Iterator[tuple[int, str, int]]:
    """Some samples that the stream gives in other passes: each one's pass, key and hash."""
    if len(spool.hashes) != source.facts.count:  # or it may just go on from where it was cut
        yield from ((0, *sample) for sample in spool.next_pass)
    left = RECHECKED_SAMPLES
    for seed in range(1, _MOST_PASSES + 1):
        given, is_reordered = 0, False
        with contextlib.closing(read_chunks(source, StreamPass(seed))) as chunks:
            for chunk in chunks:
                yield from ((seed, *it) for it in zip(chunk.keys, chunk.hashes, strict=True))
                stored = spool.hashes[given : (given := given + len(chunk.keys))]
                is_reordered |= chunk.hashes != stored.tolist()
                # If the stored pass drew anywhere, read on until it shows what draws decide.
                if given >= left and ((chunk.has_drawn and is_reordered) or not spool.has_drawn):
                    return
        if given >= left or (not spool.has_drawn and source.facts.head):
            return
        left -= given


def _refuse_if_random(source: StreamSource, spool: StreamSpool) -> None:
    """Draws that only decide the order are fine: another pass then gives stored samples."""
    is_cut, stored = len(spool.hashes) == source.facts.count, np.sort(spool.hashes)
    given = Counter[tuple[int, int]]()
    for number, key, digest in _rereads(source, spool):
        given[number, digest] += 1
        first, last = (stored.searchsorted(np.uint64(digest), it) for it in ("left", "right"))
        if first == last or (given[number, digest] > last - first and not is_cut):
            how = ", unlike any of the first" if first == last else " more often than the first"
            count = " If it only shuffles, raise count to take all of it." if is_cut else ""
            raise InputError(
                f"the stream is random: a second pass gave {key}{how}, so a "
                "store would give every epoch the same draws. Let it yield samples as they are "
                "read, and augment them in a transform that it keeps as an attribute and whose "
                "result it yields, or in a .map of single samples from WebDataset or Hugging "
                f"Face.{count} To store one pass as it is, pass allow_frozen=True."
            )


def _refuse_if_part(source: StreamSource, spool: StreamSpool) -> None:
    """Refuse a stream that gives a lone worker no more than it gives the first of several."""
    workers, stored = source.facts.workers, len(spool.hashes)
    if workers < 2 or stored == source.facts.count:
        return
    try:
        last = first_chunk(source, StreamPass(0, workers - 1, workers))
    except InputError:  # it may fail for want of a shard
        return
    if spool.seen.issuperset(last.hashes):
        return
    # Its samples may only depend on how it is divided, as windows of tokens do.
    if sum(len(it.keys) for it in read_chunks(source, StreamPass(0, 0, workers))) >= stored:
        raise InputError(
            f"the stream gives one worker only a part of what it gives {workers}, and a build "
            "reads it with one. Divide it by get_worker_info().num_workers."
        )


def _spool_stream(
    source: StreamSource, folder: SpoolFolder, allow_frozen: bool, progress: Progress
) -> SpooledSource:
    progress.begin("Reading the stream", source.facts.count or source.facts.length)
    load_listener()
    spool, tables, files = StreamSpool(source, folder), list[pa.Table](), list[InputFile]()
    watch = functools.partial(StreamInputRecorder().watching, SHARED)
    with contextlib.closing(spool.fill(watch, 0 if allow_frozen else RECHECKED_SAMPLES)) as chunks:
        for chunk in chunks:
            progress.advance(len(chunk.keys))
            files += chunk.inputs
            if len(files) > 4096 or chunk.is_last:
                tables, files = [*tables, input_table.from_files(files)], []
    is_checked = not allow_frozen and len(spool.hashes) != source.facts.count
    listing = spool.listing(ANY_ORDER if is_checked else "")
    progress.begin("Checking the stream")
    if not (source.facts.head or first_chunk(source, StreamPass()).keys):
        raise InputError(
            "the stream gave nothing when it was read again, so it is used up by reading, and "
            "the samples that from_torch looked at are missing. Save it to files first."
        )
    if not allow_frozen:
        _refuse_if_random(source, spool)
    if source.facts.head or not allow_frozen:
        _refuse_if_part(source, spool)
    if len(listing) == source.facts.count:
        progress.note(f"Stopped at the stream's first {format_count(len(listing), 'sample')}.")
    return SpooledSource(listing, input_table.merge(tables))


def spool_source(
    pipeline: Pipeline, store: Location | None, allow_frozen: bool, progress: Progress
) -> SpooledSource:
    """Read a whole source into its store's local, locked folder, or else into a temporary one."""
    source, folder = pipeline.source, SpoolFolder(store if isinstance(store, Path) else None)
    if isinstance(source, StreamSource):
        spooled = _spool_stream(source, folder, allow_frozen, progress)
    else:
        assert isinstance(source, WebDataset)
        tars = spool_tars(source, decodable_endings(pipeline), folder, progress)
        spooled = SpooledSource(tars, input_table.from_files(()))
    return SpooledSource(list_samples(pipeline, spooled.listing).stamped_for(None), spooled.inputs)


def stream_change(pipeline: Pipeline, folder: Location, manifest: Manifest) -> str | None:
    """A change in the stream that a store was built from, as far as is seen without a pass."""
    source = pipeline.source
    if isinstance(source, WebDataset):
        is_same = tars_state(source) == manifest.stream
        return None if is_same else "tar files have been added, removed or changed"
    if not isinstance(source, StreamSource) or not manifest.stream:
        return None
    if source.facts.head == manifest.stream:
        return None
    # The pipeline may be older than the store, so only a fresh look proves a change.
    first = first_chunk(source, StreamPass())
    if manifest.stream != ANY_ORDER:
        is_same = head_digest(first.hashes) == manifest.stream
    elif pipeline.packing or (stored := ExistingStore(folder, manifest).source_keys()) is None:
        return None
    else:  # one is enough, since the build's stages may have dropped the others
        keys = pa.array(map(os.fsencode, first.keys), pa.large_binary())
        is_same = bool(pc.any(pc.is_in(stored, keys)).as_py())
    return None if is_same else "the stream now starts with other samples"


def is_known_unchanged(pipeline: Pipeline, folder: Location, manifest: Manifest) -> bool:
    """Whether files show that a pass would give what the store was built from."""
    if manifest.stream is None or stream_change(pipeline, folder, manifest):
        return False
    table = input_table.of_store(folder, manifest, pipeline)
    has_files = any(it.state.size > 0 for it in input_table.iter_files(table))
    if not (has_files or isinstance(pipeline.source, WebDataset)):
        return False
    return not (folder_change(table) or InputChanges(table).changed)
