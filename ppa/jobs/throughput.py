"""How fast a job goes, and how fast it would go if it never waited for data."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ppa.jobs.timeline import MODES, JobTimeline, RecordArray, select


@dataclass(frozen=True)
class JobThroughput:
    """Of the training steps, or in a job without any, of the others. Rates are for all ranks."""

    mode: str
    steps: int
    step_s: float
    samples_per_s: float | None
    data_share: float | None
    """None if no loader was seen."""
    step_s_without_input_wait: float | None
    samples_per_s_without_input_wait: float | None
    target: float | None
    """What the busiest node's loaders would then have to give together."""


def data_share(steps: RecordArray) -> float:
    return float(np.nansum(steps.data_s) / steps.wall_s.sum())


def job_data_share(job: JobTimeline) -> float:
    return _synchronized_data_share(job, job.ranks.values())


def _synchronized_data_share(job: JobTimeline, ranks: Iterable[RecordArray]) -> float:
    """Ranks that keep in step all wait for whichever of them gets its batch last."""
    worst = max(map(data_share, ranks))
    if (together := job.together) is None:
        return worst
    waits = np.nan_to_num(together.data_s).max(0)
    return max(worst, float(waits.sum() / together.wall_s.mean(0).sum()))


def _step_s_without_wait(job: JobTimeline, own: RecordArray) -> float:
    if (together := job.together) is None:
        return float(np.mean(own.wall_s - np.nan_to_num(own.data_s)))
    # The rank that comes last waits for nobody, so its communication is the transfer alone.
    working = together.wall_s - np.nan_to_num(together.data_s) - together.comm_s
    return float(np.mean(working.max(0) + together.comm_s.min(0)))


def job_throughput(job: JobTimeline, replayed_s: float | None = None) -> JobThroughput | None:
    """`replayed_s` is a step without its wait, where a trace tells that better."""
    if not (mode := next((mode for mode in MODES if (job.steps.mode == mode).any()), None)):
        return None
    steps = select(job.steps, job.steps.mode == mode)
    ranks = {int(rank): select(steps, steps.rank == rank) for rank in np.unique(steps.rank)}
    count, step_s = max(map(len, ranks.values())), float(steps.wall_s.mean())
    if not (loads := np.isfinite(steps.data_s).any()) and not replayed_s:
        return JobThroughput(mode, count, step_s, None, None, None, None, None)
    sizes = {rank: float(np.nan_to_num(own.samples).mean()) for rank, own in ranks.items()}
    free_s = {rank: replayed_s or _step_s_without_wait(job, own) for rank, own in ranks.items()}
    rates = {rank: sizes[rank] / free_s[rank] for rank in ranks}
    return JobThroughput(
        mode=mode,
        steps=count,
        step_s=step_s,
        samples_per_s=sum(sizes[n] / float(own.wall_s.mean()) for n, own in ranks.items()) or None,
        data_share=_synchronized_data_share(job, ranks.values()) if loads else None,
        step_s_without_input_wait=max(free_s.values()),
        samples_per_s_without_input_wait=sum(rates.values()) or None,
        target=max(sum(rates.get(rank, 0) for rank in node.ranks) for node in job.nodes) or None,
    )
