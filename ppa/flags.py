"""Options that a command shares with its Python function: declaring them, and parsing values.

A parser's error names the flag, or for a Python caller its argument.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from ppa.errors import InputError, require_int, unknown_name_text
from ppa.units import parse_number, parse_rate
from ppa.wording import spell

T = TypeVar("T")

StrPath = str | os.PathLike[str]
Quantity = str | float
CommaList = str | int | Iterable[Any]
"""A list, or one comma-separated string."""


class Flag(NamedTuple):
    """How an argument of a public function shows in its command's help."""

    metavar: str | None
    help: str
    panel: str | None = None


SCRATCH = Flag("DIR", "A folder on the disk that the store would use; else this one.")
ALLOW_FROZEN = Flag(None, "Also take splits after a random stage.")


def declares_flags(function: T) -> T:
    """Move each `Flag` from the annotations to `function.flags`, so that `help` stays readable."""
    declared = vars(function)["flags"] = {}
    for name, hint in function.__annotations__.items():
        if get_origin(hint) is Annotated:
            function.__annotations__[name], declared[name] = get_args(hint)
    return function


def flag_name(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def database_path(db: StrPath | None) -> Path:
    """The results file: `db`, else `$PPA_DB`, else `ppa.duckdb`."""
    return Path(db or os.environ.get("PPA_DB") or "ppa.duckdb").expanduser().resolve()


class DiskRating(NamedTuple):
    """A disk's bandwidth and, if it has such a limit, its reads a second."""

    bytes_per_s: float
    iops: float | None = None

    def busy_s(self, bytes_read: int, reads: int) -> float:
        """How long the disk takes to serve these reads."""
        return max(bytes_read / self.bytes_per_s, reads / self.iops if self.iops else 0)


DISK_PRESETS = {
    "hdd": DiskRating(180e6, 150),
    "sata-ssd": DiskRating(530e6, 80_000),
    "nvme": DiskRating(3e9, 400_000),
    "gp3": DiskRating(125 * 2**20, 3_000),
    "s3": DiskRating(1e9, 2_000),
}


def parse_value(flag: str, parse: Callable[[Any], T], value: Any) -> T:
    """Call `parse`, and turn its `ValueError` into an error that names the flag."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{spell(flag)} {error}.") from None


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
        raise InputError(f"{spell(flag)} is empty. Give at least one value, or leave it out.")
    return items


def parse_choice(flag: str, value: Any, valid: Collection[str]) -> str:
    if value not in valid:
        raise InputError(unknown_name_text(flag, value, valid))
    return str(value)


def parse_choices(flag: str, value: CommaList, valid: Collection[str]) -> tuple[str, ...]:
    if isinstance(value, str) and value in valid:  # a name may have commas
        return (value,)
    return parse_list(flag, value, lambda item: parse_choice(flag, item, valid))


def parse_disk(flag: str, value: Quantity) -> DiskRating:
    """A rate, or the name of a preset."""
    if not (isinstance(value, str) and value[:1].isalpha()):
        return DiskRating(parse_value(flag, parse_rate, value))
    if value.lower() not in DISK_PRESETS:
        unknown = unknown_name_text(flag, value, DISK_PRESETS)
        raise InputError(f"{unknown} Or give a rate, such as 200MB/s.")
    return DISK_PRESETS[value.lower()]
