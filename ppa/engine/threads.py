"""The executor that makes batches on worker threads.

All workers take chunks from one queue, in order. So they work on the oldest batch together,
which keeps the first batch quick and few batches in memory however many workers there are.
"""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Protocol

from ppa.engine.assembly import Assembler, Batch, Chunk
from ppa.engine.order import Job
from ppa.engine.thread_pool import ThreadPool

_READ_AHEAD_SAMPLES, _READ_AHEAD_BYTES = 128, 256 * 2**20


class Executor(Protocol):
    depth: int
    """Batches being made, or waiting to be taken."""
    read_ahead: int
    """Batches beyond those, whose bytes have been requested."""

    def run(self, jobs: Iterable[Job]) -> Generator[Batch, None, None]:
        """A batch for each job, in order. Closing the generator stops the workers."""

    def close(self) -> None:
        """End any workers that wait for the next epoch."""


class _Pending:
    """A batch on its way. The worker that fills its last chunk finishes it."""

    def __init__(self, assembler: Assembler, pool: ThreadPool, job: Job) -> None:
        self._assembler, self._pool, self._batch = assembler, pool, Batch(job)
        self._requests = pool.submit(assembler.request, self._batch)
        self._lock = threading.Lock()
        self._left = 0
        self.done: Future[Batch] = Future()

    def start(self) -> "_Pending":
        self._assembler.allocate(self._batch)
        chunks = self._assembler.chunks(self._batch.job)
        self._left = len(chunks)
        for chunk in chunks:
            self._pool.submit(self._fill, chunk)
        return self

    def _fill(self, chunk: Chunk) -> None:
        try:
            # The request was queued before this chunk, so it is done or running: no deadlock.
            spent = self._assembler.fill(self._batch, chunk, *self._requests.result()[chunk.part])
            with self._lock:
                self._batch.spent.update(spent)
                self._left -= 1
                if self._left:
                    return
            self._assembler.finish(self._batch)
            self.done.set_result(self._batch)
        except BaseException as error:
            with self._lock:
                if not self.done.done():
                    self.done.set_exception(error)


class ThreadExecutor:
    def __init__(self, assembler: Assembler, workers: int, batch_size: int) -> None:
        self._assembler, self._workers = assembler, workers
        chunks = math.ceil(batch_size / max(assembler.chunk_sizes))
        self.depth = 1 + math.ceil(4 * workers / chunks)  # keeps four chunks queued for each worker
        ahead = min(_READ_AHEAD_SAMPLES, _READ_AHEAD_BYTES / max(assembler.sample_bytes))
        # Rows that expand take long, so two jobs of them hide any disk.
        self.read_ahead = math.ceil(ahead / batch_size) if assembler.counted else 2

    def close(self) -> None:
        """Threads last for one pass."""

    def run(self, jobs: Iterable[Job]) -> Generator[Batch, None, None]:
        supply = self._assembler.supply
        pool = ThreadPool(self._workers, self._assembler.pipeline.runs_users_code(supply.start))
        requested: deque[_Pending] = deque()
        started: deque[_Pending] = deque()
        readers = supply.readers
        try:
            with readers.in_use():
                for job in jobs:
                    requested.append(_Pending(self._assembler, pool, job))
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
            readers.stop()  # which workers may be waiting for
            pool.close()
            readers.stop()  # and any that a last request has started
