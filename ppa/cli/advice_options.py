"""The flags that `recommend` and `report` share: the machine and goal that advice is for."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ppa.cli.shared import option
from ppa.flags import DISK_PRESETS

_MACHINE, _GOAL = "The machine and dataset (else as profiled)", "The goal"
_OPTIONS = {
    "cpus": option("N", "Cores for loading.", _MACHINE),
    "disk": option("RATE", f"200MB/s, or one of {', '.join(DISK_PRESETS)}.", _MACHINE),
    "source_disk": option("RATE", "The source's disk, if it is another.", _MACHINE),
    "iops": option("N", "The disk's reads a second.", _MACHINE),
    "ram": option("SIZE", "Memory free for caching.", _MACHINE),
    "dataset_size": option("N", "Samples in the full source.", _MACHINE),
    "storage": option("SIZE", "The most that the store may take.", _GOAL),
    "target": option("N", "Samples a second that the model can take.", _GOAL),
    "objective": option("NAME", "speed (the default), time or cost.", _GOAL),
    "weights": option("P,S,T", "Weigh build time, storage and throughput.", _GOAL),
    "epochs": option("N", "For time and cost; else 100.", _GOAL),
    "cpu_price": option("N", "Of a core-hour; else 0.04.", _GOAL),
    "storage_price": option("N", "Of a GB-month; else 0.08.", _GOAL),
    "request_price": option("N", "Of 1,000 reads of object storage; else 0.0004.", _GOAL),
}
_SWITCHES = {"mix": "Allow a mix of splits.", "exact": "Leave out inexact rewrites."}


def with_advice_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options, which it receives as `**question`."""

    def keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, annotation=annotation, default=default)

    *own, _ = inspect.signature(command).parameters.values()
    own += [keyword(name, Annotated[str | None, it], None) for name, it in _OPTIONS.items()]
    for name, text in _SWITCHES.items():
        switch = typer.Option(f"--{name}", help=text, rich_help_panel=_GOAL)
        own.append(keyword(name, Annotated[bool, switch], False))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command
