"""Takes a dataset's items apart into named fields, and rebuilds items and batches from fields."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppa.engine.steps import Sample
from ppa.errors import InputError
from ppa.pipeline.kinds import SampleList
from ppa.pipeline.pipeline import TorchOrigin

ItemPath = tuple[Any, ...]
"""The keys and positions that lead from an item to a value in it."""

OTHER_SIZES = "has lists or dicts of other sizes than those that were tried"


@dataclass(frozen=True)
class Leaf:
    """Stands for one value in the template of a transform's nested arguments.

    Stores' fingerprints hold its fields.
    """

    field: str
    is_tensor: bool


@dataclass(frozen=True)
class ItemField:
    """Marks where a field goes in an item, with the type that the dataset gives it."""

    name: str
    kind: type
    inside: ItemPath = ()
    """Where the value is in the field, if that holds several."""


@dataclass(frozen=True)
class TypedMapping:
    """A mapping in an item that is no plain dict, such as a tokenizer's `BatchEncoding`."""

    make: Callable[[dict[Any, Any]], Any]
    contents: dict[Any, Any]


@dataclass(frozen=True)
class WholeItem:
    """Wraps an item whose structure is unlike the others', so that it travels in one piece."""

    item: Any


def _is_sequence(value: Any) -> bool:
    """Whether it is a list, tuple or named tuple. `torch.Size` and such count as single values."""
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def sequence_like(example: Any, parts: list[Any]) -> Any:
    return type(example)(*parts) if hasattr(example, "_fields") else type(example)(parts)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested containers, with `function` applied to every value in them."""
    if isinstance(value, TypedMapping):
        return value.make(map_leaves(function, value.contents))
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if _is_sequence(value):
        return sequence_like(value, [map_leaves(function, item) for item in value])
    return function(value)


def container_keys(value: Any) -> list[Any] | None:
    """A container's keys or positions. None for any other value."""
    if isinstance(value, Mapping):
        return list(value)
    return list(range(len(value))) if _is_sequence(value) else None


def common_paths(
    items: Sequence[Any], whole_lists: bool = False, path: ItemPath = ()
) -> list[ItemPath]:
    """The paths to the values in the items. A container that differs between them is one value.

    `whole_lists` is for a collate function of the user's, whose lists may always differ.
    """
    steps = container_keys(items[0])
    varies = any(container_keys(item) != steps for item in items)
    if not steps or varies or (whole_lists and path and isinstance(items[0], list)):
        return [path]
    inner = (common_paths([it[step] for it in items], whole_lists, (*path, step)) for step in steps)
    return [found for paths in inner for found in paths]


def value_at(value: Any, path: ItemPath) -> Any:
    for step in path:
        value = value[step]
    return value


def argument_template(item: Any, paths: Sequence[ItemPath], path: ItemPath = ()) -> Any:
    """A transform's arguments, with a `Leaf` at each of the paths."""
    if path in paths:
        return Leaf("", isinstance(item, torch.Tensor))
    keys = container_keys(item) or ()
    parts = {key: argument_template(item[key], paths, (*path, key)) for key in keys}
    return parts if isinstance(item, Mapping) else sequence_like(item, list(parts.values()))


def structure_of(item: Any, fields: Mapping[ItemPath, str], path: ItemPath = ()) -> Any:
    """The item's containers, with an `ItemField` at each of the paths."""
    if path in fields:
        restorable = isinstance(item, torch.Tensor | np.integer)
        return ItemField(fields[path], type(item) if restorable else object)
    keys = container_keys(item) or ()
    parts = {key: structure_of(item[key], fields, (*path, key)) for key in keys}
    if not isinstance(item, Mapping):
        return sequence_like(item, list(parts.values()))
    if isinstance(item, defaultdict):
        return TypedMapping(defaultdict(item.default_factory).__or__, parts)
    return parts if type(item) is dict else TypedMapping(type(item), parts)


def with_fields_joined(structure: Any, names: Sequence[str], joined: str) -> Any:
    """An item's structure once these fields travel as one tuple, in the field `joined`."""
    if isinstance(structure, ItemField):
        is_joined = structure.name in names
        return ItemField(joined, object, (names.index(structure.name),)) if is_joined else structure
    if isinstance(structure, TypedMapping):
        return TypedMapping(structure.make, with_fields_joined(structure.contents, names, joined))
    keys = container_keys(structure) or ()
    parts = {key: with_fields_joined(structure[key], names, joined) for key in keys}
    is_mapping = isinstance(structure, Mapping)
    return parts if is_mapping else sequence_like(structure, list(parts.values()))


