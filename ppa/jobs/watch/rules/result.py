"""What a rule returns, and the checks with which it says that it lacks its data."""

from typing import NamedTuple

import numpy as np

from ppa.errors import install_command
from ppa.jobs.timeline import JobTimeline, NodeTimeline, RecordArray, select

MIN_STEPS, MIN_READINGS = 3, 4


class RuleResult(NamedTuple):
    """Whether a rule fired, with its evidence and the remedy to suggest."""

    fired: bool
    evidence: str
    remedy: str | None = None


class NoDataError(Exception):
    """Raised by a rule that does not apply to a job. The message says why."""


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
        remedy = f"Install it with: {install_command('gpu')}"
        raise NoDataError(f"NVML did not show the job's GPUs. {remedy}")


def require_readings(job: JobTimeline, metric: str) -> list[tuple[NodeTimeline, RecordArray]]:
    """Each node's readings during steps in which `metric` is known, if it has enough."""
    found = []
    for node in job.nodes:
        values = (readings := job.readings_during_steps[node.name])[metric]
        known = np.isfinite(values).all(1) if values.ndim > 1 else np.isfinite(values)
        if values.size and known.sum() >= MIN_READINGS:
            found.append((node, select(readings, known)))
    if not found:
        raise NoDataError(f"It needs {MIN_READINGS} readings of {metric} during steps.")
    return found


def on_node(job: JobTimeline, node: NodeTimeline) -> str:
    return f" on {node.name}" if len(job.nodes) > 1 else ""
