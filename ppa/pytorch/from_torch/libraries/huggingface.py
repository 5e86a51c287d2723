"""Hugging Face's map-style datasets, with a function from `with_transform` or `set_transform`."""

import io
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image, ImageOps


class HuggingFaceRows:
    """A plain dataset with the items of one of Hugging Face's, whose own code hides its calls."""

    def __init__(self, dataset: Any) -> None:
        image_type, chosen = sys.modules["datasets"].Image, dataset.format["columns"]
        options = dataset.format["format_kwargs"]
        self.function: Callable[[dict[str, Any]], Any] = options["transform"]
        self.table = dataset.with_format(None, columns=chosen)
        self.modes = dict[str, str | None]()
        """By column of images, the mode that it asks for."""
        for name, feature in dataset.features.items():
            if isinstance(feature, image_type) and feature.decode and name in chosen:
                self.table = self.table.cast_column(name, image_type(decode=False))
                self.modes[name] = feature.mode

    def __len__(self) -> int:
        return len(self.table)

    def _columns(self, indices: list[int]) -> dict[str, list[Any]]:
        """What the function is given."""
        columns: dict[str, list[Any]] = self.table[indices]
        for name, mode in self.modes.items():
            columns[name] = [_opened(file, mode) for file in columns[name]]
        return columns

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self.function(self._columns([index]))
        return {name: values[0] for name, values in batch.items()}

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """As a DataLoader reads them. That shows a function whose items depend on their batch."""
        batch = self.function(self._columns(indices))
        return [{name: values[n] for name, values in batch.items()} for n in range(len(indices))]


def _opened(file: Mapping[str, Any] | None, mode: str | None) -> Any:
    if file is None:
        return None
    image = Image.open(
        os.fspath(file["path"]) if file["bytes"] is None else io.BytesIO(file["bytes"])
    )
    turned: Any = ImageOps.exif_transpose(image)
    return turned.convert(mode) if mode else turned


def plain_dataset(dataset: Any) -> Any:
    """A stand-in if it is such a dataset, and otherwise None."""
    is_theirs = type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
    if is_theirs and dataset.format["type"] == "custom":
        return None if dataset.format["output_all_columns"] else HuggingFaceRows(dataset)
    return None
