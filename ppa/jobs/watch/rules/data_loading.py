"""The rules that find whether a job waits for data, and why."""

from typing import Any

import numpy as np

from ppa.jobs.throughput import data_share, job_data_share
from ppa.jobs.timeline import MODES, JobTimeline, NodeTimeline, RecordArray, select
from ppa.jobs.watch.rules.result import (
    NoDataError,
    RuleResult,
    on_node,
    require_loader,
    require_readings,
)
from ppa.units import format_count


def input_bound(job: JobTimeline, percent: float = 10) -> RuleResult:
    require_loader(job)
    share, steps, parts = job_data_share(job, job.ranks.values()), job.steps, []
    modes = [mode for mode in MODES if (steps.mode == mode).any()]
    if len(modes) > 1:
        parts += [f"{it} {data_share(select(steps, steps.mode == it)):.0%}" for it in modes]
    if len(job.ranks) > 1:
        rank = max(job.ranks, key=lambda rank: data_share(job.ranks[rank]))
        parts.append(f"rank {rank} the most, {data_share(job.ranks[rank]):.0%}")
    detail = f" ({'; '.join(parts)})" if parts else ""
    evidence = f"{share:.0%} of step time is spent waiting for data{detail}."
    remedy = "Find a faster input pipeline with `ppa profile`."
    return RuleResult(100 * share > percent, evidence, remedy)


def _idle_share(
    job: JobTimeline, node: NodeTimeline, readings: RecordArray, gpu_percent: float
) -> Any:
    """The share of each reading in which the GPU is idle, or without one, steps wait for data."""
    if node.gpus:
        return (readings.gpu < gpu_percent).mean(1)
    return job.time_share(node, readings, "data_s")


def _high_while_idle(
    job: JobTimeline, metric: str, limit: float, gpu_percent: float
) -> tuple[float, str]:
    """The share of readings in which `metric` is high while the GPU is idle, on the worst node."""
    if any(node.gpus for node in job.nodes):
        require_readings(job, "gpu")
    else:
        require_loader(job)
    shares = [
        (float(np.mean((it[metric] > limit) * _idle_share(job, node, it, gpu_percent))), node)
        for node, it in require_readings(job, metric)
    ]
    share, node = max(shares, key=lambda pair: pair[0])
    idle = "the GPU was idle" if node.gpus else "the step waited for data"
    return share, f"above {limit:g}% while {idle}, {share:.0%} of the time{on_node(job, node)}."


def cpu_bottleneck(
    job: JobTimeline, percent: float = 50, core_percent: float = 90, gpu_percent: float = 10
) -> RuleResult:
    share, evidence = _high_while_idle(job, "busiest_core", core_percent, gpu_percent)
    remedy = "Spread the loading over more workers, or run its fixed stages once, offline."
    return RuleResult(100 * share > percent, f"A core was {evidence}", remedy)


def io_bottleneck(
    job: JobTimeline, percent: float = 50, io_percent: float = 50, gpu_percent: float = 10
) -> RuleResult:
    share, evidence = _high_while_idle(job, "core_io_wait", io_percent, gpu_percent)
    remedy = "Read fewer and larger files, store a smaller split, or use a faster disk."
    return RuleResult(100 * share > percent, f"A core's I/O wait was {evidence}", remedy)


def dataloader(
    job: JobTimeline, wait_percent: float = 10, least_percent: float = 70, most_percent: float = 200
) -> RuleResult:
    require_loader(job)
    if job.traced:
        raise NoDataError("A trace does not show the workers or the cores.")
    faults, fine = list[tuple[str, str]](), ""
    for node in job.nodes:
        steps = select(job.steps, np.isin(job.steps.rank, node.ranks))
        cores = format_count(node.cpus, "core") + on_node(job, node)
        for mode in np.unique(steps.mode[np.isfinite(steps.workers)]):
            own = select(steps, (steps.mode == mode) & np.isfinite(steps.workers))
            workers = np.median(own.workers) * (ranks := len(np.unique(own.rank)))
            fine = f"{mode} steps have {format_count(workers, 'worker')} for {cores}"
            fitting = f"Try {format_count(max(node.cpus // ranks, 1), 'worker')} in each loader."
            waits = 100 * data_share(own) > wait_percent
            if waits and 100 * workers < least_percent * node.cpus:
                faults.append((f"The {fine}, and wait for data.", fitting))
            if 100 * workers > most_percent * node.cpus:
                faults.append((f"The {fine}, which get in each other's way.", fitting))
            if node.uses_gpu and not own.pinned.all():
                remedy = 'Pass pin_memory=True to a DataLoader, or device="cuda" to a ppa.Loader.'
                faults.append(("Batches for the GPU are not in pinned memory.", remedy))
    evidence, remedy = (" ".join(dict.fromkeys(it[n] for it in faults[:3])) for n in range(2))
    return RuleResult(bool(faults), evidence or f"The {fine}.", remedy)
