"""A sampling profiler for the code that makes a DataLoader's batches, in whichever process.

It is a thread, since signals and timers are the job's. It goes by the clock, so reads and sleeps
count, but only within `fetch`, so a worker's wait for a task does not.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .buffer_reuse import BufferReuseCheck
from .jsonl_writer import append_text
from .stack_names import StackName, frames_below, name_stack

_MEAN_GAP_S, _ROUND_S = 0.02, 1.0
_FULL_RATE_S = 30
"""In a job that is n times as old, one round in n is sampled."""
_SWITCH_S = 2e-5
"""How long the sampler waits for the GIL. At Python's 5 ms, pure Python would run on unseen, and
its time would go to the next call that lets go of the GIL."""


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Hold off the garbage collector, which before Python 3.12 runs within any allocation.

    Its finalisers could let the sampled thread move on while a frame of its is half read.
    """
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


class StackSampler:
    """Samples a process's stacks while it fetches batches, and logs the seconds of each name."""

    def __init__(self, torch: Any, settings: dict[str, Any], safely: Callable[..., Any]) -> None:
        self._torch, self._settings, self._safely = torch, settings, safely
        self._fetches: dict[int, tuple[FrameType, int, dict[FrameType, Any]]] = {}
        """By thread, the frame of the fetch under way, its dataset's id, and its calls' owners."""
        self._counts: dict[tuple[int, StackName], list[float]] = {}
        """When each name was first seen in this round, its samples and its seconds."""
        self._rank_pid, self._is_sampling, self._is_closed = 0, False, False
        self._reuse: BufferReuseCheck | None = None

    def fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """Call a fetcher's own `fetch`, and have its stacks sampled meanwhile."""
        if (thread := _thread.get_ident()) in self._fetches:  # a dataset with a loader in it
            return original(fetcher, indices)
        if not self._rank_pid:
            self._safely(self._start)
        usual_s = sys.getswitchinterval()
        hurries = self._is_sampling and usual_s > 2 * _SWITCH_S
        try:
            self._fetches[thread] = sys._getframe(), id(fetcher.dataset), {}
            if hurries:
                sys.setswitchinterval(_SWITCH_S)
            batch = original(fetcher, indices)
        finally:
            self._fetches.pop(thread, None)
            if hurries and sys.getswitchinterval() < 2 * _SWITCH_S:
                sys.setswitchinterval(usual_s + 1e-7)  # it is rounded down to microseconds
        if self._reuse:
            self._safely(self._reuse.add, batch)
        return batch

    def _start(self) -> None:
        self._rank_pid = os.getpid()
        if self._torch.utils.data.get_worker_info():
            import multiprocessing.util

            self._rank_pid = getattr(multiprocessing.parent_process(), "pid", 0) or os.getppid()
            self._reuse = BufferReuseCheck(self._torch, self._settings["folder"], self._rank_pid)
            multiprocessing.util.Finalize(None, self._safely, (self.close,), exitpriority=0)
        self._is_sampling = True
        _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._safely(self._sample_rounds)
        self._is_sampling = False

    def _sample_rounds(self) -> None:
        draws = random.Random()  # its own, which leaves the job's as they are
        while not self._is_closed:
            before = time.monotonic()
            rarity = max((before - self._settings["origin"]) / _FULL_RATE_S, 1)
            self._is_sampling, end = draws.random() * rarity < 1, before + _ROUND_S
            if not self._is_sampling:
                time.sleep(_ROUND_S)
            while self._is_sampling and before < end and not self._is_closed:
                time.sleep(_MEAN_GAP_S * draws.uniform(0.5, 1.5))
                now = time.monotonic()
                # A call that keeps the GIL delays the sample, which then stands for all that time.
                self._sample(now, (now - before) * rarity)
                before = now
            self._write()

    def _sample(self, now: float, seconds: float) -> None:
        for thread, (top, dataset, owners) in list(self._fetches.items()):
            with _without_collection():
                frames = frames_below(sys._current_frames().get(thread), top, owners)
            if frames:
                count = self._counts.setdefault((dataset, name_stack(frames)), [now, 0, 0.0])
                count[1] += 1
                count[2] += seconds

    def _write(self) -> None:
        counts, self._counts, lines = self._counts, {}, ""
        for (_, name), (first, samples, seconds) in list(counts.items()):
            row = {"pid": self._rank_pid, "at_s": round(first - self._settings["origin"], 6)}
            row |= {**name._asdict(), "stacks": samples, "seconds": round(seconds, 5)}
            lines += f"{json.dumps(row)}\n"
        if lines:  # one file for all of a rank's workers, which may be new in every epoch
            log = f"_loader_stacks.{self._rank_pid}.000000.jsonl"
            append_text(os.path.join(self._settings["folder"], log), lines)

    def close(self) -> None:
        self._is_closed = True
        self._write()
