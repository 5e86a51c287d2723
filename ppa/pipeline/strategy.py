"""A strategy: all that is chosen about how a pipeline is stored and read."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ppa.errors import InputError, require_int, unknown_name_text

NONE, PACKED = "none", "packed"
ORIGINAL = "original"
"""In place of a split: the user's own dataset, in torch's DataLoader."""
SOURCE = "source"
"""In place of a stage: reading the source."""
EXECUTORS = ("threads", "processes", "dataloader")
CODECS = ("none", "lz4", "zstd", "gzip")
CACHES = ("cold", "warm", "memory")
SHUFFLES = ("full", "block")
BATCH_SIZE = 64
"""Where neither an argument nor a DataLoader gives one."""
SHARD_BYTES = 256 * 2**20
CACHED_SHARE = 0.9
"""Of the RAM, what a store that does not fit keeps in the page cache."""
OPEN_BLOCKS = 16
"""How many blocks `shuffle="block"` draws from at any moment."""
BLOCK_BYTES = 4 * 2**20
"""How much `shuffle="block"` reads at once."""

REWRITES = {
    "scale": (1, 16_384),
    "grey": None,
    "cap": (1, 16_384),
    "jpeg": (1, 100),
    "float16": None,
}
"""In the order in which they apply, with the range of the number that each takes."""

Shares = tuple[tuple[str, float], ...]
Variant = tuple[str, str, str]
"""A split, its rewrites and its codec: what a profile knows the costs of."""


@dataclass(frozen=True)
class Strategy:
    """The choices of how a pipeline is stored and read: its split, codec, shuffle and workers."""

    shares: Shares
    """Each split in use, with its share of the samples."""
    codec: str = "none"
    shard_bytes: int = SHARD_BYTES
    shuffle: str = "full"
    workers: int | None = None
    executor: str | None = None
    """None leaves `workers` or `executor` to the loader."""
    rewrites: str = ""
    """The inexact ones, such as `cap256+jpeg90`."""

    def __post_init__(self) -> None:
        if self.codec not in CODECS:
            raise InputError(unknown_name_text("codec", self.codec, CODECS))
        if self.shuffle not in SHUFFLES:
            raise InputError(unknown_name_text("shuffle mode", self.shuffle, SHUFFLES))
        if self.executor not in (None, *EXECUTORS):
            raise InputError(unknown_name_text("executor", self.executor, EXECUTORS))
        if self.workers is not None:
            require_int("workers", self.workers)
        object.__setattr__(self, "rewrites", format_rewrites(parse_rewrites(self.rewrites)))
        if self.rewrites and len(self.shares) > 1:
            raise InputError("rewrites apply to a single split, and not to a mix. Leave one out.")

    @classmethod
    def at(cls, split: str, **parts: Any) -> "Strategy":
        """The strategy that keeps every sample at one split."""
        return cls(((split, 1.0),), **parts)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Strategy":
        return cls(**{**data, "shares": tuple(data["shares"].items())})

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "shares": dict(self.shares)}

    @property
    def split(self) -> str:
        """The split or the mix, as `--split` takes it."""
        if len(self.shares) == 1:
            return self.shares[0][0]
        return ",".join(f"{split}={share:g}" for split, share in self.shares)

    @property
    def stored_as(self) -> "Strategy":
        """The strategy with only the parts that change its store."""
        return Strategy(self.shares, self.codec, self.shard_bytes, rewrites=self.rewrites)

    @property
    def variant(self) -> Variant:
        return self.split, self.rewrites, self.codec

    @property
    def strategy_id(self) -> str:
        """The split, then each part that is not the default: `resize/lz4/w8`."""
        parts = [
            self.split,
            self.rewrites,
            self.codec != "none" and self.codec,
            self.shard_bytes != SHARD_BYTES and f"shard{self.shard_bytes}",
            self.shuffle != "full" and self.shuffle,
            self.executor != "threads" and self.executor,
            self.workers and f"w{self.workers}",
        ]
        return "/".join(part for part in parts if part)


def parse_rewrites(text: str) -> dict[str, int]:
    """Each rewrite's number, or 0 if it takes none."""
    found = {}
    for word in str(text).split("+") if text else ():
        parts = re.fullmatch(r"(float16|[a-z]+)([0-9]{0,6})", word.strip())
        name, number = (parts[1], int(parts[2] or 0)) if parts else ("", 0)
        low, high = REWRITES.get(name) or (0, 0)
        if name not in REWRITES or name in found or not low <= number <= high:
            raise InputError(
                f'"{word}" is not a rewrite, or comes twice. Join with "+" any of scaleSIDE, grey, '
                "capSIDE, jpegQUALITY (1 to 100) and float16, as in cap256+jpeg90."
            )
        found[name] = number
    return {name: found[name] for name in REWRITES if name in found}


def format_rewrites(rewrites: Mapping[str, int]) -> str:
    return "+".join(f"{name}{number or ''}" for name, number in rewrites.items())


def parse_shares(split: str | Mapping[str, float], names: Collection[str]) -> Shares:
    """Read a split's name or a mix such as `packed=0.4,resize=0.6`, in the order of `names`."""
    if isinstance(split, Mapping):
        pairs: list[tuple[str, Any]] = list(split.items())
    elif split in names or "=" not in split:
        pairs = [(split, 1.0)]
    else:
        pairs = [entry.strip().rpartition("=")[::2] for entry in split.split(",")]
    advice = "A mix gives each split once, with shares that add up to 1: packed=0.4,resize=0.6."
    try:
        shares = {name.strip(): float(share) for name, share in pairs}
    except (TypeError, ValueError):
        raise InputError(f'--split "{split}" has a share that is not a number. {advice}') from None
    for name in shares:
        if name not in names:
            raise InputError(unknown_name_text("split", name, names))
    whole = math.isclose(sum(shares.values()), 1, abs_tol=0.011)  # lets 0.33 stand for a third
    if len(shares) < len(pairs) or min(shares.values(), default=0) < 0 or not whole:
        raise InputError(f'--split "{split}" is not a valid mix. {advice}')
    used = [(name, shares[name]) for name in names if shares.get(name)]
    return tuple(used) if len(used) > 1 else ((used[0][0], 1.0),)
