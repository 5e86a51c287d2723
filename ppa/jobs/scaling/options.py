"""Which settings are timed, and which are only predicted."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ppa import flags
from ppa.errors import InputError
from ppa.flags import CommaList, Quantity
from ppa.jobs import models
from ppa.jobs.ranks.task import UPDATE_METHODS
from ppa.units import parse_rate, parse_time

SCALINGS = ("weak", "strong")
_DEFAULT_RANKS = (1, 2, 4, 8, 64)


class ScalingConfig(NamedTuple):
    ranks: int
    batch_size: int
    """Of each rank."""
    method: str


@dataclass(frozen=True)
class ScalingOptions:
    model: models.ModelReference
    ranks: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    methods: tuple[str, ...]
    scalings: tuple[str, ...]
    rounds: int
    seconds: float
    """For which each cell is timed in a round."""
    link_bytes_per_s: float | None
    latency_s: float | None
    ranks_per_node: int
    most_ranks: int
    """That each have a core or a GPU of their own."""
    on_gpu: bool

    @classmethod
    def of(
        cls, model: models.ModelReference, *, ranks: CommaList | None, batch_sizes: CommaList, methods: CommaList,
        scaling: CommaList, rounds: Quantity, duration: Quantity, link: Quantity | None,
        latency: Quantity | None, ranks_per_node: Quantity, most_ranks: int, on_gpu: bool,
    ) -> Self:  # fmt: skip
        def counts(flag: str, value: Any) -> tuple[int, ...]:
            return flags.parse_list(flag, value, lambda item: flags.parse_count(flag, item))

        if latency is not None and link is None:
            raise InputError("--latency describes a --link. Give that too, as in --link 100Gbit/s.")
        wanted = _DEFAULT_RANKS if ranks is None else counts("--ranks", ranks)
        return cls(
            models.resolve_model(model),
            tuple(sorted({1, *wanted})),
            tuple(sorted(counts("--batch-sizes", batch_sizes))),
            flags.parse_choices("--methods", methods, UPDATE_METHODS),
            flags.parse_choices("--scaling", scaling, SCALINGS),
            flags.parse_count("--rounds", rounds),
            flags.parse_value("--duration", parse_time, duration),
            flags.parse_optional("--link", parse_rate, link),
            flags.parse_optional("--latency", parse_time, latency),
            flags.parse_count("--ranks-per-node", ranks_per_node),
            most_ranks,
            on_gpu,
        )

    @property
    def world_size(self) -> int:
        """Two at least if any more are to be predicted, for the sake of probing the link."""
        fitting = max(count for count in self.ranks if count <= self.most_ranks)
        return max(fitting, min(2, self.most_ranks, self.ranks[-1]))

    def settings(self) -> list[tuple[str, ScalingConfig]]:
        """Weak scaling gives each rank the batch, and strong scaling shares it out."""
        product = itertools.product(self.scalings, self.batch_sizes, self.methods, self.ranks)
        return [
            (scaling, ScalingConfig(ranks, size // ranks if scaling == "strong" else size, method))
            for scaling, size, method, ranks in product
            if scaling == "weak" or size % ranks == 0
        ]

    def cells(self) -> list[ScalingConfig]:
        """With one rank's at each batch size, from which the others are predicted."""
        wanted = [cell for _, cell in self.settings()]
        timed = {cell for cell in wanted if cell.ranks <= self.most_ranks}
        alone = {cell._replace(ranks=1) for cell in wanted if cell.batch_size > 1 or cell in timed}
        return sorted(timed | alone)
