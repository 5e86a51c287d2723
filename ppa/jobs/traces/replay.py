"""Replaying steps along the critical path through host threads and device streams.

Its input has durations and dependencies, and no timestamps, so it can come from a trace or from a
model of one. Each piece of work is replayed after all that it depends on.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

MAX_IN_FLIGHT = 4096


@dataclass(frozen=True)
class DeviceDelays:
    """A device's fixed delays before it starts a kernel."""

    launch_us: float = 0.0
    """From the start of a launch call to that of its kernel, on an idle device."""
    gap_us: float = 0.0
    """Between two kernels that were both queued."""
    is_gpu: bool = True


@dataclass(frozen=True)
class ReplayScenario:
    """The what-if changes to apply in a replay. The defaults change nothing."""

    batch_us: float | None = None
    """The time that a prefetching loader takes for a step's data. None keeps the recorded waits."""
    kernel_speedup: float = 1.0
    comm_speedup: float = 1.0
    fused: frozenset[str] = frozenset()
    """A run of these has its first one's overheads, and the work of its longest piece."""


class CriticalPathReplay:
    """A simulator of host threads and device streams, which gives a training step's time."""

    def __init__(self, device: DeviceDelays, scenario: ReplayScenario) -> None:
        self._device, self._scenario = device, scenario
        self._clocks = defaultdict[str, float](float)
        self._ends = defaultdict[str, deque[float]](lambda: deque(maxlen=MAX_IN_FLIGHT))
        self._longest: dict[str, float] = {}
        """The longest piece so far, for each thread that is in a fused run."""
        self._absorbed = set[str]()
        self._boundaries: list[float] = []

    @property
    def step_us(self) -> float | None:
        """The mean step. A loader that prefetches sets the pace only if it is the slower."""
        if len(marks := self._boundaries) < 2:
            return None
        return max((marks[-1] - marks[0]) / (len(marks) - 1), self._scenario.batch_us or 0)

    def _work_us(self, thread: str, us: float) -> float:
        us /= self._scenario.kernel_speedup
        if (longest := self._longest.get(thread)) is None:
            return us
        self._longest[thread] = max(longest, us)
        return max(us - longest, 0)

    def host_work(self, thread: str, us: float, kind: str) -> None:
        """Keep a thread busy with an overhead, `cpu`, `copy`, `sync` or `data`."""
        if kind == "cpu" and not self._device.is_gpu:
            self._clocks[thread] += self._work_us(thread, us)
        elif kind == "data":
            self._clocks[thread] += us if self._scenario.batch_us is None else 0
        elif thread not in self._absorbed:
            self._clocks[thread] += us

    def begin_operator(self, thread: str, operator: str) -> None:
        """Count the thread's work as this operator's, until the next one begins."""
        if operator not in self._scenario.fused:
            self._longest.pop(thread, None)
            self._absorbed.discard(thread)
        elif thread in self._longest:
            self._absorbed.add(thread)
        else:
            self._longest[thread] = 0

    def launch(self, thread: str, stream: str, us: float, kind: str) -> None:
        """Queue a kernel, a copy or a collective on a stream."""
        device, clocks = self._device, self._clocks
        if kind == "kernel":
            us = self._work_us(thread, us)
        elif kind == "comm":
            us /= self._scenario.comm_speedup
        queued = clocks[stream] + (0 if thread in self._absorbed else device.gap_us)
        clocks[stream] = max(queued, clocks[thread] + device.launch_us) + us
        self._ends[stream].append(clocks[stream])

    def join_thread(self, thread: str, other: str) -> None:
        """Make a thread wait for another to get as far as it has been replayed."""
        self._clocks[thread] = max(self._clocks[thread], self._clocks[other])

    def wait_for_stream(self, waiter: str, stream: str, back: int = 0) -> None:
        """Make a thread or a stream wait for the work that is `back` from a stream's end."""
        self._clocks[waiter] = max(self._clocks[waiter], self._ends[stream][-1 - back])

    def end_step(self, thread: str) -> None:
        """End a step, once its thread and all streams have come this far."""
        self._boundaries.append(max(self._clocks[name] for name in (thread, *self._ends)))
