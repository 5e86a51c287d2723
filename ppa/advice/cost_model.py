"""Throughput as the lowest of its bounds: CPU, bandwidth, IOPS, and what runs serially."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ppa.advice.scenario import TrainingScenario
from ppa.advice.split_costs import SplitCost, memory_bandwidth
from ppa.pipeline.strategy import BLOCK_BYTES, CACHED_SHARE, OPEN_BLOCKS
from ppa.results.run import Run
from ppa.stats import Estimate, sampling_margin
from ppa.storage.read_pool import LARGE_READS_IN_FLIGHT

SplitShares = Sequence[tuple[SplitCost, float]]
"""Splits with their shares of the samples."""

Uncertainty = Mapping[str, float]
"""Independent sources of error, with margins. One that two figures share cancels in a ratio."""

CPU_MARGIN = 0.08
"""The machine's drift between a profile and the run that it predicts."""
DISK_MARGIN = 0.03
SPLIT_MARGIN = 0.02
"""No predicted difference below this counts as real."""
COLD_CODEC_SLOWDOWN = 1.5
"""How much more CPU time than its parts a compressed store may take when it is read cold.

It keeps the cores and the disk busy at once, and then the system's own work for the reads,
which idle cores would absorb, competes with it.
"""
SERIAL_MARGIN = 0.5
BUILD_MARGIN = 0.35


@dataclass(frozen=True)
class ThroughputBound:
    kind: str
    samples_per_s: float
    doubts: Uncertainty = field(default_factory=dict)
    shortfall: float = 0.0
    """A further margin that reaches down only."""

    @property
    def estimate(self) -> Estimate:
        value, low, high = Estimate.around(self.samples_per_s, math.hypot(*self.doubts.values()))
        return Estimate(value, low * math.exp(-self.shortfall), high)


@dataclass(frozen=True)
class ThroughputPrediction:
    bounds: list[ThroughputBound]
    cached_share: float
    beyond_cores: int | None
    """The most cores timed, if this is for more."""
    drag: float = 1.0

    @property
    def binding(self) -> ThroughputBound:
        return min(self.bounds, key=lambda bound: bound.samples_per_s)

    @property
    def cautious_rate(self) -> float:
        return min(b.samples_per_s / (self.drag if b.kind == "cpu" else 1) for b in self.bounds)

    @property
    def rate(self) -> Estimate:
        return Estimate(*map(min, zip(*(bound.estimate for bound in self.bounds), strict=True)))


def lru_hit_rate(fits: float) -> float:
    """The share of reads that an LRU cache serves, when it holds `fits` of a reshuffled dataset."""
    return 1.0 if fits >= 1 else max(0.0, fits + (1 - fits) * math.log1p(-fits))


def _weighted_mean(blend: SplitShares, of: Callable[[SplitCost], float]) -> float:
    return sum(share * of(cost) for cost, share in blend)


def _ratio(capacity: float, demand: float) -> float:
    return capacity / demand if demand else math.inf


def _reads_per_sample(cost: SplitCost, shuffle: str) -> float:
    whole_blocks = shuffle == "block" and not cost.in_source
    blocks = cost.bytes_per_sample / BLOCK_BYTES if whole_blocks else math.inf
    return min(cost.rows_per_sample, blocks)


@dataclass(frozen=True)
class ResourceDemand:
    """What one sample takes of each resource. Every figure adds up over a mix."""

    name: str
    kind: str
    capacity: float
    per_sample: Callable[[SplitCost], float]


