"""The rule that finds a leak of host or GPU memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppa.jobs.timeline import JobTimeline, select
from ppa.jobs.watch.rules.result import NoDataError, RuleResult, on_node, require_steps
from ppa.units import format_size, format_time

_SEGMENTS, _POINTS = 4, 16
_MIN_SEGMENT_GROWTH = 0.1
"""The least of the whole growth that each segment must add, which a single jump does not."""


def _memory_series(job: JobTimeline, from_s: float, to_s: float) -> Iterator[tuple[str, Any, Any]]:
    for node in job.nodes:
        own = select(node.readings, (node.readings.at_s >= from_s) & (node.readings.at_s <= to_s))
        # A mapped dataset's pages grow too, but the kernel takes them back.
        yield f"Host memory{on_node(job, node)}", own.at_s, own.memory - own.mapped_files
        for gpu, used in zip(node.gpus, own.gpu_memory.T, strict=True):
            yield f"The memory of GPU {gpu}{on_node(job, node)}", own.at_s, used


def memory_increase(
    job: JobTimeline,
    warmup_s: float = 5,
    span_s: float = 10,
    percent: float = 2,
    least_bytes: float = 5e7,
) -> RuleResult:
    require_steps(job)
    ends = job.all_steps.started_s + job.all_steps.wall_s
    from_s, to_s, trends = ends.min() + warmup_s, ends.max(), []
    for name, moments, used in _memory_series(job, from_s, to_s) if to_s - from_s >= span_s else ():
        if (known := np.isfinite(used)).sum() >= _SEGMENTS:
            even = np.linspace(moments[known][0], moments[known][-1], _POINTS * _SEGMENTS)
            curve = np.interp(even, moments[known], used[known])
            levels = np.median(curve.reshape(_SEGMENTS, -1), 1).tolist()
            growth, seconds = levels[-1] - levels[0], float(even[-_POINTS] - even[0])
            large = growth > max(least_bytes, percent / 100 * levels[0])
            steady = np.diff(levels).min() > _MIN_SEGMENT_GROWTH * growth
            trends.append((large and steady, growth, name, levels, seconds))
    if not trends:
        raise NoDataError(
            f"It needs readings of memory over {format_time(span_s)} of steps, after "
            f"{format_time(warmup_s)} of warm-up."
        )
    fired, growth, name, levels, seconds = max(trends)
    went = f"from {format_size(levels[0])} to {format_size(levels[-1])} in {format_time(seconds)}"
    if not fired:
        return RuleResult(False, f"{name} went {went}, with no steady growth.")
    return RuleResult(
        True,
        f"{name} grew steadily {went}: {format_size(3600 * growth / seconds)} an hour.",
        "Look for what is kept from each step, such as a loss without .item(), and for Python "
        "lists in a dataset that forked workers copy.",
    )
