"""Watches which of the callables that a dataset holds it calls on an image, array or tensor."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.pytorch.from_torch.calls.object_paths import Method, held_objects
from ppa.pytorch.from_torch.libraries.monai import is_compose
from ppa.pytorch.from_torch.probe import DatasetProbe, temporary_seed
from ppa.pytorch.item_structure import ItemPath

_LIBRARIES = ("torchvision", "timm", "albumentations", "torchaudio", "kornia", "monai", "torch")
Callee = tuple[ItemPath, ...]
"""A callable, as the paths at which the dataset holds it."""


@dataclass
class WatchedCall:
    """One call of a callable that the dataset holds."""

    callee: Callee
    is_librarys: bool
    """Whether the callable is one of a library's transforms, which ppa may be able to swap."""
    depth: int
    """How many other watched calls it is inside."""
    drew_before: bool
    """Whether the item had already drawn from a generator."""
    draws: bool = False


def _holds_array(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Image.Image | np.ndarray | torch.Tensor):
        return bool(getattr(value, "ndim", 2))
    parts = value.values() if isinstance(value, Mapping) else value
    is_container = depth > 0 and isinstance(value, Mapping | list | tuple)
    return is_container and any(_holds_array(part, depth - 1) for part in parts)


def _entry(value: Any) -> tuple[types.CodeType, int | None] | None:
    """The code that calling it starts in, and the identity of any object that this gets first."""
    if isinstance(value, functools.partial):
        return _entry(value.func)
    if isinstance(value, types.FunctionType):
        return value.__code__, None
    if callable(value) and not isinstance(value, type | types.MethodType):
        value = value.__call__
    code = getattr(getattr(value, "__func__", None), "__code__", None)
    return code and (code, id(value.__self__))


def _callables(dataset: Any) -> dict[tuple[types.CodeType, int | None], tuple[Callee, bool]]:
    """By `_entry`, each callable within reach, and whether it is a library's transform."""
    found: dict[tuple[types.CodeType, int | None], tuple[Callee, bool]] = {}
    for value, paths in held_objects(dataset)[1:]:
        is_special = isinstance(name := paths[0][-1], Method) and name.name.startswith("__")
        if not is_special and (entry := _entry(value)):
            is_librarys = type(value).__module__.partition(".")[0] in _LIBRARIES
            found.setdefault(entry, (tuple(paths), is_librarys))
    return found


@contextlib.contextmanager
def _profiled_by(function: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)  # cProfile's can't be put back


def watch_calls(probe: DatasetProbe) -> list[WatchedCall]:
    """The calls that reading an item makes, in order, without those inside a library's own."""
    known, generators = _callables(probe.dataset), probe.generators
    codes = {code for code, _ in known}
    calls = list[WatchedCall]()
    running = list[tuple[types.FrameType, WatchedCall, list[bytes]]]()

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "return" and running and running[-1][0] is frame:
            _, call, before = running.pop()
            call.draws = generators.snapshot() != before
        if event != "call" or (code := frame.f_code) not in codes:
            return
        arguments = [frame.f_locals[it] for it in code.co_varnames if it in frame.f_locals]
        found = known.get((code, None)) or known.get((code, id(arguments[0])))
        # MONAI's `Compose` starts from paths.
        takes_data = found and (_holds_array(arguments, 4) or any(map(is_compose, arguments[:1])))
        if found and takes_data and not (running and running[-1][1].is_librarys):
            now = generators.snapshot()
            calls.append(WatchedCall(*found, len(running), drew_before=now != start))
            running.append((frame, calls[-1], now))

    seed, index = probe.tries[0]
    with temporary_seed(generators, seed):
        start = generators.snapshot()
        with _profiled_by(watch):
            probe.dataset[index]
    return calls


def call_groups(calls: list[WatchedCall]) -> list[list[WatchedCall]]:
    """The groups of calls that may be the dataset's transforms, the most promising first.

    The best come before any other draw, so that their input can be stored. Among those, the best
    are a library's. The first call that draws is in every group, with all others of its callable.
    """
    groups = list[list[WatchedCall]]()
    librarys = [it for it in calls if it.is_librarys]
    outermost = [it for it in calls if not it.depth]
    for tier in filter(None, (librarys, outermost)):
        main = next((it for it in tier if it.draws), tier[0])
        later = tier[tier.index(main) :]
        for chosen in (tier, later, [main, *(it for it in tier if it.draws)], [main]):
            callees = {it.callee for it in chosen}
            groups.append([it for it in tier if it.callee in callees])
    distinct = {tuple(map(id, group)): group for group in groups}
    return sorted(distinct.values(), key=lambda group: group[0].drew_before)
