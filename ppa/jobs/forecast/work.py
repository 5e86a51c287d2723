"""The arithmetic and memory traffic of one operator call, whichever device runs it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

MAPPED_BYTES = 32 * 2**20
"""From this size glibc maps each allocation anew, so that every page of it faults."""


class TensorSpec(NamedTuple):
    """A tensor's shape, element size and strides, without its values."""

    shape: tuple[int, ...]
    itemsize: int = 4
    strides: tuple[int, ...] = ()
    """Empty where unknown."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """Its size in memory, where a broadcast dimension takes no room."""
        repeated = (size for size, step in zip(self.shape, self.strides, strict=False) if not step)
        return self.itemsize * self.elements // max(math.prod(repeated), 1)

    @property
    def is_transposed(self) -> bool:
        return bool(self.strides) and self.strides[-1] > 1 and self.shape[-1] > 1

    @property
    def is_channels_last(self) -> bool:
        return len(self.strides) > 2 and self.strides[1] == 1 < min(self.shape[1], self.strides[-1])

    def like(self, *shape: int) -> "TensorSpec":
        """A tensor of the same element size and another shape."""
        return TensorSpec(shape, self.itemsize)


_Tensors = Iterable[TensorSpec]


class OperatorWork(NamedTuple):
    """The FLOPs, bytes and sizes of one operator call, from which its time is predicted."""

    name: str
    """Operators that run the same kernels share one."""
    kind: str
    flops: float
    bytes: float
    """Read and written."""
    made_bytes: float = 0
    """Of new tensors, which are later freed."""
    fresh_bytes: float = 0
    """Of new tensors so large that their pages must be faulted in."""
    table_bytes: float = 0
    lookups: float = 0
    """How many rows are read at random from an embedding table of `table_bytes`."""
    sizes: tuple[int, ...] = ()
    """The work grows with their product. Kernels cut the first three into tiles."""
    variant: tuple[int, ...] = ()
    """What picks another algorithm, so that timings of one value say little of others."""
    traits: tuple[int, ...] = ()
    """Whatever else changes the time."""
    family: str = ""
    """Calls of one operator that run other kernels, as depthwise convolutions do."""
    layout: tuple[int, ...] = ()
    """Traits of its tensors' layout, which models of format 1 were fitted without."""

    @property
    def model_name(self) -> str:
        return f"{self.family} {self.name}".lstrip()

    @classmethod
    def of(
        cls, name: str, kind: str, flops: float, read: _Tensors, made: _Tensors, **more: Any
    ) -> Self:
        """The work of a call that reads some tensors and allocates others."""
        new = [it.bytes for it in made]
        moved = sum(it.bytes for it in read) + sum(new)
        fresh = sum(it for it in new if it >= MAPPED_BYTES)
        return cls(name, kind, flops, moved, sum(new), fresh, **more)

    def in_place(self) -> Self:
        """The same work, written over an input, so that nothing is allocated."""
        return self._replace(name=self.name.rstrip("_") + "_", made_bytes=0, fresh_bytes=0)


def tensors_in(value: Any) -> Iterator[TensorSpec]:
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