def with_field_kinds(structure: Any, examples: Mapping[str, Any]) -> Any:
    """An item's structure once these fields hold values like the examples."""
    if isinstance(structure, ItemField):
        name = structure.name
        kind = type(examples[name]) if torch.is_tensor(examples.get(name)) else object
        return ItemField(name, kind) if name in examples else structure
    if isinstance(structure, TypedMapping):
        return TypedMapping(structure.make, with_field_kinds(structure.contents, examples))
    keys = container_keys(structure) or ()
    parts = {key: with_field_kinds(structure[key], examples) for key in keys}
    return parts if isinstance(structure, Mapping) else sequence_like(structure, [*parts.values()])


def as_tensor(value: Any) -> Any:
    """An array as a tensor, without a copy; and tensors of one shape, stacked."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    if isinstance(value, SampleList):
        return SampleList(map_leaves(_leaf_as_tensor, it) for it in value)
    alike = isinstance(value, list) and value and all(isinstance(v, torch.Tensor) for v in value)
    return torch.stack(value) if alike and len({v.shape for v in value}) == 1 else value


def _leaf_as_tensor(value: Any) -> Any:
    return as_tensor(np.asarray(value) if isinstance(value, np.number) else value)


def to_item(sample: Sample, origin: TorchOrigin | None) -> Any:
    """One sample's fields, in the structure and types that the dataset gives."""
    if origin is None:
        return {k: as_tensor(v) if isinstance(v, np.ndarray) else v for k, v in sample.items()}
    if isinstance(first := next(iter(sample.values())), WholeItem):
        return first.item
    swapped = origin.swapped

    def restored(field: ItemField) -> Any:
        """ppa's ops give arrays, and its listings plain integers."""
        value = value_at(sample[field.name], field.inside)
        if swapped and issubclass(field.kind, torch.Tensor) and isinstance(value, np.ndarray):
            return as_tensor(value).as_subclass(field.kind)
        was_numpy = issubclass(field.kind, np.integer) and type(value) is int
        return field.kind(value) if was_numpy else value

    return map_leaves(restored, origin.structure)


def _batched(structure: Any, columns: Sample, in_sequence: bool = False) -> Any:
    """Moves the columns out of `columns`, into the containers that `default_collate` makes."""
    if isinstance(structure, ItemField):
        column = columns.pop(structure.name)
        if not isinstance(column, list):
            return column
        if any(isinstance(value, WholeItem) for value in column):
            raise InputError(
                f"an item {OTHER_SIZES}. Return arrays, or give from_torch a DataLoader with "
                "your collate function."
            )
        is_text = all(isinstance(value, str | bytes) for value in column)
        return tuple(column) if in_sequence and is_text else column
    if isinstance(structure, TypedMapping):
        return structure.make(_batched(structure.contents, columns))
    if isinstance(structure, Mapping):
        return {key: _batched(inner, columns) for key, inner in structure.items()}
    parts = [_batched(inner, columns, in_sequence=True) for inner in structure]
    return type(structure)(*parts) if hasattr(structure, "_fields") else parts


def to_torch_batch(fields: Sample, origin: TorchOrigin | None) -> Any:
    """The engine's fields as tensors, and for a torch dataset in the structure of its batches."""
    tensors = {name: as_tensor(value) for name, value in fields.items()}
    if origin is None:
        return tensors
    batch = _batched(origin.structure, tensors)
    padded = [name for name, lengths in tensors.items() if (lengths != lengths[0]).any()]
    if isinstance(batch, MutableMapping) and origin.loader is None:
        batch.update(tensors if padded or origin.pads else {})
    elif padded:
        raise InputError(
            f'"{padded[0].removesuffix("_length")}" differs in size between the samples of a '
            "batch. Give it one size, or give from_torch a DataLoader with your collate function."
        )
    return origin.batch_container(batch) if origin.batch_container else batch


def with_index(batch: Any, index: torch.Tensor) -> Any:
    """The batch with each sample's position in the source added."""
    if not isinstance(batch, Mapping):
        parts = [*batch, index] if isinstance(batch, tuple | list) else [batch, index]
        return parts if isinstance(batch, list) else tuple(parts)
    if "index" in batch:
        raise InputError('with_index adds "index", but the batch has that. Rename your field.')
    extended = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    extended["index"] = index
    return extended
