"""Predicts a step's time, by giving each operator call its kernel's time and replaying them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ppa.jobs.forecast.capture import OperatorCall
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile, KernelEstimate
from ppa.jobs.forecast.kernels.kernel_model import group_by
from ppa.jobs.forecast.work import MAPPED_BYTES, OperatorWork
from ppa.jobs.scaling.communication import BUCKET_BYTES, NetworkLink
from ppa.jobs.traces.replay import CriticalPathReplay, DeviceDelays, ReplayScenario
from ppa.stats import Z90, Estimate
from ppa.tabular import Row

_STEP_DEVIATION, _FALLBACK_DEVIATION, _UNTESTED_DEVIATION = 0.09, 0.7, 0.3
"""Deviations of logarithms: of the machine's drift, of a fallback, and of an untested model."""
_FAULTS, _FAULTS_ERROR, _MEASURED_ERROR = "page faults", 0.6, 0.05
_HOST, _COMPUTE, _LINK = "host", "compute", "link"
_REPLAYED_STEPS = 3
"""The host runs ahead of the device, so only a later step is a steady one."""


class DataParallelSetup(NamedTuple):
    """How many ranks train together, and how they exchange their gradients."""

    world_size: int
    method: str
    link: NetworkLink


class _GradientExchange(NamedTuple):
    """The sending of a bucket of gradients, or with 0 bytes, the wait for all that were sent."""

    bytes: int


class PredictedStepTime(NamedTuple):
    """A step's predicted time, with its 90% interval and its breakdown."""

    step_ms: float
    low_ms: float
    high_ms: float
    active_ms: float
    idle_ms: float
    exposed_comm_ms: float
    """The part of the idle time that is spent waiting for other ranks."""
    measured_share: float
    fallback_share: float
    extrapolated_share: float
    """Of the active time: on shapes larger than any that the profile has seen."""
    operators: list[Row]


def _gradient_copy(size: int, phase: str) -> OperatorCall:
    return OperatorCall("copy of gradients", phase, OperatorWork("copy", "copy", 0, 2 * size), ())


def _page_faults(calls: Sequence[OperatorCall]) -> OperatorCall:
    """The faulting in of heap pages that the last step handed back.

    Activations and gradients grow the heap. Once they are freed, it shrinks as far as its highest
    block that lives on. That may lie anywhere, so on average half of them are handed back.
    """
    sizes = (size for it in calls for size in (it.kept_bytes, it.gradient_bytes))
    grown = sum(it for it in sizes if it < MAPPED_BYTES)
    return OperatorCall(_FAULTS, "forward", OperatorWork(_FAULTS, "copy", 0, grown / 2), ())


def _cost_function(
    calls: Sequence[OperatorCall], profile: DeviceProfile
) -> Callable[[OperatorCall], KernelEstimate]:
    """Gives each of these calls its measured time, or else its predicted one."""
    works = [it.work for it in calls]
    predicted = dict(zip(works, profile.costs(works), strict=True))

    def cost_of(call: OperatorCall) -> KernelEstimate:
        if call.operator == _FAULTS:
            us = call.work.bytes * profile.overheads.refault_us_per_byte
            return KernelEstimate(us, "allocator", _FAULTS_ERROR, False)
        if us := profile.measured_us.get(call.key, 0):
            return KernelEstimate(us, "measured", _MEASURED_ERROR, False)
        return predicted[call.work]

    return cost_of


def _with_gradient_exchanges(
    calls: Sequence[OperatorCall], method: str
) -> Iterator[OperatorCall | _GradientExchange]:
    """Gradients are copied into buckets, which all-reduce sends as they fill, and back out."""
    updates, waiting = [it for it in calls if it.phase == "optimizer"], 0
    for call in calls[: len(calls) - len(updates)]:
        yield call
        if call.gradient_bytes:
            yield _gradient_copy(call.gradient_bytes, "backward")
            waiting += call.gradient_bytes
            if method == "allreduce" and waiting >= BUCKET_BYTES:
                yield _GradientExchange(waiting)
                waiting = 0
    yield from map(_GradientExchange, dict.fromkeys((waiting, 0)))
    yield from (_gradient_copy(it.gradient_bytes, "optimizer") for it in calls if it.gradient_bytes)
    yield from updates


