"""The data of the report's map: the best strategy by cores, disk, RAM and storage limit."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ppa.advice.advice import Advice, candidate_search
from ppa.advice.choice import CandidateChoice, find_winner
from ppa.advice.query import AdviceQuery
from ppa.advice.scenario import TrainingScenario
from ppa.flags import DISK_PRESETS, DiskRating

CORES = (1, 2, 4, 8, 16, 32, 64)
DISK_RATES = (20e6, 50e6, 100e6, 200e6, 500e6, 1e9, 2e9, 5e9, 10e9)
_MAX_STORAGE_LIMITS = 6


@dataclass(frozen=True)
class WinnerMap:
    """The best strategy at every point of a grid of cores, disks, RAM and storage limits.

    Each axis holds values of the `AdviceQuery` field of its name.
    """

    query: AdviceQuery
    """The advice's query, with single splits only, and with every read cold unless it gave RAM."""
    cpus: list[int]
    disk: list[DiskRating | None]
    """Rates in rising order with None, the profiled disk, in its place; and then the presets."""
    ram: list[float]
    storage: list[float | None]
    profiled_bytes_per_s: float
    picks: list[CandidateChoice | None]
    """In the order of the axes' product. None where nothing fits."""


def _round_up(size: float) -> float:
    step = 10 ** max(math.floor(math.log10(size)) - 1, 0)
    return float(math.ceil(size / step) * step)


def _pick_round_sizes(sizes: Iterable[float], most: int) -> set[float]:
    """At most `most` of these sizes, rounded up. Those closest below another are dropped first."""
    kept = sorted({_round_up(size) for size in sizes if size})
    while len(kept) > most:
        kept.remove(min(itertools.pairwise(kept), key=lambda pair: pair[1] / pair[0])[0])
    return set(kept)


def build_winner_map(advice: Advice) -> WinnerMap:
    run, base = advice.run, advice.question
    base = replace(base, cpus=advice.setting.cpus, ram=base.ram or 0.0, mix=False)
    usable = [c for c in advice.candidates if len(c.blend) == 1 and c.blend[0][0].eligible]
    footprints = [advice.setting.samples * c.blend[0][0].bytes_per_sample for c in usable]
    stores = [c.bytes_total for c in usable]

    own = TrainingScenario.of(run, AdviceQuery()).store.bytes_per_s
    presets = sorted(DISK_PRESETS.values())
    rates = {None, base.disk, *map(DiskRating, DISK_RATES)}.difference(presets)
    disks = sorted(rates, key=lambda it: (it.bytes_per_s, 1) if it else (own, 0)) + presets
    cpus = sorted({*CORES, run.about.cpus, advice.setting.cpus})
    profiled_ram = float(f"{run.about.ram_bytes:.3g}")
    rams = sorted({0.0, profiled_ram, base.ram or 0.0, *_pick_round_sizes(footprints, 3)})
    too_little = min(filter(None, stores), default=0) / 2
    sizes = {*_pick_round_sizes([too_little, *stores], _MAX_STORAGE_LIMITS), base.storage}
    limits = [*sorted(filter(None, sizes)), None]

    picks: list[CandidateChoice | None] = []
    for cores, disk, ram in itertools.product(cpus, disks, rams):
        query = replace(base, cpus=cores, disk=disk, ram=ram, storage=None)
        search = candidate_search(run, query)
        singles = search.singles()
        for storage in limits:  # a limit only strikes candidates out, so they are found once
            limited = replace(search, query=replace(query, storage=storage))
            picks.append(find_winner(search, map(limited.apply_limits, singles)))
    return WinnerMap(base, cpus, disks, rams, limits, own, picks)
