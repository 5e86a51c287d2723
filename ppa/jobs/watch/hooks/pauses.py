"""Pausing a job that waits for data, to time some steps while its loader's workers rest.

Nothing is fetched ahead. The job sleeps until the workers have made the batches that the DataLoader
has asked for anyway, as they would behind a slow step. While it trains on those, the DataLoader
draws from its sampler as ever, and only its messages to the workers are held back.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from . import buffer_reuse
from .headroom import has_room
from .held_batches import HeldBatches
from .tracer import TracedStep

TIMED, UNTIMED = "timed", "untimed"
_LEAST_WAIT_SHARE, _ENOUGH_STEPS, _POLL_S = 0.05, 12, 0.005
_TOO_LONG = "the workers would need too long a pause to get ahead"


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
        self._held: HeldBatches | None = None
        self._is_rested = False

    def count_step(self, wall_s: float, waited_s: float) -> None:
        """Take note of an ordinary training step. A rank may wait for another's batch."""
        self._steps += 1
        self._wall_s += wall_s
        self._waited_s += waited_s

    def after_batch(self, batches: Any, batch: Any, step: TracedStep, before: TracedStep) -> bool:
        """Perhaps pause, with `batch` in hand for `step`. Returns whether it did."""
        if not (limit_s := self._safely(self._plan, batches, batch, step, before)):
            return False
        deadline = time.monotonic() + limit_s
        # Outside `safely`: what a signal's handler raises here is the job's.
        while _is_loading(batches) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._safely(self._hold, batches, batch)
        return True

    def _hold(self, batches: Any, batch: Any) -> None:
        self._is_rested = not _is_loading(batches)
        self._held, self.obstacle = HeldBatches(batches), None if self._is_rested else _TOO_LONG
        self._held.keep(self._torch, batch)
        self._held.receive(self._torch, batches)

    def _plan(self, batches: Any, batch: Any, step: TracedStep, before: TracedStep) -> float:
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
                return self._begin(batches, batch, step)
            self._due = 2 * self._batches
        return 0

    def _begin(self, batches: Any, batch: Any, step: TracedStep) -> float:
        workers = batches._num_workers
        depth = batches._prefetch_factor * workers
        # By then a worker that reuses its buffers has been seen to.
        is_early = self._batches < depth + 2 * workers or batches._num_yielded <= workers
        if is_early or batches._send_idx - batches._rcvd_idx < depth:
            self.obstacle = "the job or its epochs were too short for a pause"
            return 0
        if "get" in vars(batches._data_queue):  # it has batches left from an earlier pause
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
        limit_s = self._limit_s(batches, batch, depth + workers, has_peers) if waits else 0
        if limit_s or has_peers:  # which may pause, though this rank does not
            step.pause, self._source, self._steps_left = UNTIMED, id(batches), depth + workers
        return limit_s

    def _limit_s(self, batches: Any, batch: Any, count: int, has_peers: bool) -> float:
        """How long to wait for `count` batches, or 0 if that is not safe."""
        expected_s, most_s = count * self._wall_s / self._steps, self._settings["pause_s"]
        ranks = self._torch.distributed.get_world_size() if has_peers else 1
        if (local := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
            ranks = int(local)
        if has_peers:
            most_s = min(most_s, _shortest_timeout_s(self._torch.distributed) / 4)
        if not buffer_reuse.are_batches_fresh(self._settings["folder"], batches._workers):
            self.obstacle = "the workers may reuse their batches' memory"
        elif not has_room(self._torch, batch, count, ranks):
            self.obstacle = "there is too little memory, /dev/shm or `ulimit -n` to hold batches"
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
