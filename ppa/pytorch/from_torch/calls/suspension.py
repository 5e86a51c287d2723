"""Stops a dataset's `__getitem__` at a call, and later runs the rest of it on that call's result.

The call may be several functions deep, as in a dataset that wraps another. Each of those goes on
through its `Continuation`, innermost first, with the variables that were saved from it.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ppa.engine.random_generators import RandomGenerators
from ppa.errors import BadValueError
from ppa.pytorch.from_torch.calls.attribute_use import AttributeUse
from ppa.pytorch.from_torch.calls.continuation import (
    Continuation,
    NoContinuationError,
    Position,
    continuation_of,
    only_returns,
    position_in,
)
from ppa.pytorch.from_torch.calls.object_paths import held_objects, object_at
from ppa.pytorch.from_torch.calls.shared_memory import (
    has_shared_parts,
    is_same_view,
    share_memory,
    writes_in_place,
)
from ppa.pytorch.item_structure import ItemPath, container_keys, value_at
from ppa.store.values import serialize_value

_MUTABLE = (list, dict, np.ndarray, torch.Tensor)


class Caller(NamedTuple):
    """A running function, and the position of the call that it is in."""

    frame: types.FrameType
    position: Position


def callers_of(frame: types.FrameType, outside: types.FrameType) -> list[Caller]:
    """The functions from `frame` out to the one that `outside` called.

    Any that only returns what the next one gives is left out, as is a retry with another index.
    """
    callers, position = list[Caller](), None
    while frame is not outside:
        position = position or position_in(frame)
        if frame.f_code.co_name != "<listcomp>":  # which is part of its function from Python 3.12
            if not (callers and only_returns(frame.f_code, position)):
                callers.append(Caller(frame, position))
            position = None
        assert frame.f_back is not None
        frame = frame.f_back
    return callers


@dataclass(frozen=True)
class SuspendedFunction:
    """Where one function is stopped, and where each variable that the rest of it needs is kept."""

    path: ItemPath
    """Where the dataset holds the function."""
    positions: tuple[Position, ...]
    """Of the calls that it has made to stand-ins, or else of its call of the next function."""
    defined: frozenset[str]
    looked_up: frozenset[str]
    saved: Mapping[str, str]
    """By variable, the name of the field that keeps it."""
    held: Mapping[str, ItemPath]
    """The variables that are parts of the dataset, such as `self`."""
    aliases: tuple[tuple[str, ItemPath], ...] = ()
    """The variables that are other ones or parts of them, as `boxes` may be `target["boxes"]`.

    Saved apart, one would miss what is done to the other in place.
    """

    def continuation(self, code: types.CodeType) -> Continuation:
        return continuation_of(code, self.positions, self.defined, self.looked_up)


def _is_attribute(dataset: Any, path: ItemPath) -> bool:
    """Whether the path leads to what is the same for all items, unlike an entry of a list."""
    value, holder = object_at(dataset, path), object_at(dataset, path[:-1])
    is_entry = bool(path) and isinstance(holder, list | tuple | dict) and not callable(value)
    return not is_entry and not isinstance(value, int | float | str | None)


def _variables_of(frame: types.FrameType, continuation: Continuation) -> dict[str, Any]:
    """A running function's variables, with the values that its continuation looks up."""
    own, lookups = dict(frame.f_locals), continuation.lookups.items()
    return own | {name: eval(code, frame.f_globals, own) for name, code in lookups}


def _can_be_stored(values: Any) -> bool:
    with contextlib.suppress(BadValueError):
        return bool(serialize_value(values))
    return False


def _to_look_up(frame: types.FrameType, positions: tuple[Position, ...]) -> frozenset[str]:
    """The variables in whose place it is better to save what the rest looks up with them.

    A row of a table can't be stored, and an item's index changes when a row is inserted.
    """
    code, variables, chosen = frame.f_code, dict(frame.f_locals), frozenset[str]()
    continuation = functools.partial(continuation_of, code, positions, frozenset(variables))
    generators = RandomGenerators(None)
    for name in continuation().variables:
        is_argument = name in code.co_varnames[1 : code.co_argcount]
        if name == "self" or (_can_be_stored([variables[name]]) and not is_argument):
            continue
        with contextlib.suppress(Exception):  # a look-up may be in a branch that never runs
            before, rest = generators.snapshot(), continuation(chosen | {name})
            values = _variables_of(frame, rest)
            is_plain = _can_be_stored([values[it] for it in rest.lookups])
            if name not in rest.variables and is_plain and not generators.drawn_from(before):
                chosen |= {name}
    return chosen


def _paths_to(part: Any, whole: Any, path: ItemPath = ()) -> Iterator[ItemPath]:
    if is_same_view(whole, part):
        yield path
    for key in container_keys(whole) or ():
        yield from _paths_to(part, whole[key], (*path, key))


def _aliases(variables: Mapping[str, Any]) -> tuple[tuple[str, ItemPath], ...]:
    """Each mutable variable that is found in another, after any that its path starts from."""
    kept, found = dict(variables), list[tuple[str, ItemPath]]()
    for name in sorted(name for name, it in variables.items() if isinstance(it, _MUTABLE)):
        value = kept.pop(name)
        if path := next(_paths_to(value, kept), None):
            found.insert(0, (name, path))
        else:
            kept[name] = value
    return tuple(found)


