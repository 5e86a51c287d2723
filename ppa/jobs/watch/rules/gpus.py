"""The rules that find underused GPUs."""

import numpy as np

from ppa.jobs.timeline import JobTimeline
from ppa.jobs.watch.rules.result import RuleResult, on_node, require_gpus, require_readings


def low_gpu_utilization(
    job: JobTimeline, p95_percent: float = 70, p5_percent: float = 10
) -> RuleResult:
    require_gpus(job)
    spans = [
        (np.percentile(use, 5), np.percentile(use, 95), f"GPU {gpu}{on_node(job, node)}")
        for node, readings in require_readings(job, "gpu")
        for gpu, use in zip(node.gpus, readings.gpu.T, strict=True)
    ]
    _, high, name = min(spans, key=lambda span: span[1])
    if high < p95_percent:
        evidence = f"The use of {name} stays below {high:.0f}% for 95% of the time."
        return RuleResult(True, evidence, "Give each step more work, or remove what it waits for.")
    low, high, name = min(spans)
    return RuleResult(
        low < p5_percent,
        f"The use of {name} ranges from {low:.0f}% to {high:.0f}% (5th and 95th percentiles).",
        "It works in bursts. Look for waits between them: data, logging or checkpoints.",
    )


def batch_size(job: JobTimeline, percent: float = 70) -> RuleResult:
    require_gpus(job)
    cpu, gpu, memory = (
        max(np.percentile(it[metric], 95, axis=0).max() for _, it in require_readings(job, metric))
        for metric in ("cpu", "gpu", "gpu_memory_share")
    )
    return RuleResult(
        bool(np.max([cpu, gpu, memory]) < percent),
        f"The 95th percentiles are {cpu:.0f}% for the CPU, {gpu:.0f}% for the GPU and "
        f"{memory:.0f}% for its memory.",
        "Raise the batch size, or use a smaller machine.",
    )
