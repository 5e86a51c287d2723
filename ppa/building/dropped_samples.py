"""Counting the samples that an update would remove from a store, which may be their only copy."""

import os
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ppa.engine.document_groups import GroupedListing, documents_of, first_and_count
from ppa.errors import StoreError
from ppa.sources.catalog import iter_strings, string_array
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.units import format_count


def is_large_loss(lost: int, total: int) -> bool:
    """Whether losing so many samples or input files needs `--allow-drop`."""
    return lost > max(total / 10, 1)


def _documents_in(group_keys: pa.Array) -> int:
    return sum(first_and_count(key)[1] for key in iter_strings(group_keys))


@dataclass(frozen=True)
class DroppedSamples:
    """How many of a store's source samples an update would remove, with one's key as an example."""

    count: int
    total: int
    example: str = ""

    @classmethod
    def between(cls, old_keys: pa.Array, new_keys: pa.Array) -> Self:
        gone = old_keys.filter(pc.invert(pc.is_in(old_keys, new_keys.cast("large_binary"))))
        return cls(len(gone), len(old_keys), os.fsdecode(pc.min(gone).as_py() or b""))

    @classmethod
    def between_groups(cls, old_keys: pa.Array, new_keys: pa.Array) -> Self:
        """The same for groups of documents, which may be cut anew. It counts the documents."""
        old, new = (_documents_in(keys) for keys in (old_keys, new_keys))
        return cls(max(old - new, 0), old)

    @classmethod
    def not_in(cls, listing: SourceListing, old_keys: pa.Array) -> Self:
        """Those that the source no longer has. Of a group, only the first document is known."""
        if not isinstance(listing, GroupedListing):
            return cls.between(old_keys, listing.catalog.keys)
        firsts = string_array(first_and_count(key)[0] for key in iter_strings(old_keys))
        documents, total = documents_of(listing), _documents_in(old_keys)
        gone = cls.between(firsts.cast("large_binary"), documents.catalog.keys)
        count = total if gone.count == gone.total > 1 else max(gone.count, total - len(documents))
        return cls(count, total, gone.example)

    def __str__(self) -> str:
        example = f", such as {self.example}" if self.example else ""
        return f"{self.count:,} of its {format_count(self.total, 'sample')}{example}"

    def refuse_if_large(self, folder: Location, cause: str) -> None:
        if is_large_loss(self.count, self.total):
            raise StoreError(
                f"building {folder} again would drop {self}, since {cause}. Undo that, or if they "
                "are meant to go, pass --allow-drop."
            )
