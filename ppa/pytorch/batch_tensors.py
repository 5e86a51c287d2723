"""Finds, replaces and moves the tensors in a batch, whatever classes hold them."""

import contextlib
import copy
import enum
import inspect
import logging
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

BatchPath = tuple[Any, ...]
"""The keys, positions and attribute names that lead from a batch to a value in it."""

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger)
_NOT_DATA = (*_CODE, PurePath, np.ndarray, torch.nn.Module, torch.utils.data.Dataset)
"""What a batch may refer to without owning the tensors in it."""
_BUILT_INS = (OrderedDict, defaultdict, dict, list, deque, set, types.SimpleNamespace, object)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """The contents of a built-in container, past any methods that its subclass overrides."""
    if isinstance(value, types.MappingProxyType):
        return value.items()
    if isinstance(value, dict):
        return OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value)
    base: Any
    for base in (list, tuple, deque, set, frozenset):
        if isinstance(value, base):
            return enumerate(base.__iter__(value))
    return ()


def _attributes(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # it has not been set
                        found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def _children(value: Any, path: BatchPath) -> Iterator[tuple[BatchPath, Any, str | None, Any]]:
    """Each item's or attribute's path, its key, its attribute name, and its value."""
    names = getattr(type(value), "_fields", None) if isinstance(value, tuple) else None
    for key, item in _items(value):
        yield (*path, names[key] if names else key), key, None, item
    for name, item in _attributes(value).items():
        wraps = isinstance(value, Mapping) and isinstance(item, dict)  # as a UserDict does `data`
        yield path if wraps else (*path, name), None, name, item


def _blank(value: Any) -> Any:
    """An empty instance of the same class. Constructors are not run, since they may do work."""
    base: Any = next(it for it in _BUILT_INS if isinstance(value, it))
    try:
        blank = base.__new__(type(value))
    except TypeError:  # an extension's class
        return copy.copy(value)
    if base is defaultdict:
        blank.default_factory = value.default_factory
    if base is deque:
        deque.__init__(blank, (), value.maxlen)
    return blank


def _fill(blank: Any, items: list[tuple[Any, Any]]) -> None:
    if isinstance(blank, dict):
        base: Any = OrderedDict if isinstance(blank, OrderedDict) else dict
        for key, item in items:
            base.__setitem__(blank, key, item)
    for base, add in ((list, list.extend), (deque, deque.extend), (set, set.update)):
        if isinstance(blank, base):
            base.clear(blank)
            add(blank, [item for _, item in items])


def _immutable(value: Any, items: list[tuple[Any, Any]]) -> Any:
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType(dict(items))
    base: Any = tuple if isinstance(value, tuple) else frozenset
    contents = [item for _, item in items]
    try:
        return base.__new__(type(value), contents)
    except TypeError:  # a structure of C's, such as what `torch.max` returns
        return type(value)(contents)


class BatchTensors:
    """An index of the tensors in a batch: in containers, attributes and slots, at any depth."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.found: list[tuple[BatchPath, torch.Tensor]] = []
        """Each tensor with its path, in the batch's order."""
        self._holders = defaultdict[int, list[int]](list)
        seen, waiting = set[int](), [(BatchPath(), batch)]
        while waiting:
            path, value = waiting.pop()
            if isinstance(value, torch.Tensor):
                self.found.append((path, value))
            elif id(value) not in seen and not isinstance(value, _NOT_DATA):
                seen.add(id(value))
                for inner, _, _, child in reversed(list(_children(value, path))):
                    if type(child) not in _SCALARS:
                        self._holders[id(child)].append(id(value))
                        waiting.append((inner, child))

    def _holding(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        """The ids of these tensors, and of all from which one of them can be reached."""
        reached, waiting = set[int](), [id(tensor) for tensor in tensors]
        while waiting:
            if (key := waiting.pop()) not in reached:
                reached.add(key)
                waiting += self._holders[key]
        return reached

    def replaced(
        self,
        tensors: Iterable[torch.Tensor],
        function: Callable[[BatchPath, torch.Tensor], torch.Tensor],
        instead: Callable[[Any], Any] = lambda holder: None,
    ) -> Any:
        """The batch with `function` applied to these tensors. What holds them is copied.

        `instead` may give what replaces a holder whole.
        """
        return _BatchCopier(self._holding(tensors), function, instead).visit(self._batch, ())


@dataclass(frozen=True)
class _BatchCopier:
    """Copies the parts of a batch whose ids are `affected`, as `BatchTensors.replaced` asks.

    As nested functions, its methods would form a cycle that keeps each batch until a collection.
    """

    affected: set[int]
    function: Callable[[BatchPath, torch.Tensor], torch.Tensor]
    instead: Callable[[Any], Any]
    copies: dict[int, Any] = field(default_factory=dict)

    def visit(self, value: Any, path: BatchPath) -> Any:
        if id(value) not in self.affected:
            return value
        if isinstance(value, torch.Tensor):
            return _with_attributes(self.function(path, value), value)
        if id(value) not in self.copies:
            whole = self.instead(value)
            self.copies[id(value)] = self._rebuilt(value, path) if whole is None else whole
        return self.copies[id(value)]

    def _rebuilt(self, value: Any, path: BatchPath) -> Any:
        frozen = isinstance(value, tuple | frozenset | types.MappingProxyType)
        if not frozen:  # first, so that a child which refers to its parent finds the copy
            made = self.copies[id(value)] = _blank(value)
        children = list(_children(value, path))  # first, since `instead` may change `value`
        parts = [(key, name, self.visit(it, at)) for at, key, name, it in children]
        items = [(key, item) for key, name, item in parts if name is None]
        if frozen:
            made = _immutable(value, items)
        else:
            _fill(made, items)
        for _, name, item in parts:
            if name is not None:
                object.__setattr__(made, name, item)
        return made


def _with_attributes(made: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Copies a tensor's attributes, since only some subclasses pass them on in `Tensor.to`."""
    if not original.is_nested:
        for name, value in vars(original).items():
            vars(made).setdefault(name, value)
    return made


def _moves_itself(holder: Any, device: torch.device) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        if callable(getattr(type(holder), "to", None)):
            inspect.signature(holder.to).bind(device)
            return True
    return False


@dataclass(frozen=True)
class _DeviceMover:
    """Moves the tensors of one batch, each of them once."""

    device: torch.device
    non_blocking: bool
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """By id, each tensor and its copy. The first is held so that no id is used twice."""

    def move(self, _: BatchPath, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self.moved:
            self.moved[id(tensor)] = tensor, tensor.to(self.device, non_blocking=self.non_blocking)
        return self.moved[id(tensor)][1]

    def by_itself(self, holder: Any) -> Any:
        """What the holder's own `to` gives, or None if it has none."""
        if not _moves_itself(holder, self.device):
            return None
        result = holder.to(self.device)
        result = holder if result is None else result
        if not isinstance(result, Mapping):
            return result
        # That of transformers' BatchEncoding, for one, does not look into lists.
        inner = BatchTensors(result)
        left = [tensor for _, tensor in inner.found if tensor.device != self.device]
        return inner.replaced(
            left, self.move, lambda it: None if it is result else self.by_itself(it)
        )


def to_device(batch: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    """The batch on `device`, with all its classes.

    An object with a `to` method is moved by it, since it may have to keep a part on the CPU, as a
    `PackedSequence` does its `batch_sizes`.
    """
    contents, mover = BatchTensors(batch), _DeviceMover(device, non_blocking)
    return contents.replaced((tensor for _, tensor in contents.found), mover.move, mover.by_itself)


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The ordinary tensors that hold the memory of a sparse, nested or wrapping one."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [part for name in names for part in dense_parts(getattr(tensor, name))]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values() if tensor.is_nested else tensor]
