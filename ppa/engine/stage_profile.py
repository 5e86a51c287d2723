"""Each stage's CPU time and output, measured unfused and one sample at a time."""

import contextlib
import functools
import math
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa import machine
from ppa.engine.buffers import ScratchMemory
from ppa.engine.compile import compile_plan
from ppa.engine.document_groups import GroupedListing, samples_holding
from ppa.engine.python_step import Seeding, run_worker_init
from ppa.engine.readers.base import stored_size
from ppa.engine.sample_index import SampleIndex
from ppa.engine.steps import Sample
from ppa.engine.workers import watchdog
from ppa.engine.workers.activity import ThreadActivity
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.engine.workers.thread_pool import ThreadPool
from ppa.errors import InputError, SampleError
from ppa.pipeline.fields import describe
from ppa.pipeline.lazy import Frames, StreamedFile, deferred_times
from ppa.pipeline.packing import DOCUMENTS
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import SOURCE
from ppa.pipeline.video import has_videos
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing

_READ_TOGETHER = 32
_FEWEST = 4
_TIMED_FRAMES = 17
StageOutput = tuple[int, list[Sample]]
"""A stage's CPU nanoseconds, and the samples that it gave."""


class StageCost(NamedTuple):
    """The mean CPU time and output size of one stage, for each output sample."""

    stage: str
    kind: str
    random: bool
    cpu_us: float
    bytes_out: float
    output: str


@dataclass(frozen=True)
class StageProfile:
    """The CPU time and output size of every stage, measured on some samples.

    The arrays have a row for each good source sample, and a column for the source and for each
    stage. They are scaled so that a column's mean is the figure for one output sample.
    """

    good: Positions
    cpu_us: NDArray[np.float64]
    bytes_out: NDArray[np.float64]
    rows_out: NDArray[np.float64]
    build_us: NDArray[np.float64]
    """What all that a stage gives costs, with the stages before it. Of a video, every frame."""
    bytes_used: NDArray[np.float64]
    """The part of `bytes_out` that later stages use. Of a video, a clip."""
    source_bytes: float
    """What is read from the source's files."""
    examples: list[str]
    """The first good sample's dtypes and shapes at each step."""
    failures: list[SampleError]

    @property
    def outputs_per_sample(self) -> float:
        return float(1 / self.rows_out[0, 0])

    def read_share(self, done: int) -> float:
        """The share of what is stored after so many stages that an epoch reads."""
        stored = self.bytes_out[:, done].sum()
        return float(self.bytes_used[:, done].sum() / stored) if stored else 1.0

    def good_part(self, listing: SourceListing) -> SourceListing:
        """Of the listing that was profiled, the samples and documents on which nothing failed."""
        if not isinstance(good := listing.take(self.good), GroupedListing):
            return good
        root = os.path.join(listing.root, "")
        return good.without({error.sample.removeprefix(root) for error in self.failures})

    def costs(self, pipeline: Pipeline) -> list[StageCost]:
        steps = [(SOURCE, "storage", bool(pipeline.traits_of(SOURCE).randomness))]
        steps += [(s.name, pipeline.work_of(s), pipeline.is_random(s)) for s in pipeline.stages]
        means = (self.cpu_us.mean(axis=0).tolist(), self.bytes_out.mean(axis=0).tolist())
        figures = zip(steps, *means, self.examples, strict=True)
        return [StageCost(*step, cpu_us, size, output) for step, cpu_us, size, output in figures]


