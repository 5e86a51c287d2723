"""An operator call without its tensors' values, from which the call can be made again."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch


class TensorLayout(NamedTuple):
    """A tensor argument's type, shape and strides."""

    dtype: Any
    """For a sparse tensor, its `torch.layout`."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements of memory it reaches over."""
        steps = ((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 1 + sum(steps) if all(self.shape) else 0

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{list(self.strides)}"


def _with_layouts(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return TensorLayout(value.layout, tuple(value.shape), (0,) * value.ndim)
    if isinstance(value, torch.Tensor):
        return TensorLayout(value.dtype, tuple(value.shape), value.stride())
    if isinstance(value, torch.Generator):  # the user's, which must not advance
        return None
    return [_with_layouts(it) for it in value] if isinstance(value, list | tuple) else value


class CallSpec(NamedTuple):
    """An operator's overload, and its arguments by name, with a `TensorLayout` for each tensor."""

    overload: Any
    arguments: dict[str, Any]
    key: str
    """The same for calls that run the same kernels. A device profile keeps timings under it."""
    cold: frozenset[str]
    """The arguments that no recent call has touched, so that the cache has lost them."""

    @classmethod
    def of(
        cls, overload: Any, args: Any, kwargs: dict[str, Any], is_cold: Callable[[Any], bool]
    ) -> Self:
        given = dict(zip((it.name for it in overload._schema.arguments), args, strict=False))
        arguments = {name: _with_layouts(it) for name, it in (given | kwargs).items()}
        listed = ",".join(str(arguments[name]) for name in given)
        named = "".join(f",{name}={arguments[name]}" for name in kwargs)
        cold = frozenset(name for name, it in given.items() if is_cold(it))
        return cls(overload, arguments, f"{overload}({listed}{named})".replace(" ", ""), cold)

    @property
    def tensors(self) -> list[TensorLayout]:
        values = (it if isinstance(it, list) else [it] for it in self.arguments.values())
        return [it for some in values for it in some if isinstance(it, TensorLayout)]
