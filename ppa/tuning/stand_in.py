"""A DataLoader that `tune` was given, and the options of the `Loader` that may stand in for it."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from ppa.engine.draws import derive_seed
from ppa.errors import InputError, unknown_name_text
from ppa.pytorch.distributed import UnknownRankError, resolve_ranks
from ppa.pytorch.from_torch.streams.convert import is_stream
from ppa.pytorch.loader import Loader
from ppa.pytorch.samplers import DataLoaderSampling

_SPEED_OPTIONS = ("workers", "executor", "start_method", "cache")
_NEUTRAL_OPTIONS = (*_SPEED_OPTIONS, "seed", "verify", "cache_dir", "cache_size", "max_rejects")
"""Those that the original can do without, since they ask nothing of the batches."""
FRAMEWORKS = ("lightning", "pytorch_lightning", "accelerate")
"""Those that shard a DataLoader for a script."""
_MOST_SCRIPT_SEED = 2**32
"""Unless a script seeds it, torch takes a seed that is far larger."""

_loaders_seeded = defaultdict[tuple[int, int | None], Iterator[int]](itertools.count)


def has_several_ranks() -> bool:
    with contextlib.suppress(UnknownRankError):
        return resolve_ranks().world_size > 1
    return True


def uses_framework() -> bool:
    """Whether the script has imported one that shards a DataLoader for it."""
    return any(name in sys.modules for name in FRAMEWORKS)


def launcher_seed() -> int:
    """A seed that ranks share without asking each other: that of Lightning's `seed_everything`."""
    return int(seed) if (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdigit() else 0


def next_seed(seed: int, rank: int | None = None) -> int:
    """`seed` for the first loader, and another for each later one, as DataLoaders differ.

    Loaders that give one `rank`'s share are counted apart, since only those are made on every rank.
    """
    earlier = next(_loaders_seeded[seed, rank])
    return derive_seed(seed, earlier, "/loader") % _MOST_SCRIPT_SEED if earlier else seed


@dataclass(frozen=True)
class StandIn:
    """A DataLoader, or a library's wrapper of one, with the `Loader` options for its stand-in."""

    original: Any
    options: dict[str, Any]

    def __post_init__(self) -> None:
        is_dataset = isinstance(self.original, data.Dataset) and not self.is_stream
        if is_dataset or not hasattr(self.original, "__iter__"):
            kind = type(self.original).__name__
            raise InputError(f"ppa.tune takes a DataLoader, not a {kind}. Wrap a dataset in one.")
        known = list(inspect.signature(Loader).parameters)[2:]
        for name in self.options.keys() - known:
            raise InputError(unknown_name_text("the option", name, known))

    @property
    def is_stream(self) -> bool:
        return is_stream(self.original)

    @property
    def demands(self) -> list[str]:
        """The options that ask for batches which the original would not give."""
        usual = {name: it.default for name, it in inspect.signature(Loader).parameters.items()}
        usual["device"] = getattr(self.original, "device", None) or "cpu"
        given = (name for name, it in self.options.items() if str(it) != str(usual[name]))
        return sorted(name for name in given if name not in _NEUTRAL_OPTIONS)

    @property
    def speed_options(self) -> dict[str, str]:
        return {name: str(it) for name, it in self.options.items() if name in _SPEED_OPTIONS}

    @property
    def has_sharding_sampler(self) -> bool:
        dataloader = getattr(self.original, "loader", self.original)  # as timm wraps it
        is_plain = isinstance(dataloader, data.DataLoader)
        return is_plain and DataLoaderSampling.of(dataloader).own_ranks() is not None

    @property
    def may_be_sharded(self) -> bool:
        """Whether the ranks share the samples, or a framework may yet have them do so."""
        return self.has_sharding_sampler or "world_size" in self.options or uses_framework()

    @property
    def may_drop_bad_samples(self) -> bool:
        """Whether a build may. Ranks that ppa shards need the same samples, stored or not."""
        skips = self.options.get("on_error") == "skip"
        return skips and (self.has_sharding_sampler or not has_several_ranks())

    def script_seed(self) -> int:
        """Torch's seed, so that runs differ as they did with the original.

        With several ranks and no seed from the script it is fixed, as a `DistributedSampler`'s is.
        """
        if (seed := torch.initial_seed()) < _MOST_SCRIPT_SEED or not has_several_ranks():
            return seed % _MOST_SCRIPT_SEED
        with contextlib.suppress(UnknownRankError):  # ranks that read it all need their own orders
            return 0 if self.has_sharding_sampler else resolve_ranks().rank
        return 0

    @functools.cached_property
    def own_seed(self) -> int:
        """The loader's, until the ranks share its samples."""
        return next_seed(self.script_seed())

    def on_cpu(self) -> "StandIn":
        """The same with no other device, for a forked process, which can't use CUDA."""
        return StandIn(self.original, self.options | {"device": "cpu", "normalize_on": None})
