"""One timed run of one strategy in one cache state, on the engine that `Loader` runs."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from ppa import machine
from ppa.engine.batcher import Batcher, TaskResult
from ppa.engine.buffers import BufferPool
from ppa.engine.engine import Chunk, Engine, EngineOptions, StartedReads
from ppa.engine.executors.threads import ThreadExecutor
from ppa.engine.readers.base import touch
from ppa.engine.rewrites import apply_rewrites
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.steps import CpuTimes, Sample
from ppa.engine.stream import BatchStream, StreamOptions
from ppa.flags import DiskRating
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import ORIGINAL, Strategy
from ppa.profiling import page_cache
from ppa.profiling.gil import GilSampler
from ppa.profiling.slow_disk import SlowDisk, SlowDiskReader
from ppa.profiling.timing import TrialLength, TrialTiming, time_tasks
from ppa.profiling.trial_order import TrialOrder
from ppa.results.records import TrialRecord
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.store import Store

COLD_SHARE, WARM_SHARE = 0.9, 0.05
"""Of its bytes, the least that a cold trial fetches from storage, and the most for a warm one."""


@dataclass(frozen=True)
class TrialConfig:
    """The settings that a trial times: a strategy, a cache state, and any emulated limits."""

    strategy: Strategy
    cache: str
    cpus: int | None = None
    disk: DiskRating | None = None
    """`cpus` and `disk` are limits to emulate."""

    @property
    def workers(self) -> int:
        return self.strategy.workers or 1

    @property
    def executor(self) -> str:
        return self.strategy.executor or "threads"

    def __str__(self) -> str:
        return f"{self.strategy.strategy_id}, {self.cache}"


@dataclass(frozen=True)
class Trial:
    """One timed run to be made: its pipeline, data, settings and duration."""

    pipeline: Pipeline
    sample: SourceListing | None
    store: Location
    config: TrialConfig
    batch_size: int
    seconds: float
    seed: int
    round: int
    number: int = 0
    time_storage: bool = False
    time_gil: bool = False
    outputs_per_row: float = 1.0

    def rewritten(self) -> "Trial":
        """The trial with its rewrites applied, since only the exact pipeline is sent with it."""
        return replace(self, pipeline=apply_rewrites(self.pipeline, self.config.strategy))

    def order(self, sample_index: SampleIndex) -> TrialOrder:
        strategy, is_cold = self.config.strategy, self.config.cache == "cold"
        seed = self.seed * 1000 + self.round
        return TrialOrder(self.pipeline, sample_index, strategy, is_cold, self.batch_size, seed)


class _ReadOnlyEngine(Engine):
    """An engine that makes the same reads and runs no stage, to time storage alone."""

    def __init__(self, pipeline: Pipeline, sample_index: SampleIndex) -> None:
        super().__init__(pipeline, sample_index, EngineOptions())
        self.batcher = Batcher(
            replace(pipeline, batch_stages=()), sample_index, {}, 0, True, BufferPool().lend
        )

    def fill(self, result: TaskResult, chunk: Chunk, started: StartedReads) -> CpuTimes:
        with self.scratch() as scratch:
            touch(started.reads.read(chunk.span, scratch))
        return Counter()


def _open_stream(trial: Trial, sample_index: SampleIndex) -> BatchStream:
    origin, config = trial.pipeline.origin, trial.config
    options = EngineOptions(trial.seed, collates=not (origin and origin.collate))
    engine = Engine(trial.pipeline, sample_index, options)
    grouped = trial.order(sample_index).grouped()
    size = grouped.mean_batch_size if grouped else trial.batch_size
    return BatchStream(engine, StreamOptions(config.executor, config.workers, size))


def _make_read_only(stream: BatchStream, trial: Trial) -> None:
    engine = _ReadOnlyEngine(trial.pipeline, stream.engine.sample_index)
    stream.executor = ThreadExecutor(engine, trial.config.workers, stream.task_size)


def _can_time_storage(trial: Trial, sample_index: SampleIndex) -> bool:
    # Taking an item from a `python` source is work that can't be told from its reading.
    python_source = trial.pipeline.runs_users_code(sample_index.start, 0)
    return not python_source and trial.config.executor != "dataloader"


def _length(config: TrialConfig, stream: BatchStream, at_url: bool) -> TrialLength:
    length = TrialLength.of(stream.executor, config.cache, stream.task_size)
    if not (at_url and config.cache == "cold"):
        return length
    blocks = stream.engine.sample_index.blocks() if config.strategy.shuffle == "block" else None
    return length.at_url(None if blocks is None else len(blocks) / (blocks.max() + 1))


def _is_fetched(trial: Trial, store: Store) -> bool:
    """Whether the trial's samples come from a server."""
    origin = store if store.manifest.shards else trial.sample
    return origin is not None and origin.is_remote


