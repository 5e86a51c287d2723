"""Running the offline stages again on some samples, and comparing with what a store holds."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ppa.building.offline import ChunkEncoder, EncodedChunk
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, Url
from ppa.store.codecs import Codec
from ppa.store.manifest import Manifest, StorePart
from ppa.store.values import deserialize_value, item_size

R = TypeVar("R")
Row = dict[str, Any]

SPOT_CHECK_SAMPLES = 8
"""How many are recomputed when nothing points to a change."""
_ROUNDING_STEPS, _COARSEST = 64, 2e-3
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
    margin = min(_ROUNDING_STEPS * float(step), _COARSEST) * largest
    return bool(np.allclose(one, other, rtol=0, atol=margin, equal_nan=True))


def _decode_value(stored: bytes, row: Row, field: str, codec: str) -> Any:
    dtype, shape = row[f"{field}.dtype"], row[f"{field}.shape"]
    length = item_size(dtype) * int(np.prod(shape))
    return deserialize_value(
        Codec(codec).decompress(np.frombuffer(stored, np.uint8), length), dtype, shape
    )


def _rows_of(done: EncodedChunk, place: int, with_values: bool = False) -> list[Row]:
    if done.batch is None or place not in done.positions:
        return []
    batch = done.batch.slice(done.positions.index(place), done.positions.count(place))
    if not with_values:
        batch = batch.select([it.name for it in batch.schema if it.type != pa.large_binary()])
    return list(batch.to_pylist())


def _value_summaries(rows: list[Row]) -> list[Row]:
    """What stands for each row's values."""
    ends = (".checksum", ".dtype", ".shape")
    return [{k: it for k, it in row.items() if k.endswith(ends) and it is not None} for row in rows]


@dataclass(frozen=True)
class SampleRecomputer:
    """Compares samples of a listing with a store's. Call its methods through `safely`."""

    pipeline: Pipeline
    listing: SourceListing
    folder: Location
    manifest: Manifest
    index: pa.Table
    places: Positions
    """For each row of the index, its sample's place in the listing, or −1."""

    @functools.cached_property
    def _in_shards(self) -> Any:
        return np.asarray(self.index["shard"]) >= 0

    def chosen(self, count: int = SPOT_CHECK_SAMPLES) -> Positions:
        """The places of so many stored samples from each part, the same every time."""
        parts, random = np.asarray(self.index["part"]), np.random.default_rng(0)
        usable, chosen = self._in_shards & (self.places >= 0), [np.arange(0)]
        for number in np.unique(parts[usable]):
            own = np.unique(self.places[usable & (parts == number)])
            chosen.append(random.choice(own, min(count, len(own)), replace=False))
        return random.permutation(np.concatenate(chosen))

    @functools.cached_property
    def _encoders(self) -> Callable[[int], ChunkEncoder]:
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)

        @functools.cache
        def encoder(number: int) -> ChunkEncoder:
            part = self.manifest.parts[number]
            split = Split(part.split, len(part.recipe) - 1)
            return ChunkEncoder(self.pipeline, sample_index, split, part.codec, refuses_draws=False)

        return encoder

    def differing(self, places: Positions) -> dict[int, SampleError | None]:
        """Those of the samples that the stages now make otherwise, and the same way twice.

        Each comes with its error, if it fails. One that the store lacks differs if it is no longer
        rejected or filtered out.
        """
        stored: dict[int, list[Row]] = {place: [] for place in places.tolist()}
        numbers = np.flatnonzero(np.isin(self.places, places))
        owners, firsts, counts = np.unique(
            self.places[numbers], return_index=True, return_counts=True
        )
        for place, first, count in zip(owners.tolist(), numbers[firsts], counts, strict=True):
            stored[place] = self.index.slice(first, count).to_pylist()  # they follow each other
        last, found = len(self.manifest.parts) - 1, dict[int, SampleError | None]()
        for number, part in enumerate(self.manifest.parts):
            own = [
                it for it, rows in stored.items() if (rows[0]["part"] if rows else last) == number
            ]
            if not (own and part.shards):
                continue
            encode = self._encoders(number)
            done = encode(np.array(own))()
            for place in own:
                made = _value_summaries(_rows_of(done, place))
                if made != _value_summaries(stored[place]):
                    again = _rows_of(encode(np.array([place]))(), place, with_values=True)
                    if made == _value_summaries(again) and not self._agree(
                        again, stored[place], part
                    ):
                        found[place] = done.failures.get(place)
        return found

    def _agree(self, made: list[Row], stored: list[Row], part: StorePart) -> bool:
        """Whether rows with other checksums hold the same values all the same."""
        if [set(it) for it in _value_summaries(made)] != [
            set(it) for it in _value_summaries(stored)
        ]:
            return False
        for new, old in zip(made, stored, strict=True):
            for field in part.fields:
                # The release that wrote format 1 kept some numbers in other types.
                if self.manifest.version > 1 and new[f"{field}.dtype"] != old[f"{field}.dtype"]:
                    return False
                recomputed = _decode_value(new[field], new, field, part.codec)
                if not _is_close(
                    recomputed, _decode_value(self._read(old, field), old, field, part.codec)
                ):
                    return False
        return True

    def _read(self, row: Row, field: str) -> bytes:
        shard = self.folder / self.manifest.shards[row["shard"]].name
        offset, length = row[f"{field}.offset"], row[f"{field}.length"]
        if isinstance(shard, Url):
            return shard.read(offset, length) if length else b""
        with shard.open("rb") as file:
            file.seek(offset)
            return file.read(length)
