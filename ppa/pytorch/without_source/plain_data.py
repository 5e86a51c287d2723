"""Writes what `from_torch` has found out as JSON, and reads it back without running any of it.

Reading imports nothing that the data names, and calls only the constructors of ppa's own records.
Stores hold the names of those records, and of their fields.
"""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode

from ppa.errors import InputError
from ppa.pipeline.definitions import Stage
from ppa.pytorch.from_torch.deferred_decoding import Decoder, DecodingStep, is_known_step
from ppa.pytorch.without_source.manifest_stages import parse_built_in
from ppa.store.values import deserialize_value, serialize_value

_RECORD_MODULES = ("ppa.pytorch.from_torch.", "ppa.pytorch.item_structure")
_PLAIN_CLASSES = (object, bool, int, float, str, list, tuple, np.ndarray)
_ITEM_CLASSES = (torch.Tensor, np.generic, Mapping)
_CONSTANTS = {
    str(it): it
    for it in (..., *ImageReadMode, *(it for it in vars(torch).values() if type(it) is torch.dtype))
}


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_record(kind: Any) -> bool:
    """Whether it is a class of ppa's that only holds values, or that decodes by known steps."""
    if not isinstance(kind, type) or not kind.__module__.startswith(_RECORD_MODULES):
        return False
    acts = {"__call__", "__getitem__", "__post_init__"} & vars(kind).keys()
    holds = dataclasses.is_dataclass(kind) or _is_named_tuple(kind)
    return holds and (not acts or kind in (DecodingStep, Decoder))


def to_plain(value: Any) -> Any:
    """The value as JSON's types. Raises `TypeError` if it has no such form."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(to_plain, value))
    if kind in (tuple, frozenset):
        return {kind.__name__: to_plain(sorted(value) if kind is frozenset else list(value))}
    if kind is dict:
        return {"dict": [to_plain(list(pair)) for pair in value.items()]}
    if _is_record(kind):
        names = getattr(kind, "_fields", None) or [it.name for it in dataclasses.fields(value)]
        return {"record": [kind.__name__, {it: to_plain(getattr(value, it)) for it in names}]}
    if _is_named_tuple(kind):
        return {"named tuple": [to_plain(kind), to_plain(list(value))]}
    if isinstance(value, type):
        return {"class": [value.__module__, value.__qualname__]}
    if type(owner := getattr(value, "__self__", None)) is defaultdict:
        return {"defaultdict": to_plain(owner.default_factory)}
    if isinstance(value, Stage):
        return {"stage": value.to_spec()}
    if kind is slice:
        return {"slice": to_plain([value.start, value.stop, value.step])}
    if isinstance(value, np.dtype):
        return {"dtype": value.str}
    if value is ... or kind in (torch.dtype, ImageReadMode):
        return {"constant": str(value)}
    if isinstance(value, Image.Image | torch.Tensor | np.ndarray | np.generic):
        flat, dtype, shape = serialize_value(value)
        return {"value": [flat.tobytes().hex(), dtype, list(shape)]}
    raise TypeError(f"a {kind.__name__} has no plain form")


def _loaded_class(module: str, name: str) -> type:
    """A container's or an array's class, from among those that this process already has."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is None:
        raise InputError(
            f"its items hold a {module}.{name}, and ppa imports nothing that a store names. "
            "Import or define that class first."
        )
    is_class = isinstance(found, type)
    if is_class and (found in _PLAIN_CLASSES or issubclass(found, _ITEM_CLASSES)):
        return found  # type: ignore[no-any-return]
    if is_class and _is_named_tuple(found) and not found.__module__.startswith("ppa."):
        return found  # type: ignore[no-any-return]
    raise ValueError(f"{module}.{name} is no part of an item")


def _record(name: str, fields: Mapping[str, Any]) -> Any:
    modules = [it for key, it in list(sys.modules.items()) if key.startswith(_RECORD_MODULES)]
    kind = next(filter(_is_record, (vars(module).get(name) for module in modules)), None)
    if kind is None:
        raise ValueError(f"{name} is not known")
    record = kind(**{key: from_plain(it) for key, it in fields.items()})
    if kind is DecodingStep and not is_known_step(record.name):
        raise ValueError(f"{record.name} is no step of decoding")
    if kind is Decoder and {*map(type, record.steps)} != {DecodingStep}:
        raise ValueError("a decoder has only steps")
    return record


def _named_tuple(kind: Any, values: list[Any]) -> Any:
    if not _is_named_tuple(kind := from_plain(kind)):
        raise ValueError(f"{kind} is no named tuple")
    return kind._make(from_plain(values))


def _value(data: str, dtype: str, shape: list[int]) -> Any:
    return deserialize_value(np.frombuffer(bytearray.fromhex(data), np.uint8), dtype, shape)


_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": lambda it: tuple(from_plain(it)),
    "frozenset": lambda it: frozenset(from_plain(it)),
    "dict": lambda it: dict(from_plain(it)),
    "record": lambda it: _record(*it),
    "named tuple": lambda it: _named_tuple(*it),
    "class": lambda it: _loaded_class(*it),
    "defaultdict": lambda it: defaultdict(from_plain(it)).__or__,
    "stage": parse_built_in,
    "slice": lambda it: slice(*from_plain(it)),
    "dtype": np.dtype,
    "constant": _CONSTANTS.__getitem__,
    "value": lambda it: _value(*it),
}


def from_plain(data: Any) -> Any:
    """Undo `to_plain`. Raises `ValueError`, `KeyError` or `TypeError` on other data."""
    if isinstance(data, list):
        return list(map(from_plain, data))
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    return _READERS[kind](contents)