class StageTimer:
    """Runs a sample through a pipeline one stage at a time, timing each and giving its output."""

    def __init__(self, pipeline: Pipeline, listing: SourceListing) -> None:
        self._sample_index = SampleIndex.from_source(pipeline, listing)
        self._reader = self._sample_index.parts[0].reader
        ranges = [(pipeline.start, 0), *((n, n + 1) for n in range(len(pipeline.stages)))]
        machine.keep_freed_memory()
        run_worker_init(pipeline)
        self._plans = [compile_plan(pipeline, *pair, seeding=Seeding(True)) for pair in ranges]
        self._names = [SOURCE, *(stage.name for stage in pipeline.stages)]
        self._has_videos = any(has_videos(pipeline.fields(end).values()) for _, end in ranges)
        self._read_together = min(samples_holding(listing, _READ_TOGETHER), len(listing))
        self.bad_documents: dict[str, SampleError] = {}
        """Those that their groups have gone on without, by their paths."""

    def reading_us(self) -> float:
        """The CPU time of reading a sample, timed on many at once, as the engine reads them."""
        positions = np.arange(self._read_together)
        scratch = ScratchMemory()
        for _ in range(3):  # the last time, the files are cached and the memory is mapped
            scratch.reset()
            started = time.thread_time_ns()
            self._reader.request(positions).read(slice(None), scratch)
        return (time.thread_time_ns() - started) / 1000 / len(positions)

    def steps(self, position: int) -> Iterator[StageOutput]:
        """CPU nanoseconds and the samples, after the source and after each stage.

        A video is given as lazy `Frames`. Its stages' times are for the frames that the last uses.
        """
        if not self._has_videos:
            return self._steps(position)
        # Going through a file for its frame index is a cost of the first epoch only.
        next((made for _, made in self._steps(position) if _videos_in(made)), None)
        steps, before = list[StageOutput](), deferred_times()
        counted = before.total()
        for ns, made in self._steps(position):  # a stage may have had earlier ones make frames
            theirs = deferred_times().total() - counted
            steps.append((max(ns - theirs, 0), made))
            counted += theirs
        with self.naming_sample(position):
            for video in _videos_in(steps[-1][1]):
                deque(video, 0)
        later = Counter[str]()
        for work, ns in (deferred_times() - before).items():
            is_inner = work.stage not in self._names  # and so named below the stage that holds it
            later[work.stage.partition(".")[0] if is_inner else work.stage] += ns
        named = zip(self._names, steps, strict=True)
        return ((ns + later[name], made) for name, (ns, made) in named)

    @contextlib.contextmanager
    def naming_sample(self, position: int) -> Iterator[None]:
        """A context for work on one sample, whose errors then name it."""
        try:
            with ThreadActivity(self._sample_index, [position]):
                yield
        except SampleError as error:
            remedy = "Fix or remove it."
            raise self._sample_index.with_sample_path(error, position, remedy) from None

    def _steps(self, position: int) -> Iterator[StageOutput]:
        index, labelled = self._sample_index, any(plan.takes_label for plan in self._plans)
        with ThreadActivity(index, [position]):
            samples = index.read_samples(np.array([position]), labelled)
        ids = [int(index.catalog.ids[position])]
        for plan in self._plans:
            spent, draws = Counter[str](), plan.draw(0, 0, np.array(ids, np.uint64))
            bad = list[SampleError]()
            with self.naming_sample(position):
                runs = (plan.run(it, draws, n, spent, None, bad) for n, it in enumerate(samples))
                made = [output for run in runs for output in run]
            named = (index.with_sample_path(it, position, "Fix or remove it.") for it in bad)
            self.bad_documents |= {error.sample: error for error in named}
            ids, samples = [number for number, _ in made], [sample for _, sample in made]
            yield spent.total(), samples


def _videos_in(samples: list[Sample]) -> list[Frames]:
    return [value for sample in samples for value in sample.values() if isinstance(value, Frames)]


def build_ns(steps: Sequence[StageOutput]) -> float:
    """The CPU time of making all that the last of these steps gives. It times a video's start."""
    videos_ns = 0.0
    for video in _videos_in(steps[-1][1]):
        frames = video.read(range(count := min(len(video), _TIMED_FRAMES)))
        next(frames)  # which also opens the file
        started = time.thread_time_ns()
        deque(frames, 0)
        videos_ns += (time.thread_time_ns() - started) * len(video) / max(count - 1, 1)
    return max(videos_ns, sum(ns for ns, _ in steps))


def used_share(value: Any) -> float:
    """The share of a value that has been read. Only a lazy one's is below 1."""
    if isinstance(value, Frames):
        return min(value.frames_read / len(value), 1)
    return min(value.bytes_read / (value.size or 1), 1) if isinstance(value, StreamedFile) else 1


