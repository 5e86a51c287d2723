"""What `profile` is asked, checked."""

import os
from dataclasses import dataclass, replace

from ppa import flags, machine
from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import InputError, require_int
from ppa.flags import CommaList, Quantity
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import find_split, splits_of
from ppa.pipeline.strategy import (
    CACHES,
    CODECS,
    EXECUTORS,
    NONE,
    SHARD_BYTES,
    SHUFFLES,
    format_rewrites,
    parse_rewrites,
)
from ppa.units import parse_size, parse_time

MAX_WORKERS = 1024


@dataclass(frozen=True)
class ProfileOptions:
    samples: int | None
    budget_s: float
    batch_size: int
    seed: int
    scratch: str
    splits: tuple[str, ...]
    codecs: tuple[str, ...]
    cache: tuple[str, ...]
    workers: tuple[int, ...]
    executors: tuple[str, ...]
    """Empty leaves them to the planner."""
    shard_sizes: tuple[int, ...]
    shuffles: tuple[str, ...]
    """Empty leaves the mode to the advice."""
    given: tuple[str, ...]
    """The axes that the user listed. All their values are timed, not only the promising ones."""
    allow_frozen: bool
    allow_lossy: bool
    rewrites: tuple[str, ...]
    """Empty leaves them to the planner."""
    cpus: int | None
    disk_bytes_per_s: float | None
    iops: float | None
    swap: bool
    own_workers: int | None
    """Of the user's own DataLoader, if that was given."""
    inline: bool
    """Whether the user's code works only in the process that made it, and so on one core."""

    @classmethod
    def of(
        cls,
        pipeline: Pipeline,
        *,
        samples: Quantity | None = None,
        budget: Quantity = "60s",
        batch_size: int = 64,
        seed: int = 0,
        scratch: str | os.PathLike[str] | None = None,
        splits: CommaList | None = None,
        codecs: CommaList | None = None,
        cache: CommaList | None = None,
        workers: CommaList | None = None,
        executors: CommaList | None = None,
        shard_sizes: CommaList | None = None,
        shuffles: CommaList | None = None,
        allow_frozen: bool = False,
        allow_lossy: bool = False,
        rewrites: CommaList | None = None,
        cpus: Quantity | None = None,
        disk: Quantity | None = None,
    ) -> "ProfileOptions":
        limit = None if cpus is None else _cpus(flags.parse_count("--cpus", cpus))
        rating = None if disk is None else flags.parse_disk("--disk", disk)
        axes = {"codecs": codecs, "cache": cache, "workers": workers, "executors": executors}
        origin = pipeline.origin
        return cls(
            samples=None if samples is None else flags.parse_count("--samples", samples),
            budget_s=flags.parse_value("--budget", parse_time, budget),
            batch_size=flags.parse_count("--batch-size", batch_size),
            seed=require_int("--seed", seed, least=0),
            scratch=str(absolute_path(scratch or ".")),
            splits=_splits(pipeline, splits, allow_frozen),
            codecs=CODECS if codecs is None else flags.parse_choices("--codecs", codecs, CODECS),
            cache=("cold", "warm")
            if cache is None
            else flags.parse_choices("--cache", cache, CACHES),
            workers=powers_of_two_up_to(limit or machine.usable_cpus())
            if workers is None
            else flags.parse_list("--workers", workers, _workers),
            executors=()
            if executors is None
            else flags.parse_choices("--executors", executors, EXECUTORS),
            swap=origin is None or origin.swap,
            own_workers=origin.workers if origin else None,
            inline=pipeline.start_method == INLINE,
            shard_sizes=(SHARD_BYTES,)
            if shard_sizes is None
            else flags.parse_list("--shard-sizes", shard_sizes, _shard_size),
            shuffles=()
            if shuffles is None
            else flags.parse_choices("--shuffles", shuffles, SHUFFLES),
            given=tuple(axis for axis, value in axes.items() if value is not None),
            allow_frozen=allow_frozen,
            allow_lossy=allow_lossy or rewrites is not None,
            rewrites=()
            if rewrites is None
            else flags.parse_list("--rewrites", rewrites, _rewrites),
            cpus=limit,
            disk_bytes_per_s=rating.bytes_per_s if rating else None,
            iops=rating.iops if rating else None,
        )

    def with_known(self, inspected: Pipeline) -> "ProfileOptions":
        """With `none`, if no other split that was asked for can be recommended."""
        if any(split.name in self.splits and not split.objection for split in splits_of(inspected)):
            return self
        return replace(self, splits=(NONE, *self.splits))

    @property
    def cores(self) -> int:
        return self.cpus or machine.usable_cpus()

    @property
    def trial_s(self) -> float:
        """How long a trial's steady state is timed, at least."""
        return min(max(self.budget_s / 200, 0.05), 3.0)


def powers_of_two_up_to(most: int) -> tuple[int, ...]:
    """1, 2, 4 and so on, and `most` itself."""
    return (*(2**power for power in range((most - 1).bit_length())), most)


def _workers(value: Quantity) -> int:
    if (count := flags.parse_count("--workers", value)) > MAX_WORKERS:
        raise InputError(f"--workers takes at most {MAX_WORKERS}, not {count}.")
    return count


def _rewrites(value: str) -> str:
    return format_rewrites(parse_rewrites(value))


def _shard_size(value: Quantity) -> int:
    return max(1, round(flags.parse_value("--shard-sizes", parse_size, value)))


def _cpus(count: int) -> int:
    if count > machine.usable_cpus() or not machine.can_pin():
        cause = f"has only {machine.usable_cpus()}" if machine.can_pin() else "can't pin a process"
        raise InputError(
            f"--cpus {count} can't be timed, since this machine {cause}. "
            f"Profile without it, then ask `ppa recommend --cpus {count}`."
        )
    return count


def _splits(pipeline: Pipeline, wanted: CommaList | None, allow_frozen: bool) -> tuple[str, ...]:
    names = [split.name for split in splits_of(pipeline)]
    if wanted is None:
        return tuple(names)
    chosen = [
        find_split(pipeline, name, allow_frozen=allow_frozen)
        for name in flags.parse_choices("--splits", wanted, names)
    ]
    kept = {split.name for split in chosen}
    return tuple(name for name in names if name in kept)
