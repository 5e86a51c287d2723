"""Each stage's CPU time and output, measured unfused and one sample at a time."""

import contextlib
import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa import machine
from ppa.engine.buffers import ScratchMemory
from ppa.engine.compile import compile_plan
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
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import SOURCE
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing

_READ_TOGETHER = 32
_FEWEST = 4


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
    source_bytes: float
    """What is read from the source's files."""
    examples: list[str]
    """The first good sample's dtypes and shapes at each step."""
    failures: list[SampleError]

    @property
    def outputs_per_sample(self) -> float:
        return float(1 / self.rows_out[0, 0])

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
        run_worker_init(pipeline)
        self._plans = [compile_plan(pipeline, *pair, seeding=Seeding(True)) for pair in ranges]

    def reading_us(self) -> float:
        """The CPU time of reading a sample, timed on many at once, as the engine reads them."""
        positions = np.arange(min(len(self._sample_index), _READ_TOGETHER))
        scratch = ScratchMemory()
        for _ in range(3):  # the last time, the files are cached and the memory is mapped
            scratch.reset()
            started = time.thread_time_ns()
            self._reader.request(positions).read(slice(None), scratch)
        return (time.thread_time_ns() - started) / 1000 / len(positions)

    def steps(self, position: int) -> Iterator[tuple[int, list[Sample]]]:
        """CPU nanoseconds and the samples, after the source and after each stage."""
        index, labelled = self._sample_index, any(plan.takes_label for plan in self._plans)
        with ThreadActivity(index, [position]):
            samples = index.read_samples(np.array([position]), labelled)
        ids = [int(index.catalog.ids[position])]
        for plan in self._plans:
            spent, draws = Counter[str](), plan.draw(0, 0, np.array(ids, np.uint64))
            try:
                with ThreadActivity(index, [position]):
                    runs = (plan.run(sample, draws, n, spent) for n, sample in enumerate(samples))
                    made = [output for run in runs for output in run]
            except SampleError as error:
                raise index.with_sample_path(error, position, "Fix or remove it.") from None
            ids, samples = [number for number, _ in made], [sample for _, sample in made]
            yield spent.total(), samples


def _describe(samples: list[Sample]) -> str:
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
    figures: dict[int, list[tuple[float, int, int]]] = {}

    def measure(position: int) -> None:
        if len(figures) < _FEWEST or time.monotonic() < deadline:
            try:
                figures[position] = [
                    (ns / 1000, sum(stored_size(v) for it in made for v in it.values()), len(made))
                    for ns, made in timer.steps(position)
                ]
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
        if figures:
            raise InputError(f"{tried} gave no output. Try more --samples.")
        raise InputError(f"{tried} failed. The first: {failures[0]}")
    examples = [_describe(made) for _, made in timer.steps(first)]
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
    table[:, 0, 0] += timer.reading_us()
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
        float(table[:, 0, 1].mean() if pipeline.source.plain else source_bytes),
        examples,
        [failures[position] for position in sorted(failures)],
    )
