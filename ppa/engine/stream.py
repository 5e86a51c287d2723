"""An engine together with its executor: tasks go in, and finished batches come out."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from ppa.engine.batcher import Batches
from ppa.engine.engine import Engine
from ppa.engine.executors.processes import ProcessExecutor
from ppa.engine.executors.shared_buffers import OnMap
from ppa.engine.executors.threads import Executor, ThreadExecutor
from ppa.engine.sampler import BatchTask


@dataclass(frozen=True)
class StreamOptions:
    """The size of a stream's batches, and the workers that make them."""

    executor: str
    workers: int
    batch_size: int
    start_method: str | None = None


class BatchStream:
    """Runs an engine on worker threads or processes, and gives its batches in order."""

    def __init__(self, engine: Engine, options: StreamOptions, on_map: OnMap | None = None) -> None:
        self.engine, self.options = engine, options
        self.task_size = engine.batcher.task_size(options.batch_size, max(engine.sample_bytes))
        self.executor: Executor
        if options.executor == "threads":
            self.executor = ThreadExecutor(engine, options.workers, self.task_size)
        else:
            self.executor = ProcessExecutor(engine, options.workers, options.start_method, on_map)

    def run(self, tasks: Iterable[BatchTask], skip: int = 0, drop_last: bool = False) -> Batches:
        """`skip` leaves out the first row's first samples, to resume within an expansion."""
        batcher, size = self.engine.batcher, self.options.batch_size
        with contextlib.closing(self.executor.run(tasks)) as results:
            yield from batcher.batches(results, size, skip, drop_last)
