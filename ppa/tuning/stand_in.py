"""Opening the `Loader` that stands in for a DataLoader, with that one's sharding and seeding."""

import inspect
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ppa.errors import InputError, StoreError, unknown_name_text
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.loader import Loader
from ppa.pytorch.samplers import DataLoaderSampling

_SPEED_OPTIONS = ("workers", "executor", "start_method", "cache")
_NEUTRAL_OPTIONS = (*_SPEED_OPTIONS, "seed", "verify", "cache_dir", "cache_size", "max_rejects")
"""Those that the original can do without, since they ask nothing of the batches."""
_DEVICE_OPTIONS = ("device", "normalize_on")
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric")


@dataclass(frozen=True)
class StandIn:
    """A DataLoader with the `Loader` options that `tune` was given for its replacement."""

    dataloader: Any
    options: dict[str, Any]

    def __post_init__(self) -> None:
        known = list(inspect.signature(Loader).parameters)[2:]
        for name in self.options.keys() - known:
            raise InputError(unknown_name_text("the option", name, known))

    @property
    def demands(self) -> list[str]:
        """The options that ask for batches which the original would not give."""
        defaults = inspect.signature(Loader).parameters
        given = (
            name for name, it in self.options.items() if str(it) != str(defaults[name].default)
        )
        return [name for name in given if name not in _NEUTRAL_OPTIONS]

    @property
    def speed_options(self) -> dict[str, str]:
        return {name: str(it) for name, it in self.options.items() if name in _SPEED_OPTIONS}

    @property
    def skipping(self) -> tuple[bool, str | float | None]:
        """Whether a build may leave bad samples out, and how many.

        Ranks that ppa shards must all have the same samples, whichever of them have a store.
        """
        skips = self.options.get("on_error") == "skip" and not self.is_sharded_by_ppa
        return skips, self.options.get("max_rejects")

    def for_timing(self) -> "StandIn":
        """The same on the CPU, since a forked process can't use CUDA."""
        on_cpu = {name: it for name, it in self.options.items() if name not in _DEVICE_OPTIONS}
        return StandIn(self.dataloader, on_cpu)

    @property
    def has_sharding_sampler(self) -> bool:
        return DataLoaderSampling.of(self.dataloader).own_ranks() is not None

    @property
    def is_sharded_by_ppa(self) -> bool:
        if self.has_sharding_sampler:
            return False
        if (world_size := self.options.get("world_size")) is not None:
            return bool(world_size > 1)
        return any(name in sys.modules for name in _FRAMEWORKS)

    @property
    def is_sharded(self) -> bool:
        return self.has_sharding_sampler or self.is_sharded_by_ppa

    def default_seed(self) -> int:
        """The script's seed for torch, so that runs differ as they did with the original."""
        if self.is_sharded_by_ppa:
            return int(os.environ.get("PL_GLOBAL_SEED", 0))
        seed = torch.initial_seed()
        return seed if seed < 2**32 else int(os.environ.get("RANK", 0))

    def open(self, pipeline: Pipeline, store: Path | None, **defaults: Any) -> Loader:
        """Open a loader. It raises `StoreError` even if the store only may be stale."""
        defaults["seed"] = defaults.get("seed", self.default_seed())
        defaults["world_size"] = None if self.is_sharded_by_ppa else 1
        given = {name: it for name, it in self.options.items() if it is not None}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* may differ from its source", UserWarning)
            try:
                return Loader(pipeline, store, **defaults | given)
            except UserWarning as doubt:
                raise StoreError(str(doubt)) from None
