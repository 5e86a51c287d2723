"""The options of `ppa forecast`."""

from dataclasses import dataclass

from ppa.jobs.models import ModelReference


@dataclass(frozen=True)
class ForecastOptions:
    """The training job to forecast: the checked arguments of `ppa.forecast`."""

    model: ModelReference
    batch_size: int
    """Of each rank."""
    optimizer: str
    ranks: int
    method: str
    link_bytes_per_s: float
    latency_s: float
    ranks_per_node: int
    loader_cores: float | None
    measure: str
    """Which operator calls to time, if the device is here: `new`, `all` or `none`."""
    budget_s: float
