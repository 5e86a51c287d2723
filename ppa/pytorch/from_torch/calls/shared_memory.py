"""Finds values that share memory, so that a write to one changes the other, as a view's does."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from ppa.pytorch.from_torch.calls.continuation import codes_in

_MOST_WORK = 10_000
"""For NumPy's exact test of an overlap, which may take very long."""
_WRITERS = {"out", "dst", "inplace", "fill", "sort", "put", "putmask", "copyto", "place", "shuffle"}


def _memory_of(value: Any) -> np.ndarray | None:
    """An array over the memory of an array or a tensor."""
    if issubclass(type(value), np.ndarray):
        return np.asarray(value)
    if not issubclass(type(value), torch.Tensor) or not value.is_cpu:
        return None
    if value.layout != torch.strided or value.is_nested:
        return None
    size = value.element_size()
    whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    strides = (*(size * it for it in value.stride()), 1)
    return as_strided(whole[size * value.storage_offset() :], (*value.shape, size), strides)


def is_same_view(one: Any, other: Any) -> bool:
    """Whether they are one object, or alike views of one array, as `table[index]` gives twice."""
    if one is other or type(one) is not type(other) or (memory := _memory_of(one)) is None:
        return one is other
    layout = getattr(_memory_of(other), "__array_interface__", None)
    return bool(memory.size and one.dtype == other.dtype and memory.__array_interface__ == layout)


def _parts(value: Any) -> Iterator[Any]:
    """The value and all that is nested in it. It asks no stand-in for its class."""
    yield value
    if issubclass(type(value), dict | list | tuple):
        for part in value.values() if issubclass(type(value), dict) else value:
            yield from () if type(part) in (int, float, str) else _parts(part)


def _arrays_in(value: Any) -> list[np.ndarray]:
    return [it for it in map(_memory_of, _parts(value)) if it is not None and it.size]


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """The addresses between which its bytes lie. NumPy 1 and 2 have this under different names."""
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = array.__array_interface__["data"][0] + sum(it for it in reaches if it < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _overlap(one: np.ndarray, other: np.ndarray) -> bool:
    if not (one.flags.writeable or other.flags.writeable):
        return False
    try:
        return bool(np.shares_memory(one, other, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def has_shared_parts(value: Any) -> bool:
    """Whether nested containers hold a list or dict twice, or arrays that overlap."""
    containers = [id(it) for it in _parts(value) if issubclass(type(it), dict | list)]
    if len({*containers}) < len(containers):
        return True
    earlier = list[tuple[int, np.ndarray]]()
    spans = sorted(((_bounds(it), it) for it in _arrays_in(value)), key=lambda it: it[0])
    for (start, end), array in spans:
        earlier = [it for it in earlier if it[0] > start]
        if any(_overlap(array, other) for _, other in earlier):
            return True
        earlier.append((end, array))
    return False


def share_memory(one: Any, other: Any) -> bool:
    """Whether an array that is nested in one overlaps an array in the other."""
    others = _arrays_in(other)
    return any(_overlap(mine, it) for mine in _arrays_in(one) for it in others)


@functools.lru_cache(64)
def writes_in_place(code: types.CodeType) -> bool:
    """Whether the code itself may write to an array, as by `+=`, `x[i] =`, `mul_` or `out=`."""
    for inner in codes_in(code):
        keywords = (word for it in inner.co_consts if type(it) is tuple for word in it)
        for name in (*inner.co_names, *keywords):
            if type(name) is str and (name in _WRITERS or (name[-1:] == "_" and name[-2:] != "__")):
                return True
        for step in dis.get_instructions(inner):
            is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            if is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
                return True
    return False
