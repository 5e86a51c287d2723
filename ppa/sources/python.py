"""The `python` source. Only its items' numbers are listed; taking one is run as a stage."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.errors import InputError
from ppa.pipeline.sources import PythonSource
from ppa.sources.catalog import Positions, SampleCatalog
from ppa.sources.listing import RecordReader, SourceListing


@dataclass(frozen=True)
class ItemIndexReader(RecordReader):
    """The reader of a `python` source: it gives indices, and a later stage fetches the items."""

    code: dict[str, str]
    """Digests of all that the sequence holds, since any change may move its items."""
    is_sorted: bool = True
    """Format 1 took them in the order of a class's members, which pickling may change."""

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        return {"index": self.rows[positions].tolist()}

    def versions(self) -> Iterator[str]:
        code = dict(sorted(self.code.items())) if self.is_sorted else self.code
        return itertools.repeat(str(code), len(self.rows))


def list_items(source: PythonSource) -> SourceListing:
    if not (count := len(source.items)):
        raise InputError("the source has no items. Check what its function returns.")
    classes = [str(name) for name in getattr(source.items, "classes", ())]
    catalog = SampleCatalog.of((f"item {number}" for number in range(count)), None, classes)
    return SourceListing(catalog, "", records=ItemIndexReader(np.arange(count), source.fetch.code))
