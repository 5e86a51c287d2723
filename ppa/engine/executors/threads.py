"""The executor that makes batches on worker threads.

All workers take chunks from one queue, in order. So they work on the oldest batch together,
which keeps the first batch quick and few batches in memory however many workers there are.
"""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Protocol

from ppa.engine.batcher import TaskResult
from ppa.engine.engine import Chunk, Engine
from ppa.engine.sampler import BatchTask
from ppa.engine.workers.thread_pool import ThreadPool

_READ_AHEAD_SAMPLES, _READ_AHEAD_BYTES = 128, 256 * 2**20
_LARGE_BATCH_BYTES = 32 * 2**20


class Executor(Protocol):
    """Runs an engine's tasks on workers, some ahead of the one that is asked for."""

    depth: int
    """Batches being made, or waiting to be taken."""
    read_ahead: int
    """Batches beyond those, whose bytes have been requested."""

    def run(self, tasks: Iterable[BatchTask]) -> Generator[TaskResult, None, None]:
        """A result for each task, in order. Closing the generator stops the workers."""

    def close(self) -> None:
        """End any workers that wait for the next epoch."""


class _PendingBatch:
    """A batch that threads are filling. The worker that fills its last chunk finishes it."""

    def __init__(self, engine: Engine, pool: ThreadPool, task: BatchTask) -> None:
        self._engine, self._pool, self._result = engine, pool, TaskResult(task)
        self._requests = pool.submit(engine.request, self._result)
        self._lock = threading.Lock()
        self._left = 0
        self.done: Future[TaskResult] = Future()

    def start(self) -> "_PendingBatch":
        self._engine.batcher.allocate(self._result)
        chunks = self._engine.chunks(self._result.task)
        self._left = len(chunks)
        for chunk in chunks:
            self._pool.submit(self._fill, chunk)
        return self

    def _fill(self, chunk: Chunk) -> None:
        try:
            # The request was queued before this chunk, so it is done or running: no deadlock.
            spent = self._engine.fill(self._result, chunk, self._requests.result()[chunk.part])
            with self._lock:
                self._result.spent.update(spent)
                self._left -= 1
                if self._left:
                    return
            self._engine.batcher.finish(self._result)
            self.done.set_result(self._result)
        except BaseException as error:
            with self._lock:
                if not self.done.done():
                    self.done.set_exception(error)


class ThreadExecutor:
    """An executor whose threads share the chunks of each batch. They last for one pass."""

    def __init__(self, engine: Engine, workers: int, task_size: int) -> None:
        self._engine, self._workers = engine, workers
        chunks = math.ceil(task_size / max(engine.chunk_sizes))
        self.depth = 1 + math.ceil(4 * workers / chunks)  # keeps four chunks queued for each worker
        if task_size * engine.batcher.image_bytes > _LARGE_BATCH_BYTES:
            # Two more are alive, and a DataLoader holds only two batches for each worker.
            self.depth = min(self.depth, max(workers - 1, 1))
        ahead = min(_READ_AHEAD_SAMPLES, _READ_AHEAD_BYTES / max(engine.sample_bytes))
        # Rows that expand take long, so two tasks of them hide any disk.
        self.read_ahead = math.ceil(ahead / task_size) if engine.is_one_to_one else 2

    def close(self) -> None:
        """No thread waits for the next pass."""

    def run(self, tasks: Iterable[BatchTask]) -> Generator[TaskResult, None, None]:
        sample_index = self._engine.sample_index
        pool = ThreadPool(self._workers, self._engine.pipeline.runs_users_code(sample_index.start))
        requested: deque[_PendingBatch] = deque()
        started: deque[_PendingBatch] = deque()
        read_pools = [it.read_pool for it in sample_index.members]
        try:
            with contextlib.ExitStack() as stack:
                for read_pool in read_pools:
                    stack.enter_context(read_pool.in_use())
                for task in tasks:
                    requested.append(_PendingBatch(self._engine, pool, task))
                    if len(requested) > self.read_ahead:
                        started.append(requested.popleft().start())
                    if len(started) > self.depth:
                        yield pool.result(started.popleft().done)
                while requested or started:
                    if requested:
                        started.append(requested.popleft().start())
                    if len(started) > self.depth or not requested:
                        yield pool.result(started.popleft().done)
        finally:
            pool.cancel()
            for read_pool in read_pools:
                read_pool.stop()  # which workers may be waiting for
            pool.close()
            for read_pool in read_pools:
                read_pool.stop()  # and any that a last request has started
