"""What a forecast is asked for."""

from dataclasses import dataclass
from typing import Self

from ppa import flags
from ppa.flags import Quantity
from ppa.jobs import models
from ppa.jobs.ranks.task import UPDATE_METHODS
from ppa.jobs.scaling.communication import DEFAULT_LATENCY_S
from ppa.units import parse_number, parse_rate, parse_time


@dataclass(frozen=True)
class ForecastOptions:
    model: models.ModelReference
    batch_size: int
    """Of each rank."""
    optimizer: str
    ranks: int
    method: str
    link_bytes_per_s: float
    latency_s: float
    ranks_per_node: int
    loader_cores: float | None

    @classmethod
    def of(
        cls, model: models.ModelReference, *, batch_size: Quantity, optimizer: str, ranks: Quantity,
        method: str, link: Quantity, latency: Quantity | None, ranks_per_node: Quantity,
        loader_cores: Quantity | None,
    ) -> Self:  # fmt: skip
        return cls(
            models.resolve_model(model),
            flags.parse_count("--batch-size", batch_size),
            flags.parse_choice("--optimizer", optimizer, models.OPTIMIZERS),
            flags.parse_count("--ranks", ranks),
            flags.parse_choice("--method", method, UPDATE_METHODS),
            flags.parse_value("--link", parse_rate, link),
            flags.parse_optional("--latency", parse_time, latency) or DEFAULT_LATENCY_S,
            flags.parse_count("--ranks-per-node", ranks_per_node),
            flags.parse_optional("--loader-cores", parse_number, loader_cores),
        )
