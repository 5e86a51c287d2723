"""Reading the values that commands and their Python twins share. Errors name the flag."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

from ppa.errors import InputError, require_int, unknown_name_text
from ppa.units import parse_number, parse_rate

T = TypeVar("T")

StrPath = str | os.PathLike[str]
Quantity = str | float
CommaList = str | int | Iterable[Any]
"""A list, or one comma-separated string."""


class DiskRating(NamedTuple):
    bytes_per_s: float
    iops: float | None = None

    def busy_s(self, bytes_read: int, reads: int) -> float:
        return max(bytes_read / self.bytes_per_s, reads / self.iops if self.iops else 0)


DISK_PRESETS = {
    "hdd": DiskRating(180e6, 150),
    "sata-ssd": DiskRating(530e6, 80_000),
    "nvme": DiskRating(3e9, 400_000),
    "gp3": DiskRating(125 * 2**20, 3_000),
    "s3": DiskRating(1e9, 2_000),
}


def parse_value(flag: str, parse: Callable[[Any], T], value: Any) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{flag} {error}.") from None


def parse_optional(flag: str, parse: Callable[[Any], T], value: Any) -> T | None:
    return None if value is None else parse_value(flag, parse, value)


def parse_count(flag: str, value: Any) -> int:
    """A whole number above zero, which text may write as `1_300_000` or `1.3e6`."""
    if isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            value = int(float(value)) if float(value).is_integer() else value
    return require_int(flag, value)


def parse_reject_limit(flag: str, value: Quantity | None, samples: int) -> int:
    """How many samples may be skipped: a number, or a share such as `2%`."""
    if value is None:
        return max(10, samples // 100)
    if isinstance(value, str) and value.strip().endswith("%"):
        return int(parse_value(flag, parse_number, value.strip()[:-1]) * samples / 100)
    return parse_count(flag, value)


def parse_list(flag: str, value: CommaList, parse: Callable[[Any], T]) -> tuple[T, ...]:
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = tuple(dict.fromkeys(map(parse, value if isinstance(value, Iterable) else [value])))
    if not items:
        raise InputError(f"{flag} is empty. Give at least one value, or leave it out.")
    return items


def parse_choice(flag: str, value: Any, valid: Collection[str]) -> str:
    if value not in valid:
        raise InputError(unknown_name_text(flag, value, valid))
    return str(value)


def parse_choices(flag: str, value: CommaList, valid: Collection[str]) -> tuple[str, ...]:
    whole = (
        [value] if isinstance(value, str) and value in valid else value
    )  # a name may have commas
    return parse_list(flag, whole, lambda item: parse_choice(flag, item, valid))


def parse_disk(flag: str, value: Quantity) -> DiskRating:
    if isinstance(value, str) and value[:1].isalpha():
        if value.lower() not in DISK_PRESETS:
            raise InputError(
                f"{unknown_name_text(flag, value, DISK_PRESETS)} Or give a rate, such as 200MB/s."
            )
        return DISK_PRESETS[value.lower()]
    return DiskRating(parse_value(flag, parse_rate, value))
