"""Making one batch: request its bytes, fill it a chunk at a time, finish it."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppa.engine.activity import Activity
from ppa.engine.buffers import BufferPool, Lend, Scratch
from ppa.engine.collate import collate
from ppa.engine.draws import Drawn, repeated_ids, uniform
from ppa.engine.feeds import Request
from ppa.engine.order import Job
from ppa.engine.plan import Plan
from ppa.engine.steps import Sample, Spent, detached
from ppa.engine.supply import SKIP_ONLINE, Supply
from ppa.engine.tail import Column
from ppa.errors import SampleError
from ppa.ops.fused import TENSORS, ImageFormat
from ppa.shards.store import Allocate, Unread, fresh
from ppa.sources.catalog import Positions
from ppa.spec.pipeline import Pipeline

CHUNK_BYTES = 4 * 2**20
"""What one task reads. It should still be in the CPU's cache when the kernel gets to it."""
CHUNK_SAMPLES = 8
"""The most samples in a task that runs stages on each, so that workers finish together."""
CHUNK_IMAGES = 16
"""The same for stored images that are only resized."""
HELD_BYTES = 16 * 2**20
"""Once a task's images pass this, they are written to the batch before it makes another."""
SUBSTITUTES = 20
"""How many others are tried for a bad sample."""

Requests = dict[int, tuple[Request, Drawn]]


@dataclass
class Batch:
    job: Job
    fields: dict[str, Any] = field(default_factory=dict)
    outputs: list[list[Sample]] = field(default_factory=list)
    """What each row gave, unless it has been collated into `fields`."""
    skipped: list[SampleError] = field(default_factory=list)
    spent: Spent = field(default_factory=Counter)
    bytes_read: int = 0
    reads: int = 0
    delivered: int = 0
    """How many samples its rows gave."""

    def __post_init__(self) -> None:
        self.rows = self.job.positions.copy()
        """With any substitutes in place."""


class Chunk(NamedTuple):
    """Some samples of one part, which one task takes from storage to their slots."""

    part: int
    slots: Positions
    rows: slice
    """Where they are among the batch's samples of that part."""


def _take(
    plan: Plan, request: Request, rows: slice, allocate: Allocate
) -> tuple[dict[str, Column], dict[str, Column | Unread]]:
    """The fields that go through the steps, and those that go straight to a tail."""
    direct = not plan.steps and plan.tails and not any(it.decodes for it in plan.tails.values())
    if direct and (left := request.leave(rows)):
        others = {name: left.pop(name).read(allocate) for name in left.keys() - plan.tails}
        return dict(others), dict(left)
    columns: dict[str, Column] = dict(request.read(rows, allocate))
    return columns, {} if plan.steps else {name: columns.pop(name) for name in plan.tails}


