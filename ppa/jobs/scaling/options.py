"""The options of `ppa scale`, and the configurations that they ask to time or to predict."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ppa.jobs import models

SCALINGS = ("weak", "strong")
DEFAULT_RANKS = (1, 2, 4, 8, 64)


class ScalingConfig(NamedTuple):
    """One way to train: an update method, a number of ranks, and each rank's batch size."""

    method: str
    ranks: int
    batch_size: int


@dataclass(frozen=True)
class ScalingOptions:
    """The parsed options of `ppa scale`, with the number of ranks that the machine can run."""

    model: models.ModelReference
    ranks: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    methods: tuple[str, ...]
    scalings: tuple[str, ...]
    rounds: int
    seconds: float
    """How long each configuration is timed in a round."""
    link_bytes_per_s: float | None
    latency_s: float | None
    ranks_per_node: int
    most_ranks: int
    """How many can each have a core or a GPU of their own."""
    on_gpu: bool

    @property
    def world_size(self) -> int:
        """The ranks to start: two at least if more are to be predicted, to probe the link."""
        fitting = max(count for count in self.ranks if count <= self.most_ranks)
        return max(fitting, min(2, self.most_ranks, self.ranks[-1]))

    def requested(self) -> list[tuple[str, ScalingConfig]]:
        """The result's rows. Weak scaling gives each rank the batch; strong shares it out."""
        product = itertools.product(self.scalings, self.batch_sizes, self.methods, self.ranks)
        return [
            (scaling, ScalingConfig(method, ranks, size // ranks if scaling == "strong" else size))
            for scaling, size, method, ranks in product
            if scaling == "weak" or size % ranks == 0
        ]

    def timed_configs(self) -> list[ScalingConfig]:
        """Those that fit, and one rank at each batch size, from which the others are predicted."""
        wanted = [config for _, config in self.requested()]
        timed = {it for it in wanted if it.ranks <= self.most_ranks}
        alone = {it._replace(ranks=1) for it in wanted if it.batch_size > 1 or it in timed}
        return sorted(timed | alone)

    def predicted_from(self) -> set[ScalingConfig]:
        """The configurations of one rank from which more ranks than fit are predicted."""
        timed, wanted = self.timed_configs(), (config for _, config in self.requested())
        return {nearest_one_rank(it, timed) for it in wanted if it.ranks > self.most_ranks}


def nearest_one_rank(config: ScalingConfig, timed: list[ScalingConfig]) -> ScalingConfig:
    """Of the timed configurations of one rank with the same method, the nearest in batch size."""
    alone = (it for it in timed if (it.method, it.ranks) == (config.method, 1))
    return min(alone, key=lambda it: abs(it.batch_size - config.batch_size))