@dataclass(frozen=True)
class CostModel:
    run: Run
    setting: TrainingScenario

    def sampling(self, variation: float) -> float:
        about = self.run.about
        population = self.setting.source_samples
        # Any other size than the source's means other samples, of which none has been seen.
        unseen = population if population == about.source_samples else 10**12
        return sampling_margin(variation, about.sampled, unseen)

    def cacheable_bytes(self, cost: SplitCost) -> float:
        return 0 if self.setting.disk_of(cost).remote else cost.bytes_per_sample

    def _fits(self, blend: SplitShares) -> float:
        footprint = self.setting.samples * _weighted_mean(blend, self.cacheable_bytes)
        return self.setting.ram_bytes / footprint if footprint else 0

    def requests(self, blend: SplitShares, shuffle: str, in_memory: bool) -> float:
        """To object storage, in an epoch."""
        each = _weighted_mean(
            blend, lambda cost: self.setting.disk_of(cost).remote * _reads_per_sample(cost, shuffle)
        )
        return 0 if in_memory else self.setting.samples * each

    def cached_share(self, blend: SplitShares, shuffle: str) -> float:
        """Of the reads from local disks."""
        fits = self._fits(blend)
        streamed = shuffle == "full" and not any(cost.in_source for cost, _ in blend)
        return CACHED_SHARE * fits if streamed and fits < 1 else lru_hit_rate(fits)

    def _opening_us(self, cost: SplitCost, shuffle: str) -> float:
        """A sample's share of the time for which the cores wait for an epoch's first blocks.

        Half of those that are open are ahead of their use, and so are half of those in flight.
        """
        if shuffle != "block" or cost.in_source:
            return 0
        ahead = (OPEN_BLOCKS + LARGE_READS_IN_FLIGHT) / 2 * BLOCK_BYTES / self.setting.samples
        return 1e6 * min(ahead, cost.bytes_per_sample) / self.setting.store.bytes_per_s

    def demands(
        self, cores: int, cached: float, shuffle: str, in_memory: bool = False
    ) -> list[ResourceDemand]:
        """The resources, with their capacities in a second."""
        setting = self.setting

        def missed(cost: SplitCost) -> float:
            return 1 if setting.disk_of(cost).remote and not in_memory else 1 - cached

        def reads(cost: SplitCost) -> float:
            return missed(cost) * _reads_per_sample(cost, shuffle)

        def core_us(cost: SplitCost) -> float:
            if in_memory:
                return cost.memory_us or cost.warm_us
            if (disk := setting.disk_of(cost)).latency_s:  # the client's copy stands for a disk's
                client_us = reads(cost) * disk.request_cpu_us
                client_us += cost.bytes_per_sample * disk.byte_cpu_us
                return cost.warm_us + client_us + cores * self._opening_us(cost, shuffle)
            return cost.warm_us + missed(cost) * (cost.cold_us - cost.warm_us)

        def of_disk(name: str) -> list[ResourceDemand]:
            """In seconds of the disk's time, since files and shards may get different rates."""

            def on_it(cost: SplitCost) -> bool:
                return setting.same_disk or cost.in_source == (name == "source")

            def streaming_s(cost: SplitCost) -> float:
                return missed(cost) * cost.bytes_per_sample / setting.disk_of(cost).bytes_per_s

            def seeking_s(cost: SplitCost) -> float:
                return reads(cost) / setting.disk_of(cost).iops

            return [
                ResourceDemand(name, "bandwidth", 1, lambda cost: on_it(cost) * streaming_s(cost)),
                ResourceDemand(name, "iops", 1, lambda cost: on_it(cost) * seeking_s(cost)),
            ]

        def serial_us(cost: SplitCost) -> float:
            # The curve already holds whatever was serial at the core counts that were timed.
            if cost.timed_cores is None or cores <= cost.timed_cores:
                return 0
            moved = cost.raw_bytes_per_sample + self.run.stages[-1].bytes_out
            serial = max(cost.gil_us or 0, 1e6 * moved / memory_bandwidth(self.run, cores))
            return min(serial, core_us(cost) / cost.timed_cores)

        return [
            ResourceDemand(
                "cpu", "cpu", cores * 1e6, lambda c: core_us(c) * c.curve.stretch(cores)
            ),
            *of_disk("store"),
            *([] if setting.same_disk else of_disk("source")),
            ResourceDemand("serial", "serial", 1e6, serial_us),
        ]

    def predict(
        self, blend: SplitShares, cores: int, shuffle: str = "full", in_memory: bool = False
    ) -> ThroughputPrediction:
        cached = 1.0 if in_memory else self.cached_share(blend, shuffle)
        timed = min(cost.timed_cores or cores for cost, _ in blend)
        doublings = max(0.0, math.log2(cores / timed))
        local = (
            1.0
            if in_memory
            else 1 - _weighted_mean(blend, lambda c: self.setting.disk_of(c).remote)
        )
        compressed = (1 - cached * local) * _weighted_mean(blend, lambda cost: cost.codec != "none")
        bounds, drag = [], COLD_CODEC_SLOWDOWN**compressed
        for demand in self.demands(cores, cached, shuffle, in_memory):
            rate = _ratio(demand.capacity, _weighted_mean(blend, demand.per_sample))
            if rate < math.inf:
                lost = doublings * _weighted_mean(blend, lambda cost: cost.curve.loss_per_doubling)
                lost += math.log(drag)
                doubts = self._doubts(blend, demand, cached, min(cores, timed), doublings)
                bounds.append(
                    ThroughputBound(demand.kind, rate, doubts, lost if demand.kind == "cpu" else 0)
                )
        return ThroughputPrediction(bounds, cached * local, timed if cores > timed else None, drag)

    def _doubts(
        self,
        blend: SplitShares,
        demand: ResourceDemand,
        cached: float,
        cores: int,
        doublings: float,
    ) -> Uncertainty:
        total = _weighted_mean(blend, demand.per_sample)
        weighted = [(cost, share * demand.per_sample(cost) / total) for cost, share in blend]
        if demand.kind == "serial":
            return {"serial": SERIAL_MARGIN}
        if demand.kind == "cpu":
            doubts = {"drift": CPU_MARGIN, "cores": 0.05 * doublings}
            doubts["sample"] = self.sampling(
                _weighted_mean(weighted, lambda cost: cost.cpu_variation)
            )
            for cost, weight in weighted:
                timing = f"timing {cost.offline_stages}{cost.rewrites} on {cores} {cost.executor}"
                doubts[timing] = doubts.get(timing, 0) + weight * cost.margin
                doubts[f"reading {cost.variant}"] = weight * SPLIT_MARGIN
            return doubts
        disk = self.setting.source if demand.name == "source" else self.setting.store
        doubts = {"disk": DISK_MARGIN, f"probe {demand.name} {demand.kind}": disk.margin}
        if demand.kind == "bandwidth":
            doubts["sample"] = self.sampling(
                _weighted_mean(weighted, lambda cost: cost.bytes_variation)
            )
            doubts |= {f"size {cost.variant}": w * SPLIT_MARGIN for cost, w in weighted}
        if 0 < cached < 1:  # Linux's cache does better than LRU, at most by holding a fixed share
            doubts["cache"] = math.log((1 - cached) / (1 - self._fits(blend)))
        return doubts

    def size(self, blend: SplitShares) -> Estimate:
        stored = self.setting.samples * _weighted_mean(blend, lambda cost: cost.stored_bytes)
        return Estimate.around(
            stored, self.sampling(_weighted_mean(blend, lambda cost: cost.bytes_variation))
        )

    def build_time(self, blend: SplitShares) -> Estimate:
        """On all cores, reading the source cold."""
        setting = self.setting
        built = _weighted_mean(blend, lambda cost: not cost.in_source)
        source, source_bytes = setting.source, self.run.stages[0].bytes_out
        client_us = source.request_cpu_us / setting.outputs_per_sample
        client_us += source_bytes * source.byte_cpu_us
        cores = 1 if self.run.options.get("inline") else setting.cpus
        cpu_s = (_weighted_mean(blend, lambda c: c.build_cpu_us) + built * client_us) / 1e6 / cores
        reading_s = built * max(
            source_bytes / source.bytes_per_s, 1 / setting.outputs_per_sample / source.iops
        )
        writing_s = (
            _weighted_mean(blend, lambda cost: cost.stored_bytes) / setting.store.write_bytes_per_s
        )
        disk_s = reading_s + writing_s if setting.same_disk else max(reading_s, writing_s)
        return Estimate.around(setting.samples * max(cpu_s, disk_s), BUILD_MARGIN)
