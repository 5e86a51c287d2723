"""A step's time on a device: its graph, priced by the profile and replayed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ppa.jobs.forecast.capture import OperatorCall
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile, KernelEstimate
from ppa.jobs.forecast.step_replay import (
    DataParallelSetup,
    StepReplay,
    TimedKernel,
    with_gradient_exchanges,
)
from ppa.stats import Z90, Estimate
from ppa.tabular import Row

_STEP_DEVIATION, _FALLBACK_DEVIATION, _UNTESTED_DEVIATION = 0.1, 0.7, 0.3
"""Deviations of logarithms: of what no kernel shows, of a fallback, and of an untested model."""


class PredictedStepTime(NamedTuple):
    step_ms: float
    low_ms: float
    high_ms: float
    active_ms: float
    idle_ms: float
    exposed_comm_ms: float
    """The part of the idle time that is spent waiting for other ranks."""
    fallback_share: float
    extrapolated_share: float
    """Of the active time: on shapes larger than any that the profile has seen."""
    operators: list[Row]


def _deviation_us(cost: KernelEstimate) -> float:
    if cost.is_fallback:
        return cost.us * _FALLBACK_DEVIATION
    # About half of a model's error is common to the shapes of one network.
    return cost.us * (cost.error or _UNTESTED_DEVIATION) * (1 if cost.extrapolated else 0.5)


def predict_step_time(
    nodes: Sequence[OperatorCall], profile: DeviceProfile, ranks: DataParallelSetup
) -> PredictedStepTime:
    parts = list(with_gradient_exchanges(nodes, ranks))
    kernels = [it for it in parts if isinstance(it, OperatorCall)]
    costs = profile.costs([it.work for it in kernels])
    times = (
        TimedKernel(it.us, node.work.made_bytes) for node, it in zip(kernels, costs, strict=True)
    )
    step = StepReplay(
        [next(times) if isinstance(it, OperatorCall) else it for it in parts], profile, ranks
    )
    groups = defaultdict[tuple[str, str], list[KernelEstimate]](list)
    for node, cost in zip(kernels, costs, strict=True):
        groups[node.operator, cost.estimator].append(cost)

    step_ms, active_us = step.ms(), sum(it.us for it in costs)
    idle_ms = max(step_ms - active_us / 1000, 0)
    idle_doubt = (
        1000 * idle_ms * (_FALLBACK_DEVIATION if profile.overheads.assumed else _UNTESTED_DEVIATION)
    )
    doubts = (sum(map(_deviation_us, own)) for own in groups.values())
    doubt = math.hypot(idle_doubt, *doubts) / (1000 * step_ms)
    operators = [
        {"operator": operator, "estimator": estimator, "calls": len(own),
         "ms": (us := sum(it.us for it in own)) / 1000, "share": us / active_us}
        for (operator, estimator), own in groups.items()
    ]  # fmt: skip
    return PredictedStepTime(
        *Estimate.around(step_ms, Z90 * math.hypot(_STEP_DEVIATION, doubt)),
        active_ms=active_us / 1000,
        idle_ms=idle_ms,
        exposed_comm_ms=step_ms - step.ms(link_is_free=True) if ranks.world_size > 1 else 0.0,
        fallback_share=sum(it.us for it in costs if it.is_fallback) / active_us,
        extrapolated_share=sum(it.us for it in costs if it.extrapolated and not it.is_fallback)
        / active_us,
        operators=sorted(operators, key=lambda it: -it["ms"]),
    )
