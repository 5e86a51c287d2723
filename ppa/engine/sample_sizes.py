"""Finding every sample's size, by which a pipeline's grouping stage forms batches.

A size is that of the value which the stages give, with fixed random draws. So it is the same
from the source and from a store at any split. Headers, stored shapes and the sizes that a build
has recorded only save the work.
"""

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ppa import machine
from ppa.engine.collate import as_numbers
from ppa.engine.compile import compile_plan
from ppa.engine.python_step import Seeding, run_worker_init
from ppa.engine.readers.source import SourceReader
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers.activity import ThreadActivity
from ppa.engine.workers.process_pool import start_workers
from ppa.errors import BadValueError, InputError, SampleError
from ppa.ops.shapes import KEEP_SHAPES, header_rule, shape_rule
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import ANY, Annotation, Array, Bytes, describe
from ppa.pipeline.grouping import Grouping, Shape, Sizes
from ppa.pipeline.kinds import Composite
from ppa.pipeline.lazy import Frames
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.video import VIDEO_TYPES
from ppa.sources.catalog import Positions
from ppa.storage.durable import atomic_output
from ppa.storage.locks import LocalLock
from ppa.storage.read_pool import threaded_map
from ppa.store.index import SIZE_COLUMN
from ppa.store.store import Store
from ppa.wording import spell

_MEASURING_EPOCH = -1
"""Whose draws the sizes are taken with. It is no real epoch, so that none is a special case."""
_CHUNK_SAMPLES = 16
_MANY_SAMPLES = 2000
"""Measuring so many is announced, and the result is kept."""


