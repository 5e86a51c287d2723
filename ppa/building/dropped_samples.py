"""Counting the samples that an update would remove from a store, which may be their only copy."""

import os
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ppa.errors import StoreError
from ppa.storage.locations import Location
from ppa.units import format_count


def is_large_loss(lost: int, total: int) -> bool:
    """Whether losing so many samples or input files needs `--allow-drop`."""
    return lost > max(total / 10, 1)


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

    def __str__(self) -> str:
        example = f", such as {self.example}" if self.example else ""
        return f"{self.count:,} of its {format_count(self.total, 'sample')}{example}"

    def refuse_if_large(self, folder: Location, cause: str) -> None:
        if is_large_loss(self.count, self.total):
            raise StoreError(
                f"building {folder} again would drop {self}, since {cause}. Undo that, or if they "
                "are meant to go, pass --allow-drop."
            )
