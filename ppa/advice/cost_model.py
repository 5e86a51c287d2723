"""The cost model: throughput as the lowest of the CPU, bandwidth, IOPS and serial bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ppa.advice.scenario import TrainingScenario
from ppa.advice.split_costs import SplitCost, memory_bandwidth
from ppa.pipeline.strategy import BLOCK_BYTES, CACHED_SHARE, OPEN_BLOCKS
from ppa.results.run import Run
from ppa.stats import Z90, Estimate, sampling_margin
from ppa.storage.read_pool import LARGE_READS_IN_FLIGHT

SplitShares = Sequence[tuple[SplitCost, float]]
"""The splits of a strategy, each with its share of the samples. A mix has several."""

Uncertainty = dict[str, float]
"""A margin for each independent source of error. Those that two rates share cancel in a ratio."""

LEAST_DRIFT, UNKNOWN_DRIFT = 0.03, 0.05
"""The deviation of a machine's speed between a profile and the run that it predicts.

It is taken to be that between a profile's rounds, within these: at least, and with only one round.
"""
DISK_MARGIN = 0.03
SPLIT_MARGIN = 0.02
"""No predicted difference below this counts as real."""
COLD_CODEC_SLOWDOWN = 1.5
"""How much more CPU time than its parts a compressed store may take when it is read cold.

It keeps the cores and the disk busy at once, and then the system's own work for the reads,
which idle cores would absorb, competes with it.
"""
UNTIMED_COLD_MARGIN = 1.0
"""On the CPU time that cold reads add, if that comes from the probe and not from a trial."""
SERIAL_MARGIN = 0.5
BUILD_MARGIN = 0.35


@dataclass(frozen=True)
class ThroughputBound:
    """The most samples a second that one resource, such as the CPU or the disk, allows."""

    kind: str
    samples_per_s: float
    uncertainty: Uncertainty
    downside: float
    """A further margin that reaches down only."""

    @property
    def estimate(self) -> Estimate:
        rate = Estimate.around(self.samples_per_s, math.hypot(*self.uncertainty.values()))
        return rate._replace(low=rate.low * math.exp(-self.downside))


@dataclass(frozen=True)
class ThroughputPrediction:
    """A strategy's predicted throughput: a bound for each resource, of which the lowest holds."""

    bounds: list[ThroughputBound]
    cached_share: float
    beyond_cores: int | None
    """The most cores timed, if this is for more."""
    cautious_rate: float
    """The rate if a codec takes as much CPU time as it may."""

    @property
    def bottleneck(self) -> ThroughputBound:
        return min(self.bounds, key=lambda bound: bound.samples_per_s)

    @property
    def rate(self) -> Estimate:
        return Estimate(*map(min, zip(*(bound.estimate for bound in self.bounds), strict=True)))


def lru_hit_rate(fits: float) -> float:
    """The share of reads that an LRU cache serves, when it holds `fits` of a reshuffled dataset."""
    return 1.0 if fits >= 1 else max(0.0, fits + (1 - fits) * math.log1p(-fits))


def _mean(blend: SplitShares, of: Callable[[SplitCost], float]) -> float:
    return sum(share * of(cost) for cost, share in blend)


def _reads_per_sample(cost: SplitCost, shuffle: str) -> float:
    whole_blocks = shuffle == "block" and not cost.in_source and cost.read_share == 1
    blocks = cost.bytes_per_sample / BLOCK_BYTES if whole_blocks else math.inf
    return min(cost.rows_per_sample, blocks)


@dataclass(frozen=True)
class ResourceDemand:
    """A resource's capacity in a second, and what one sample takes of it. It adds up over a mix."""

    name: str
    kind: str
    capacity: float
    per_sample: Callable[[SplitCost], float]


