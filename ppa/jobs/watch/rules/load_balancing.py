"""The rule that finds a straggling rank, or GPUs that are unevenly used."""

import numpy as np

from ppa.jobs.timeline import PHASES, JobTimeline, RecordArray
from ppa.jobs.watch.rules.result import NoDataError, RuleResult, on_node, require_readings
from ppa.units import format_duration


def _straggler(job: JobTimeline, steps: RecordArray, percent: float) -> RuleResult:
    """Judge the rank that others wait for: the one that spends the least time communicating."""

    def lead(column: str, row: int) -> float:
        means = np.nan_to_num(steps[column]).mean(1)
        return float(means[row] - np.median(np.delete(means, row)))

    row = int(steps.comm_s.mean(1).argmin())
    rank, wait_s = int(steps.rank[row, 0]), max(-lead("comm_s", row), 0)
    share = wait_s / steps.wall_s.mean()
    if 100 * share <= percent:
        evidence = f"No rank keeps the others waiting for over {share:.0%} of a step."
        return RuleResult(False, evidence)
    node = next(node for node in job.nodes if rank in node.ranks)
    where = "" if job.traced else on_node(job, node)
    phase = max((it for it in PHASES if it != "comm"), key=lambda it: lead(f"{it}_s", row))
    return RuleResult(
        True,
        f"Rank {rank}{where} keeps the others waiting for {format_duration(wait_s)} a step "
        f"({share:.0%}). Its {phase} phase is {format_duration(lead(f'{phase}_s', row))} longer.",
        "Even out the ranks' data and work, and check that rank's machine.",
    )


def _uneven_gpus(job: JobTimeline, points: float) -> RuleResult:
    uses = [
        (use, f"GPU {gpu}{on_node(job, node)}")
        for node, readings in require_readings(job, "gpu")
        for gpu, use in zip(node.gpus, readings.gpu.mean(0), strict=True)
    ]
    (low, idlest), (high, busiest) = min(uses), max(uses)
    return RuleResult(
        high - low > points,
        f"Mean use is {high:.0f}% for {busiest} and {low:.0f}% for {idlest}.",
        "Share the work evenly, as DistributedDataParallel does and DataParallel does not.",
    )


def load_balancing(job: JobTimeline, percent: float = 10, gpu_points: float = 20) -> RuleResult:
    results, steps = [], job.synchronized_steps
    if steps is not None and steps.shape[1] > 1:
        results.append(_straggler(job, steps, percent))
    if sum(len(node.gpus) for node in job.nodes) > 1:
        try:
            results.append(_uneven_gpus(job, gpu_points))
        except NoDataError:
            if not results:
                raise
    if not results:
        raise NoDataError("It needs several GPUs, or several ranks that communicate.")
    told = [result for result in results if result.fired] or results
    return RuleResult(told[0].fired, " ".join(it.evidence for it in told), told[0].remedy)