def trial_length(trial: Trial, at_url: bool) -> TrialLength:
    """How many tasks the trial needs. `at_url` is whether its store would be at a URL."""
    trial = trial.rewritten()
    sample_index = SampleIndex.from_store(trial.pipeline, Store(trial.store), trial.sample)
    stream = _open_stream(trial, sample_index)
    loading = _length(trial.config, stream, at_url)
    if not _can_time_storage(trial, sample_index):
        return loading
    _make_read_only(stream, trial)  # whose threads may read further ahead than processes do
    return max(loading, _length(trial.config, stream, at_url), key=TrialLength.rows)


def _touch_buffers(stream: BatchStream) -> None:
    """Write to every buffer now. Else the last is first written in the timed part, and is slow."""
    task = BatchTask(0, np.arange(stream.task_size))
    for result in [TaskResult(task) for _ in range(stream.executor.depth + 2)]:
        stream.engine.batcher.allocate(result)
        for array in result.fields.values():
            array.fill(0)


def _time_dataloader(trial: Trial, sample_index: SampleIndex) -> TrialTiming:
    from ppa.profiling.dataloader import TorchExecutor

    config, size = trial.config, trial.batch_size
    original = trial.sample if config.strategy.split == ORIGINAL else None
    executor = TorchExecutor(trial.pipeline, sample_index, config.workers, original)
    made = executor.run(trial.order(sample_index).tasks(size))
    length = TrialLength.of(executor, config.cache, size)
    return time_tasks(made, length, trial.seconds, None, foreign=True)


def time_loading(trial: Trial, sample_index: SampleIndex, read_only: bool = False) -> TrialTiming:
    """Time the trial's loading from these samples. `read_only` times its reads alone."""
    config, disk = trial.config, None
    if config.executor == "dataloader":
        return _time_dataloader(trial, sample_index)
    assert sample_index.store is not None
    at_url, in_blocks = _is_fetched(trial, sample_index.store), config.strategy.shuffle == "block"
    in_processes = config.executor == "processes" and not read_only
    shard_paths = sample_index.store.shard_paths
    sample_index = sample_index.with_block_cache(None, in_processes and in_blocks)
    order = trial.order(sample_index)
    if config.cache == "cold":
        page_cache.evict(() if at_url else shard_paths)
        sample_index = sample_index.map_readers(page_cache.evicting)
        sample_index = sample_index.with_cache("cold", in_blocks, config.workers)
    if limit := config.disk if config.cache == "cold" else None:
        slow = disk = SlowDisk(limit, config.workers if in_processes else 1)
        sample_index = sample_index.map_readers(lambda reader: SlowDiskReader(slow, reader))
    stream = _open_stream(trial, sample_index)
    tasks = order.tasks(stream.task_size)
    if read_only:
        _make_read_only(stream, trial)
    elif config.executor == "threads":
        _touch_buffers(stream)
    elif not trial.pipeline.runs_users_code(sample_index.start):
        first = next(order.tasks(1)).rows[:1]
        stream.engine.load(BatchTask(0, first))  # so that the forks find the kernels loaded

    def made() -> Generator[TaskResult, None, None]:
        with contextlib.ExitStack() as stack:
            run = stream.executor.run(tasks) if read_only else stream.run(tasks)
            stack.callback(run.close)
            stack.callback(disk.stopped.set if disk else lambda: None)
            for done in run:
                result, batches = (done, []) if isinstance(done, TaskResult) else done
                for batch in () if stream.engine.options.collates else batches:
                    _collate_as_the_user_does(trial.pipeline, batch.samples)
                batches.clear()
                yield result

    last = order.count(stream.task_size)
    return time_tasks(made(), _length(config, stream, at_url), trial.seconds, last, limit)


