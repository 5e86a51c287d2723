"""Turning timed trials and link probes into the rows of `ppa scale`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ppa.jobs.ranks.trainers import StepTiming
from ppa.jobs.scaling.communication import DEFAULT_LATENCY_S, NetworkLink, predict_step
from ppa.jobs.scaling.interference import Interference
from ppa.jobs.scaling.options import ScalingConfig, ScalingOptions, nearest_one_rank
from ppa.stats import median_with_interval
from ppa.tabular import Row

_EFFICIENT, _MODEL_MARGIN = 0.9, 1.25
_TIMES = ("step", "low", "high", "compute", "update", "exposed_comm", "hidden_comm")
TIME_COLUMNS = tuple(f"{it}_ms" for it in _TIMES)
_FIGURES = (*TIME_COLUMNS, "peak_bytes", "efficiency", "bottleneck", "samples_per_s", "target")


def median_timing(trials: Sequence[Row]) -> StepTiming:
    return StepTiming._make(statistics.median(it[n] for it in trials) for n in StepTiming._fields)


@dataclass
class ScalingMeasurements:
    """The trials and link probes of a `ppa scale` run, from which its rows are worked out."""

    options: ScalingOptions
    trials: list[Row] = field(default_factory=list)
    links: list[Row] = field(default_factory=list)
    gradient_bytes: int = 0
    too_large: int | None = None
    """The least batch size that ran out of memory."""

    def _trials(self, config: ScalingConfig) -> list[Row]:
        return [row for row in self.trials if config._asdict().items() <= row.items()]

    def _probed_link(self, method: str) -> NetworkLink | None:
        if not (own := [row for row in self.links if row["method"] == method]):
            return None
        latency_s = statistics.median(it["latency_s"] for it in own)
        rate = statistics.median(it["bytes_per_s"] for it in own)
        return NetworkLink(latency_s, rate, self.options.on_gpu)

    def link(self, method: str) -> NetworkLink | None:
        """The link that predictions use: the user's, or else the probed one."""
        if rate := self.options.link_bytes_per_s:
            return NetworkLink(self.options.latency_s or DEFAULT_LATENCY_S, rate, True)
        return self._probed_link(method)

    def _one_rank(self, config: ScalingConfig) -> StepTiming | None:
        """One rank's step. A batch of one, which some layers refuse, is extrapolated."""
        if own := self._trials(config._replace(ranks=1)):
            return median_timing(own)
        sizes = sorted({row["batch_size"] for row in self.trials if row["ranks"] == 1})[:2]
        known = [self._trials(ScalingConfig(config.method, 1, size)) for size in sizes]
        if config.batch_size > 1 or len(known) < 2 or not all(known):
            return None
        first, second = np.array([median_timing(it) for it in known])
        line = first - (second - first) / (sizes[1] - sizes[0]) * (sizes[0] - 1)
        return StepTiming(*np.clip(line, first / sizes[0], first).tolist())

    def _slowest_rank(self, config: ScalingConfig, alone: StepTiming) -> StepTiming:
        """The step of the slowest of that many ranks, before they communicate."""
        trials = self._trials(nearest_one_rank(config, self.options.timed_configs()))
        shares = (statistics.median(it[name] for it in trials) for name in Interference._fields)
        return Interference(*shares).slowest_of(config.ranks, alone)

    def _bottleneck(
        self, config: ScalingConfig, timing: StepTiming, ideal_ms: float, link: NetworkLink | None
    ) -> str:
        """What most of the time is lost to, against one rank that scaled perfectly."""
        alone = self._one_rank(config)
        if not (alone and link) or ideal_ms >= _EFFICIENT * timing.step_ms:
            return "compute"
        latency, bandwidth = link.parts_ms(config.method, config.ranks, self.gradient_bytes)
        losses = {
            "latency" if latency > bandwidth else "bandwidth": timing.exposed_ms - alone.exposed_ms,
            "small_batch": alone.step_ms - ideal_ms,
            "contention": timing.compute_ms - alone.compute_ms,
        }
        return max(losses, key=losses.__getitem__)

    def _figures(self, scaling: str, config: ScalingConfig, measured: bool) -> Row | None:
        method, ranks, batch_size = config
        if self.too_large and batch_size >= self.too_large:
            return dict.fromkeys(_FIGURES) | {"bottleneck": "memory"}
        alone, link = self._one_rank(config), (self._probed_link if measured else self.link)(method)
        trials = self._trials(config if measured else config._replace(ranks=1))
        if measured and trials:
            timing, margin = median_timing(trials), 1.0
        elif not measured and alone and link:
            slowest = self._slowest_rank(config, alone)
            timing = predict_step(slowest, method, ranks, self.gradient_bytes, link)
            margin = _MODEL_MARGIN
        else:
            return None
        steps_ms = [row["step_ms"] for row in trials]
        median, low, high = median_with_interval(steps_ms) if trials else (1, 1, 1)
        shared = ranks if scaling == "strong" else 1
        whole = self._one_rank(config._replace(batch_size=batch_size * shared))
        ideal_ms, rate = whole and whole.step_ms / shared, 1000 * batch_size / timing.step_ms
        moving_ms = sum(link.parts_ms(method, ranks, self.gradient_bytes)) if link else 0
        added_ms = max(timing.exposed_ms - (alone.exposed_ms if alone else 0), 0)
        peaks = [it for row in trials for it in row["peak_bytes"] if it]
        return {
            "step_ms": timing.step_ms,
            "low_ms": timing.step_ms * low / median / margin,
            "high_ms": timing.step_ms * high / median * margin,
            "compute_ms": timing.compute_ms,
            "update_ms": timing.step_ms - timing.compute_ms,
            "exposed_comm_ms": timing.exposed_ms,
            "hidden_comm_ms": max(moving_ms - added_ms, 0) if method == "allreduce" else 0.0,
            "peak_bytes": max(peaks, default=None),
            "efficiency": ideal_ms and ideal_ms / timing.step_ms,
            "bottleneck": self._bottleneck(config, timing, ideal_ms or timing.step_ms, link),
            "samples_per_s": rate * ranks,
            "target": rate * min(ranks, self.options.ranks_per_node),
        }

    def rows(self) -> list[Row]:
        rows = []
        for scaling, config in self.options.requested():
            basis = "measured" if config.ranks <= self.options.most_ranks else "predicted"
            if figures := self._figures(scaling, config, basis == "measured"):
                rows.append({"scaling": scaling, **config._asdict(), "basis": basis, **figures})
        return rows
