"""What `recommend` is asked, checked."""

import math
from dataclasses import dataclass
from typing import Any

from ppa import flags
from ppa.errors import InputError
from ppa.flags import DISK_PRESETS, CommaList, DiskRating, Quantity
from ppa.units import format_size, parse_number, parse_size

OBJECTIVES = ("speed", "time", "cost")


@dataclass(frozen=True)
class CloudPrices:
    cpu_hour: float = 0.04
    gb_month: float = 0.08
    thousand_requests: float = 0.0004


@dataclass(frozen=True)
class AdviceQuery:
    """None means: as profiled, or no limit."""

    cpus: int | None = None
    disk: DiskRating | None = None
    source_disk: DiskRating | None = None
    iops: float | None = None
    ram_bytes: float | None = None
    storage_bytes: float | None = None
    dataset_size: int | None = None
    target: float | None = None
    objective: str = "speed"
    """One of `OBJECTIVES`, or "weights"."""
    weights: tuple[float, ...] = ()
    epochs: int = 100
    prices: CloudPrices = CloudPrices()
    mix: bool = False
    exact: bool = False

    @classmethod
    def of(
        cls,
        *,
        cpus: Quantity | None = None,
        disk: Quantity | None = None,
        source_disk: Quantity | None = None,
        iops: Quantity | None = None,
        ram: Quantity | None = None,
        storage: Quantity | None = None,
        dataset_size: Quantity | None = None,
        target: Quantity | None = None,
        objective: str | None = None,
        weights: CommaList | None = None,
        epochs: Quantity | None = None,
        cpu_price: Quantity | None = None,
        storage_price: Quantity | None = None,
        request_price: Quantity | None = None,
        mix: bool = False,
        exact: bool = False,
    ) -> "AdviceQuery":
        if objective is not None and weights is not None:
            raise InputError(
                "--weights is an objective of its own. Give it or --objective, not both."
            )
        default = "weights" if weights is not None else "speed"
        return cls(
            cpus=None if cpus is None else flags.parse_count("--cpus", cpus),
            disk=None if disk is None else flags.parse_disk("--disk", disk),
            source_disk=None
            if source_disk is None
            else flags.parse_disk("--source-disk", source_disk),
            iops=flags.parse_optional("--iops", parse_number, iops),
            ram_bytes=0.0 if ram in (0, "0") else flags.parse_optional("--ram", parse_size, ram),
            storage_bytes=flags.parse_optional("--storage", parse_size, storage),
            dataset_size=None
            if dataset_size is None
            else flags.parse_count("--dataset-size", dataset_size),
            target=flags.parse_optional("--target", parse_number, target),
            objective=default
            if objective is None
            else flags.parse_choice("--objective", objective, OBJECTIVES),
            weights=flags.parse_optional("--weights", _parse_weights, weights) or (),
            epochs=cls.epochs if epochs is None else flags.parse_count("--epochs", epochs),
            prices=CloudPrices(
                flags.parse_optional("--cpu-price", parse_number, cpu_price)
                or CloudPrices.cpu_hour,
                flags.parse_optional("--storage-price", parse_number, storage_price)
                or CloudPrices.gb_month,
                _request_price(request_price),
            ),
            mix=mix,
            exact=exact,
        )

    def as_flags(self) -> list[str]:
        """The options that ask this of `ppa recommend`."""
        plain, cold = AdviceQuery(), self.names_a_disk and not self.ram_bytes
        values = {
            "--cpus": self.cpus,
            "--disk": self.disk and format_disk_flag(self.disk),
            "--source-disk": self.source_disk and format_disk_flag(self.source_disk),
            "--iops": self.iops,
            "--ram": None if cold or self.ram_bytes is None else _format_size_flag(self.ram_bytes),
            "--storage": self.storage_bytes and _format_size_flag(self.storage_bytes),
            "--dataset-size": self.dataset_size,
            "--target": self.target,
            "--objective": self.objective in OBJECTIVES[1:] and self.objective,
            "--weights": ",".join(f"{weight:.15g}" for weight in self.weights),
            "--epochs": self.epochs != plain.epochs and self.epochs,
            "--cpu-price": self.prices != plain.prices and self.prices.cpu_hour,
            "--storage-price": self.prices != plain.prices and self.prices.gb_month,
            "--request-price": self.prices.thousand_requests != CloudPrices.thousand_requests
            and f"{self.prices.thousand_requests:.15g}",
        }
        given = [f"{flag} {value}".removesuffix(".0") for flag, value in values.items() if value]
        return given + ["--mix"] * self.mix + ["--exact"] * self.exact

    @property
    def names_a_disk(self) -> bool:
        return any(value is not None for value in (self.disk, self.source_disk, self.iops))


def _request_price(value: Quantity | None) -> float:
    if value in (0, "0"):  # as on a server of one's own
        return 0.0
    return (
        flags.parse_optional("--request-price", parse_number, value)
        or CloudPrices.thousand_requests
    )


def _format_size_flag(size: float) -> str:
    """Short if that loses nothing."""
    short = format_size(size).replace(" ", "").replace(",", "") if size else "0"
    return short if not size or math.isclose(parse_size(short), size) else f"{size:.15g}B"


def format_disk_flag(rating: DiskRating) -> str:
    presets = (name for name, preset in DISK_PRESETS.items() if preset == rating)
    return next(presets, f"{_format_size_flag(rating.bytes_per_s)}/s")


def _parse_weights(value: Any) -> tuple[float, ...]:
    try:
        weights = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        weights = ()
    if len(weights) != 3 or not all(0 <= weight < 1e9 for weight in weights) or not any(weights):
        raise ValueError(
            "takes three numbers of zero or more, for build time, storage and throughput, "
            f'such as 1,0,2, not "{value}"'
        )
    return weights
