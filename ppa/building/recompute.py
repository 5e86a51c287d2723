"""Running the offline stages again on some samples, and comparing with what a store holds."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ppa.building.offline import ChunkEncoder, EncodedChunk, OfflineRun
from ppa.building.page_checksums import PageChecksums
from ppa.building.store_folder import ExistingStore
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import SampleError
from ppa.ops.video import streamed_fields
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, storage_path
from ppa.store.codecs import Codec
from ppa.store.manifest import Manifest, StorePart
from ppa.store.paged import PAGED_DTYPES
from ppa.store.seek_tables import is_seek_column
from ppa.store.store import Store
from ppa.store.values import deserialize_value, item_size

R = TypeVar("R")
Row = dict[str, Any]

SPOT_CHECK_SAMPLES = 8
"""How many are recomputed when nothing points to a change."""
MAX_AT_ONCE = 64
_ROUNDING_STEPS, _MAX_ROUNDING_SHARE = 64, 2e-3
"""Floats may differ by so many steps of their type at their largest value, up to this share of
it. Another processor or thread count sums in another order."""


def call_isolated(
    function: Callable[[], R],
    pipeline: Pipeline,
    manifest: Manifest,
    start_method: str | None = None,
    timeout_s: float | None = None,
) -> R:
    """Call a function that runs the store's stages: in a worker, if any of them is the user's."""
    if not pipeline.runs_users_code(stop=max(manifest.offline_stages, 0)):
        return function()
    return run_in_subprocess(function, start_method or pipeline.start_method, timeout_s)


def _is_close(first: Any, second: Any) -> bool:
    """Whether two values are equal, but for the rounding of floats and the types that hold them."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_close(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) or isinstance(second, list | tuple):
        try:
            return len(first) == len(second) and all(map(_is_close, first, second))
        except TypeError:  # one of them is a single value
            return False
    if hasattr(first, "getpalette") and hasattr(second, "getpalette"):
        first, second = (it.convert("RGBA") if it.mode == "P" else it for it in (first, second))
    if getattr(first, "__dict__", None) and hasattr(first, "numpy") and vars(first) != vars(second):
        return False  # the canvas and format of boxes
    one, other = (
        np.asarray(it.float() if "bfloat16" in str(getattr(it, "dtype", "")) else it)
        for it in (first, second)
    )
    if one.shape != other.shape or not {one.dtype.kind, other.dtype.kind} <= set("fc"):
        return bool(np.array_equal(one, other))
    step = max(np.finfo(one.dtype).eps, np.finfo(other.dtype).eps)
    largest = float(np.abs(one[np.isfinite(one)]).max(initial=0))
    margin = min(_ROUNDING_STEPS * float(step), _MAX_ROUNDING_SHARE) * largest
    return bool(np.allclose(one, other, rtol=0, atol=margin, equal_nan=True))


def _decode_value(stored: bytes, row: Row, field: str, codec: str) -> Any:
    dtype, shape = row[f"{field}.dtype"], row[f"{field}.shape"]
    length = item_size(dtype) * int(np.prod(shape))
    data = Codec(codec).decompress(np.frombuffer(stored, np.uint8), length)
    return deserialize_value(data, dtype, shape)


def _rows_of(chunk: EncodedChunk, position: int, with_values: bool = False) -> list[Row]:
    if chunk.batch is None or position not in chunk.positions:
        return []
    batch = chunk.batch.slice(chunk.positions.index(position), chunk.positions.count(position))
    if not with_values:
        batch = batch.select([it.name for it in batch.schema if it.type != pa.large_binary()])
    return list(batch.to_pylist())


def _value_summaries(rows: list[Row]) -> list[Row]:
    """The checksum, dtype and shape of each row's values."""
    ends = (".checksum", ".dtype", ".shape")
    names = [it for row in rows[:1] for it in row if it.endswith(ends) and not is_seek_column(it)]
    return [{name: row[name] for name in names if row[name] is not None} for row in rows]


