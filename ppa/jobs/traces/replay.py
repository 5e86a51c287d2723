"""Replaying steps along the critical path through host threads and device streams.

Its input has durations and dependencies, and no timestamps, so it can come from a trace or from a
model of one. An instruction comes after all that it depends on.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

MAX_IN_FLIGHT = 4096


class HostWork(NamedTuple):
    """Replay instruction: a thread is busy with an overhead, `cpu`, `copy`, `sync` or `data`."""

    thread: str
    us: float
    kind: str


class BeginOperator(NamedTuple):
    """Replay instruction: the thread's work up to the next of these belongs to this operator."""

    thread: str
    operator: str


class LaunchWork(NamedTuple):
    """Replay instruction: a thread queues a kernel, a copy or a collective on a stream."""

    thread: str
    stream: str
    us: float
    kind: str


class JoinThread(NamedTuple):
    """Replay instruction: a thread waits for another to get as far as it has been replayed."""

    thread: str
    other: str


class WaitForStream(NamedTuple):
    """Replay instruction: a thread or stream waits for the work `back` from a stream's end."""

    waiter: str
    stream: str
    back: int = 0


class StepBoundary(NamedTuple):
    """Replay instruction: a step ends, once its thread and all streams have come this far."""

    thread: str


ReplayInstruction = (
    HostWork | BeginOperator | LaunchWork | JoinThread | WaitForStream | StepBoundary
)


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
    """Simulates threads and streams from replay instructions, to give a step's time."""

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

    def _host(self, it: HostWork) -> None:
        if it.kind == "cpu" and not self._device.is_gpu:
            self._clocks[it.thread] += self._work_us(it.thread, it.us)
        elif it.kind == "data":
            self._clocks[it.thread] += it.us if self._scenario.batch_us is None else 0
        elif it.thread not in self._absorbed:
            self._clocks[it.thread] += it.us

    def _begin(self, it: BeginOperator) -> None:
        if it.operator not in self._scenario.fused:
            self._longest.pop(it.thread, None)
            self._absorbed.discard(it.thread)
        elif it.thread in self._longest:
            self._absorbed.add(it.thread)
        else:
            self._longest[it.thread] = 0

    def _launch(self, it: LaunchWork) -> None:
        us, device, clocks = it.us, self._device, self._clocks
        if it.kind == "kernel":
            us = self._work_us(it.thread, us)
        elif it.kind == "comm":
            us /= self._scenario.comm_speedup
        queued = clocks[it.stream] + (0 if it.thread in self._absorbed else device.gap_us)
        clocks[it.stream] = max(queued, clocks[it.thread] + device.launch_us) + us
        self._ends[it.stream].append(clocks[it.stream])

    def run(self, it: ReplayInstruction) -> None:
        clocks = self._clocks
        if isinstance(it, HostWork):
            self._host(it)
        elif isinstance(it, LaunchWork):
            self._launch(it)
        elif isinstance(it, BeginOperator):
            self._begin(it)
        elif isinstance(it, JoinThread):
            clocks[it.thread] = max(clocks[it.thread], clocks[it.other])
        elif isinstance(it, WaitForStream):
            clocks[it.waiter] = max(clocks[it.waiter], self._ends[it.stream][-1 - it.back])
        else:
            self._boundaries.append(max(clocks[name] for name in (it.thread, *self._ends)))