def _replay_ms(
    parts: Sequence[OperatorCall | _GradientExchange],
    cost_of: Callable[[OperatorCall], KernelEstimate],
    profile: DeviceProfile,
    setup: DataParallelSetup,
) -> float:
    """The time of a steady step that makes these operator calls and gradient exchanges."""
    is_gpu, overheads = profile.is_gpu, profile.overheads
    delays = DeviceDelays(overheads.launch_us, overheads.gap_us, is_gpu)
    replay = CriticalPathReplay(delays, ReplayScenario())
    for _ in range(_REPLAYED_STEPS):
        for part in parts:
            if isinstance(part, OperatorCall):
                if is_gpu:
                    replay.launch(_HOST, _COMPUTE, cost_of(part).us, "kernel")
                else:
                    replay.host_work(_HOST, cost_of(part).us, "cpu")
                for kind, us in overheads.host_us.items():
                    replay.host_work(_HOST, us, kind)
                release_us = part.work.made_bytes * overheads.release_us_per_byte
                replay.host_work(_HOST, release_us, "between_operators")
            elif part.bytes:
                if is_gpu:
                    replay.wait_for_stream(_LINK, _COMPUTE)
                ms = setup.link.parts_ms(setup.method, setup.world_size, part.bytes, whole=True)
                replay.launch(_HOST, _LINK, 1000 * sum(ms), "comm")
            else:
                replay.wait_for_stream(_COMPUTE if is_gpu else _HOST, _LINK)
        replay.end_step(_HOST)
    return (replay.step_us or 0) / 1000


def _deviation_us(cost: KernelEstimate) -> float:
    if cost.is_fallback:
        return cost.us * _FALLBACK_DEVIATION
    # About half of a model's error is common to the shapes of one network.
    return cost.us * (cost.error or _UNTESTED_DEVIATION) * (1 if cost.extrapolated else 0.5)


def predict_step_time(
    calls: Sequence[OperatorCall], profile: DeviceProfile, setup: DataParallelSetup
) -> PredictedStepTime:
    alone = setup.world_size == 1
    parts = calls if alone else list(_with_gradient_exchanges(calls, setup.method))
    if profile.overheads.refault_us_per_byte:
        parts = [_page_faults(calls), *parts]
    calls = [it for it in parts if isinstance(it, OperatorCall)]
    costs = list(map(cost_of := _cost_function(calls, profile), calls))
    step_ms, active_us = _replay_ms(parts, cost_of, profile, setup), sum(it.us for it in costs)
    free_link = setup._replace(link=NetworkLink(0, math.inf, overlaps=True))
    idle_ms = max(step_ms - active_us / 1000, 0)
    host_deviation = _FALLBACK_DEVIATION if profile.overheads.assumed else _UNTESTED_DEVIATION
    operators: list[Row] = []
    deviations_us = [1000 * idle_ms * host_deviation]
    groups = group_by(calls, lambda it: (it.operator, cost_of(it).estimator))
    for (operator, estimator), alike in groups.items():
        us = sum(cost_of(it).us for it in alike)
        row = {"operator": operator, "estimator": estimator, "calls": len(alike)}
        operators.append(row | {"ms": us / 1000, "share": us / active_us})
        deviations_us.append(sum(_deviation_us(cost_of(it)) for it in alike))
    deviation = math.hypot(_STEP_DEVIATION, math.hypot(*deviations_us) / (1000 * step_ms))
    extrapolated_us = sum(it.us for it in costs if it.extrapolated and not it.is_fallback)
    return PredictedStepTime(
        *Estimate.around(step_ms, Z90 * deviation),
        active_ms=active_us / 1000,
        idle_ms=idle_ms,
        exposed_comm_ms=0.0 if alone else step_ms - _replay_ms(parts, cost_of, profile, free_link),
        measured_share=sum(it.us for it in costs if it.estimator == "measured") / active_us,
        fallback_share=sum(it.us for it in costs if it.is_fallback) / active_us,
        extrapolated_share=extrapolated_us / active_us,
        operators=sorted(operators, key=lambda it: -it["ms"]),
    )