class SampleRecomputer:
    """Runs the offline stages again on source samples, and compares the output with a store's.

    `positions` has each index row's position in `listing`, or −1. Use it inside `call_isolated`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        listing: SourceListing,
        store: Store | ExistingStore,
        positions: Positions,
    ) -> None:
        self._pipeline, self._store, self._positions = pipeline, store, positions
        sample_index = SampleIndex.from_source(pipeline, listing)

        @functools.cache
        def encoder_of(part_number: int, pages: PageChecksums) -> ChunkEncoder:
            part = store.manifest.parts[part_number]
            split = Split(part.split, len(part.recipe) - 1)
            offline = OfflineRun(pipeline, listing, split, part.codec, refuses_draws=False)
            return ChunkEncoder(offline, sample_index, pages.serialize)

        self._encoder_of = encoder_of

    def choose(self, count: int = SPOT_CHECK_SAMPLES) -> Positions:
        """The positions of `count` stored samples from each part, the same every time."""
        parts, random = np.asarray(self._store.rows["part"]), np.random.default_rng(0)
        usable = (np.asarray(self._store.rows["shard"]) >= 0) & (self._positions >= 0)
        chosen = [np.arange(0)]
        for number in np.unique(parts[usable]):
            own = np.unique(self._positions[usable & (parts == number)])
            chosen.append(random.choice(own, min(count, len(own)), replace=False))
        return random.permutation(np.concatenate(chosen))

    def differing(
        self, positions: Positions, most_pages: int | None = None
    ) -> dict[int, SampleError | None]:
        """Those of the samples that the stages now make otherwise, and the same way twice.

        Each comes with its error, if it fails. One that the store lacks differs if it is no longer
        rejected or filtered out. With `most_pages`, only the start of a video is compared.
        """
        stored: dict[int, list[Row]] = {position: [] for position in positions.tolist()}
        numbers = np.flatnonzero(np.isin(self._positions, positions))
        runs = np.unique(self._positions[numbers], return_index=True, return_counts=True)
        for position, first, count in zip(*runs, strict=True):  # a sample's rows follow each other
            stored[position] = self._store.rows.slice(numbers[first], count).to_pylist()
        parts, found = self._store.manifest.parts, dict[int, SampleError | None]()
        part_of = {it: rows[0]["part"] if rows else len(parts) - 1 for it, rows in stored.items()}
        for number, part in enumerate(parts):
            own = [position for position in stored if part_of[position] == number]
            if not (own and part.shards):
                continue
            rows = [row for position in own for row in stored[position]]
            videos = {
                it for it in part.fields for row in rows if row[f"{it}.dtype"] in PAGED_DTYPES
            }
            videos.update(streamed_fields(self._pipeline, len(part.recipe) - 1))
            pages = PageChecksums(frozenset(videos), part.codec, most_pages)
            for row in rows if videos else ():
                row |= pages.of_stored(row, self._shard_of(row))
            encode = self._encoder_of(number, pages)
            chunk = encode(np.array(own))()
            for position in own:
                made, old = _value_summaries(_rows_of(chunk, position)), stored[position]
                if made != _value_summaries(old):
                    again = _rows_of(encode(np.array([position]))(), position, with_values=True)
                    if made == _value_summaries(again) and not self._are_close(again, old, part):
                        errors = (it for (at, _), it in chunk.failures.items() if at == position)
                        found[position] = next(errors, None)
        return found

    def _shard_of(self, row: Row) -> Location:
        return self._store.path / self._store.manifest.shards[row["shard"]].name

    def _are_close(self, made: list[Row], stored: list[Row], part: StorePart) -> bool:
        """Whether rows with other checksums hold the same values, but for rounding."""
        if list(map(set, _value_summaries(made))) != list(map(set, _value_summaries(stored))):
            return False
        manifest = self._store.manifest
        for new, old in zip(made, stored, strict=True):
            shard = storage_path(self._shard_of(old))
            for field in part.fields:
                # The release that wrote format 1 kept some numbers in other types, and tokens
                # may be stored narrow or not.
                dtypes = {it[f"{field}.dtype"].replace("int32:<u2", "<i4") for it in (new, old)}
                if manifest.version > 1 and len(dtypes) > 1:
                    return False
                data = old.get(field)  # for a video, what stands for it
                data = data or shard.read_range(old[f"{field}.offset"], old[f"{field}.length"])
                recomputed = _decode_value(new[field], new, field, part.codec)
                if not _is_close(recomputed, _decode_value(data, old, field, part.codec)):
                    return False
        return True
