"""What a rule gives, and how it says that it lacks its data."""

from typing import NamedTuple

import numpy as np

from ppa.errors import install_command
from ppa.jobs.timeline import JobTimeline, NodeTimeline, RecordArray, select

MIN_STEPS, MIN_READINGS = 3, 4


class RuleResult(NamedTuple):
    fired: bool
    evidence: str
    remedy: str | None = None


class NoDataError(Exception):
    """The rule does not apply. The message says why."""


def require_steps(job: JobTimeline, least: int = MIN_STEPS) -> None:
    if max(map(len, job.ranks.values()), default=0) < least:
        raise NoDataError(f"It needs {least} steps after the first.")


def require_loader(job: JobTimeline) -> None:
    require_steps(job)
    if np.isnan(job.steps.data_s).all():
        raise NoDataError("No batch came from a DataLoader or a ppa.Loader.")


def require_gpus(job: JobTimeline) -> None:
    if not any(node.uses_gpu for node in job.nodes):
        raise NoDataError("The job used no GPU.")
    if not any(node.gpus for node in job.nodes):
        raise NoDataError(
            f"NVML did not show the job's GPUs. Install it with: {install_command('gpu')}"
        )


def require_readings(job: JobTimeline, metric: str) -> list[tuple[NodeTimeline, RecordArray]]:
    """For each node that has enough of them, those during steps in which `metric` is known."""
    found = []
    for node in job.nodes:
        values = (readings := job.during_steps(node))[metric]
        known = np.isfinite(values).all(1) if values.ndim > 1 else np.isfinite(values)
        if values.size and known.sum() >= MIN_READINGS:
            found.append((node, select(readings, known)))
    if not found:
        raise NoDataError(f"It needs {MIN_READINGS} readings of {metric} during steps.")
    return found


def on_node(job: JobTimeline, node: NodeTimeline) -> str:
    return f" on {node.name}" if len(job.nodes) > 1 else ""
