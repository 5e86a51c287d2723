"""Pausing a job that waits for data, to time some steps while its loader's workers rest.

Nothing is fetched ahead. The job sleeps until the workers have made the batches that the DataLoader
has asked for anyway, as they would behind a slow step. While it trains on those, the DataLoader
draws from its sampler as ever, and only its messages to the workers are held back.
"""

from __future__ import annotations

import functools
import mmap
import time
from collections.abc import Callable
from typing import Any

from . import buffer_reuse
from .loaders import batch_buffers
from .tracer import TracedStep

TIMED, UNTIMED = "timed", "untimed"
_LEAST_WAIT_SHARE, _ENOUGH_STEPS, _POLL_S = 0.05, 12, 0.005
_TOO_LONG = "the workers would need too long a pause to get ahead"


class HeldTasks:
    """Keeps a DataLoader's new tasks from its workers, until it needs them.

    That is when it would wait for a result, ends or begins a pass. So it can't hang, whatever the
    job does. This refers only to the queues, or a loop that is left would not stop its workers.
    """

    def __init__(self, batches: Any) -> None:
        self.is_holding = True
        self.buffers: list[Any] = []
        """Memory to free when the hold ends."""
        self._tasks: list[tuple[Any, Any]] = []
        self._queues, self._results = list(batches._index_queues), batches._data_queue
        self._results.get = self._get
        for queue in self._queues:
            queue.put = functools.partial(self._put, queue)

    def _put(self, queue: Any, message: Any) -> None:
        self._tasks.append((queue, message))
        if type(message) is not tuple:
            self.release()

    def _get(self, *args: Any, **kwargs: Any) -> Any:
        if not self._results.qsize():
            self.release()
        return type(self._results).get(self._results, *args, **kwargs)

    def release(self) -> None:
        self.is_holding = False
        self.buffers.clear()
        vars(self._results).pop("get", None)
        for queue in self._queues:
            vars(queue).pop("put", None)
        while self._tasks:
            queue, message = self._tasks.pop(0)
            queue.put(message)


def _obstacle(batches: Any) -> str | None:
    """Why this iterator can never be paused."""
    if getattr(batches, "_num_workers", None) == 0:
        return "with no workers, loading ahead would change the job's random numbers"
    if not hasattr(batches, "_index_queues"):
        return "only a torch DataLoader's workers can be rested"
    if not getattr(batches, "_in_order", True):
        return "a pause would change the order of batches with in_order=False"
    if batches._timeout:
        return "a pause might set off the DataLoader's timeout"
    try:
        _is_loading(batches)
    except NotImplementedError:  # macOS
        return "this system does not tell how many batches are ready"
    return None


