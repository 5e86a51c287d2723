"""A step's graph of operator calls, reduced to the few groups that predictors take as input."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ppa.jobs.forecast.capture import PHASES, OperatorCall

SEGMENTS_PER_PHASE = 4
QUANTITIES = ("calls", "flops", "bytes", "kept_bytes", "gradient_bytes")


class OperatorGroup(NamedTuple):
    """The summed calls, FLOPs and bytes of one kind of operator in a slice of a step's phase."""

    phase: str
    segment: int
    kind: str
    quantities: Sequence[float]


class StepGraph(NamedTuple):
    """A training step as groups of operator calls, and how many tensors pass between them."""

    groups: list[OperatorGroup]
    edges: list[tuple[int, int, int]]
    """From one group to another, and how many tensors pass."""

    @classmethod
    def of(cls, calls: Sequence[OperatorCall]) -> Self:
        keys = []
        for phase in PHASES:
            own = [it for it in calls if it.phase == phase]
            segments = 1 if phase == "optimizer" else SEGMENTS_PER_PHASE
            keys += [(phase, n * segments // len(own), it.work.kind) for n, it in enumerate(own)]
        indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        sums, edges = np.zeros((len(indices), len(QUANTITIES))), Counter[tuple[int, int]]()
        for key, it in zip(keys, calls, strict=True):
            sums[indices[key]] += 1, it.work.flops, it.work.bytes, it.kept_bytes, it.gradient_bytes
            edges.update((indices[keys[before]], indices[key]) for before in it.producers)
        groups = [OperatorGroup(*key, sums[index].tolist()) for key, index in indices.items()]
        return cls(groups, [(*pair, count) for pair, count in edges.items()])

    @classmethod
    def from_json(cls, data: Any) -> Self:
        return cls([OperatorGroup(*it) for it in data[0]], [tuple(it) for it in data[1]])

    @property
    def quantities(self) -> Any:
        """An array of groups × `QUANTITIES`."""
        return np.array([it.quantities for it in self.groups])

    @property
    def totals(self) -> dict[str, float]:
        return dict(zip(QUANTITIES, self.quantities.sum(0).tolist(), strict=True))
