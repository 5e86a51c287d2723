"""A step's operators in groups: those of one kind, in one stretch of one phase."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ppa.jobs.forecast.capture import PHASES, OperatorCall

SEGMENTS_PER_PHASE = 4
QUANTITIES = ("calls", "flops", "bytes", "kept_bytes", "gradient_bytes")


class OperatorGroup(NamedTuple):
    phase: str
    stretch: int
    kind: str
    quantities: Sequence[float]


class StepGraph(NamedTuple):
    groups: list[OperatorGroup]
    edges: list[tuple[int, int, int]]
    """From one group to another, and how many tensors pass."""

    @classmethod
    def of(cls, nodes: Sequence[OperatorCall]) -> Self:
        keys = []
        for phase in PHASES:
            own = [it for it in nodes if it.phase == phase]
            stretches = 1 if phase == "optimizer" else SEGMENTS_PER_PHASE
            keys += [(phase, n * stretches // len(own), it.work.kind) for n, it in enumerate(own)]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        sums, edges = np.zeros((len(places), len(QUANTITIES))), Counter[tuple[int, int]]()
        for key, it in zip(keys, nodes, strict=True):
            sums[places[key]] += 1, it.work.flops, it.work.bytes, it.kept_bytes, it.gradient_bytes
            edges.update((places[keys[before]], places[key]) for before in it.after)
        groups = [OperatorGroup(*key, sums[place].tolist()) for key, place in places.items()]
        return cls(groups, [(*pair, count) for pair, count in edges.items()])

    @classmethod
    def from_json(cls, data: Any) -> Self:
        return cls([OperatorGroup(*it) for it in data[0]], [tuple(it) for it in data[1]])

    @property
    def quantities(self) -> Any:
        return np.array([it.quantities for it in self.groups])

    @property
    def totals(self) -> dict[str, float]:
        return dict(zip(QUANTITIES, self.quantities.sum(0).tolist(), strict=True))
