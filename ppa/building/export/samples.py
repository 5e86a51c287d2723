"""The samples of an export: the offline stages' output, as flat dicts of NumPy and plain values."""

import contextlib
import functools
import os
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ppa.building.offline import EncodedChunk, OfflineRun
from ppa.building.sharding import PILOT_SAMPLES, BuildTally, plan_shards
from ppa.building.store_writer import write_order
from ppa.errors import InputError, ReadError
from ppa.pipeline import fields
from ppa.pipeline.lazy import whole
from ppa.pipeline.strategy import SHARD_BYTES
from ppa.store.paged import PAGED_DTYPES, Pages
from ppa.store.shard_rows import fields_of
from ppa.store.values import deserialize_value


class ExportSample(NamedTuple):
    """One sample's values by column, with the source's name for it."""

    key: str
    values: dict[str, Any]


def _stored_value(chunk: EncodedChunk, field: str, row: int) -> Any:
    assert chunk.batch is not None
    flat = np.frombuffer(chunk.batch[field][row].as_buffer(), np.uint8)
    dtype, shape = (chunk.batch[f"{field}.{it}"][row].as_py() for it in ("dtype", "shape"))
    if dtype not in PAGED_DTYPES:
        return deserialize_value(flat, dtype, shape)
    form = (0, 0, len(flat)), dtype, tuple(shape), "none"
    return whole(Pages(None, *form, None, contextlib.nullcontext, ReadError, flat).open())


def _without_torch(value: Any) -> Any:
    """Tensors as arrays, and single numbers and strings as Python's own."""
    if hasattr(value, "as_subclass"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    is_number = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_number and not value.ndim and value.dtype.itemsize <= 8:
        return value.item()
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, dict):
        return {key: _without_torch(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_torch, value))
    return bytes(value) if isinstance(value, memoryview | bytearray) else value


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a dict or tuple that holds arrays or files, under dotted names."""
    parts = dict(enumerate(value)) if isinstance(value, tuple) else value
    if isinstance(parts, dict):
        inner = [it for key, part in parts.items() for it in _flattened(f"{name}.{key}", part)]
        if any(isinstance(it, np.ndarray | Image.Image | bytes) for _, it in inner):
            yield from inner
            return
    yield name, value


class ExportSamples:
    """Runs the offline stages over a source, in the fixed random order that a store has."""

    def __init__(self, offline: OfflineRun) -> None:
        self._offline, self._order = offline, write_order(offline.listing)
        types = offline.pipeline.fields(offline.split.offline_stages)
        self._images = [name for name, it in types.items() if isinstance(it, fields.Image)]

    @functools.cached_property
    def _pilot(self) -> list[EncodedChunk]:
        chunks = self._order[:PILOT_SAMPLES, None]
        return list(self._offline.map(chunks, self._offline.runs_users_code))

    @property
    def least_bytes(self) -> float:
        """A low estimate of all the samples' size, without compression."""
        sizes = np.array([chunk.bytes_stored for chunk in self._pilot])
        return float(len(self._order) * (sizes.mean() - 2 * sizes.std() / np.sqrt(len(sizes))))

    def run(self, tally: BuildTally) -> Generator[ExportSample, None, None]:
        plans = plan_shards(self._order, self._pilot, SHARD_BYTES)
        chunks = [chunk for plan in plans for chunk in np.split(plan.positions, plan.cuts)]
        in_processes = self._offline.wants_processes(self._pilot, len(self._order))
        rest = self._offline.map(chunks[len(self._pilot) :], in_processes)
        with contextlib.closing(rest):
            for made in (self._pilot, rest):
                for chunk in made:
                    tally.add(chunk.samples, chunk.failures)
                    yield from (self._sample(chunk, row) for row in range(len(chunk.positions)))

    def _sample(self, chunk: EncodedChunk, row: int) -> ExportSample:
        assert chunk.batch is not None
        catalog, position = self._offline.listing.catalog, chunk.positions[row]
        sample = {it: _stored_value(chunk, it, row) for it in fields_of(chunk.batch.schema)}
        for name in self._images:
            if isinstance(pixels := sample[name], np.ndarray) and pixels.ndim == 3:
                sample[name] = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[:, :, 0])
        if catalog.labels is not None:
            sample.setdefault("label", int(catalog.labels[position]))
        columns = [it for name in sample for it in _flattened(name, _without_torch(sample[name]))]
        if len(values := dict(columns)) < len(columns):
            raise InputError(f"two of {', '.join(sample)} have parts of one name. Rename a field.")
        key = os.fsencode(catalog.key(position)).decode(errors="backslashreplace")
        return ExportSample(key, values)
