"""Pixel kernels: native functions of one signature, each of which makes one image of another.

Because they share a signature, a list of them with their parameters is a program, which
`write.py` runs with no Python between them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types

from ppa.native import FunctionPointer

SLACK = 256
"""How many bytes past the end of a scratch image a kernel may read and write."""

Parameters = Any
"""A pointer to float64 numbers. Each kernel's docstring lists its own."""


class KernelCall(NamedTuple):
    """A pixel kernel's input image, and the addresses of its output and its scratch memory.

    A kernel that ignores `stride` takes only scratch images, whose rows have no gaps between them.
    """

    source: int
    stride: int
    """The bytes from one row to the next."""
    height: int
    width: int
    channels: int
    target: int
    work: int


_CALL = types.NamedUniTuple(types.int64, len(KernelCall._fields), KernelCall)
_PARAMETERS = types.CPointer(types.float64)


def pixel_kernel(function: Callable[[KernelCall, Parameters], None]) -> FunctionPointer:
    """Declare a pixel kernel."""
    return FunctionPointer(function, (_CALL, _PARAMETERS))


@extending.intrinsic  # type: ignore[untyped-decorator]
def run_kernel(_: Any, kernel: Any, call: Any, parameters: Any) -> Any:
    """Call the pixel kernel at an address."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, _CALL, _PARAMETERS), emit
