"""From trials and probes to a row for each setting."""

import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields

import numpy as np

from ppa.jobs.scaling.communication import DEFAULT_LATENCY_S, NetworkLink, StepTiming, predict_step
from ppa.jobs.scaling.options import ScalingConfig, ScalingOptions
from ppa.stats import median_with_interval
from ppa.tabular import Row

_EFFICIENT, _MODEL_MARGIN = 0.9, 1.25
_FIGURES = (
    "step_ms", "low_ms", "high_ms", "compute_ms", "update_ms", "exposed_comm_ms", "hidden_comm_ms",
    "peak_bytes", "efficiency", "bottleneck", "samples_per_s", "target",
)  # fmt: skip


def median_timing(trials: Sequence[Row]) -> StepTiming:
    return StepTiming(
        *(statistics.median(row[it.name] for row in trials) for it in fields(StepTiming))
    )


@dataclass
class ScalingMeasurements:
    plan: ScalingOptions
    trials: list[Row] = field(default_factory=list)
    links: list[Row] = field(default_factory=list)
    gradient_bytes: int = 0
    too_large: int | None = None
    """The least batch size that ran out of memory."""

    def _of(self, cell: ScalingConfig) -> list[Row]:
        return [row for row in self.trials if all(row[k] == v for k, v in cell._asdict().items())]

    def probed(self, method: str) -> NetworkLink | None:
        if not (own := [row for row in self.links if row["method"] == method]):
            return None
        latency_s, rate = (
            statistics.median(it[k] for it in own) for k in ("latency_s", "bytes_per_s")
        )
        return NetworkLink(latency_s, rate, self.plan.on_gpu)

    def link(self, method: str) -> NetworkLink | None:
        """The one for predictions."""
        if rate := self.plan.link_bytes_per_s:
            return NetworkLink(self.plan.latency_s or DEFAULT_LATENCY_S, rate, True)
        return self.probed(method)

    def _alone(self, cell: ScalingConfig) -> StepTiming | None:
        """A batch of one, on which some layers can't train, is read off the next two sizes."""
        if own := self._of(cell._replace(ranks=1)):
            return median_timing(own)
        sizes = sorted({row["batch_size"] for row in self.trials if row["ranks"] == 1})[:2]
        known = [self._of(ScalingConfig(1, size, cell.method)) for size in sizes]
        if cell.batch_size > 1 or len(known) < 2 or not all(known):
            return None
        first, second = (np.array(astuple(median_timing(it))) for it in known)
        line = first - (second - first) / (sizes[1] - sizes[0]) * (sizes[0] - 1)
        return StepTiming(*np.clip(line, first / sizes[0], first).tolist())

    def _limit(
        self, cell: ScalingConfig, timing: StepTiming, ideal_ms: float, link: NetworkLink | None
    ) -> str:
        """What most of the time is lost to, against one rank that scaled perfectly."""
        alone = self._alone(cell)
        if not (alone and link) or ideal_ms >= _EFFICIENT * timing.step_ms:
            return "compute"
        latency, bandwidth = link.parts_ms(cell.method, cell.ranks, self.gradient_bytes)
        losses = {
            "latency" if latency > bandwidth else "bandwidth": timing.exposed_ms - alone.exposed_ms,
            "small_batch": alone.step_ms - ideal_ms,
            "contention": timing.compute_ms - alone.compute_ms,
        }
        return max(losses, key=losses.__getitem__)

    def _figures(self, scaling: str, cell: ScalingConfig) -> Row | None:
        if self.too_large and cell.batch_size >= self.too_large:
            return dict.fromkeys(_FIGURES) | {"bottleneck": "memory"}
        measured, alone, size = (
            cell.ranks <= self.plan.most_ranks,
            self._alone(cell),
            self.gradient_bytes,
        )
        link = self.probed(cell.method) if measured else self.link(cell.method)
        if trials := self._of(cell if measured else cell._replace(ranks=1)):
            median, low, high = median_with_interval([row["step_ms"] for row in trials])
            spread = low / median, high / median
        else:
            spread = 1.0, 1.0
        if measured and trials:
            timing = median_timing(trials)
        elif not measured and alone and link:
            timing = predict_step(alone, cell.method, cell.ranks, size, link)
            spread = spread[0] / _MODEL_MARGIN, spread[1] * _MODEL_MARGIN
        else:
            return None
        shared = cell.ranks if scaling == "strong" else 1
        whole = self._alone(cell._replace(batch_size=cell.batch_size * shared))
        ideal_ms, rate = whole and whole.step_ms / shared, 1000 * cell.batch_size / timing.step_ms
        moving_ms = sum(link.parts_ms(cell.method, cell.ranks, size)) if link else 0
        added_ms = timing.exposed_ms - (alone.exposed_ms if alone else 0)
        return {
            "step_ms": timing.step_ms,
            "low_ms": timing.step_ms * spread[0],
            "high_ms": timing.step_ms * spread[1],
            "compute_ms": timing.compute_ms,
            "update_ms": timing.step_ms - timing.compute_ms,
            "exposed_comm_ms": timing.exposed_ms,
            "hidden_comm_ms": max(moving_ms - max(added_ms, 0), 0) * (cell.method == "allreduce"),
            "peak_bytes": max((it or 0 for row in trials for it in row["peak_bytes"]), default=0)
            or None,
            "efficiency": ideal_ms and ideal_ms / timing.step_ms,
            "bottleneck": self._limit(cell, timing, ideal_ms or timing.step_ms, link),
            "samples_per_s": rate * cell.ranks,
            "target": rate * min(cell.ranks, self.plan.ranks_per_node),
        }

    def rows(self) -> list[Row]:
        return [
            {
                "scaling": scaling,
                "method": cell.method,
                "ranks": cell.ranks,
                "batch_size": cell.batch_size,
            }
            | {
                "basis": "measured" if cell.ranks <= self.plan.most_ranks else "predicted",
                **figures,
            }
            for scaling, cell in self.plan.settings()
            if (figures := self._figures(scaling, cell))
        ]
