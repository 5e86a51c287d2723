"""The checked options of a profile. `ppa.profile` declares them, with their defaults and help."""

import functools
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from ppa import flags, machine
from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import InputError, require_int
from ppa.flags import CommaList, Quantity
from ppa.pipeline import strategy
from ppa.pipeline.paths import absolute_path
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import find_split, splits_of
from ppa.units import parse_size, parse_time
from ppa.wording import spell

MAX_WORKERS = 1024
_NARROWED_AXES = ("codecs", "cache", "workers", "executors", "splits")
"""The axes of which the planner times only the promising values, unless the user lists them."""


def _list_of(parse: Any) -> Any:
    return lambda flag, value: flags.parse_list(flag, value, functools.partial(parse, flag))


def _among(valid: tuple[str, ...]) -> Any:
    return functools.partial(flags.parse_choices, valid=valid)


def _parse_workers(flag: str, value: Quantity) -> int:
    if (count := flags.parse_count(flag, value)) > MAX_WORKERS:
        raise InputError(f"{spell(flag)} takes at most {MAX_WORKERS}, not {count}.")
    return count


def _parse_size(flag: str, value: Quantity) -> int:
    return max(1, round(flags.parse_value(flag, parse_size, value)))


def _parse_rewrites(_: str, value: str) -> str:
    return strategy.format_rewrites(strategy.parse_rewrites(value))


def _parse_cpus(flag: str, value: Quantity) -> int:
    if (count := flags.parse_count(flag, value)) > machine.usable_cpus() or not machine.can_pin():
        cause = f"has only {machine.usable_cpus()}" if machine.can_pin() else "can't pin a process"
        raise InputError(
            f"--cpus {count} can't be timed, since this machine {cause}. "
            f"Profile without it, then ask `ppa recommend --cpus {count}`."
        )
    return count


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
    """The options of a profile once they are parsed, as its run saves them.

    A field's annotation holds the parser for the argument of its name, and its default is what
    None stands for. An axis that is empty is left to the planner.
    """

    samples: Annotated[int | None, flags.parse_count] = None
    budget_s: float
    batch_size: Annotated[int, flags.parse_count]
    seed: Annotated[int, functools.partial(require_int, least=0)]
    scratch: str
    splits: tuple[str, ...]
    codecs: Annotated[tuple[str, ...], _among(strategy.CODECS)] = strategy.CODECS
    cache: Annotated[tuple[str, ...], _among(strategy.CACHES)] = ("cold", "warm")
    workers: Annotated[tuple[int, ...], _list_of(_parse_workers)] = ()
    executors: Annotated[tuple[str, ...], _among(strategy.EXECUTORS)] = ()
    shard_sizes: Annotated[tuple[int, ...], _list_of(_parse_size)] = (strategy.SHARD_BYTES,)
    shuffles: Annotated[tuple[str, ...], _among(strategy.SHUFFLES)] = ()
    given: tuple[str, ...]
    """The axes that the user listed, of which every value is timed."""
    allow_frozen: bool = False
    allow_lossy: bool = False
    rewrites: Annotated[tuple[str, ...], _list_of(_parse_rewrites)] = ()
    cpus: Annotated[int | None, _parse_cpus] = None
    disk_bytes_per_s: float | None = None
    iops: float | None = None
    swap: bool
    own_workers: int | None
    """The workers of the user's own DataLoader, if that was given."""
    inline: bool
    """Whether the user's code works only in the process that made it, and so on one core."""

    @classmethod
    def of(cls, pipeline: Pipeline, **arguments: Any) -> Self:
        """Parse the arguments of `ppa.profile`."""
        values = {k: it for k, it in arguments.items() if it is not None or not hasattr(cls, k)}
        if values.get("batch_size") is None:
            loader = pipeline.origin and pipeline.origin.loader
            values["batch_size"] = (loader and loader.batch_size) or strategy.BATCH_SIZE
        for name, hint in cls.__annotations__.items():
            for parse in getattr(hint, "__metadata__", ()) if name in values else ():
                values[name] = parse(flags.flag_name(name), values[name])
        given = tuple(axis for axis in _NARROWED_AXES if values.get(axis) is not None)
        values["budget_s"] = flags.parse_value("--budget", parse_time, values.pop("budget"))
        if (disk := values.pop("disk", None)) is not None:
            values["disk_bytes_per_s"], values["iops"] = flags.parse_disk("--disk", disk)
        values["scratch"] = str(absolute_path(values.get("scratch") or "."))
        values["splits"] = _splits(pipeline, values.get("splits"), bool(values.get("allow_frozen")))
        values["allow_lossy"] = values.get("allow_lossy") or "rewrites" in values
        values.setdefault("workers", powers_of_two_up_to(values.get("cpus", machine.usable_cpus())))
        return cls(
            **values,
            given=given,
            swap=pipeline.origin is None or pipeline.origin.swap,
            own_workers=pipeline.origin.workers if pipeline.origin else None,
            inline=pipeline.start_method == INLINE,
        )

    def with_eligible_split(self, inspected: Pipeline) -> Self:
        """These options, with the split `none` added if no other of them can be recommended."""
        if any(split.name in self.splits and not split.objection for split in splits_of(inspected)):
            return self
        return replace(self, splits=(strategy.NONE, *self.splits))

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


def _splits(pipeline: Pipeline, wanted: CommaList | None, allow_frozen: bool) -> tuple[str, ...]:
    names = tuple(split.name for split in splits_of(pipeline))
    if wanted is None:
        return names
    listed = flags.parse_choices("--splits", wanted, names)
    kept = {find_split(pipeline, name, allow_frozen=allow_frozen).name for name in listed}
    return tuple(name for name in names if name in kept)
