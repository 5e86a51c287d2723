"""From a graph and its kernels' times to the instructions that replay a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ppa.jobs.forecast.capture import OperatorCall
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.work import OperatorWork
from ppa.jobs.scaling.communication import BUCKET_BYTES, NetworkLink
from ppa.jobs.traces.replay import (
    CriticalPathReplay,
    DeviceDelays,
    HostWork,
    LaunchWork,
    ReplayInstruction,
    ReplayScenario,
    StepBoundary,
    WaitForStream,
)

_HOST, _COMPUTE, _LINK = "host", "compute", "link"
_STEPS = 3
"""The host runs ahead of the device, so only a later step is a steady one."""


class DataParallelSetup(NamedTuple):
    world_size: int
    method: str
    link: NetworkLink


class GradientExchange(NamedTuple):
    """So many bytes of gradients go out. With none, the rank waits for all that have."""

    size: int


class TimedKernel(NamedTuple):
    us: float
    made_bytes: float


def _gradient_copy(size: int, phase: str) -> OperatorCall:
    return OperatorCall("copy of gradients", phase, OperatorWork("copy", "copy", 0, 2 * size), ())


def with_gradient_exchanges(
    nodes: Sequence[OperatorCall], ranks: DataParallelSetup
) -> Iterator[OperatorCall | GradientExchange]:
    """Gradients are copied into buckets, which all-reduce sends as they fill, and back out."""
    updates = [it for it in nodes if it.phase == "optimizer"]
    sizes, waiting = [it.gradient_bytes for it in nodes if it.gradient_bytes], 0
    for node in nodes[: len(nodes) - len(updates)]:
        yield node
        if ranks.world_size > 1 and node.gradient_bytes:
            yield _gradient_copy(node.gradient_bytes, "backward")
            waiting += node.gradient_bytes
            if ranks.method == "allreduce" and waiting >= BUCKET_BYTES:
                yield GradientExchange(waiting)
                waiting = 0
    if ranks.world_size > 1:
        yield from map(GradientExchange, dict.fromkeys((waiting, 0)))
        yield from (_gradient_copy(size, "optimizer") for size in sizes)
    yield from updates


@dataclass(frozen=True)
class StepReplay:
    parts: Sequence[TimedKernel | GradientExchange]
    profile: DeviceProfile
    ranks: DataParallelSetup

    def _instructions(self, link_is_free: bool) -> Iterator[ReplayInstruction]:
        is_gpu, overheads = self.profile.is_gpu, self.profile.overheads
        count, method, link = self.ranks
        for part in self.parts:
            if isinstance(part, TimedKernel):
                if is_gpu:
                    yield LaunchWork(_HOST, _COMPUTE, part.us, "kernel")
                else:
                    yield HostWork(_HOST, part.us, "cpu")
                yield from (HostWork(_HOST, us, kind) for kind, us in overheads.host_us.items())
                release_us = part.made_bytes * overheads.release_us_per_byte
                yield HostWork(_HOST, release_us, "between_operators")
            elif part.size:
                yield from [WaitForStream(_LINK, _COMPUTE)] * is_gpu
                ms = sum(link.parts_ms(method, count, part.size, whole=True))
                yield LaunchWork(_HOST, _LINK, 0 if link_is_free else 1000 * ms, "comm")
            else:
                yield WaitForStream(_COMPUTE if is_gpu else _HOST, _LINK)
        yield StepBoundary(_HOST)

    def ms(self, link_is_free: bool = False) -> float:
        delays = self.profile.overheads
        replay = CriticalPathReplay(
            DeviceDelays(delays.launch_us, delays.gap_us, self.profile.is_gpu), ReplayScenario()
        )
        for instruction in list(self._instructions(link_is_free)) * _STEPS:
            replay.run(instruction)
        return (replay.step_us or 0) / 1000
