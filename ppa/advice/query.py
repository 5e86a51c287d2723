"""The options of `ppa recommend`: the machine, dataset and goal that advice is asked for."""

import math
from dataclasses import dataclass, fields
from typing import Any

from ppa import flags
from ppa.errors import InputError
from ppa.flags import DISK_PRESETS, DiskRating, flag_name
from ppa.units import format_size, parse_number, parse_size

OBJECTIVES = ("speed", "time", "cost")


@dataclass(frozen=True)
class AdviceQuery:
    """The parsed options of `ppa recommend`. None means as profiled, or no limit."""

    cpus: int | None = None
    disk: DiskRating | None = None
    source_disk: DiskRating | None = None
    iops: float | None = None
    ram: float | None = None
    storage: float | None = None
    """Both in bytes."""
    dataset_size: int | None = None
    target: float | None = None
    objective: str = "speed"
    weights: tuple[float, ...] = ()
    """Of build time, storage and throughput. If given, they replace `objective`."""
    epochs: int = 100
    cpu_price: float = 0.04
    storage_price: float = 0.08
    request_price: float = 0.0004
    """Of a core-hour, a GB-month, and 1,000 requests to object storage."""
    mix: bool = False
    exact: bool = False

    @classmethod
    def of(cls, **options: Any) -> "AdviceQuery":
        """Parse options as a user gives them, such as `ram="80GB"`. None takes the default."""
        if unknown := options.keys() - {it.name for it in fields(cls)}:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given = {name: value for name, value in options.items() if value is not None}
        if "objective" in given and "weights" in given:
            raise InputError(
                "--weights is an objective of its own. Give it or --objective, not both."
            )
        return cls(**{name: _parse_option(name, value) for name, value in given.items()})

    def as_flags(self) -> list[str]:
        """The command-line flags that give this query."""
        values = {it.name: getattr(self, it.name) for it in fields(self)}
        if self.names_a_disk and not self.ram:  # naming a disk makes reads cold already
            del values["ram"]
        return [
            flag_name(name) if value is True else f"{flag_name(name)} {_format_option(name, value)}"
            for name, value in values.items()
            if value != getattr(AdviceQuery, name)
        ]

    @property
    def names_a_disk(self) -> bool:
        return any(value is not None for value in (self.disk, self.source_disk, self.iops))


def _parse_option(name: str, value: Any) -> Any:
    if name in ("ram", "request_price") and value in (0, "0"):  # no cache; a server of one's own
        return 0.0
    flag = flag_name(name)
    match name:
        case "mix" | "exact":
            return bool(value)
        case "cpus" | "dataset_size" | "epochs":
            return flags.parse_count(flag, value)
        case "disk" | "source_disk":
            return flags.parse_disk(flag, value)
        case "objective":
            return flags.parse_choice(flag, value, OBJECTIVES)
        case "ram" | "storage":
            return flags.parse_value(flag, parse_size, value)
    return flags.parse_value(flag, _parse_weights if name == "weights" else parse_number, value)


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


def _format_option(name: str, value: Any) -> str:
    match name:
        case "disk" | "source_disk":
            return format_disk_flag(value)
        case "ram" | "storage":
            return _format_size_flag(value)
        case "weights":
            return ",".join(f"{weight:.15g}" for weight in value)
    return str(value).removesuffix(".0")


def _format_size_flag(size: float) -> str:
    """A size such as `25GB`, or in bytes if rounding would change it."""
    short = format_size(size).replace(" ", "").replace(",", "") if size else "0"
    return short if not size or math.isclose(parse_size(short), size) else f"{size:.15g}B"


def format_disk_flag(rating: DiskRating) -> str:
    """The value of `--disk` for this disk: a preset's name, or a rate."""
    presets = (name for name, preset in DISK_PRESETS.items() if preset == rating)
    return next(presets, f"{_format_size_flag(rating.bytes_per_s)}/s")
