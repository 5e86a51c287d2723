"""The CPU time and bytes of a sample at each split and codec, estimated in SQL from trials."""

import itertools
import math
from dataclasses import dataclass

from ppa.pipeline.strategy import NONE, ORIGINAL, Variant
from ppa.results.run import Run
from ppa.tabular import Row

MIN_CODEC_SAVING = 0.05
"""A codec that saves less, as any does on JPEGs, is a candidate only if it was asked for."""


@dataclass(frozen=True)
class CoreTimeCurve:
    """A sample's core time at each core count, relative to that at the highest count measured."""

    points: tuple[tuple[int, float], ...]

    def stretch(self, cores: int) -> float:
        """The factor for this many cores: interpolated between timed counts, and level beyond."""
        for (below, at_below), (above, at_above) in itertools.pairwise(self.points):
            if cores < above:
                fraction = math.log(max(cores, below) / below) / math.log(above / below)
                return float(at_below * (at_above / at_below) ** fraction)
        return 1.0

    @property
    def loss_per_doubling(self) -> float:
        """The logarithm of the efficiency lost over the last doubling, or a guess without one."""
        if len(self.points) < 2:
            return 0.1
        (below, at_below), (above, _) = self.points[-2:]
        return max(0.0, -math.log(at_below) / math.log2(above / below))


@dataclass(frozen=True)
class SplitCost:
    """The CPU time and bytes of one sample at a split, codec and executor: a row of `costs`."""

    split: str
    rewrites: str
    codec: str
    executor: str
    ordinal: int
    offline_stages: int
    eligible: bool
    reason: str | None
    rows_per_sample: float
    bytes_per_sample: float
    raw_bytes_per_sample: float
    bytes_variation: float
    cpu_variation: float
    bytes_residual: float
    cpu_residual: float
    build_cpu_us: float
    decompress_us: float
    psnr_db: float | None
    worst_error: float | None
    read_share: float
    warm_us: float
    cold_us: float
    block_us: float | None
    memory_us: float | None
    gil_us: float | None
    timed_cores: int | None
    margin: float
    cold_margin: float | None
    noise: float | None
    curve: CoreTimeCurve
    cold_curve: CoreTimeCurve

    @property
    def variant(self) -> Variant:
        return self.split, self.rewrites, self.codec

    @property
    def is_timed(self) -> bool:
        """Whether a trial ran its online stages. If not, its times are guesses to plan with."""
        return self.timed_cores is not None

    @property
    def in_source(self) -> bool:
        """Whether the split stores nothing, so that every epoch reads the source."""
        return self.split in (NONE, ORIGINAL)

    def core_us(self, state: str, cores: int) -> float:
        """A sample's core time on so many cores: `warm`, `cold`, cold by `block`, or `memory`."""
        if state == "memory":
            return (self.memory_us or self.warm_us) * self.curve.stretch(cores)
        timed = {"warm": self.warm_us, "block": self.block_us}.get(state)
        core_us, curve = (timed, self.curve) if timed else (self.cold_us, self.cold_curve)
        # The curves are of uncompressed stores. Decompressing waits for no other core.
        return core_us + max(core_us - self.decompress_us, 0) * (curve.stretch(cores) - 1)

    @property
    def read_bytes(self) -> float:
        """What loading a sample reads. Of a video, that is only a clip."""
        return self.bytes_per_sample * self.read_share

    @property
    def stored_bytes(self) -> float:
        """What a sample adds to the disk."""
        return 0.0 if self.in_source else self.bytes_per_sample


def split_costs(run: Run) -> list[SplitCost]:
    """The run's costs, without codecs that save too little."""

    def curve(cost: Row, column: str) -> CoreTimeCurve:
        keys = ("offline_stages", "rewrites", "executor")
        rows = (row for row in run.speedups if all(row[key] == cost[key] for key in keys))
        return CoreTimeCurve(tuple((row["cores"], row[column]) for row in rows))

    def is_wanted(row: Row) -> bool:
        saves = row["bytes_per_sample"] < (1 - MIN_CODEC_SAVING) * row["raw_bytes_per_sample"]
        return saves or row["codec"] == "none" or "codecs" in run.options["given"]

    rows = filter(is_wanted, run.costs)
    return [
        SplitCost(**row, curve=curve(row, "stretch"), cold_curve=curve(row, "cold_stretch"))
        for row in rows
    ]


def memory_bandwidth(run: Run, cores: int) -> float:
    """Bytes a second that so many cores can copy, extrapolated from the last two probes."""
    probes = [probe for probe in run.probes if probe.medium == "memory"]
    if len(probes) < 2:
        return math.inf
    before, last = probes[-2:]
    growth = math.log(last.bytes_per_s / before.bytes_per_s, last.concurrency / before.concurrency)
    best = max(probe.bytes_per_s for probe in probes)
    return float(best * max(cores / last.concurrency, 1) ** min(max(growth, 0), 1))
