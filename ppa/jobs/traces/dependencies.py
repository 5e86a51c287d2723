"""Inferring what waited for what in a trace, and replaying its work in that order.

Recorded times only tell the dependencies. No wait's length is passed on.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from ppa.jobs.traces.replay import MAX_IN_FLIGHT, CriticalPathReplay, DeviceDelays

_PROMPT_US, _WAKING_US, _LONG_US = 30, 150, 300
"""How soon a stream goes on after what it waited for; how soon a thread; and a suspicious pause."""
_SMALL_COPY_US = 20
_BACKWARD = re.compile(r"autograd::engine::|torch::autograd::|\w+Backward\d*$")


class StreamWork(NamedTuple):
    """A kernel, a copy or a collective that ran on a device stream."""

    kind: str
    name: str
    stream: str
    at_us: float
    end_us: float


class HostEvent(NamedTuple):
    """An operator, a call or a mark on a host thread, with the work that it launched."""

    kind: str
    name: str
    thread: str
    at_us: float
    end_us: float
    work: list[StreamWork]


@dataclass
class _HostThread:
    """The state of one CPU thread while a trace is scanned: its time, operator and stream."""

    name: str
    at_us: float
    operator: HostEvent | None = None
    launches: int = 0
    stream: str | None = None
    data_until_us: float | None = None


@dataclass
class CallCosts:
    """The calls of one operator or kind of host work, and their total host and device time."""

    calls: int = 0
    host_us: float = 0.0
    device_us: float = 0.0


def _just_before(queue: deque[StreamWork], at_us: float) -> int | None:
    """How far from its end the queue has work that ended then. Timestamps may be rounded."""
    ended = ((n, it.end_us) for n, it in enumerate(reversed(queue)) if it.end_us <= at_us + 2)
    back, end_us = next(ended, (None, -math.inf))
    return back if at_us - end_us < _PROMPT_US else None


@dataclass
class DependencyTracker:
    """Follows a trace's host events, to drive its replays and to mark the phases of its steps."""

    main: str
    start_us: float
    device: DeviceDelays
    replays: Collection[CriticalPathReplay]
    mark: Callable[[str, float], None]
    """Told each change of phase, at the time when the device got there."""

    def __post_init__(self) -> None:
        self.operators = defaultdict[str, CallCosts](CallCosts)
        self.host_work = defaultdict[str, CallCosts](CallCosts)
        self._threads = {self.main: _HostThread(self.main, self.start_us)}
        self._streams = defaultdict[str, deque[StreamWork]](lambda: deque(maxlen=MAX_IN_FLIGHT))
        self._phase, self._updated = "other", False
        self._phase_until_us: float | None = None

    def _enter(self, phase: str, at_us: float, until_us: float | None = None) -> None:
        if phase != self._phase or until_us:
            stream = self._threads[self.main].stream
            self.mark(phase, max(at_us, self._streams[stream][-1].end_us) if stream else at_us)
            self._phase, self._phase_until_us = phase, until_us

    def _wait(self, thread: _HostThread, stream: str, until_us: float) -> None:
        """Make a thread wait for all of a stream's work, if that had ended by `until_us`."""
        queue = self._streams[stream]
        if queue and (end_us := queue[-1].end_us) <= until_us + _PROMPT_US:
            for replay in self.replays:
                replay.wait_for_stream(thread.name, stream)
            thread.at_us = min(max(thread.at_us, end_us), until_us)

    def _advance(self, thread: _HostThread, to_us: float, kind: str) -> None:
        if thread.data_until_us is not None:
            kind = "data"
        elif kind != "launch":
            if thread.operator is None:  # as while the autograd engine's thread works
                for other in self._threads.values():
                    if thread.at_us < other.at_us <= to_us:
                        for replay in self.replays:
                            replay.join_thread(thread.name, other.name)
                        thread.at_us = other.at_us
            # A pause that ends just as a stream runs dry is a wait whose call was not recorded.
            if to_us - thread.at_us > _LONG_US and (self.device.is_gpu or kind != "cpu"):
                waking_us = _WAKING_US if self.device.is_gpu else math.inf
                for stream, queue in self._streams.items():
                    if queue and max(thread.at_us, to_us - waking_us) < queue[-1].end_us <= to_us:
                        self._wait(thread, stream, to_us)
        if (us := to_us - thread.at_us) > 0:
            for replay in self.replays:
                replay.host_work(thread.name, us, kind)
            self.host_work[kind].calls += 1
            self.host_work[kind].host_us += us
            thread.at_us = to_us

    def _settle(self, now_us: float) -> None:
        """End what has ended by now."""
        for thread in self._threads.values():
            if thread.operator and thread.operator.end_us <= now_us:
                kind = "after_launches" if thread.launches else "cpu"
                self._advance(thread, thread.operator.end_us, kind)
                thread.operator = None
            if thread.data_until_us is not None and thread.data_until_us <= now_us:
                self._advance(thread, thread.data_until_us, "data")
                thread.data_until_us = None
        if self._phase_until_us is not None and self._phase_until_us <= now_us:
            self._enter("other", self._phase_until_us)

    def add(self, event: HostEvent) -> None:
        """Take the next event. They come in the order of their starts, the longer first."""
        self._settle(event.at_us)
        if event.thread not in self._threads:
            self._threads[event.thread] = _HostThread(event.thread, self.start_us)
        thread = self._threads[event.thread]
        if event.kind == "call":
            self._call(thread, event)
        elif event.kind == "queued":
            for work in event.work:
                self._launch(thread, work)
        elif event.kind == "step":
            self._advance(thread, event.at_us, "between_operators")
            for replay in self.replays:
                replay.end_step(thread.name)
            ends = [queue[-1].end_us for queue in self._streams.values() if queue]
            self._phase, self._updated = "other", False
            self.mark(event.name, max([event.at_us, *ends]))
        elif thread.operator is None and thread.data_until_us is None:
            self._outermost(thread, event)

    def _outermost(self, thread: _HostThread, event: HostEvent) -> None:
        name = event.name.removeprefix("autograd::engine::evaluate_function: ")
        if event.kind == "operator":
            for replay in self.replays:
                replay.begin_operator(thread.name, name)
        self._advance(thread, event.at_us, "between_operators")
        if event.kind == "operator":
            thread.operator, thread.launches = event._replace(name=name), 0
            self.operators[name].calls += 1
            self.operators[name].host_us += event.end_us - event.at_us
            if _BACKWARD.match(event.name):
                self._enter("backward", event.at_us)
            elif thread.name == self.main and self._phase == "other" and not self._updated:
                self._enter("forward", event.at_us)
        elif thread.name == self.main:
            self._enter(event.kind, event.at_us, event.end_us)
            self._updated = event.kind == "optimizer"
            if event.kind == "data":
                thread.data_until_us = event.end_us
            elif not self.device.is_gpu:
                for stream in list(self._streams):  # the update needs all gradients
                    self._wait(thread, stream, event.at_us)

    def _call(self, thread: _HostThread, call: HostEvent) -> None:
        inside = "between_launches" if thread.launches else "before_launches"
        self._advance(thread, call.at_us, inside if thread.operator else "between_operators")
        if not call.work:
            for stream, queue in list(self._streams.items()):
                named = "Device" in call.name or ("Stream" in call.name and stream == thread.stream)
                if named or (queue and queue[-1].end_us > thread.at_us):
                    self._wait(thread, stream, call.end_us)
            self._advance(thread, call.end_us, "sync")
            return
        first = call.work[0]
        is_large = first.end_us - first.at_us > _SMALL_COPY_US
        blocks = "Pageable" in first.name and ("DtoH" in first.name or is_large)
        if blocks:
            self._wait(thread, first.stream, call.end_us)
        for work in call.work:
            self._launch(thread, work)
        thread.launches += 1
        self._advance(thread, call.end_us, "copy" if blocks else "launch")

    def _launch(self, thread: _HostThread, work: StreamWork) -> None:
        own = self._streams[work.stream]
        free_us = own[-1].end_us if own else thread.at_us
        late = work.at_us - max(thread.at_us + self.device.launch_us, free_us) > _PROMPT_US
        for stream, queue in self._streams.items():
            if stream == work.stream or not queue:
                continue
            # A collective follows the work that made its input, and an update all collectives.
            feeds = stream == thread.stream if work.kind == "comm" else self._phase == "optimizer"
            if feeds and queue[-1].end_us <= work.at_us:
                back: int | None = 0
            else:
                back = _just_before(queue, work.at_us) if late else None
            if back is not None:
                for replay in self.replays:
                    replay.wait_for_stream(work.stream, stream, back)
        for replay in self.replays:
            replay.launch(thread.name, work.stream, work.end_us - work.at_us, work.kind)
        own.append(work)
        if work.kind == "kernel" or (work.kind != "comm" and not thread.stream):
            thread.stream = work.stream
        if thread.operator and self.device.is_gpu:
            self.operators[thread.operator.name].device_us += work.end_us - work.at_us
