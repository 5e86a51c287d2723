"""The executor that makes batches in worker processes, each a whole batch at a time."""

import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace

from ppa.engine.assembly import Assembler, Batch
from ppa.engine.buffers import BufferPool
from ppa.engine.inline import INLINE, InlineWorkers
from ppa.engine.order import Job
from ppa.engine.serve import Server, WithFiles
from ppa.engine.shared import Borrower, Lender
from ppa.engine.workers import Workers, start_workers
from ppa.shards.values import Bytes

WORKER_TIME = "worker"
"""In `Batch.spent`: all the CPU time that its worker has used since the batch before."""


def _server(parents: Assembler) -> Server:
    lender, clock = Lender(), time.process_time_ns()
    assembler = replace(parents, seeds=True, lend=lender.lend)
    if not (assembler.collates and assembler.counted):  # single samples are sent as copies
        assembler.lend = BufferPool().lend

    def begin(task: tuple[Job, list[int]]) -> Callable[[], WithFiles]:
        batch = Batch(task[0])
        lender.free += task[1]
        requests = assembler.request(batch)

        def finish() -> WithFiles:
            nonlocal clock
            descriptors = lender.export(assembler.complete(batch, requests).fields)
            started, clock = clock, time.process_time_ns()
            batch.spent[WORKER_TIME] = clock - started
            return WithFiles(batch, descriptors)

        return finish

    return begin


def _inline_server(parents: Assembler) -> Server:
    """For the caller's own process, where a batch needs no shared memory."""
    assembler = replace(parents, seeds=True)
    return lambda task: functools.partial(assembler.make, task[0])


class ProcessExecutor:
    """The workers of a finished pass wait for the next. Any other end stops them."""

    read_ahead = 0

    def __init__(
        self, assembler: Assembler, workers: int, start_method: str | None = None,
        on_map: Callable[[Bytes], None] | None = None,
    ) -> None:  # fmt: skip
        method = start_method or assembler.pipeline.start_method
        make = functools.partial(_inline_server if method == INLINE else _server, assembler)
        self._start = functools.partial(start_workers, workers, make, method)
        self._count, self._on_map, self.depth = workers, on_map, 2 * workers
        self._idle: list[tuple[Workers | InlineWorkers, list[Borrower]]] = []

    def run(self, jobs: Iterable[Job]) -> Generator[Batch, None, None]:
        if not self._idle:
            self._idle.append((self._start(), [Borrower(self._on_map) for _ in range(self._count)]))
        workers, borrowers = self._idle.pop()
        tasks = ((job, it.returned()) for job, it in zip(jobs, itertools.cycle(borrowers)))
        try:
            for reply, borrower in zip(workers.map(tasks, self.depth), itertools.cycle(borrowers)):
                batch, descriptors = reply if isinstance(reply, WithFiles) else (reply, [])
                borrower.receive(batch.fields, descriptors)
                yield batch
        except BaseException:
            workers.close()
            raise
        self.close()
        self._idle.append((workers, borrowers))

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()
