"""The last stage of a dataset that does more to its transform's results.

Stores' fingerprints hold the name of `AfterTransform` and of its fields.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ppa.pipeline.pipeline import TorchOrigin
from ppa.pipeline.python import Python
from ppa.pytorch.from_torch.calls.rerouting import ItemFinisher
from ppa.pytorch.from_torch.untransformed import has_shape
from ppa.pytorch.item_structure import ItemPath, WholeItem, map_leaves, to_item, value_at


@dataclass(frozen=True)
class AfterTransform:
    """Runs the rest of a dataset's `__getitem__` on a sample's fields, and gives its item's."""

    finishing: ItemFinisher
    given: tuple[str, ...]
    suspended: TorchOrigin
    """It has the structure in which `finishing` takes the `given` fields."""
    fields: Mapping[ItemPath, str]

    def __call__(self, *values: Any) -> dict[str, Any]:
        item = self.finishing(to_item(dict(zip(self.given, values, strict=True)), self.suspended))
        if not has_shape(item, tuple(self.fields)):
            return dict.fromkeys(self.fields.values(), WholeItem(item))
        return {name: value_at(item, path) for path, name in self.fields.items()}


def finishing_stage(
    finishing: ItemFinisher,
    structure: Any,
    swapped: tuple[str, ...],
    fields: Mapping[ItemPath, str],
) -> Python:
    """The stage that takes the fields in `structure`, and gives `fields`."""
    names = list[str]()
    map_leaves(lambda field: names.append(field.name), structure)
    given, suspended = tuple(dict.fromkeys(names)), TorchOrigin(None, structure, swapped, "")
    call = AfterTransform(finishing, given, suspended, fields)
    return Python(call, name="after_transform", fields=given)
