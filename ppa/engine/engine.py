"""The engine: it takes a task's samples from a reader, through a plan, into a batcher's arrays."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppa import machine
from ppa.engine.batcher import Batcher, Outputs, RegroupingBatcher, TaskResult
from ppa.engine.buffers import BufferPool, Lend, ScratchMemory
from ppa.engine.compile import BatchFormat, compile_plan, fields_in_format
from ppa.engine.draws import SampleDraws, repeated_ids, uniform
from ppa.engine.fused import BatchSlots, Column
from ppa.engine.plan import Plan
from ppa.engine.python_step import Seeding, run_worker_init
from ppa.engine.readers.base import ReadRequest
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.steps import CpuTimes, Sample, Step
from ppa.engine.video import Serialize, first_clips, frame_choosers
from ppa.engine.workers.activity import ThreadActivity, current_activity
from ppa.errors import SampleError
from ppa.ops.image_kernel import TENSORS, ImageFormat
from ppa.pipeline.lazy import whole
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.video import VIDEO_TYPES
from ppa.sources.catalog import Positions
from ppa.store.store import Allocator, UnreadValues, allocate_bytes
from ppa.store.values import FlatValue

CHUNK_BYTES = 4 * 2**20
"""What one chunk reads. It should still be in the CPU's cache when the kernel gets to it."""
CHUNK_SAMPLES = 8
"""The most samples in a chunk that runs steps on each, so that workers finish together."""
CHUNK_IMAGES = 16
"""The same for stored images on which a fused kernel does more than copy."""
HELD_BYTES = 16 * 2**20
"""Once a chunk's images pass this, they are written to the batch before it makes another."""
SUBSTITUTES = 20
"""How many others are tried for a bad sample."""


@dataclass(frozen=True)
class EngineOptions:
    """The settings of an engine. Loaders, datasets, trials and builds differ only in these."""

    seed: int = 0
    stop: int | None = None
    """For a build: only so many stages run, and they give single samples."""
    collates: bool = True
    """False gives single samples, for the caller's own collate function."""
    image_format: ImageFormat = TENSORS
    """For the images that a fused kernel normalises. `Engine.formatted` says which those are."""
    skip_bad: bool = False
    substitutes: Positions | None = None
    """The rows that may stand in for a bad one. By default all, in the source's order."""
    seeding: Seeding = field(default_factory=Seeding)
    lend: Lend | None = None
    """Gives the batches' memory. By default, a pool of ordinary memory does."""


class Chunk(NamedTuple):
    """A few samples of a task, which one thread takes from storage to their slots in the batch."""

    part: int
    slots: Positions
    span: slice
    """Where they are among the task's samples of that part."""


class StartedReads(NamedTuple):
    """A task's reads in flight and its random numbers, for the samples stored at one split."""

    reads: ReadRequest
    draws: SampleDraws