def plan_suspension(
    dataset: Any, callers: Sequence[Caller], positions: tuple[Position, ...], taken: set[str]
) -> tuple[SuspendedFunction, ...]:
    """How to stop these functions of `dataset`. The innermost has made calls at `positions`.

    No field gets a name that is `taken`.
    """
    objects, functions = held_objects(dataset), list[SuspendedFunction]()
    for frame, position in callers:
        code = frame.f_code
        paths = (at[0] for it, at in objects if _runs(it, code))
        if (path := next(paths, None)) is None:
            raise NoContinuationError(f"the dataset does not hold {code.co_name}")
        own, defined = (position,) if functions else positions, frozenset(frame.f_locals)
        looked_up, held = _to_look_up(frame, own), {}
        continuation, variables = continuation_of(code, own, defined, looked_up), frame.f_locals
        saved = {name: name.split("_", 2)[2] for name in continuation.lookups}
        if functions and any(continuation.calls.values()):
            raise NoContinuationError("the dataset is read in a loop")
        for name in {*continuation.variables} - {*code.co_freevars}:
            places = (path for it, paths in objects if it is variables[name] for path in paths)
            if found := [it for it in places if _is_attribute(dataset, it)]:
                held[name] = found[0]
            else:
                saved[name] = name
        values = _variables_of(frame, continuation)
        aliases = _aliases({name: values[name] for name in sorted(saved)})
        saved = {name: field for name, field in saved.items() if name not in dict(aliases)}
        for name in sorted(saved):
            while saved[name] in taken:
                saved[name] += "_"
            taken.add(saved[name])
        saved, held = dict(sorted(saved.items())), dict(sorted(held.items()))
        functions.append(SuspendedFunction(path, own, defined, looked_up, saved, held, aliases))
    _refuse_passing_by_attribute(callers, functions)
    return tuple(functions)


def _refuse_passing_by_attribute(
    callers: Sequence[Caller], functions: Sequence[SuspendedFunction]
) -> None:
    """Raises if the rest reads an attribute that only the code before the call sets.

    That may be a flag or a file that is opened on first use. With a store, nothing would set it.
    """
    before, after = AttributeUse(), AttributeUse()
    for (frame, (line, _)), function in zip(callers, functions, strict=True):
        code = frame.f_code
        owner = type(frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)
        before.add(code, owner, line)
        if function.held:
            after.add(function.continuation(code).code, owner)
    if passed := (before.written & after.read) - after.written:
        raise NoContinuationError(f"{min(passed)} is set before the call and read after it")


def _runs(value: Any, code: types.CodeType) -> bool:
    return isinstance(value, types.FunctionType) and value.__code__ is code


class SuspensionPoint:
    """Saves the variables of a dataset's running functions, if they are where a plan has them."""

    def __init__(self, dataset: Any, plan: Sequence[SuspendedFunction]) -> None:
        self._dataset, self._plan = dataset, plan

    def save(
        self, callers: Sequence[Caller], results: Mapping[Position, list[Any]], inputs: list[Any]
    ) -> tuple[list[Any], dict[str, Any]] | None:
        """The results that the innermost function goes on with, and the variables by field.

        None if this item has taken another way through the code. Or if variables share memory,
        as an array and its view do, or with the transforms' `inputs`, of which a result may be a
        view: saved apart, one would miss what is done to the other in place.
        """
        if [it.position for it in callers] != [it.positions[-1] for it in self._plan]:
            return None
        saved, writes = dict[str, Any](), False
        for (frame, _), function in zip(callers, self._plan, strict=True):
            rest = function.continuation(frame.f_code)
            now = replace(function, defined=frozenset(frame.f_locals)).continuation(frame.f_code)
            if (now.variables, [*now.lookups]) != (rest.variables, [*rest.lookups]):
                return None
            try:
                variables = _variables_of(frame, rest)
            except Exception:  # the dataset may not have got as far as that look-up
                return None
            for name, path in function.held.items():
                if variables[name] is not object_at(self._dataset, path):
                    return None
            for name, path in function.aliases:
                if path not in _paths_to(variables[name], {path[0]: variables[path[0]]}):
                    return None
            saved |= {field: variables[name] for name, field in function.saved.items()}
            writes |= writes_in_place(rest.code)
        if has_shared_parts(saved) or (writes and share_memory(saved, inputs)):
            return None
        frame, given = callers[0].frame, list[Any]()
        for position, iterable in self._plan[0].continuation(frame.f_code).calls.items():
            made = results.get(position, [])
            count = len([*eval(iterable, frame.f_globals, frame.f_locals)]) if iterable else 1
            if len(made) != count:
                return None
            given.append(made if iterable else made[0])
        return given, saved


@dataclass(frozen=True)
class _Remainder:
    """The rest of one function, with the variables that do not come from a sample."""

    function: Callable[..., Any]
    constants: dict[str, Any]
    saved: Mapping[str, str]
    aliases: tuple[tuple[str, ItemPath], ...]


@dataclass(frozen=True)
class Resumption:
    """The rest of a dataset's `__getitem__`. It gives the item, from what was saved of it."""

    remainders: tuple[_Remainder, ...]

    @classmethod
    def of(cls, dataset: Any, plan: Sequence[SuspendedFunction]) -> "Resumption":
        remainders = []
        for function in plan:
            original = object_at(dataset, function.path)
            rest = function.continuation(original.__code__)
            cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
            constants = {name: it.cell_contents for name, it in cells if name in rest.variables}
            constants |= {name: object_at(dataset, at) for name, at in function.held.items()}
            compiled = rest.function_like(original)
            remainders.append(_Remainder(compiled, constants, function.saved, function.aliases))
        return cls(tuple(remainders))

    def __call__(self, results: Sequence[Any], saved: Mapping[str, Any]) -> Any:
        for rest in self.remainders:
            variables = {name: saved[field] for name, field in rest.saved.items()}
            for name, path in rest.aliases:
                variables[name] = value_at(variables, path)
            results = [rest.function(*results, **variables, **rest.constants)]
        return results[0]