class PauseSchedule:
    """Decides when one process pauses, and marks the steps that a pause affects.

    Pauses come at numbers of batches, so ranks pause together without a message.
    """

    def __init__(self, torch: Any, settings: dict[str, Any], safely: Callable[..., Any]) -> None:
        self._torch, self._settings, self._safely = torch, settings, safely
        self.obstacle: str | None = None
        """Why the latest chance to pause was not taken."""
        self._steps, self._wall_s, self._waited_s = 0, 0.0, 0.0
        self._batches = self._due = self._rested_steps = 0
        self._source = self._steps_left = 0
        """The iterator of the latest pause, and how many more of its steps that affects."""
        self._held: HeldTasks | None = None
        self._is_rested = False

    def count_step(self, wall_s: float, waited_s: float) -> None:
        """Take note of an ordinary training step. A rank may wait for another's batch."""
        self._steps += 1
        self._wall_s += wall_s
        self._waited_s += waited_s

    def take_over(self, batch: Any) -> None:
        """Keep the cost of a batch's shared memory out of the timed steps, for it is the loader's.

        Mapping its pages and freeing them can take as long as a small model's whole step.
        """
        if self._held and self._held.is_holding:
            torch = self._torch
            for buffer in batch_buffers(torch, batch):
                self._held.buffers.append(buffer)
                if isinstance(buffer, torch.UntypedStorage) and buffer.is_shared():
                    view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer)
                    view[:: mmap.PAGESIZE].sum()

    def after_batch(self, batches: Any, step: TracedStep, before: TracedStep) -> bool:
        """Perhaps pause, with a batch in hand for `step`. Returns whether it did."""
        if not (limit_s := self._safely(self._plan, batches, step, before)):
            return False
        deadline = time.monotonic() + limit_s
        # Outside `safely`: what a signal's handler raises here is the job's.
        while _is_loading(batches) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._safely(self._hold, batches)
        return True

    def _hold(self, batches: Any) -> None:
        self._is_rested = not _is_loading(batches)
        self._held, self.obstacle = HeldTasks(batches), None if self._is_rested else _TOO_LONG

    def _plan(self, batches: Any, step: TracedStep, before: TracedStep) -> float:
        """Mark the step, and return for how long to pause before it at most."""
        trains = before is not step and before.trained and before.sources[-1:] == [id(batches)]
        self._batches += trains
        if self._steps_left and step.new_pass:
            self.close()
        if self._steps_left and id(batches) == self._source:
            self._steps_left -= 1
            is_timed = self._is_rested and self._held is not None and self._held.is_holding
            step.pause = TIMED if is_timed else UNTIMED
            return 0
        if before.trained and len(before.sources) > 1:
            self.obstacle = "a step takes several batches"
        elif trains and self._batches >= self._due:
            off = None if self._settings["pause_s"] else "pauses are turned off"
            self.obstacle = off or _obstacle(batches)
            if not self.obstacle:
                return self._begin(batches, step)
            self._due = 2 * self._batches
        return 0

    def _begin(self, batches: Any, step: TracedStep) -> float:
        workers = batches._num_workers
        depth = batches._prefetch_factor * workers
        # By then a worker that reuses its buffers has been seen to.
        is_early = self._batches < depth + 2 * workers or batches._num_yielded <= workers
        if is_early or batches._send_idx - batches._rcvd_idx < depth:
            self.obstacle = "the job or its epochs were too short for a pause"
            return 0
        group = self._torch.distributed
        has_peers = group.is_available() and group.is_initialized()
        waits = self._waited_s > _LEAST_WAIT_SHARE * self._wall_s
        self.obstacle = None if waits else "the job waits too little to be worth a pause"
        if not (waits or has_peers):
            return 0
        self.close()
        self._rested_steps += depth
        self._due = 2 * self._batches + depth + workers
        if self._rested_steps > _ENOUGH_STEPS:  # from here on, pauses cost under 1%
            self._due = max(2 * self._due, 100 * self._rested_steps)
        limit_s = self._limit_s(batches, depth + workers, has_peers) if waits else 0
        if limit_s or has_peers:  # which may pause, though this rank does not
            step.pause, self._source, self._steps_left = UNTIMED, id(batches), depth + workers
        return limit_s

    def _limit_s(self, batches: Any, count: int, has_peers: bool) -> float:
        """How long to wait for `count` batches, or 0 if that is not safe."""
        expected_s, most_s = count * self._wall_s / self._steps, self._settings["pause_s"]
        if has_peers:
            most_s = min(most_s, _shortest_timeout_s(self._torch.distributed) / 4)
        if not buffer_reuse.are_batches_fresh(self._settings["folder"], batches._workers):
            self.obstacle = "the workers may reuse their batches' memory"
        elif expected_s > most_s:
            self.obstacle = _TOO_LONG
        # A worker whose stream has ended never answers its last tasks.
        return 0 if self.obstacle else float(min(most_s, 1 + 2 * expected_s))

    def close(self) -> None:
        held, self._held, self._steps_left = self._held, None, 0
        if held:
            held.release()


def _is_loading(batches: Any) -> bool:
    return bool(batches._data_queue.qsize() < batches._tasks_outstanding)


def _shortest_timeout_s(distributed: Any) -> float:
    """The least timeout of any process group's collectives, or 0 if torch does not tell."""
    try:
        groups = list(distributed.distributed_c10d._world.pg_map)
        backends = [it._get_backend(device) for it in groups for device in it._device_types]
        return float(min(it.options._timeout for it in backends).total_seconds())
    except (AttributeError, RuntimeError, ValueError):
        return 0
