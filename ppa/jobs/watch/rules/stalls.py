"""The rules that find late steps: a slow start, and outliers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppa.jobs.timeline import PHASES, TRAFFIC_COLUMNS, JobTimeline, RecordArray, by_rank, select
from ppa.jobs.watch.rules.result import NoDataError, RuleResult, require_steps
from ppa.units import format_count, format_duration, format_rate

_MIN_PEERS = 10
_NOTABLE = dict.fromkeys(TRAFFIC_COLUMNS, 1e7) | {"core_io_wait": 20, "steal": 10, "cpu": 30}
"""By how much a metric must pass its median, which it must also double."""


def _comparable_steps(job: JobTimeline) -> Iterator[RecordArray]:
    """Groups of like steps. A pass's first starts workers, so those are a group of their own."""
    for steps in job.ranks.values():
        for mode in np.unique(steps.mode):
            for first in (0, 1):
                own = select(steps, (steps.mode == mode) & (steps.new_pass == first))
                if len(own) >= (3 if first else _MIN_PEERS):
                    yield own


def _coinciding_events(job: JobTimeline, step: Any, excess_s: float) -> list[str]:
    is_gc = step.gc_s > excess_s / 4
    found = [f"{format_duration(step.gc_s)} of garbage collection"] if is_gc else []
    node = next(node for node in job.nodes if step.rank in node.ranks)
    readings = job.readings_during_steps[node.name]
    ends = np.minimum(readings.at_s, step.started_s + step.wall_s)
    overlap = np.maximum(ends - np.maximum(readings.at_s - readings.seconds, step.started_s), 0)
    for metric, notable in _NOTABLE.items() if overlap.any() else ():
        then, usual = np.average(readings[metric], weights=overlap), np.median(readings[metric])
        if then > max(2 * usual, usual + notable):
            shown = format_rate if notable > 100 else "{:.0f}%".format
            found.append(f"{metric} at {shown(float(then))} (usually {shown(float(usual))})")
    return found


def step_outlier(job: JobTimeline, factor: float = 3, least_s: float = 0.25) -> RuleResult:
    require_steps(job, _MIN_PEERS)
    groups, late = list(_comparable_steps(job)), []
    if not groups:
        raise NoDataError(f"It needs {_MIN_PEERS} steps of one kind.")
    for steps in groups:
        usual_s = np.percentile(steps.wall_s, 90, method="lower")
        far = steps.wall_s > max(factor * usual_s, usual_s + least_s)
        late += [(step, steps) for step in select(steps, far)]
    if not late:
        slowest = format_duration(job.steps.wall_s.max())
        return RuleResult(False, f"The slowest step took {slowest}.")
    # One rank's stall is the others' communication, so the rank to name is the one at work.
    step, peers = max(late, key=lambda pair: pair[0].wall_s - pair[0].comm_s / 2)
    grown = {it: step[f"{it}_s"] - np.median(peers[f"{it}_s"]) for it in PHASES}
    phase = max(grown, key=lambda it: np.nan_to_num(grown[it]))
    usual_s, count = np.median(peers.wall_s), sum(it.rank == step.rank for it, _ in late)
    of_rank = f" of rank {step.rank:.0f}" if len(job.ranks) > 1 else ""
    coinciding = _coinciding_events(job, step, step.wall_s - usual_s)
    return RuleResult(
        True,
        f"{format_count(count, 'step')} took far longer than the usual {format_duration(usual_s)}. "
        f"Step {step.step:.0f}{of_rank}, at {step.started_s:.1f} s, took "
        f"{format_duration(step.wall_s)}, with {format_duration(grown[phase])} more in the {phase} "
        f"phase. It coincided with {', '.join(coinciding) or 'nothing unusual in system use'}.",
        "Move rare work, such as checkpoints and logging, off the training thread."
        if phase == "other"
        else "Look at that moment in `ppa report`.",
    )


def initialization_time(job: JobTimeline, limit_s: float = 120) -> RuleResult:
    if job.traced:
        raise NoDataError("A trace does not show the job's start.")
    remedy = "Cache what the script works out as it starts: file lists, tokens, compiled code."
    if not len(steps := job.all_steps):
        if job.running and job.elapsed_s > limit_s:
            return RuleResult(True, f"No step after {format_duration(job.elapsed_s)}.", remedy)
        raise NoDataError("No step was seen.")
    firsts = [own[0] for own in by_rank(steps).values()]
    first = max(firsts, key=lambda step: step.started_s + step.wall_s)
    ended_s, data_s = first.started_s + first.wall_s, np.nan_to_num(first.data_s)
    return RuleResult(
        ended_s > limit_s,
        f"The first step ended after {format_duration(ended_s)}: "
        f"{format_duration(first.started_s)} before it, {format_duration(data_s)} for its batch "
        f"and {format_duration(first.wall_s - data_s)} for its work.",
        remedy,
    )