@dataclass(frozen=True)
class CostModel:
    """Predicts throughput, store size and build time from a profile, for a given machine."""

    run: Run
    setting: TrainingScenario

    def _sampling_margin(self, variation: float, residual: float) -> float:
        about = self.run.about
        # Any other size than the source's means other samples, of which none has been seen.
        is_source = self.setting.source_samples == about.source_samples
        population = about.source_rows if is_source else math.inf
        return sampling_margin(variation, residual, about.sampled, about.source_rows, population)

    def _size_margin(self, blend: SplitShares) -> float:
        return _mean(blend, lambda it: self._sampling_margin(it.bytes_variation, it.bytes_residual))

    def cacheable_bytes(self, cost: SplitCost) -> float:
        return 0 if self.setting.disk_of(cost).remote else cost.bytes_per_sample

    def _ram_share(self, blend: SplitShares) -> float:
        footprint = self.setting.samples * _mean(blend, self.cacheable_bytes)
        return self.setting.ram_bytes / footprint if footprint else 0

    def requests_per_epoch(self, blend: SplitShares, shuffle: str, in_memory: bool) -> float:
        """The requests to object storage in an epoch."""
        remote = [(cost, share) for cost, share in blend if self.setting.disk_of(cost).remote]
        each = _mean(remote, lambda cost: _reads_per_sample(cost, shuffle))
        return 0 if in_memory else self.setting.samples * each

    def cached_share(self, blend: SplitShares, shuffle: str) -> float:
        """The share of the reads from local disks that the page cache serves."""
        fits = self._ram_share(blend)
        streamed = shuffle == "full" and not any(cost.in_source for cost, _ in blend)
        return CACHED_SHARE * fits if streamed and fits < 1 else lru_hit_rate(fits)

    def _epoch_start_us(self, cost: SplitCost, shuffle: str) -> float:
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
        """Each resource that loading uses, when the page cache serves `cached` of the reads."""
        setting = self.setting

        def missed(cost: SplitCost) -> float:
            return 1 if setting.disk_of(cost).remote and not in_memory else 1 - cached

        def reads(cost: SplitCost) -> float:
            return missed(cost) * _reads_per_sample(cost, shuffle)

        def cpu_us(cost: SplitCost, cores: int = cores) -> float:
            if in_memory:
                return cost.core_us("memory", cores)
            warm_us = cost.core_us("warm", cores)
            if (disk := setting.disk_of(cost)).latency_s:  # the client's copy stands for a disk's
                client_us = reads(cost) * disk.request_cpu_us
                client_us += cost.read_bytes * disk.byte_cpu_us
                return warm_us + client_us + cores * self._epoch_start_us(cost, shuffle)
            cold_us = cost.core_us("block" if shuffle == "block" else "cold", cores)
            return warm_us + missed(cost) * (cold_us - warm_us)

        def of_disk(name: str) -> list[ResourceDemand]:
            """Demands in seconds of disk time, since files and shards may get different rates."""

            def on_it(cost: SplitCost) -> bool:
                return setting.same_disk or cost.in_source == (name == "source")

            def streaming_s(cost: SplitCost) -> float:
                return missed(cost) * cost.read_bytes / setting.disk_of(cost).bytes_per_s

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
            moved = cost.raw_bytes_per_sample * cost.read_share + self.run.stages[-1].bytes_out
            serial = max(cost.gil_us or 0, 1e6 * moved / memory_bandwidth(self.run, cores))
            return min(serial, cpu_us(cost, cost.timed_cores) / cost.timed_cores)

        return [
            ResourceDemand("cpu", "cpu", cores * 1e6, cpu_us),
            *of_disk("store"),
            *([] if setting.same_disk else of_disk("source")),
            ResourceDemand("serial", "serial", 1e6, serial_us),
        ]

    def predict(
        self, blend: SplitShares, cores: int, shuffle: str = "full", in_memory: bool = False
    ) -> ThroughputPrediction:
        """Predict the throughput of loading these splits on so many cores."""
        cached = 1.0 if in_memory else self.cached_share(blend, shuffle)
        timed = min(cost.timed_cores or cores for cost, _ in blend)
        doublings = max(0.0, math.log2(cores / timed))
        remote = 0 if in_memory else _mean(blend, lambda cost: self.setting.disk_of(cost).remote)
        hits = cached * (1 - remote)
        slowdown = COLD_CODEC_SLOWDOWN ** ((1 - hits) * _mean(blend, lambda c: c.codec != "none"))
        lost = doublings * _mean(blend, lambda c: c.curve.loss_per_doubling) + math.log(slowdown)
        bounds, cautious = [], math.inf
        for demand in self.demands(cores, cached, shuffle, in_memory):
            if not (total := _mean(blend, demand.per_sample)):
                continue
            rate, is_cpu = demand.capacity / total, demand.kind == "cpu"
            parts = [(cost, share * demand.per_sample(cost) / total) for cost, share in blend]
            if is_cpu:
                margins = self._cpu_uncertainty(parts, cores, hits < 0.5 and shuffle == "full")
                margins["cores"] = 0.05 * doublings
            elif demand.kind == "serial":
                margins = {"serial": SERIAL_MARGIN}
            else:
                margins = self._disk_uncertainty(parts, demand)
                if 0 < cached < 1:  # Linux's cache beats LRU, at most by holding a fixed share
                    margins["cache"] = math.log((1 - cached) / (1 - self._ram_share(blend)))
            bounds.append(ThroughputBound(demand.kind, rate, margins, lost if is_cpu else 0))
            cautious = min(cautious, rate / slowdown if is_cpu else rate)
        return ThroughputPrediction(bounds, hits, timed if cores > timed else None, cautious)

    def _cpu_uncertainty(self, parts: SplitShares, cores: int, is_cold: bool) -> Uncertainty:
        noise = parts[0][0].noise
        margins = {"drift": Z90 * (UNKNOWN_DRIFT if noise is None else max(noise, LEAST_DRIFT))}
        margins["sample"] = _mean(
            parts, lambda it: self._sampling_margin(it.cpu_variation, it.cpu_residual)
        )
        for cost, weight in parts:
            cold_margin = cost.cold_margin if is_cold else None
            trials = cost.split, cost.rewrites, cost.executor, min(cores, cost.timed_cores or cores)
            timing = f"timing {trials} {'warm' if cold_margin is None else 'cold'}"
            margins[timing] = weight * (cold_margin or cost.margin)
            margins[f"reading {cost.variant}"] = weight * SPLIT_MARGIN
            if is_cold and cold_margin is None and not self.setting.disk_of(cost).remote:
                guessed = max(1 - cost.warm_us / cost.cold_us, 0)
                margins[f"cold reads {cost.split}"] = weight * guessed * UNTIMED_COLD_MARGIN
        return margins

    def _disk_uncertainty(self, parts: SplitShares, demand: ResourceDemand) -> Uncertainty:
        disk = self.setting.source if demand.name == "source" else self.setting.store
        margins = {"disk": DISK_MARGIN, f"probe {demand.name} {demand.kind}": disk.margin}
        if demand.kind == "bandwidth":
            margins["sample"] = self._size_margin(parts)
            margins |= {f"size {cost.variant}": weight * SPLIT_MARGIN for cost, weight in parts}
        return margins

    def store_size(self, blend: SplitShares) -> Estimate:
        """The bytes of a store of the whole dataset."""
        stored = self.setting.samples * _mean(blend, lambda cost: cost.stored_bytes)
        return Estimate.around(stored, self._size_margin(blend))

    def build_time(self, blend: SplitShares) -> Estimate:
        """The seconds that building the store takes on all cores, with the source read cold."""
        setting = self.setting
        built = _mean(blend, lambda cost: not cost.in_source)
        source, source_bytes = setting.source, self.run.stages[0].bytes_out
        client_us = source.request_cpu_us / setting.outputs_per_sample
        client_us += source_bytes * source.byte_cpu_us
        cores = 1 if self.run.options.get("inline") else setting.cpus
        cpu_s = (_mean(blend, lambda c: c.build_cpu_us) + built * client_us) / 1e6 / cores
        reading_s = built * max(
            source_bytes / source.bytes_per_s, 1 / setting.outputs_per_sample / source.iops
        )
        writing_s = _mean(blend, lambda cost: cost.stored_bytes) / setting.store.write_bytes_per_s
        disk_s = reading_s + writing_s if setting.same_disk else max(reading_s, writing_s)
        return Estimate.around(setting.samples * max(cpu_s, disk_s), BUILD_MARGIN)
