"""Takes MONAI's `MetaTensor`s and enums apart for a store, and puts them together again."""

import enum
import sys
from typing import Any

NAMES = ("MetaTensor", "MONAI enum")
"""What a store calls them."""
_ENUMS = "monai.utils.enums"
_HISTORIES = ("_applied_operations", "_pending_operations")
_ANY_TRANSFORM = "none"


def is_meta_tensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)


def without_addresses(record: Any) -> Any:
    """A record of applied operations that any transform of the right class can invert.

    MONAI notes each transform's address, which means nothing to another process. Its own
    `PersistentDataset` blanks them in the same way.
    """
    if type(record) in (list, tuple):
        return type(record)(map(without_addresses, record))
    if type(record) is not dict:
        return record
    blanked = {key: without_addresses(value) for key, value in record.items()}
    return blanked | {"id": _ANY_TRANSFORM} if {"id", "class"} <= record.keys() else blanked


def portable_attributes(tensor: Any) -> dict[str, Any]:
    """A tensor's attributes, such as a `MetaTensor`'s affine, without its transforms' addresses."""
    found = vars(tensor).items()
    return {name: without_addresses(it) if name in _HISTORIES else it for name, it in found}


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The name of its type and its parts. None for a value that is not MONAI's."""
    if is_meta_tensor(value):
        return NAMES[0], [value.as_tensor(), portable_attributes(value)]
    if isinstance(value, enum.Enum) and type(value).__module__ == _ENUMS:
        return NAMES[1], [type(value).__name__, value.name]
    return None


def put_together(name: str, parts: list[Any]) -> Any:
    from monai.data.meta_tensor import MetaTensor
    from monai.utils import enums

    if name == NAMES[0]:
        tensor = parts[0].as_subclass(MetaTensor)
        vars(tensor).update(parts[1])
        return tensor
    if not isinstance(kind := vars(enums).get(parts[0]), enum.EnumType):
        raise ValueError(f"MONAI has no enum {parts[0]!r}")
    return kind[parts[1]]
