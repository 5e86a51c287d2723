"""torch's DataLoader as an executor that a trial can time."""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from torch.utils.data import DataLoader, Subset, get_worker_info

from ppa.engine.batcher import TaskResult
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.workers import watchdog, worker_main
from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.open_files import InheritedFiles
from ppa.errors import InputError
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.stream_source import StreamSource
from ppa.pytorch.dataset import ItemLoader
from ppa.sources.listing import SourceListing

PREFETCH = 2
"""DataLoader's default, in batches for each worker."""
_STAGES_IN_A_TIMEOUT = 3
"""A batch may take this many of a stage's time limits. A slow trial's batches hold two samples."""


class _RowDataset:
    """A map-style dataset that loads a trial's samples as `ppa.Dataset` would."""

    def __init__(self, items: ItemLoader) -> None:
        self._items = items

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return self._items.make(0, np.array(rows))


class _OriginalSubset(Subset[Any]):
    """The profiled samples of the user's dataset, with its DataLoader's `worker_init_fn`."""

    def __init__(self, origin: TorchOrigin, indices: list[int]) -> None:
        super().__init__(origin.dataset, indices)
        self.worker_init = origin.worker_init


def _start_worker(open_files: InheritedFiles | None, number: int) -> None:
    """The trial's `worker_init_fn`. It does for torch's workers what ppa does for its own."""
    info: Any = get_worker_info()
    worker_main.worker_id = worker_main.WorkerId(number, info.num_workers)
    if open_files:
        open_files.unshare()
    if isinstance(info.dataset, _OriginalSubset) and info.dataset.worker_init:
        info.dataset.worker_init()


class _Cloudpickled:
    """A wrapper that unpickles as its value, even if that is of a class of the user's script."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._value),)


def _failure(error: Exception) -> InputError:
    reason = (str(error).strip() or repr(error)).splitlines()[-1]
    return InputError(
        f"torch's DataLoader fails on this dataset: {reason}\nIf it needs a collate function, give "
        "from_torch your DataLoader."
    )


class TorchExecutor:
    """An executor that runs a trial's tasks in torch's DataLoader."""

    read_ahead = 0

    def __init__(
        self, pipeline: Pipeline, index: SampleIndex, workers: int, original: SourceListing | None
    ) -> None:
        """It loads any `original` samples as the user does, else `index` as `ppa.Dataset` does."""
        origin = pipeline.origin
        self._collate, self._workers, self._spawns = origin and origin.own_collate, workers, False
        self._prefetcher = origin.prefetcher if origin and original else None
        is_stream = original is not None and isinstance(pipeline.source, StreamSource)
        self._stream = origin if is_stream else None
        if is_stream:
            self._dataset: Any = None
        elif origin and original:
            assert original.taken is not None
            self._dataset = _OriginalSubset(origin, original.taken.tolist())
            self._workers = 0 if origin.start_method == INLINE else workers
            self._spawns = origin.start_method == "spawn"
        else:
            self._dataset = _RowDataset(ItemLoader(pipeline, index, seed=0, skip_bad=False))
        self.depth = PREFETCH * max(self._workers, 1)

    def _options(self) -> dict[str, Any]:
        options = {"dataset": self._dataset, "collate_fn": self._collate}
        if not self._workers:
            return options
        if self._spawns:
            options = {name: _Cloudpickled(it) for name, it in options.items() if it is not None}
            options["multiprocessing_context"] = "spawn"
        open_files = None if self._spawns else InheritedFiles()
        options["worker_init_fn"] = functools.partial(_start_worker, open_files)
        timeout_s = _STAGES_IN_A_TIMEOUT * (watchdog.current_limit_s() or 0)
        return options | {"num_workers": self._workers, "timeout": timeout_s}

    def run(self, tasks: Iterable[BatchTask]) -> Generator[TaskResult, None, None]:
        return self._run_stream(self._stream, tasks) if self._stream else self._run_rows(tasks)

    def _run_stream(
        self, origin: TorchOrigin, tasks: Iterable[BatchTask]
    ) -> Generator[TaskResult, None, None]:
        """The user's stream decides which samples come, and the tasks only how many."""
        from ppa.pytorch.from_torch.streams.original import batch_sizes  # which loads torchvision

        options = {k: it for k, it in self._options().items() if k not in ("dataset", "collate_fn")}
        task = next(iter(tasks))
        with contextlib.closing(batch_sizes(origin, len(task.rows), options)) as sizes:
            try:
                for size in sizes:
                    yield TaskResult(task, delivered=size)
            except Exception as error:
                raise _failure(error) from error

    def _run_rows(self, tasks: Iterable[BatchTask]) -> Generator[TaskResult, None, None]:
        begun: deque[BatchTask] = deque()

        def indices() -> Iterator[list[int]]:
            for task in tasks:
                begun.append(task)
                yield task.rows.tolist()

        batches: Any = iter(DataLoader(batch_sampler=indices(), **self._options()))
        try:
            for _ in self._prefetcher.as_timed(batches) if self._prefetcher else batches:
                task = begun.popleft()
                yield TaskResult(task, delivered=len(task.rows))
        except Exception as error:
            raise _failure(error) from error
        finally:
            getattr(batches, "_shutdown_workers", lambda: None)()

    def close(self) -> None:
        """Do nothing, since the workers end with each `run`."""