class Engine:
    """A pipeline, compiled for a source or a store, that loads batches from it.

    `load` does a whole task on the calling thread. Executors call its phases themselves, from any
    thread: `request`, the batcher's `allocate`, `fill` for each chunk, and the batcher's `finish`.
    """

    def __init__(
        self, pipeline: Pipeline, sample_index: SampleIndex, options: EngineOptions
    ) -> None:
        self.pipeline, self.sample_index, self.options = pipeline, sample_index, options
        machine.keep_freed_memory()
        if options.seeding.owns_generators:
            run_worker_init(pipeline)
        starts = [part.offline_stages for part in sample_index.parts]
        self.is_one_to_one = options.stop is None and not pipeline.recounting(min(starts))
        """Whether each task is a batch, with one sample for each row."""
        output: BatchFormat | None = {} if self.is_one_to_one else None
        if self.is_one_to_one and options.collates and not pipeline.batch_stages:
            output = fields_in_format(pipeline, max(starts), options.image_format)
        self.plans = [
            compile_plan(pipeline, start, options.stop, output, options.seeding) for start in starts
        ]
        fused = self.plans[0].fused
        self.formatted = {name: fused[name] for name in output or ()}
        """The fields that come in `options.image_format`."""
        kind = Batcher if self.is_one_to_one else RegroupingBatcher
        lend = options.lend or BufferPool().lend
        self.batcher = kind(
            pipeline, sample_index, fused, options.seed, options.collates, lend, self.plans
        )
        self._clips = [first_clips(pipeline, it) if options.stop is None else {} for it in starts]
        self._videos = [
            name for name, it in pipeline.fields().items() if isinstance(it, VIDEO_TYPES)
        ]
        self._scratch = deque[ScratchMemory]()
        # Only what a kernel has copied into the batch may outlive the scratch memory.
        self._reads_into_scratch = [
            len(fused) + len(self.batcher.stacked) == len(pipeline.fields())
            and part.fields == len(pipeline.fields(start))
            for part, start in zip(sample_index.parts, starts, strict=True)
        ]

    def load(self, task: BatchTask) -> TaskResult:
        return self.complete(result := TaskResult(task), self.request(result))

    def complete(
        self,
        result: TaskResult,
        requests: Mapping[int, StartedReads],
        before_chunk: Callable[[], None] = lambda: None,
    ) -> TaskResult:
        """Do all that follows `request`, on this thread."""
        self.batcher.allocate(result)
        for chunk in self.chunks(result.task):
            before_chunk()
            result.spent.update(self.fill(result, chunk, requests[chunk.part]))
        self.batcher.finish(result)
        return result

    def request(self, result: TaskResult) -> dict[int, StartedReads]:
        """Start a task's reads, and make its draws."""
        task, index, requests = result.task, self.sample_index, {}
        for part, slots in index.by_part(task.rows):
            rows, ahead = task.rows[slots], task.prefetch
            ahead = None if ahead is None else ahead[index.part_of[ahead] == part]
            repeats = None if task.repeats is None else task.repeats[slots]
            ids = index.catalog.ids[rows]
            draws = self.plans[part].draw(self.options.seed, task.epoch, ids, repeats)
            clips, started = frame_choosers(self._clips[part], draws), time.thread_time_ns()
            request = index.parts[part].reader.request(rows, ahead, clips)
            result.spent["storage"] += time.thread_time_ns() - started
            result.bytes_read += request.bytes
            result.reads += request.reads
            requests[part] = StartedReads(request, draws)
        return requests

    def fill(self, result: TaskResult, chunk: Chunk, started: StartedReads) -> CpuTimes:
        """Load one chunk into `result`. Returns the CPU time that it took."""
        spent = CpuTimes()
        try:
            self._fill(result, chunk, started, spent)
        except SampleError:
            if not self.options.skip_bad:
                raise
            for slot in chunk.slots.tolist():
                self._fill_or_substitute(result, slot, spent)
        with contextlib.suppress(IndexError):  # other chunks take from it too
            while True:
                spent["storage"] += started.reads.readers_ns.pop()
        return spent

    def _fill(
        self, result: TaskResult, chunk: Chunk, started: StartedReads, spent: CpuTimes
    ) -> None:
        """Read a chunk, and run the plan on it."""
        clock, draws = time.thread_time_ns(), started.draws.take(chunk.span)
        run = self.plan_run(chunk.part, result.rows[chunk.slots], draws, spent)
        run = replace(run, bad_documents=result.skipped) if self.options.skip_bad else run
        with self.scratch() as scratch, ThreadActivity(self.sample_index, run.rows):
            allocate = scratch if self._reads_into_scratch[chunk.part] else allocate_bytes
            columns = _read(run.plan, started.reads, chunk.span, allocate)
            self.batcher.stack(result, chunk.slots, columns)
            spent["storage"] += time.thread_time_ns() - clock
            outputs = run.into_batch(columns, result.fields, chunk.slots, scratch)
        for slot, made in zip(chunk.slots.tolist(), outputs, strict=False):
            result.outputs[slot] = made

    def plan_run(
        self, part: int, rows: Positions, draws: SampleDraws, spent: CpuTimes
    ) -> "PlanRun":
        return PlanRun(self.plans[part], self.sample_index, rows, draws, spent, self._videos)

    def _fill_or_substitute(self, result: TaskResult, slot: int, spent: CpuTimes) -> None:
        """Load one sample, or if it is bad, another that depends only on it, the seed and epoch."""
        task, index = result.task, self.sample_index
        repeats = None if task.repeats is None else task.repeats[[slot]]
        bad = repeated_ids(index.catalog.ids[result.rows[[slot]]], repeats)
        for draw in uniform(self.options.seed, task.epoch, "/skip", bad, SUBSTITUTES)[0]:
            single = TaskResult(BatchTask(task.epoch, result.rows[[slot]], repeats=repeats))
            ((part, started),) = self.request(single).items()
            try:
                self._fill(result, Chunk(part, np.array([slot]), slice(None)), started, spent)
            except SampleError as error:
                result.skipped.append(last := error.with_traceback(None))
                result.outputs[slot] = []
            else:
                return
            if not self.is_one_to_one:  # the batch fills up without it
                return
            pool = self.options.substitutes if task.substitutes is None else task.substitutes
            others = index.source_order() if pool is None else pool
            result.rows[slot] = others[int(draw * len(others))]
            repeats = bad  # it comes in its own turn too, with other draws
        remedy = f"So did the {SUBSTITUTES - 1} samples tried before it. Fix the cause."
        raise SampleError(last.sample, last.stage, last.reason, remedy, last.traceback)

    @functools.cached_property
    def sample_bytes(self) -> list[float]:
        """Roughly what a row of each part reads."""
        part_of = self.sample_index.part_of
        return [
            part.reader.sizes(np.flatnonzero(part_of == number)[:16]).mean() + 1
            for number, part in enumerate(self.sample_index.parts)
        ]

    @functools.cached_property
    def chunk_sizes(self) -> list[int]:
        """The most rows in a chunk of each part."""
        sizes = []
        for plan, size in zip(self.plans, self.sample_bytes, strict=True):
            if self._videos:
                most = 1.0
            elif plan.steps or any(ops.decoder for ops in plan.fused.values()):
                most = min(CHUNK_SAMPLES, 2 * CHUNK_BYTES / size)
            elif not all(ops.kernel.only_copies for ops in plan.fused.values()):
                most = min(CHUNK_IMAGES, 4 * CHUNK_BYTES / size)
            else:
                most = CHUNK_BYTES / size
            sizes.append(max(1, int(most)))
        return sizes

    def chunks(self, task: BatchTask) -> list[Chunk]:
        chunks = []
        for part, slots in self.sample_index.by_part(task.rows):
            count = -(-len(slots) // self.chunk_sizes[part])
            for number in range(count):
                span = slice(number * len(slots) // count, (number + 1) * len(slots) // count)
                chunks.append(Chunk(part, slots[span], span))
        return chunks

    @contextlib.contextmanager
    def scratch(self) -> Iterator[ScratchMemory]:
        """Memory for one chunk, which a later one uses again."""
        try:
            scratch = self._scratch.pop()
        except IndexError:
            scratch = ScratchMemory()
        yield scratch
        scratch.reset()
        self._scratch.append(scratch)


def _read(plan: Plan, request: ReadRequest, span: slice, allocate: Allocator) -> dict[str, Any]:
    """A chunk's columns. Pixels that go straight to a fused kernel are left for it to read."""
    pixels = [name for name in plan.direct_fields if not plan.fused[name].decoder]
    if pixels and (located := request.locate(span)):
        return {name: it if name in pixels else it.read(allocate) for name, it in located.items()}
    return dict(request.read(span, allocate))


def _memory_of(images: Iterable[Any]) -> int:
    """Their bytes. Views of one image count once."""
    arrays = (it for it in images if isinstance(it, np.ndarray))
    owners = {(id(it if it.base is None else it.base), it.nbytes) for it in arrays}
    return sum(size for _, size in owners)


@dataclass(frozen=True)
class PlanRun:
    """Runs a compiled `Plan` on one chunk of samples, writing fused images into the batch.

    An error from here names its sample.
    """

    plan: Plan
    sample_index: SampleIndex
    rows: Positions
    draws: SampleDraws
    spent: CpuTimes
    videos: Sequence[str] = ()
    """The fields that may still be lazy after the last step."""
    bad_documents: list[SampleError] | None = None
    """If given, a group of documents goes on without its bad ones, which are added here."""

    def samples(self, columns: Mapping[str, Column], place: int) -> Outputs:
        """What the plan's steps make of the sample at `place`, each with its id."""
        sample = self.sample_index.sample(columns, place, self.rows[place], self.plan.takes_label)
        return self._run_steps(self.plan.steps, sample, place)

    def into_batch(
        self, columns: dict[str, Any], batch: Sample, slots: Positions, scratch: Allocator
    ) -> list[Outputs]:
        """Run the whole plan. Fused fields are written into `batch`, and the rest is returned."""
        for name in self.plan.direct_fields:
            to = BatchSlots(batch[name], slots, scratch)
            self._write(name, columns.pop(name), self.draws, 0, to)
        after_steps = [name for name in self.plan.fused if name not in self.plan.direct_fields]
        outputs, written, held_bytes = list[Outputs](), 0, 0
        for place in range(len(slots) if columns or self.plan.steps else 0):
            outputs.append(made := self.samples(columns, place))
            held_bytes += _memory_of(made[0][1][name] for name in after_steps)
            if held_bytes > HELD_BYTES or place + 1 == len(slots):
                span, written, held_bytes = slice(written, place + 1), place + 1, 0
                draws = self.draws.take(span) if after_steps else self.draws
                for name in after_steps:
                    to = BatchSlots(batch[name], slots[span], scratch)
                    column = [sample.pop(name) for ((_, sample),) in outputs[span]]
                    self._write(name, column, draws, span.start, to)
            for name in self.videos:
                for _, sample in made if name not in self.plan.fused else ():
                    with self.naming_sample(place):
                        sample[name] = whole(sample[name])
        return outputs

    def _write(
        self,
        name: str,
        column: Column | UnreadValues,
        draws: SampleDraws,
        first: int,
        to: BatchSlots,
    ) -> None:
        """Run a field's fused ops on some rows from the `first` on, into the batch."""
        ops = self.plan.fused[name]
        with self.naming_sample(first):  # only a clip's frames raise here, and a chunk has one
            if ops.write(column, draws, to, self.spent):
                return
        values = column.read(to.scratch) if isinstance(column, UnreadValues) else column
        for number, slot in enumerate(to.slots):
            given, place = {name: values[number]}, first + number
            ((_, made),) = self._run_steps(ops.separate_steps, given, place)
            with self.naming_sample(place):
                to.array[slot] = ops.in_layout(made[name])

    def _run_steps(self, steps: Sequence[Step], sample: Sample, place: int) -> Outputs:
        current_activity().place = place
        bad = None if self.bad_documents is None else list[SampleError]()
        try:
            made = list(self.plan.run(sample, self.draws, place, self.spent, steps, bad))
        except SampleError as error:
            raise self._named(error, place) from None
        if bad and self.bad_documents is not None:
            self.bad_documents.extend(self._named(error, place) for error in bad)
        return made

    @contextlib.contextmanager
    def naming_sample(self, place: int) -> Iterator[None]:
        """For work on a sample's lazy values, whose stages may fail only then."""
        try:
            yield
        except SampleError as error:
            raise self._named(error, place) from None

    def _named(self, error: SampleError, place: int) -> SampleError:
        remedy = "Fix it, or pass --on-error skip."
        return self.sample_index.with_sample_path(error, self.rows[place], remedy)

    def serialized(
        self, columns: Mapping[str, Column], place: int, serialize: Serialize
    ) -> list[tuple[int, dict[str, FlatValue]]]:
        """As `samples`, in the form that a store keeps."""
        outputs = self.samples(columns, place)
        with self.naming_sample(place):
            return [
                (number, {k: serialize(k, it) for k, it in sample.items()})
                for number, sample in outputs
            ]
