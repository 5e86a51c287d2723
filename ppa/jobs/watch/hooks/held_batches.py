"""Holding a DataLoader's finished batches in memory, and its new tasks back from its workers."""

from __future__ import annotations

import functools
import mmap
import queue
import weakref
from collections import deque
from typing import Any

from .loaders import batch_buffers

_RECEIVE_S = 1.0


class HeldBatches:
    """Stands in for `get` and `put` of a DataLoader's queues, while its prefetched batches last.

    The workers get their tasks when the DataLoader would wait for one, ends, or begins a pass. So
    it can't hang, whatever the job does. Nothing here keeps the iterator alive, since a loop that
    is left stops its workers by letting go of that.
    """

    def __init__(self, batches: Any) -> None:
        self.is_holding = True
        self._tasks: list[tuple[Any, Any]] = []
        self._ready: deque[Any] = deque()
        self._buffers: list[Any] = []
        self._queues, self._results = list(batches._index_queues), weakref.ref(batches._data_queue)
        batches._data_queue.get = self._get
        for tasks in self._queues:
            tasks.put = functools.partial(self._put, tasks)

    def receive(self, torch: Any, batches: Any) -> None:
        """Take in the finished batches, map their pages, and keep their memory until the end.

        All that is the loader's cost, and can take as long as a small model's whole step.
        """
        results = batches._data_queue
        for _ in range(results.qsize()):
            try:
                self._ready.append(type(results).get(results, timeout=_RECEIVE_S))
            except queue.Empty:
                break
            except Exception as error:  # the job gets it in its turn
                self._ready.append(error)
                break
        for result in (*batches._task_info.values(), *self._ready):
            self.keep(torch, result)

    def keep(self, torch: Any, batch: Any) -> None:
        for buffer in batch_buffers(torch, batch):
            self._buffers.append(buffer)
            if isinstance(buffer, torch.UntypedStorage) and buffer.is_shared():
                view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer)
                view[:: mmap.PAGESIZE].sum()

    def _put(self, tasks: Any, message: Any) -> None:
        self._tasks.append((tasks, message))
        if type(message) is not tuple:
            self.release()

    def _get(self, *args: Any, **kwargs: Any) -> Any:
        if self._ready:
            if isinstance(result := self._ready.popleft(), Exception):
                raise result
            return result
        self.release()
        results: Any = self._results()
        del results.get
        return results.get(*args, **kwargs)

    def release(self) -> None:
        """Let the workers go on. The batches that are left still come first."""
        if self.is_holding:
            self.is_holding = False
            self._buffers.clear()
            for tasks in self._queues:
                del tasks.put
            for tasks, message in self._tasks:
                tasks.put(message)
            self._tasks, self._queues = [], []
