"""The kernel that blends a batch's images for MixUp, in place."""

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel
from ppa.ops.kernels.vectors import F32, address_of, load, prefetch, store

_BLOCK = 4096
"""So many numbers of each image are blended in turn. Each is then read from memory only once."""


def spare_block() -> NDArray[np.float32]:
    return np.empty(_BLOCK, np.float32)


@kernel
def blend_with_previous(
    rows: NDArray[np.float32], own: np.float32, other: np.float32, spare: NDArray[np.float32]
) -> None:
    """Make each row `own` × itself + `other` × the one before it, which for row 0 is the last."""
    count, length = rows.shape
    for start in range(0, length, _BLOCK):
        size = min(_BLOCK, length - start)
        for item in range(size):
            spare[item] = rows[count - 1, start + item]
        for row in range(count):
            block, before = address_of(rows) + 4 * (row * length + start), address_of(spare)
            for at in range(0, 4 * (size - size % 16), 64):
                prefetch(block + 4 * length + at)
                values = load(block + at, F32, 16)
                store(block + at, values * own + load(before + at, F32, 16) * other)
                store(before + at, values)
            for item in range(size - size % 16, size):
                value = rows[row, start + item]
                rows[row, start + item], spare[item] = value * own + spare[item] * other, value
