"""A `Loader`'s arguments, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ppa import flags
from ppa.engine.workers.process_pool import START_METHODS
from ppa.errors import InputError, require_int
from ppa.flags import StrPath
from ppa.pipeline.strategy import CACHES
from ppa.pytorch.distributed import RankInfo

Stores = Mapping[Any, float] | list[Any] | tuple[Any, ...]
"""The stores of a mixture with their weights, or a list of them to weigh by their sizes."""


@dataclass(frozen=True)
class Sharding:
    """How a training framework wants the samples shared between its ranks."""

    ranks: RankInfo | None = None
    """Those that get different samples, where the loader's arguments name none."""
    even: bool = True
    in_batches: bool = False
    """Ranks take turns by whole batches, so that gathered results are in the epoch's order."""
    splits_batches: bool = False
    """The batch size is that of all ranks together."""


@dataclass(frozen=True)
class OrderOptions:
    """A loader's arguments that choose an epoch's samples and order. None means the default."""

    batch_size: int | None
    shuffle: bool | Literal["full", "block"] | None
    seed: int
    drop_last: bool | None
    indices: Sequence[int] | None
    weights: Sequence[float] | None
    rank: int | None
    world_size: int | None
    even: bool
    sharding: Sharding = Sharding()

    def __post_init__(self) -> None:
        if self.shuffle not in (True, False, "full", "block", None):
            raise InputError(
                f'shuffle must be True, False, "full" or "block", not {self.shuffle!r}.'
            )
        if self.weights is not None and self.shuffle is False:
            raise InputError("weights draw at random, so they can't go with shuffle=False.")


@dataclass(frozen=True)
class ReadOptions:
    """A loader's arguments that say how samples are read, and by which workers."""

    store: StrPath | Stores | None
    verify: bool
    cache: str | None
    cache_dir: StrPath | None
    cache_size: flags.Quantity | None
    workers: int | None
    executor: str | None
    start_method: str | None
    skips: bool
    """Whether a bad sample is skipped."""

    def __post_init__(self) -> None:
        if self.cache:
            flags.parse_choice("cache", self.cache, (*CACHES, "partial"))
        if self.start_method:
            flags.parse_choice("start_method", self.start_method, START_METHODS)
        if self.executor is not None:
            flags.parse_choice("executor", self.executor, ("threads", "processes"))
        if self.workers is not None:
            require_int("workers", self.workers, least=0)
