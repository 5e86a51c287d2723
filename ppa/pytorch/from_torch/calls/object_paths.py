"""Finds what a dataset holds, however deep, and makes copies of it that hold something else.

A path leads through attributes, lists and dicts, and through the variables that a function uses.
"""

import copy
import functools
import inspect
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ppa.pipeline.dependency_scan import is_users_file
from ppa.pytorch.from_torch.held_callables import shallow_copy, variables_of, with_variables
from ppa.pytorch.item_structure import ItemPath

_MAX_DEPTH, _MAX_OBJECTS, _MAX_LENGTH = 10, 5_000, 100
_STANDS_FOR = "__ppa_owner__"
"""In a subclass that only replaces a method: the `owner` of that method."""
_NOT_ENTERED = (type, types.ModuleType, str, bytes, int, float)


class Method(NamedTuple):
    """A step in a path: a method, with its class's place among the bases, from `object` on."""

    owner: int
    name: str


def _class_members(kind: type) -> Iterator[tuple[Any, Any]]:
    """The user's own methods and class variables, and any class's `__getitem__`."""
    for place, cls in enumerate(reversed(kind.__mro__)):
        owner = vars(cls).get(_STANDS_FOR, place)
        for name, member in vars(cls).items():
            function = member.__func__ if isinstance(member, staticmethod) else member
            if isinstance(function, types.FunctionType):
                is_users = is_users_file(function.__code__.co_filename) and name != "__init__"
                if is_users or name == "__getitem__":
                    yield Method(owner, name), function
            elif callable(member) and not hasattr(type(member), "__get__"):
                yield name, member


def _members(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _NOT_ENTERED):
        return {}
    if type(holder) in (list, tuple) or isinstance(holder, dict):
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return dict(entries) if len(holder) <= _MAX_LENGTH else {}
    if isinstance(holder, types.FunctionType):
        return variables_of(holder) if is_users_file(holder.__code__.co_filename) else {}
    if isinstance(holder, types.MethodType):
        return {"__func__": holder.__func__, "__self__": holder.__self__}
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    return dict(_class_members(type(holder))) | variables_of(holder)


def held_objects(root: Any) -> list[tuple[Any, list[ItemPath]]]:
    """Each object within reach of `root`, nearest first, with the paths to it."""
    objects, paths = {id(root): root}, defaultdict[int, list[ItemPath]](list, {id(root): [()]})
    queue = deque([root])
    while queue and len(objects) < _MAX_OBJECTS:
        path = paths[id(holder := queue.popleft())][0]
        for key, member in _members(holder).items() if len(path) < _MAX_DEPTH else ():
            paths[id(member)].append((*path, key))
            if id(member) not in objects:
                objects[id(member)] = member
                queue.append(member)
    return [(value, paths[key]) for key, value in objects.items()]


def object_at(root: Any, path: ItemPath) -> Any:
    return functools.reduce(lambda holder, key: _members(holder)[key], path, root)


def callable_at(root: Any, path: ItemPath) -> Any:
    """As `object_at`, but a method comes bound to its object."""
    if isinstance(path[-1], Method):
        return getattr(object_at(root, path[:-1]), path[-1].name)
    return object_at(root, path)


def _with_method(holder: Any, method: Method, function: Any) -> Any:
    """A copy of an object, of a subclass with another function for a method that is in use."""
    kind, other = type(holder), shallow_copy(holder)
    if getattr(kind, method.name) is _members(holder)[method]:
        is_static = isinstance(inspect.getattr_static(kind, method.name), staticmethod)
        own = {method.name: staticmethod(function) if is_static else function}
        own |= {"__module__": kind.__module__, _STANDS_FOR: method.owner}
        other.__class__ = types.new_class(kind.__name__, (kind,), {}, lambda it: it.update(own))
    return other


def with_object_at(holder: Any, path: ItemPath, value: Any) -> Any:
    """A copy with `value` at the path. Only the objects along the path are copied, shallowly."""
    key, members = path[0], _members(holder)
    if isinstance(key, Method) and len(path) == 1:
        return with_variables(holder, {key.name: value})
    value = with_object_at(members[key], path[1:], value) if len(path) > 1 else value
    members[key] = value
    if isinstance(key, Method):
        return _with_method(holder, key, value)
    if type(holder) in (list, tuple):
        return type(holder)(members.values())
    if isinstance(holder, dict):
        (other := copy.copy(holder))[key] = value
        return other
    if isinstance(holder, types.MethodType):
        return types.MethodType(members["__func__"], members["__self__"])
    if isinstance(holder, functools.partial):
        return functools.partial(members["func"], *members["args"], **members["keywords"])
    return with_variables(holder, {key: value})
