"""How fast a job goes, and how fast it would go if it never waited for data."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ppa.jobs.timeline import MODES, JobTimeline, RecordArray, by_rank, select


@dataclass(frozen=True)
class JobThroughput:
    """A job's step time and samples a second, for all ranks, with and without its wait for data."""

    mode: str
    """The kind of step that the figures are of: `train`, if the job has any."""
    steps: int
    step_s: float
    samples_per_s: float | None
    data_share: float | None
    """None if no loader was seen."""
    step_s_without_input_wait: float | None
    samples_per_s_without_input_wait: float | None
    target: float | None
    """The samples a second that the busiest node's loaders must give for no step to wait."""


def data_share(steps: RecordArray) -> float:
    return float(np.nansum(steps.data_s) / steps.wall_s.sum())


def job_data_share(job: JobTimeline, ranks: Iterable[RecordArray]) -> float:
    """The share of step time lost to data. Synchronised ranks all wait for the latest batch."""
    worst = max(map(data_share, ranks))
    if (shared := job.synchronized_steps) is None:
        return worst
    return max(
        worst, float(np.nan_to_num(shared.data_s).max(0).sum() / shared.wall_s.mean(0).sum())
    )


def _step_s_without_wait(job: JobTimeline, own: RecordArray) -> float:
    if (shared := job.synchronized_steps) is None:
        return float(np.mean(own.wall_s - np.nan_to_num(own.data_s)))
    # The rank that comes last waits for nobody, so its communication is the transfer alone.
    working = shared.wall_s - np.nan_to_num(shared.data_s) - shared.comm_s
    return float(np.mean(working.max(0) + shared.comm_s.min(0)))


def job_throughput(job: JobTimeline, replayed_s: float | None = None) -> JobThroughput | None:
    """None if the job has no steady step. `replayed_s` is a trace's step without its wait."""
    if not (mode := next((mode for mode in MODES if (job.steps.mode == mode).any()), None)):
        return None
    steps = select(job.steps, job.steps.mode == mode)
    ranks = by_rank(steps)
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
        data_share=job_data_share(job, ranks.values()) if loads else None,
        step_s_without_input_wait=max(free_s.values()),
        samples_per_s_without_input_wait=sum(rates.values()) or None,
        target=max(sum(rates.get(rank, 0) for rank in node.ranks) for node in job.nodes) or None,
    )
