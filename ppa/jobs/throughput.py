"""How fast a job goes, and how fast it would go if it never waited for data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.jobs.timeline import MODES, JobTimeline, RecordArray, align_ranks, by_rank, select
from ppa.stats import Estimate

_MIN_TIMED_STEPS, _RARE_FACTOR, _RARE_LEAST_S = 3, 3, 0.25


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
    interval_without_input_wait: tuple[float, float] | None = None
    """The 90% interval of the samples a second with no wait. None if that is only predicted."""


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


def _work_s(steps: RecordArray) -> Any:
    """Each step's time without its wait for data. `steps` has a row for each rank in step."""
    # The rank that comes last waits for nobody, so its communication is the transfer alone.
    working = steps.wall_s - np.nan_to_num(steps.data_s) - steps.comm_s
    return working.max(0) + steps.comm_s.min(0)


def _margin(values: Any) -> float:
    """Student's margin of the values' mean, as a share of it."""
    from scipy.special import stdtrit  # here, since importing it takes 0.15 s

    error = np.std(values, ddof=1) / np.sqrt(len(values)) / np.mean(values)
    return float(stdtrit(len(values) - 1, 0.95) * error)


def _measured_step_s(steady: RecordArray, timed: RecordArray) -> Estimate | None:
    """The mean step, with the steady steps' work replaced by that of like steps after pauses.

    Steps with and without an update are unlike, as in gradient accumulation. Rare work, such as
    a checkpoint, is seldom among the few timed steps, so it keeps the time that it took.
    """
    work_s, timed_s, total_s = _work_s(steady), _work_s(timed), 0.0
    relative = np.full(len(timed_s), np.nan)
    for updates in np.unique(kinds := steady.optimizer_s.any(0)):
        own = work_s[kinds == updates]
        rare_s = max(_RARE_FACTOR * np.median(own), np.median(own) + _RARE_LEAST_S)
        like = (timed.optimizer_s.any(0) == updates) & (timed_s <= rare_s)
        if like.any():
            relative[like] = timed_s[like] / (mean_s := timed_s[like].mean())
            own = np.where(own > rare_s, own, mean_s)
        total_s += own.sum()
    if (used := np.isfinite(relative)).sum() < _MIN_TIMED_STEPS:
        return None
    # Steps after one pause share the machine's state, so pauses may differ more than steps do.
    pauses = np.cumsum(np.diff(timed.step[0], prepend=0) > 1)[used]
    means = [relative[used][pauses == it].mean() for it in np.unique(pauses)]
    margin = max(_margin(relative[used]), _margin(means) if len(means) > 2 else 0)
    return Estimate.around(float(total_s / len(work_s)), margin)


def _steps_without_wait(
    job: JobTimeline, ranks: dict[int, RecordArray]
) -> tuple[dict[int, float], float | None]:
    """Each rank's step with no wait, and the margin of that if it is measured on all."""
    timed = {n: select(it, it.timed) for n, it in by_rank(job.all_steps).items() if n in ranks}
    shared = job.synchronized_steps
    groups: list[tuple[list[int], Any, RecordArray | None]] = (
        [([n], own[None], align_ranks([timed[n]])) for n, own in ranks.items()]
        if shared is None
        else [(list(ranks), shared, align_ranks(timed.values()))]
    )
    seconds, margins = dict[int, float](), []
    for members, steady, after_pauses in groups:
        found = None if after_pauses is None else _measured_step_s(steady, after_pauses)
        step_s = found.value if found else _work_s(steady).mean()
        if found:
            step_s = min(step_s, steady.wall_s.mean())  # not waiting can't be slower
            margins.append(math.log(found.high / found.value))
        seconds |= dict.fromkeys(members, float(step_s))
    return seconds, max(margins) if len(margins) == len(groups) else None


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
    free_s, margin = _steps_without_wait(job, ranks)
    free_s = {rank: replayed_s or it for rank, it in free_s.items()}
    rates = {rank: sizes[rank] / free_s[rank] for rank in ranks}
    free = sum(rates.values())
    return JobThroughput(
        mode=mode,
        steps=count,
        step_s=step_s,
        samples_per_s=sum(sizes[n] / float(own.wall_s.mean()) for n, own in ranks.items()) or None,
        data_share=job_data_share(job, ranks.values()) if loads else None,
        step_s_without_input_wait=max(free_s.values()),
        samples_per_s_without_input_wait=free or None,
        target=max(sum(rates.get(rank, 0) for rank in node.ranks) for node in job.nodes) or None,
        interval_without_input_wait=None if margin is None else Estimate.around(free, margin)[1:],
    )