class SampleSizes:
    """Gives the size of each sample of a source or a store, as a grouping stage defines it."""

    def __init__(self, pipeline: Pipeline, stage: Grouping, epoch: int = _MEASURING_EPOCH) -> None:
        self._epoch = epoch
        self._pipeline, self._stage, self._field = pipeline, stage, pipeline.field_of(stage)
        self._types = [
            pipeline.fields(after).get(self._field, ANY)
            for after in range(len(pipeline.stages) + 1)
        ]
        self._changing = [n for n, it in enumerate(pipeline.stages) if self._may_reshape(n, it)]
        """The places of the stages that a size depends on."""
        self._stop = max(self._changing, default=-1) + 1

    def _may_reshape(self, place: int, stage: Stage) -> bool:
        if self._stage.ignores_augmentation and any(
            it.declared_random and not isinstance(self._types[number], Bytes)
            for number, it in enumerate(self._pipeline.stages[: place + 1])
            if self._field in self._pipeline.fields_of(it)
        ):
            return False
        if stage.fields or isinstance(stage, Composite) or stage.stage_kind != "map":
            return True
        if isinstance(self._types[place], Annotation):
            return True
        return self._pipeline.field_of(stage) == self._field and not isinstance(stage, KEEP_SHAPES)

    @property
    def stages(self) -> list[Stage]:
        """Those that a size may depend on."""
        return [self._pipeline.stages[place] for place in self._changing]

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the sizes, apart from the data."""
        stage, stages = self._stage, self._pipeline.fingerprint(self._stop)
        return xxhash.xxh3_64_hexdigest(
            ascii((stages, stage.key, self._field, getattr(stage, "axis", None))).encode()
        )

    def recorded_in(self, store: Store) -> Sizes | None:
        """The sizes that the store's build has recorded, if it was for the same stages."""
        if store.manifest.sizes != self.fingerprint:
            return None
        return np.asarray(store.rows[SIZE_COLUMN]).astype(np.float64)

    def of(self, index: SampleIndex, workers: int, start_method: str | None = None) -> Sizes:
        """Every row's size: as recorded in the store or kept from earlier, or else measured."""
        sizes = self.recorded_in(index.store) if index.store else None
        if sizes is None:
            with self._cache_file(index) as path:
                with contextlib.suppress(OSError, ValueError, EOFError):
                    sizes = np.load(path) if path else None
                if sizes is None:
                    return _kept(path, self.measure(index, workers, start_method))
        elif index.store:
            for number, part in enumerate(index.parts):
                in_source = part.reader if isinstance(part.reader, SourceReader) else None
                if in_source and not in_source.listing.has_digest(index.store.manifest.listing):
                    sizes[index.part_of == number] = np.nan
        unknown = np.flatnonzero(np.isnan(sizes))  # what failed then may work now
        sizes[unknown] = self.measure(index, workers, start_method, unknown)
        return sizes

    @contextlib.contextmanager
    def _cache_file(self, index: SampleIndex) -> Iterator[Path | None]:
        """Where these sizes are kept, locked so that only one of a machine's ranks measures them.

        None for a few samples, and for a user's code, which may read files that nothing tracks.
        """
        if len(index) < _MANY_SAMPLES or self._pipeline.runs_users_code(index.start, self._stop):
            yield None
            return
        readers = (part.reader for part in index.parts)
        data = [it.listing.digest() for it in readers if isinstance(it, SourceReader)]
        data += [index.store.manifest.index.name] if index.store else []
        key = ascii((self.fingerprint, data, machine.library_versions())).encode()
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        path = Path(home, "ppa", "sizes", f"{xxhash.xxh3_128_hexdigest(key)}.npy")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(LocalLock(path.with_suffix(".lock")).held(wait=True))
            yield path

    def measure(
        self,
        index: SampleIndex,
        workers: int,
        start_method: str | None = None,
        rows: Positions | None = None,
        announce: bool = True,
    ) -> Sizes:
        """The sizes of these rows, by default of all."""
        rows = np.arange(len(index)) if rows is None else rows
        sizes = np.full(len(rows), np.nan)
        for part, places in index.by_part(rows) if len(rows) else ():
            if (stored := self._from_stored_shapes(index, part, rows[places])) is not None:
                sizes[places] = stored
                continue
            if announce and len(places) >= _MANY_SAMPLES:
                logging.getLogger("ppa").warning(
                    f"ppa is measuring {len(places):,} samples for {self._stage.name}. "
                    + spell("`ppa build` records their sizes in a store.")
                )
            chunks = np.split(rows[places], range(_CHUNK_SAMPLES, len(places), _CHUNK_SAMPLES))
            make = functools.partial(self._measurer, index, index.parts[part].offline_stages)
            with contextlib.ExitStack() as stack:
                stack.callback(index.read_pool.stop)
                if self._pipeline.runs_users_code(index.parts[part].offline_stages, self._stop):
                    pool = start_workers(workers, make, start_method or self._pipeline.start_method)
                    found = stack.enter_context(contextlib.closing(pool)).map(chunks, 2 * workers)
                else:
                    found = threaded_map(lambda work: work(), map(make(), chunks), workers)
                sizes[places] = np.concatenate(list(found))
        return sizes

    def _ruled_from(self, start: int) -> int:
        """The first stage from which rules alone give the final shape, no earlier than `start`."""
        for place in reversed(self._changing):
            stage, given = self._pipeline.stages[place], self._types[place]
            is_plain = isinstance(given, Array) and not isinstance(given, VIDEO_TYPES)
            has_rule = is_plain and not stage.fields and shape_rule(stage)
            if not has_rule or self._pipeline.field_of(stage) != self._field:
                return max(place + 1, start)
        return max(start, 0)

    def _size_from(self, place: int) -> Callable[[Shape], float]:
        """A function from the shape that the field has after `place` stages to the size."""
        stages = (self._pipeline.stages[it] for it in self._changing if it >= place)
        rules, kind = (
            list(filter(None, map(shape_rule, stages))),
            self._types[max(place, self._stop)],
        )

        def size(shape: Shape) -> float:
            for rule in rules:
                shape = rule(shape)
            try:
                return self._stage.size_of(shape, kind)
            except BadValueError as error:
                raise InputError(f"{self._stage.name}: {error}. Name another field.") from None

        return size

    def _from_stored_shapes(self, index: SampleIndex, part: int, rows: Positions) -> Sizes | None:
        """The sizes, if the shapes in a store's index decide them."""
        start, store = index.parts[part].offline_stages, index.store
        if not (store and self._field in store.manifest.parts[part].fields):
            return None
        if self._ruled_from(start) > start or not isinstance(self._types[start], Array):
            return None
        layout = store.index.fields[self._field].layout.take(rows)
        if not all(layout.dtypes[code][0] in "<|" for code in np.unique(layout.table[:, 1])):
            return None  # they are not NumPy's arrays
        distinct, which = np.unique(layout.table[:, 2:], axis=0, return_inverse=True)
        size = self._size_from(start)
        return np.array([size(tuple(shape[:rank])) for rank, *shape in distinct.tolist()])[which]

    def _measurer(self, index: SampleIndex, start: int) -> Callable[[Positions], Callable[[], Any]]:
        """In a worker: the function that takes rows stored after `start` stages, to measure."""
        pipeline, field, stop = self._pipeline, self._field, self._ruled_from(start)
        last = pipeline.stages[stop - 1] if stop > max(start, 0) else None
        is_alone = last and not last.fields and pipeline.field_of(last) == field
        header = header_rule(last) if last and is_alone else None
        if pipeline.runs_users_code(start, stop):
            run_worker_init(pipeline)
        plan = compile_plan(pipeline, start, stop, seeding=Seeding(owns_generators=True))
        cut = [step.stage for step in plan.steps].index(last) if last and header else 0
        before, rest, size = plan.steps[:cut], plan.steps[cut:], self._size_from(stop)

        def measure(rows: Positions) -> list[float]:
            sizes, draws = [], plan.draw(0, self._epoch, index.catalog.ids[rows])
            with ThreadActivity(index, rows) as activity:
                for place, sample in enumerate(index.read_samples(rows, plan.takes_label)):
                    activity.place, shape = place, None
                    with contextlib.suppress(SampleError):  # loading it will report that
                        if header:
                            ((_, sample),) = plan.run(sample, draws, place, Counter(), before)
                            data = Bytes.convert(sample.get(field))
                            shape = None if data is None else header(bytes(data))
                        if shape is None:
                            ((_, sample),) = plan.run(sample, draws, place, Counter(), rest)
                            shape = self._shape_of(
                                sample.get(field), index.catalog.key(rows[place])
                            )
                    sizes.append(np.nan if shape is None else size(shape))
            return sizes

        return lambda rows: functools.partial(measure, rows)

    def _shape_of(self, value: Any, key: str) -> Shape:
        if isinstance(value, Frames):
            return value.shape
        if (array := as_numbers(value)) is None:
            raise InputError(
                f"{self._stage.name} needs arrays of numbers, but the {self._field} of {key} is "
                f"{describe(value)}. Fix it, name another field, or decode this one first."
            )
        return array.shape


def _kept(path: Path | None, sizes: Sizes) -> Sizes:
    """The sizes, having saved them if there is a place for that."""
    if path:
        with contextlib.suppress(OSError), atomic_output(path) as new, new.open("wb") as file:
            np.save(file, sizes)
    return sizes
