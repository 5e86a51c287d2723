"""Which of a store's samples an update would remove. The store may be their only copy."""

import os
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import StoreError
from ppa.storage.locations import Location
from ppa.store.manifest import Manifest
from ppa.store.shard_rows import map_arrow_file
from ppa.store.writer import KEY_COLUMN
from ppa.units import format_count

MAX_DROPPED_SHARE = 0.1
"""Of a store's source samples, how many an update removes without being told to."""


def stored_keys(folder: Location, manifest: Manifest) -> pa.Array:
    """The keys of the source samples that a store holds, once each, as bytes."""
    return pc.unique(
        map_arrow_file(folder / manifest.index.name)[0][KEY_COLUMN].cast("large_binary")
    )


@dataclass(frozen=True)
class DroppedSamples:
    """How many of the source samples that a store holds would be gone."""

    count: int
    held: int
    example: str = ""

    @classmethod
    def between(cls, old_keys: pa.Array, new_keys: pa.Array) -> "DroppedSamples":
        gone = old_keys.filter(pc.invert(pc.is_in(old_keys, new_keys.cast("large_binary"))))
        return cls(len(gone), len(old_keys), os.fsdecode(pc.min(gone).as_py() or b""))

    def __str__(self) -> str:
        example = f", such as {self.example}" if self.example else ""
        return f"{self.count:,} of its {format_count(self.held, 'sample')}{example}"

    def refuse_if_large(self, folder: Location, cause: str) -> None:
        if self.count > max(MAX_DROPPED_SHARE * self.held, 1):
            raise StoreError(
                f"building {folder} again would drop {self}, since {cause}. Undo that, or if they "
                "are meant to go, pass --allow-drop."
            )