def _figures(timer: StageTimer, position: int) -> list[tuple[float, ...]]:
    """For the source and each stage, one sample's part of the arrays of a `StageProfile`."""
    steps = list(timer.steps(position))
    values = [[value for sample in made for value in sample.values()] for _, made in steps]
    shares = [list(map(used_share, own)) for own in values]  # before measuring reads any more
    figures: list[tuple[float, ...]] = []
    with timer.naming_sample(position):
        for done, (ns, made) in enumerate(steps):
            sizes, building = list(map(stored_size, values[done])), build_ns(steps[: done + 1])
            used = float(np.dot(sizes, shares[done]))
            figures.append((ns / 1000, sum(sizes), len(made), building / 1000, used))
    return figures


def _describe(samples: list[Sample], are_groups: bool) -> str:
    if are_groups:
        samples = [fields for *_, fields in samples[0][DOCUMENTS]]
    if len(samples[0]) == 1:
        return ", ".join(map(describe, samples[0].values()))
    return ", ".join(f"{name}: {describe(value)}" for name, value in sorted(samples[0].items()))


def profile_stages(
    pipeline: Pipeline, listing: SourceListing, workers: int = 1, seconds: float = math.inf
) -> StageProfile:
    """Measure every stage on the listing's samples. Those left after `seconds` go untried."""
    profile = functools.partial(_profile_stages, pipeline, listing, workers, seconds)
    if pipeline.runs_users_code():
        return run_in_subprocess(profile, pipeline.start_method)
    with watchdog.watch_this_thread():
        return profile()


def _profile_stages(
    pipeline: Pipeline, listing: SourceListing, workers: int, seconds: float
) -> StageProfile:
    timer, failures = StageTimer(pipeline, listing), dict[int, SampleError]()
    figures: dict[int, list[tuple[float, ...]]] = {}

    def measure(position: int) -> None:
        if len(figures) < _FEWEST or time.monotonic() < deadline:
            try:
                figures[position] = _figures(timer, position)
            except SampleError as error:
                failures[position] = error.with_traceback(None)

    # The first good sample runs ahead, so that loading the kernels is not taken for a stage's cost.
    deadline = math.inf
    for first in range(len(listing)):
        measure(first)
        if first in figures and figures[first][-1][2]:
            break
    else:
        tried = f"all {len(listing)} samples tried"
        if figures and not timer.bad_documents:
            raise InputError(f"{tried} gave no output. Try more --samples.")
        errors = [*timer.bad_documents.values(), *failures.values()]
        raise InputError(f"{tried} failed. The first: {errors[0]}")
    examples = [
        _describe(made, pipeline.before_packing(done) is not None)
        for done, (_, made) in enumerate(timer.steps(first))
    ]
    deadline, read_before = time.monotonic() + seconds, machine.logical_bytes_read()
    shuffled = np.random.default_rng(0).permutation(len(listing)).tolist()
    if pipeline.runs_users_code():  # what it opens may serve only the thread that opened it
        for position in shuffled:
            measure(position)
    else:
        with contextlib.closing(ThreadPool(workers, runs_users_code=False)) as pool:
            for measured in [pool.submit(measure, position) for position in shuffled]:
                pool.result(measured)
    read = (machine.logical_bytes_read() - read_before) / (len(figures) + len(failures))

    table = np.array([figures[position] for position in sorted(figures)], np.float64)
    table[:, 0, 0] += (reading_us := timer.reading_us())
    table[:, :, 3] += reading_us
    outputs = table[:, -1, 2].mean()
    table /= outputs
    # A `python` source's items may be far larger than the files that it decodes them from.
    known = not pipeline.runs_users_code(stop=0)
    source_bytes = max(read / outputs, table[:, 0, 1].mean() if known else 1)
    return StageProfile(
        np.array(sorted(figures)),
        table[:, :, 0],
        table[:, :, 1],
        table[:, :, 2],
        table[:, :, 3],
        table[:, :, 4],
        float(table[:, 0, 1].mean() if pipeline.source.plain else source_bytes),
        examples,
        [failures[position] for position in sorted(failures)]
        + [timer.bad_documents[path] for path in sorted(timer.bad_documents)],
    )
