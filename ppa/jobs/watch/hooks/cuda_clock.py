"""A step's times on the GPU, from CUDA events that are read only once they have passed."""

from __future__ import annotations

import time
from typing import Any

from .tracer import TracedStep


class CudaClock:
    """Times a step's phases on the GPU with CUDA events, without ever synchronising."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._device: int | None = None
        self._last: tuple[Any, float] | None = None
        self._compute_stream: Any = None
        """The stream on which the latest phase began."""
        self._comm_streams: set[Any] = set()
        """Other streams on which collectives have been issued, as FSDP's all-gathers are."""

    def _in_use(self) -> list[int]:
        """The devices on which this process holds tensors."""
        count = self._cuda.device_count() if self._cuda.is_initialized() else 0
        return [n for n in range(count) if self._cuda.memory_reserved(n)]

    def event(self) -> Any:
        """Record a CUDA event on the current stream, if the job uses a GPU."""
        cuda = self._cuda
        if cuda.is_current_stream_capturing():
            return None
        # Asking for a stream would make a context on a device that the job may never use, and a
        # job that says `.to("cuda:1")` leaves the current device at 0.
        if self._device is None:
            if not (used := self._in_use()):
                return None
            self._device = current if (current := cuda.current_device()) in used else used[0]
        event = cuda.Event(enable_timing=True)
        self._compute_stream = cuda.current_stream(self._device)
        event.record(self._compute_stream)
        return event

    def note_collective(self) -> bool:
        """Take note of a collective's stream, and return whether it overlaps the computation."""
        if self._compute_stream is None:
            return False
        stream = self._cuda.current_stream(self._device)
        overlaps = stream not in (self._compute_stream, self._cuda.default_stream(self._device))
        if overlaps:
            self._comm_streams.add(stream)
        return overlaps

    def note_event(self, stream: Any, event: Any) -> None:
        """Mark an event that the job has recorded, if it comes after an overlapped collective."""
        if isinstance(event, self._cuda.Event):
            event._ppa_follows_comm = stream in self._comm_streams

    def waits_for_comm(self, stream: Any, event: Any) -> bool:
        """Whether `stream.wait_event(event)` holds the computation until a collective is over."""
        if not getattr(event, "_ppa_follows_comm", False):
            return False
        return bool(stream == self._compute_stream == self._cuda.current_stream(self._device))

    def has_passed(self, step: TracedStep) -> bool:
        """Whether the GPU has reached all of a step's events."""
        if step.marks[-1][2] is None:
            return True
        if self._cuda.is_current_stream_capturing():
            return False  # a query would spoil the capture
        return all(event is None or event.query() for _, _, event in reversed(step.marks))

    def times(self, step: TracedStep) -> list[float]:
        """When the GPU reached each mark, by the host's clock.

        It never does so before the host, nor later than now, which keeps the two clocks together.
        So a wait for data counts only for as long as the GPU had run out of work.
        """
        if step.marks[-1][2] is None:
            return [mark[1] for mark in step.marks]
        times, now = list[float](), time.monotonic()
        for _, moment, event in step.marks:
            if event is not None:
                before, then = self._last or (event, moment)
                moment = min(max(moment, then + before.elapsed_time(event) / 1000), now)
                self._last = event, moment
            times.append(max(moment, times[-1]) if times else moment)
        return times

    def gpus(self) -> list[str]:
        used = map(self._cuda.get_device_properties, self._in_use())
        return [str(getattr(it, "uuid", "")) for it in used]
