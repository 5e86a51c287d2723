"""The source of a torch dataset whose items are files' names and a few small values."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ppa.pipeline.sources import DatasetFiles
from ppa.sources.catalog import Positions, SampleCatalog, deduplicate_keys, string_array
from ppa.sources.listing import FileField, RecordReader, SourceListing
from ppa.store.values import deserialize_value, serialize_value

Encoded = tuple[bytes, str, tuple[int, ...]]
"""A value's bytes, dtype and shape, as a store has them."""


def _encoded(value: Any) -> Encoded:
    data, dtype, shape = serialize_value(value)
    return data.tobytes(), dtype, tuple(shape)


def _decoded(value: Encoded) -> Any:
    return deserialize_value(np.frombuffer(value[0], np.uint8).copy(), *value[1:])


@dataclass(frozen=True)
class ListedValues(RecordReader):
    """The reader of the values that were listed beside the files. Each read gives new copies."""

    columns: dict[str, list[Encoded]]

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        rows = self.rows[positions].tolist()
        return {name: [_decoded(it[row]) for row in rows] for name, it in self.columns.items()}

    def versions(self) -> Iterator[str]:
        for row in self.rows.tolist():
            values = [(name, column[row]) for name, column in self.columns.items()]
            yield xxhash.xxh3_64_hexdigest(ascii(values).encode())


def list_dataset_files(source: DatasetFiles, indices: Sequence[int] | None = None) -> SourceListing:
    """List some or all of the items. Each is known by its file, wherever in the dataset it is."""
    paths, columns = defaultdict[str, list[str]](list), defaultdict[str, list[Encoded]](list)
    labels = list[int]()
    for row in source.items.rows(range(len(source.items)) if indices is None else indices):
        for name, value in row.items():
            if name in source.files:
                paths[name].append(value)
            elif name == "label" and source.labels:
                labels.append(int(value))
            else:
                columns[name].append(_encoded(value))
    root = os.path.commonpath({os.path.dirname(path) for path in paths[source.field]})
    inside = os.path.join(root, "")
    names = {field: [it.removeprefix(inside) for it in paths[field]] for field in source.files}
    keys = deduplicate_keys(names[source.field])
    catalog = SampleCatalog.of(keys, labels or None, source.items.classes)
    files = tuple(FileField(field, root, string_array(own)) for field, own in names.items())
    values = ListedValues(np.arange(len(catalog)), dict(columns)) if columns else None
    return SourceListing(catalog, root, files, values)