@dataclass
class Assembler:
    """What the batches of a loader share. Its methods may run on any thread."""

    pipeline: Pipeline
    supply: Supply
    seed: int = 0
    collates: bool = True
    skip_bad: bool = False
    substitutes: Positions | None = None
    """The rows that may stand in for a bad one. By default all, in the source's order."""
    seeds: bool = False
    image_format: ImageFormat = TENSORS
    """Wished for the images that are normalised. See `formatted`."""
    lend: Lend = field(default_factory=lambda: BufferPool().lend)

    def __post_init__(self) -> None:
        pipeline, parts = self.pipeline, self.supply.parts
        self.counted = not pipeline.recounting(self.supply.start)
        """Whether each row gives exactly one sample."""
        self.plans = [
            Plan(pipeline, part.offline_stages, fuse=self.counted, seeds=self.seeds)
            for part in parts
        ]
        self.formatted = {
            name: tail
            for name, tail in self.plans[0].tails.items()
            if self.collates
            and all(plan.tails[name].can_write(self.image_format) for plan in self.plans)
        }
        """The fields that do come in `image_format`."""
        for plan, name in itertools.product(self.plans, self.formatted):
            plan.tails[name].write_as(self.image_format)
        self._types, self._scratch = pipeline.fields(), deque[Scratch]()
        known = {name: kind.ragged_axes for name, kind in self._types.items() if kind.is_settled}
        self._ragged = {**(pipeline.ragged or {}), **known}

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "lend"}

    @functools.cached_property
    def sample_bytes(self) -> list[float]:
        """Roughly what a row of each part reads."""
        part_of = self.supply.part_of
        return [
            part.feed.sizes(np.flatnonzero(part_of == number)[:16]).mean() + 1
            for number, part in enumerate(self.supply.parts)
        ]

    @functools.cached_property
    def chunk_sizes(self) -> list[int]:
        sizes = []
        for plan, size in zip(self.plans, self.sample_bytes, strict=True):
            if plan.steps or any(tail.decodes for tail in plan.tails.values()):
                most = min(CHUNK_SAMPLES, 2 * CHUNK_BYTES / size)
            elif any(tail.resizes for tail in plan.tails.values()):
                most = min(CHUNK_IMAGES, 4 * CHUNK_BYTES / size)
            else:
                most = CHUNK_BYTES / size
            sizes.append(max(1, int(most)))
        return sizes

    def chunks(self, job: Job) -> list[Chunk]:
        chunks = []
        for part, slots in self.supply.by_part(job.positions):
            count = -(-len(slots) // self.chunk_sizes[part])
            for number in range(count):
                rows = slice(number * len(slots) // count, (number + 1) * len(slots) // count)
                chunks.append(Chunk(part, slots[rows], rows))
        return chunks

    def request(self, batch: Batch) -> Requests:
        """Start the batch's reads, and make its draws."""
        job, requests = batch.job, {}
        for part, slots in self.supply.by_part(job.positions):
            positions, started = job.positions[slots], time.thread_time_ns()
            leads = None if job.leads is None else job.leads[self.supply.part_of[job.leads] == part]
            request = self.supply.parts[part].feed.request(positions, leads)
            batch.spent["storage"] += time.thread_time_ns() - started
            batch.bytes_read += request.bytes
            batch.reads += request.reads
            ids = self.supply.catalog.ids[positions]
            repeats = None if job.repeats is None else job.repeats[slots]
            requests[part] = request, self.plans[part].draw(self.seed, job.epoch, ids, repeats)
        return requests

    def allocate(self, batch: Batch) -> None:
        batch.outputs = [[]] * len(batch.rows)
        for name, tail in self.plans[0].tails.items():
            shape = (len(batch.rows), *tail.shape)
            batch.fields[name] = self.lend(name, shape, np.dtype(tail.format.dtype))

    def fill(self, batch: Batch, chunk: Chunk, request: Request, drawn: Drawn) -> Spent:
        spent: Spent = Counter()
        try:
            self._fill(batch, chunk, request, drawn, spent)
        except SampleError:
            if not self.skip_bad:
                raise
            for slot in chunk.slots.tolist():
                self._fill_or_substitute(batch, slot, spent)
        with contextlib.suppress(IndexError):  # other chunks take from it too
            while True:
                spent["storage"] += request.readers_ns.pop()
        return spent

    def _fill(
        self, batch: Batch, chunk: Chunk, request: Request, drawn: Drawn, spent: Spent
    ) -> None:
        plan, drawn, started = self.plans[chunk.part], drawn.take(chunk.rows), time.thread_time_ns()
        slots, rows = chunk.slots, batch.rows[chunk.slots]

        def run(place: int, sample: Sample, steps: Any = None) -> list[Sample]:
            activity.place = place
            try:
                return [made for _, made in plan.run(sample, drawn, place, spent, steps)]
            except SampleError as error:
                raise self.supply.blame(error, rows[place], SKIP_ONLINE) from None

        def write_tails(first: int, end: int) -> None:
            some, draws = slots[first:end], drawn.take(slice(first, end))
            for name, tail in plan.tails.items():
                column = ready.get(name) or [batch.outputs[slot][0].pop(name) for slot in some]
                if not tail.write(column, draws, spent, batch.fields[name], some, scratch):
                    column = column.read(scratch) if isinstance(column, Unread) else column
                    for place, slot in enumerate(some):
                        made = run(first + place, {name: column[place]}, tail.unfused())
                        batch.fields[name][slot] = tail.formatted(made[0][name])

        with self.scratch() as scratch, Activity(self.supply, rows) as activity:
            # Only what a tail has copied into the batch may outlive the scratch memory.
            brief = len(plan.tails) == self.supply.parts[chunk.part].fields == len(self._types)
            columns, ready = _take(plan, request, chunk.rows, scratch if brief else fresh)
            spent["storage"] += time.thread_time_ns() - started
            written, held = 0, 0
            for place, slot in enumerate(slots.tolist() if columns else ()):
                sample = self.supply.sample(columns, place, rows[place], plan.takes_label)
                batch.outputs[slot] = run(place, sample)
                for name in () if ready else plan.tails:
                    held += getattr(batch.outputs[slot][0][name], "nbytes", 0)
                if held > HELD_BYTES:
                    write_tails(written, place + 1)
                    written, held = place + 1, 0
            if written < len(slots):
                write_tails(written, len(slots))

    def _fill_or_substitute(self, batch: Batch, slot: int, spent: Spent) -> None:
        """The substitute depends only on the seed, the epoch and the bad sample."""
        epoch, ids = batch.job.epoch, self.supply.catalog.ids
        repeats = None if batch.job.repeats is None else batch.job.repeats[[slot]]
        bad = repeated_ids(ids[batch.rows[[slot]]], repeats)
        for draw in uniform(self.seed, epoch, "/skip", bad, SUBSTITUTES)[0]:
            job = Job(epoch, batch.rows[[slot]], repeats=repeats)
            ((part, requested),) = self.request(Batch(job)).items()
            try:
                self._fill(batch, Chunk(part, np.array([slot]), slice(None)), *requested, spent)
            except SampleError as error:
                batch.skipped.append(last := error.with_traceback(None))
                batch.outputs[slot] = []
            else:
                return
            if not self.counted:
                return
            pool = self.substitutes if batch.job.substitutes is None else batch.job.substitutes
            others = self.supply.source_order() if pool is None else pool
            batch.rows[slot] = others[int(draw * len(others))]
            repeats = bad  # it comes in its own turn too, with other draws
        remedy = f"So did the {SUBSTITUTES - 1} samples tried before it. Fix the cause."
        raise SampleError(last.sample, last.stage, last.reason, remedy, last.traceback)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Scratch]:
        try:
            scratch = self._scratch.pop()
        except IndexError:
            scratch = Scratch()
        yield scratch
        scratch.reset()
        self._scratch.append(scratch)

    def finish(self, batch: Batch) -> None:
        labels = self.supply.catalog.labels
        listed = {} if labels is None else {"label": labels[batch.rows].astype(np.int64)}
        if self.collates and self.counted:
            batch.fields |= listed | self.collate([made[0] for made in batch.outputs if made])
            batch.outputs = []
            return
        for slot, made in enumerate(batch.outputs):
            shared = {name: array[slot] for name, array in batch.fields.items()}
            shared |= {name: int(array[slot]) for name, array in listed.items()}
            own = ({name: detached(value) for name, value in it.items()} for it in made)
            batch.outputs[slot] = [shared | sample for sample in own] or [shared] * self.counted
        batch.fields = {}

    def collate(self, samples: list[Sample]) -> Sample:
        origin = self.pipeline.origin
        return collate(samples, self._ragged, self.lend, origin.stack if origin else None)

    def complete(self, batch: Batch, requests: Requests) -> Batch:
        """All that follows `request`, on this thread."""
        self.allocate(batch)
        for chunk in self.chunks(batch.job):
            batch.spent.update(self.fill(batch, chunk, *requests[chunk.part]))
        self.finish(batch)
        return batch

    def make(self, job: Job) -> Batch:
        return self.complete(batch := Batch(job), self.request(batch))