def _collate_as_the_user_does(pipeline: Pipeline, samples: list[Sample]) -> None:
    from ppa.pytorch.item_structure import to_item

    assert pipeline.origin is not None
    pipeline.origin.collate([to_item(sample, pipeline.origin) for sample in samples])


def _verified(cache: str, timing: TrialTiming) -> bool:
    if timing.disk_bytes is None or cache == "memory":
        return cache != "cold"
    if cache == "cold":
        return timing.disk_bytes >= COLD_SHARE * timing.bytes_read
    # Where the bytes asked for are not known, a little is allowed for importing and the like.
    return timing.disk_bytes <= (WARM_SHARE * timing.bytes_read or 2**20)


def _storage_rate(trial: Trial, sample_index: SampleIndex) -> float | None:
    """The samples a second that reading alone allows, if it can be timed alone."""
    if not _can_time_storage(trial, sample_index):
        return None
    return time_loading(trial, sample_index, read_only=True).rate * trial.outputs_per_row


def _gil_us(trial: Trial, sample_index: SampleIndex) -> float | None:
    """How long a sample holds the GIL, timed apart and with one worker, so that none waits."""
    alone = replace(trial.config, strategy=replace(trial.config.strategy, workers=1))
    trial = replace(trial, config=alone, batch_size=min(trial.batch_size, 32))
    with GilSampler() as sampler:
        timing = time_loading(trial, sample_index)
    return None if sampler.held_share is None else 1e6 * sampler.held_share / timing.rate


def run_trial(trial: Trial) -> TrialRecord:
    """Time a trial, and with it storage alone and the GIL if it asks for those."""
    trial = trial.rewritten()
    config, strategy, sample = trial.config, trial.config.strategy, trial.sample
    assert sample is not None
    with machine.pin_to_cpus(config.cpus):
        began, cores = time.perf_counter(), machine.usable_cpus()
        store = Store(trial.store)
        store.trust()  # only a job's first epoch checks each value
        if config.cache == "cold":
            store.files = page_cache.EvictingRangeReader(store.files)
        sample_index = SampleIndex.from_store(trial.pipeline, store, sample)
        if config.cache == "memory":
            sample_index = sample_index.with_cache("memory", False, config.workers)
        startup_s = time.perf_counter() - began

        timing = time_loading(trial, sample_index)
        if config.cache == "warm" and not _verified(config.cache, timing):
            page_cache.preload(sample_index)
            timing = time_loading(trial, sample_index)
        brief = replace(trial, seconds=trial.seconds / 3)
        storage_per_s = _storage_rate(brief, sample_index) if trial.time_storage else None
        gil_us = _gil_us(brief, sample_index) if trial.time_gil else None

    def micros(kind: str) -> float:
        return timing.spent[kind] / 1000 / timing.samples

    return TrialRecord(
        trial=trial.number,
        round=trial.round,
        strategy_id=strategy.strategy_id,
        split=strategy.split,
        rewrites=strategy.rewrites,
        codec=strategy.codec,
        shard_bytes=strategy.shard_bytes,
        shuffle=strategy.shuffle,
        workers=config.workers,
        executor=config.executor,
        batch_size=trial.batch_size,
        cache=config.cache,
        cpus_limit=config.cpus,
        disk_limit=config.disk.bytes_per_s if config.disk else None,
        samples_per_s=timing.rate,
        samples=timing.samples,
        seconds=timing.seconds,
        startup_s=startup_s,
        first_batch_s=timing.first_batch_s,
        warmup_batches=timing.warmup_batches,
        cpu_us=1e6 * timing.cpu_s / timing.samples,
        stolen_share=timing.stolen_s / timing.seconds / min(config.workers, cores),
        storage_us=micros("storage"),
        decode_us=micros("decode"),
        transform_us=micros("transform"),
        augment_us=micros("augment"),
        bytes_read=timing.bytes_read,
        disk_bytes=timing.disk_bytes,
        cache_verified=_is_fetched(trial, store) or _verified(config.cache, timing),
        storage_per_s=storage_per_s,
        gil_us=gil_us,
    )
