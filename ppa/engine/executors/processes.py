"""The executor that makes batches in worker processes, each a whole batch at a time."""

import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace

from ppa.engine.batcher import TaskResult
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.executors.shared_buffers import OnMap, SharedBufferClient, SharedBufferPool
from ppa.engine.executors.shared_samples import pack_samples, unpack_samples
from ppa.engine.python_step import Seeding
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.workers import worker_main
from ppa.engine.workers.inline_pool import INLINE, InlinePool
from ppa.engine.workers.process_pool import ProcessPool, start_workers
from ppa.engine.workers.worker_main import ResultWithFiles, TaskHandler
from ppa.pipeline.pipeline import Pipeline

WORKER_TIME = "worker"
"""In `TaskResult.spent`: all the CPU time that its worker has used since the batch before."""


def _worker(pipeline: Pipeline, sample_index: SampleIndex, options: EngineOptions) -> TaskHandler:
    """In a worker process: the function that takes tasks, and gives batches in shared memory."""
    pool, clock = SharedBufferPool(), time.process_time_ns()
    # Single samples are copied to shared memory once they are finished.
    sends_batches = options.collates and not pipeline.recounting(sample_index.start)
    lend = pool.lend if sends_batches else None
    engine = Engine(pipeline, sample_index, replace(options, lend=lend))

    def begin(message: tuple[BatchTask, list[int]]) -> Callable[[], ResultWithFiles]:
        task, returned = message
        pool.free += returned
        requests = engine.request(result := TaskResult(task))

        def finish() -> ResultWithFiles:
            nonlocal clock
            engine.complete(result, requests, worker_main.task_queue.begin_arrived)
            pack_samples(result, pool.lend)
            descriptors = pool.export(result.fields)
            started, clock = clock, time.process_time_ns()
            result.spent[WORKER_TIME] = clock - started
            return ResultWithFiles(result, descriptors)

        return finish

    return begin


def _inline_worker(
    pipeline: Pipeline, sample_index: SampleIndex, options: EngineOptions
) -> TaskHandler:
    """The same for the caller's own process, where a batch needs no shared memory."""
    engine = Engine(pipeline, sample_index, options)
    return lambda message: functools.partial(engine.load, message[0])


class ProcessExecutor:
    """An executor whose worker processes each make whole batches.

    The workers of a finished pass wait for the next. Any other end stops them.
    """

    read_ahead = 0

    def __init__(
        self, engine: Engine, workers: int, start_method: str | None, on_map: OnMap | None
    ) -> None:
        method = start_method or engine.pipeline.start_method
        lend = engine.options.lend if method == INLINE else None
        options = replace(engine.options, seeding=Seeding(owns_generators=True), lend=lend)
        handler = _inline_worker if method == INLINE else _worker
        make = functools.partial(handler, engine.pipeline, engine.sample_index, options)
        self._start = functools.partial(start_workers, workers, make, method)
        self._count, self._on_map, self.depth = workers, on_map, 2 * workers
        self._idle: list[tuple[ProcessPool | InlinePool, list[SharedBufferClient]]] = []

    def run(self, tasks: Iterable[BatchTask]) -> Generator[TaskResult, None, None]:
        if not self._idle:
            clients = [SharedBufferClient(self._on_map) for _ in range(self._count)]
            self._idle.append((self._start(), clients))
        workers, clients = self._idle.pop()
        messages = ((task, it.returned()) for task, it in zip(tasks, itertools.cycle(clients)))
        try:
            for reply, client in zip(workers.map(messages, self.depth), itertools.cycle(clients)):
                batch, descriptors = reply if isinstance(reply, ResultWithFiles) else (reply, [])
                client.receive(batch.fields, descriptors)
                unpack_samples(batch)
                yield batch
        except BaseException:
            workers.close()
            raise
        self.close()
        self._idle.append((workers, clients))

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()
