"""Parsing and formatting sizes, rates and times with their units.

The parsers raise `ValueError` with a message that reads on from the option's name.
"""

import math
import re
from collections.abc import Mapping

_PREFIXES = {"": 1.0} | {
    letter + binary: float(base**power)
    for power, letter in enumerate("kmgtp", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_SIZES = {f"{prefix}b": factor for prefix, factor in _PREFIXES.items()}
_RATES = {f"{unit}/s": factor for unit, factor in _SIZES.items()} | {
    f"{prefix}bit/s": factor / 8 for prefix, factor in _PREFIXES.items()
}
_TIMES = {"": 1.0, "us": 1e-6, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*")


def _parse(value: str | float, units: Mapping[str, float], examples: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        amount = float(value)
    else:
        match = _QUANTITY.fullmatch(str(value))
        if not match or match[2].lower() not in units:
            raise ValueError(f'takes a number with a unit, such as {examples}, not "{value}"')
        if re.match(r"[KMGTP]i?b(?!it)", match[2]):
            raise ValueError(f'"{value}" could mean bits or bytes. Write B for bytes, or bit')
        amount = float(match[1]) * units[match[2].lower()]
    if not 0 < amount < math.inf:
        raise ValueError(f'must be above zero, such as {examples}, not "{value}"')
    return amount


def parse_size(value: str | float) -> float:
    """Bytes, from a number of them or from text such as `1.5GiB`."""
    return _parse(value, _SIZES, "500GB or 1.5GiB")


def parse_rate(value: str | float) -> float:
    """Bytes a second, from a number of them or from text such as `10Gbit/s`."""
    return _parse(value, _RATES, "200MB/s or 10Gbit/s")


def parse_time(value: str | float) -> float:
    """Seconds, from a number of them or from text such as `5min`."""
    return _parse(value, _TIMES, "90s or 5min")


def parse_number(value: str | float) -> float:
    """A number above zero that has no unit."""
    try:
        return _parse(value, {"": 1.0}, "")
    except ValueError:
        raise ValueError(f'must be a plain number above zero, not "{value}"') from None


def format_number(value: float) -> str:
    """Three significant digits, which is as many as a timing supports: `12,300`, `4.56`."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{format_number(size)} {unit}"
        size /= 1000
    return f"{format_number(size)} PB"


def format_rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"


def format_time(seconds: float) -> str:
    for unit, length, limit in (("s", 1, 99.5), ("min", 60, 99.5), ("h", 3600, 48)):
        if seconds / length < limit:
            return f"{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"{format_number(seconds / 86400)} days"


def format_duration(seconds: float) -> str:
    """As `format_time`, but in milliseconds if it is short."""
    return f"{format_number(1000 * seconds)} ms" if seconds < 0.9995 else format_time(seconds)


def format_count(count: float, noun: str) -> str:
    """A count with its noun: `1 core`, `1,200 samples`."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
