"""Finds the callables that a user's function or object holds, and makes copies with others."""

import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ppa.pytorch.item_structure import ItemPath, value_at

_SEQUENCES = (list, tuple, torch.nn.ModuleList)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, types.CodeType) else ()


def variables_of(holder: Any) -> dict[str, Any]:
    """An object's attributes, or the globals and enclosing variables that a function uses."""
    if not isinstance(holder, types.FunctionType):
        return dict(getattr(holder, "__dict__", {}))
    code, known = holder.__code__, holder.__globals__
    cells = zip(code.co_freevars, holder.__closure__ or (), strict=True)
    used = {name: known[name] for name in _global_names(code) if name in known}
    return used | {name: cell.cell_contents for name, cell in cells}


def held_at(holder: Any, path: ItemPath) -> Any:
    return value_at(variables_of(holder), path)


def _mapped(value: Any, path: ItemPath, replace: Callable[[ItemPath, Any], Any]) -> Any:
    if type(value) in _SEQUENCES:
        return [_mapped(it, (*path, number), replace) for number, it in enumerate(value)]
    if type(value) is dict:
        return {key: _mapped(it, (*path, key), replace) for key, it in value.items()}
    return replace(path, value) if callable(value) and not isinstance(value, type) else value


def held_callables(holder: Any) -> list[Any]:
    """Those among its variables, and in its lists and dicts."""
    found: list[Any] = []
    _mapped(variables_of(holder), (), lambda _, value: found.append(value))
    return found


def with_callables_replaced(holder: Any, replace: Callable[[ItemPath, Any], Any]) -> Any:
    """A shallow copy that holds `replace(path, callable)` in place of each callable."""
    return with_variables(holder, _mapped(variables_of(holder), (), replace))


def shallow_copy(value: Any) -> Any:
    """A copy with attributes of its own, also of an object that `copy.copy` gets wrong."""
    try:
        other = copy.copy(value)
    except RecursionError:  # its `__getattr__` asks an attribute that the copy does not have yet
        vars(other := object.__new__(type(value))).update(vars(value))
    if hasattr(other, "__dict__"):  # a `__setstate__` may have adopted the original's
        object.__setattr__(other, "__dict__", dict(vars(other)))
    return other


def with_variables(holder: Any, changed: dict[str, Any]) -> Any:
    """A shallow copy of an object or a function, with other values for some `variables_of` it."""
    if not isinstance(holder, types.FunctionType):
        vars(other := shallow_copy(holder)).update(changed)
        return other
    code, variables = holder.__code__, variables_of(holder) | changed
    cells = tuple(types.CellType(variables.pop(name)) for name in code.co_freevars)
    function = types.FunctionType(
        code, holder.__globals__ | variables, None, holder.__defaults__, cells
    )
    function.__kwdefaults__ = holder.__kwdefaults__
    return function
